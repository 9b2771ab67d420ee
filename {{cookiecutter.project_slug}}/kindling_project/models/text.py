"""transformers encoders with their stock heads, run on packed lines where that is exact."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from ..engine.hub.cpu import quicken_dropout
from ..engine.hub.loading import fine_tuning_rate, grow_embeddings, load_transformer
from ..engine.text import probing

#: What a model raises when it cannot take a packed batch.
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


class PackedModel(nn.Module):
    """A packed batch (see data/packing.py) to logits [label_positions, outputs], for its slots in `label_positions`.

    The body runs on the packed lines, with a mask that keeps sequences apart. A hook then hands the
    model's own head the picked tokens alone, so the weights stay those of the stock model. Not
    every model honours such a mask, or has a head that reads one token. So `find_offset` tests the
    model, and one that fails or cannot be tested is given padded batches.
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
        self.pretrained = pretrained
        config = self.network.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:  # decoders find a text's end by it
            config.pad_token_id = config.vocab_size - 1
        base = self.network.base_model
        getattr(base, "encoder", base).register_forward_hook(self._pick)
        if config.model_type in ("bert", "roberta", "xlm-roberta", "camembert", "electra"):
            base.encoder.layer[-1].attention.register_forward_hook(self._pick_early)
        self.label_positions: Tensor | None = None
        #: The model's first position when packed: RoBERTa's is not 0. None means padded batches.
        self.offset: int | None = None
        self.probe: dict[str, Tensor] = {}

    def fit_vocabulary(self, stats: dict[str, Any]) -> None:
        grow_embeddings(self.network, stats)

    @property
    def text_config(self) -> Any:
        """The language model's part of the config, for models that also read images or sound."""
        return self.network.config.get_text_config()

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.logits(batch)

    def logits(self, batch: dict[str, Tensor]) -> Tensor:
        if self.offset is None:
            return self._at_label_positions(self.network(**self._padded(batch)).logits, batch)
        self.label_positions = batch["label_positions"]
        try:
            return self.network(**self.packed(batch)).logits.flatten(1)
        finally:
            self.label_positions = None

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
        inputs["input_ids"].masked_fill_(~real, self.text_config.pad_token_id)
        return inputs | {"attention_mask": real.long()}

    def _at_label_positions(self, padded_logits: Tensor, batch: dict[str, Tensor]) -> Tensor:
        sequences = batch["segments"].flatten()[batch["label_positions"]]
        if padded_logits.ndim == 2:
            return padded_logits[sequences]
        return padded_logits[sequences, batch["positions"].flatten()[batch["label_positions"]]]

    def _pick(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.label_positions is not None:
            output["last_hidden_state"] = output[0].flatten(0, 1)[self.label_positions, None]

    def _pick_early(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        """No token sees another after the last attention, so the rest needs only the picked."""
        recomputed = "forward" in vars(self.network.base_model.encoder.layer[-1])  # see blocks.py
        if self.label_positions is None or recomputed:
            return None
        label_positions, self.label_positions = self.label_positions, None
        return output[0].flatten(0, 1)[label_positions, None], *output[1:]

    @torch.no_grad()
    def find_offset(self, probe: dict[str, Tensor], max_length: int) -> None:
        """Turns packing on if it gives the padded logits on `probe`, and nothing leaks."""
        self.offset = None
        if not probing.mixes_tokens_by_attention_only(self.network, max_length):
            return
        self.eval()
        probe = probe | {"input_ids": probe["input_ids"] % self.text_config.vocab_size}
        if not self.causal or probing.head_gives_final_logits(self.network):
            self._try_offsets(probe, [0, self.text_config.pad_token_id + 1])
        self.train()
        if self.offset is not None and not self.pretrained:
            self.probe = probe
            self.register_load_state_dict_post_hook(PackedModel._test_loaded_weights)

    def _try_offsets(self, probe: dict[str, Tensor], offsets: list[int]) -> None:
        expected = self.logits(probe)
        attention = self.network.config._attn_implementation
        if attention == "sdpa" and not torch.accelerator.is_available():
            self.network.set_attn_implementation("short")
        for offset in offsets:
            self.offset = offset
            with suppress(*REFUSALS):
                agrees = _are_close(self.logits(probe), expected)
                if agrees and probing.keeps_sequences_apart(self.network, self.logits, probe):
                    return
        self.offset = None
        self.network.set_attn_implementation(attention)

    @torch.no_grad()
    def _test_loaded_weights(self, missing_keys: object) -> None:
        """A reopened run was probed with random weights, so its trained ones are compared too."""
        weight = next(self.parameters())
        if self.offset is None or not weight.is_cpu or weight.dtype != torch.float32:
            return
        training, offset = self.training, self.offset
        packed = self.eval().logits(self.probe)
        self.offset = None
        if _are_close(packed, self.logits(self.probe)):
            self.offset = offset
        self.train(training)


def _are_close(logits: Tensor, expected: Tensor) -> bool:
    """The tolerance follows how much the sequences differ, as a new head's logits are all small."""
    return bool((logits - expected).abs().max() < 2e-3 * expected.std(0).max())


def _tokens(batch: dict[str, Tensor]) -> dict[str, Any]:
    return {name: batch[name] for name in ("input_ids", "token_type_ids") if name in batch}


class TextClassifier(PackedModel):
    auto_class = "AutoModelForSequenceClassification"


class WordClassifier(PackedModel):
    auto_class = "AutoModelForTokenClassification"


class MaskFiller(PackedModel):
    auto_class = "AutoModelForMaskedLM"
