"""transformers encoders with their stock heads, run on packed lines where that is exact."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from .cpu import quicken_dropout
from .hub import fine_tuning_rate, load_transformer


class PackedModel(nn.Module):
    """A packed batch (see data/packing.py) to logits [picks, outputs], for its slots in `picks`.

    The body runs on the packed lines, with a mask that keeps sequences apart. A hook then hands the
    model's own head the picked tokens alone, so the weights stay those of the stock model. Not
    every model honours such a mask, or has a head that reads one token. So `find_offset` compares
    packed and padded logits, and a model that fails is given padded batches.
    """

    auto_class: ClassVar[str]
    causal: ClassVar[bool] = False

    def __init__(
        self, name: Path, outputs: int | None = None, pretrained: bool = True, **options: Any
    ) -> None:
        super().__init__()
        auto_class = getattr(transformers, self.auto_class)
        fixed = {"num_labels": outputs}
        self.network, new = load_transformer(
            auto_class, name, pretrained, options, **fixed if outputs else {}
        )
        self.folder, self.new_parameters = name, {f"network.{key}" for key in new}
        quicken_dropout(self.network)
        self.learning_rate = fine_tuning_rate(self.network) if pretrained else 1e-3
        config = self.network.config
        if getattr(config, "pad_token_id", None) is None:  # decoders find a text's end by it
            config.pad_token_id = config.vocab_size - 1
        base = self.network.base_model
        getattr(base, "encoder", base).register_forward_hook(self._pick)
        if config.model_type in ("bert", "roberta", "xlm-roberta", "camembert", "electra"):
            base.encoder.layer[-1].attention.register_forward_hook(self._pick_early)
        self.picks: Tensor | None = None
        #: The model's first position when packed: RoBERTa's is not 0. None means padded batches.
        self.offset: int | None = None

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.logits(batch)

    def logits(self, batch: dict[str, Tensor]) -> Tensor:
        picks = batch["picks"]
        if self.offset is None:
            logits = self.network(**self._padded(batch)).logits
            sequences, places = (batch[name].flatten()[picks] for name in ("segments", "positions"))
            return logits[sequences] if logits.ndim == 2 else logits[sequences, places]
        self.picks = picks
        try:
            return self.network(**self.packed(batch)).logits.flatten(1)
        finally:
            self.picks = None

    def packed(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        assert self.offset is not None
        segments = batch["segments"]
        hidden = segments[:, None, :, None] != segments[:, None, None, :]
        if self.causal:
            hidden |= torch.ones_like(hidden[0, 0]).triu(1)
        return _tokens(batch) | {
            "attention_mask": hidden.to(self.network.dtype) * -3e4,  # finite even in float16
            "position_ids": batch["positions"] + self.offset,
        }

    def _padded(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        real = batch["real"]
        slots = (batch["starts"][:, None] + real.cumsum(1) - 1) * real
        inputs = {name: lines.flatten()[slots] * real for name, lines in _tokens(batch).items()}
        inputs["input_ids"].masked_fill_(~real, self.network.config.pad_token_id)
        return inputs | {"attention_mask": real.long()}

    def _pick(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.picks is not None:
            output["last_hidden_state"] = output[0].flatten(0, 1)[self.picks, None]

    def _pick_early(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        """No token sees another after the last attention, so the rest needs only the picked."""
        recomputed = "forward" in vars(self.network.base_model.encoder.layer[-1])  # see blocks.py
        if self.picks is None or recomputed:
            return None
        picks, self.picks = self.picks, None
        return output[0].flatten(0, 1)[picks, None], *output[1:]

    @torch.no_grad()
    def find_offset(self, probe: dict[str, Tensor], max_length: int) -> None:
        """Turns packing on if it gives the padded logits on `probe`."""
        self.offset, config = None, self.network.config
        if (getattr(config, "sliding_window", None) or max_length) < max_length:
            return  # our mask would widen a window, which a short probe cannot show
        expected = self.eval().logits(probe)
        attention = config._attn_implementation
        if attention == "sdpa" and not torch.accelerator.is_available():
            self.network.set_attn_implementation("short")
        for offset in (0, config.pad_token_id + 1, None):
            self.offset = offset
            with suppress(RuntimeError, TypeError, ValueError, IndexError, AssertionError):
                # Against how much the sequences differ, as a new head's logits are all small.
                if (self.logits(probe) - expected).abs().max() < 2e-3 * expected.std(0).max():
                    break
        if self.offset is None:
            self.network.set_attn_implementation(attention)
        self.train()


def _tokens(batch: dict[str, Tensor]) -> dict[str, Any]:
    return {name: batch[name] for name in ("input_ids", "token_type_ids") if name in batch}


class TextClassifier(PackedModel):
    auto_class = "AutoModelForSequenceClassification"


class WordClassifier(PackedModel):
    auto_class = "AutoModelForTokenClassification"


class MaskFiller(PackedModel):
    auto_class = "AutoModelForMaskedLM"
