"""Runs a transformers model on packed rows, wherever that gives exactly its usual result."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from ..hub.cpu import speed_up_dropout
from ..hub.loading import Options, fine_tuning_rate, grow_embeddings, load_transformer
from ..preprocessing.rows import Stats
from . import probing
from .packing import pack, packed_positions

#: A model raises one of these when it cannot take a packed batch.
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
#: In these models, the last layer's feed-forward part can run on the label positions alone.
BERT_LIKE = ("bert", "roberta", "xlm-roberta", "camembert", "electra")

Packed = dict[str, Tensor]


class PackedModel(nn.Module):
    """Takes a packed batch, and gives a row of logits for each of its `label_positions`.

    The model's body runs on the packed rows, with a mask that keeps the sequences apart. A hook
    then passes only the tokens at the label positions to the model's own head, so the weights stay
    those of the stock model.

    Not every model honours such a mask, or has a head that reads one token. `enable_packing`
    therefore tests the model, and one that fails the test is given padded batches.
    """

    causal: ClassVar[bool] = False

    def __init__(
        self,
        auto_class: type,
        name: Path,
        pretrained: bool,
        options: Options,
        outputs: int | None = None,
    ) -> None:
        super().__init__()
        loaded = load_transformer(auto_class, name, pretrained, options, outputs)
        self.network, self.new_parameters, self.pretrained_labels = loaded
        self.folder = name
        self.pretrained = pretrained
        self.learning_rate = fine_tuning_rate(self.network) if pretrained else 1e-3
        speed_up_dropout(self.network)
        config = self.text_config
        if getattr(config, "pad_token_id", None) is None:  # Decoders find a text's end by it.
            config.pad_token_id = config.vocab_size - 1
        base = self.network.base_model
        getattr(base, "encoder", base).register_forward_hook(self._select)
        if config.model_type in BERT_LIKE:
            base.encoder.layer[-1].attention.register_forward_hook(self._select_early)
        self._selected: Tensor | None = None
        #: The position id of a packed sequence's first token, which is not 0 for RoBERTa.
        #: None means that the model gets padded batches.
        self.offset: int | None = None
        self._probe: Packed = {}

    @property
    def text_config(self) -> PreTrainedConfig:
        """The language model's part of the config, for models that also read images or sound."""
        return self.network.config.get_text_config()

    def forward(self, batch: Packed) -> Tensor:
        return self.logits(batch)

    def logits(self, batch: Packed) -> Tensor:
        if self.offset is None:
            padded_logits = self.network(**self._padded_inputs(batch)).logits
            return self._at_label_positions(padded_logits, batch)
        self._selected = batch["label_positions"]
        try:
            return self.network(**self._packed_inputs(batch)).logits.flatten(1)
        finally:
            self._selected = None

    def _packed_inputs(self, batch: Packed) -> dict[str, Tensor]:
        assert self.offset is not None
        segments = batch["segments"]
        is_blocked = segments[:, None, :, None] != segments[:, None, None, :]
        if self.causal:
            is_blocked |= torch.ones_like(is_blocked[0, 0]).triu(1)
        return _tokens(batch) | {
            "attention_mask": is_blocked.to(self.network.dtype) * -3e4,  # It is finite in float16.
            "position_ids": batch["positions"] + self.offset,
        }

    def _padded_inputs(self, batch: Packed) -> dict[str, Tensor]:
        real = batch["real"]
        places = (batch["starts"][:, None] + real.cumsum(1) - 1) * real
        inputs = {name: rows.flatten()[places] * real for name, rows in _tokens(batch).items()}
        inputs["input_ids"].masked_fill_(~real, self.text_config.pad_token_id)
        return inputs | {"attention_mask": real.long()}

    def _at_label_positions(self, padded_logits: Tensor, batch: Packed) -> Tensor:
        wanted = batch["label_positions"]
        sequences = batch["segments"].flatten()[wanted]
        if padded_logits.ndim == 2:
            return padded_logits[sequences]
        return padded_logits[sequences, batch["positions"].flatten()[wanted]]

    def _select(self, module: nn.Module, inputs: object, output: ModelOutput) -> None:
        """Keeps only the hidden states at the label positions, for the head to read."""
        if self._selected is not None:
            output["last_hidden_state"] = output[0].flatten(0, 1)[self._selected, None]

    def _select_early(
        self, module: nn.Module, inputs: object, output: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...] | None:
        """Selects the label positions after the last attention, where tokens stop interacting."""
        # Activation checkpointing replaces a layer's `forward`, and would run this hook twice.
        is_recomputed = "forward" in vars(self.network.base_model.encoder.layer[-1])
        if self._selected is None or is_recomputed:
            return None
        selected, self._selected = self._selected, None
        return output[0].flatten(0, 1)[selected, None], *output[1:]

    @torch.no_grad()
    def test_packing(self, probe: Packed, max_length: int) -> None:
        """Turns packing on if it gives the padded logits on `probe`, and no sequence leaks."""
        self.offset = None
        if not probing.mixes_tokens_by_attention_only(self.network, max_length):
            return
        self.eval()
        probe = probe | {"input_ids": probe["input_ids"] % self.text_config.vocab_size}
        if not self.causal or probing.head_gives_final_logits(self.network):
            self._try_offsets(probe, [0, self.text_config.pad_token_id + 1])
        self.train()
        if self.offset is not None and not self.pretrained:
            self._probe = probe
            self.register_load_state_dict_post_hook(PackedModel._test_loaded_weights)

    def _try_offsets(self, probe: Packed, offsets: list[int]) -> None:
        """Sets `offset` to the first one at which packed rows give the padded logits, or None."""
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
        """Repeats the comparison after loading, as a reopened run was tested on random weights."""
        weight = next(self.parameters())
        if self.offset is None or not weight.is_cpu or weight.dtype != torch.float32:
            return
        training, offset = self.training, self.offset
        packed = self.eval().logits(self._probe)
        self.offset = None
        if _are_close(packed, self.logits(self._probe)):
            self.offset = offset
        self.train(training)


def enable_packing(model: Any, stats: Stats, first_token_only: bool = False) -> nn.Module:
    """Readies a PackedModel for the data, and returns it. Any other model is left as it is.

    The embeddings grow to the tokenizer's size, and packing is turned on if the model passes its
    test. Set `first_token_only` for a model that gives one answer for each sequence.
    """
    if not isinstance(model, PackedModel):
        return model
    longest = min(stats["max_length"], 32 if model.causal else 160)
    generator = np.random.default_rng(0)
    sizes = [longest, max(1, longest // 2), min(3, longest), 1]
    probe = pack(input_ids=[generator.integers(5, 20, size) for size in sizes])
    positions = [np.array([0] if first_token_only else [0, size - 1]) for size in sizes]
    probe["label_positions"] = packed_positions(probe, positions)
    grow_embeddings(model.network, stats)
    model.test_packing(probe, stats["max_length"])
    return model


def _are_close(logits: Tensor, expected: Tensor) -> bool:
    """Compares logits relative to their spread across rows, as a new head's are all small."""
    return bool((logits - expected).abs().max() < 2e-3 * expected.std(0).max())


def _tokens(batch: Packed) -> dict[str, Tensor]:
    return {name: batch[name] for name in ("input_ids", "token_type_ids") if name in batch}
