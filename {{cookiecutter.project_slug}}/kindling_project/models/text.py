"""Any transformers encoder with a classification head, run on packed lines where that is exact."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from .hub import fine_tuning_rate, load_transformer


class TextClassifier(nn.Module):
    """A packed batch (see data/text.py) to logits [sequences, outputs].

    The encoder runs on the packed lines, with a mask that keeps sequences apart. A hook then hands
    the model's own head each sequence's first token, so the weights stay those of the stock model.
    Not every model honours such a mask or reads only that token. So `find_offset` compares packed
    and padded logits, and a model that fails is given padded batches.
    """

    def __init__(self, outputs: int, name: Path, pretrained: bool = True, **options: Any) -> None:
        super().__init__()
        auto_class = AutoModelForSequenceClassification
        self.network, new = load_transformer(
            auto_class, name, pretrained, options, num_labels=outputs
        )
        self.new_parameters = {f"network.{key}" for key in new}
        self.learning_rate = fine_tuning_rate(self.network)
        config = self.network.config
        if config.pad_token_id is None:  # decoders find a sequence's end by its padding
            config.pad_token_id = config.vocab_size - 1
        base = self.network.base_model
        getattr(base, "encoder", base).register_forward_hook(self._pick_first_tokens)
        self.first_tokens: Tensor | None = None
        #: The model's first position when packed: RoBERTa's is not 0. None means padded batches.
        self.offset: int | None = None

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        inputs = {name: batch[name] for name in ("input_ids", "token_type_ids") if name in batch}
        if self.offset is None:
            self.first_tokens = None
            slots = batch["slots"]
            real = torch.arange(slots.shape[1], device=slots.device) < batch["lengths"][:, None]
            inputs = {name: lines.flatten()[slots] * real for name, lines in inputs.items()}
            inputs["input_ids"].masked_fill_(~real, self.network.config.pad_token_id)
            return self.network(**inputs, attention_mask=real.long()).logits
        self.first_tokens = batch["slots"][:, :1]
        segments = batch["segments"]
        apart = segments[:, None, :, None] != segments[:, None, None, :]
        mask = apart.to(self.network.dtype) * -1e4
        positions = batch["positions"] + self.offset
        return self.network(**inputs, attention_mask=mask, position_ids=positions).logits

    def _pick_first_tokens(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.first_tokens is not None:
            output["last_hidden_state"] = output[0].flatten(0, 1)[self.first_tokens]

    @torch.no_grad()
    def find_offset(self, probe: dict[str, Tensor]) -> None:
        """Turns packing on if it gives the padded logits on `probe`."""
        self.eval()
        self.offset = None
        expected = self(probe)
        for offset in (0, self.network.config.pad_token_id + 1):
            self.offset = offset
            with suppress(RuntimeError, TypeError, ValueError, IndexError, AssertionError):
                logits = self(probe)
                error = (logits - expected).abs().max()
                # Against how much the sequences differ, as a new head's logits are all small.
                if logits.shape == expected.shape and error < 0.01 * expected.std(0).max():
                    break
        else:
            self.offset = None
        self.train()
