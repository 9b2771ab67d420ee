"""Runs an encoder-decoder model on packed rows, wherever that gives exactly its usual result."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM

from ..hub.cpu import speed_up_dropout
from ..hub.loading import Options, load_transformer
from ..hub.masks import always_mask
from .generation import TextGenerator
from .packed_model import REFUSALS, are_close
from .packing import pack_pairs

#: These models see only the distances between tokens, so a text may start anywhere in a row.
RELATIVE_POSITIONS = ("t5", "mt5", "umt5")


class PackedTranslator(nn.Module, TextGenerator):
    """Takes a batch of `pack_pairs`, and gives logits for each of its `label_positions`."""

    def __init__(self, name: Path, pretrained: bool, options: Options) -> None:
        super().__init__()
        self.folder = name
        self.network = load_transformer(AutoModelForSeq2SeqLM, name, pretrained, options).network
        speed_up_dropout(self.network)
        always_mask(self.network)
        self.packs = False
        self.test_packing()

    def logits(self, batch: dict[str, Tensor]) -> Tensor:
        decoder_input_ids = self._shift_right(batch["labels"])
        if self.packs:
            inputs = self._packed_inputs(batch, decoder_input_ids)
        else:
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            inputs["decoder_input_ids"] = decoder_input_ids
        positions = batch["packed_label_positions" if self.packs else "label_positions"]

        def without_padding(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, positions)

        # The hook spares the output layer from computing logits for the padding.
        with self.network.get_output_embeddings().register_forward_pre_hook(without_padding):
            return self.network(**inputs, use_cache=False).logits

    def _packed_inputs(
        self, batch: dict[str, Tensor], decoder_input_ids: Tensor
    ) -> dict[str, Tensor]:
        sources, targets = batch["source_places"], batch["target_places"]
        # Dividing a place by the padded width gives its pair's number, and -1 for padding.
        source_pairs = sources // batch["input_ids"].shape[1]
        target_pairs = targets // decoder_input_ids.shape[1]

        def mask(queries: Tensor, keys: Tensor, causal: bool = False) -> Tensor:
            is_blocked = queries[:, None, :, None] != keys[:, None, None, :]
            if causal:
                is_blocked |= torch.ones_like(is_blocked[0, 0]).triu(1)
            return is_blocked.to(self.network.dtype) * -3e4  # It is finite in float16.

        encoded = self.network.get_encoder()(
            input_ids=batch["input_ids"].flatten()[sources],
            attention_mask=mask(source_pairs, source_pairs),
        )
        return {
            "encoder_outputs": encoded,
            "attention_mask": mask(target_pairs, source_pairs),
            "decoder_input_ids": decoder_input_ids.flatten()[targets],
            "decoder_attention_mask": mask(target_pairs, target_pairs, causal=True),
        }

    def _shift_right(self, labels: Tensor) -> Tensor:
        if hasattr(self.network, "prepare_decoder_input_ids_from_labels"):
            return self.network.prepare_decoder_input_ids_from_labels(labels=labels)
        config = self.network.config
        shifted = functional.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
        return shifted.masked_fill(shifted < 0, config.pad_token_id)

    @torch.no_grad()
    def test_packing(self) -> None:
        """Turns packing on if it gives the padded logits."""
        config = self.network.config
        if config.model_type not in RELATIVE_POSITIONS:
            return
        generator = np.random.default_rng(0)
        sources, targets = (
            [generator.integers(5, 20, size) for size in sizes]
            for sizes in ((16, 7, 3, 1), (12, 2, 5, 3))
        )
        probe = pack_pairs(sources, targets, config.pad_token_id)
        expected, agrees = self.eval().logits(probe), False
        self.packs = True
        with suppress(*REFUSALS):
            agrees = are_close(self.logits(probe), expected)
        self.packs = agrees
        self.train()
