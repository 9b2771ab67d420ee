"""Runs a transformers model on packed rows, wherever that gives exactly its usual result."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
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
from . import probing, varlen
from .packing import bucket_step, pack, packed_positions, round_up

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
    #: Which of the network's outputs this model gives.
    output: ClassVar[str] = "logits"
    #: On a GPU, this method is replayed as a CUDA graph, since its inputs have few shapes.
    graphed_method = "run_line"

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
        #: The same for a line, which takes the place of the rows where varlen.py is usable.
        self.line_offset: int | None = None
        #: For a causal model, how its logits follow from its head's output, if that is known.
        self.final_logits: probing.FinalLogits | None = None
        self._probe: Packed = {}
        self._max_length = 0

    @property
    def text_config(self) -> PreTrainedConfig:
        """The language model's part of the config, for models that also read images or sound."""
        return self.network.config.get_text_config()

    def forward(self, batch: Packed) -> Tensor:
        return self.logits(batch)

    def logits(self, batch: Packed) -> Tensor:
        if self._uses_line(batch):
            return self._line_logits(batch)
        return self._padded_logits(batch) if self.offset is None else self._packed_logits(batch)

    def _uses_line(self, batch: Packed) -> bool:
        if self.line_offset is None or "line" not in batch:
            return False
        return varlen.is_usable(batch["line"], self.network.dtype)

    def _line_logits(self, batch: Packed, **options: object) -> Tensor:
        selected, inputs = varlen.line_positions(batch), self._line_inputs(batch)
        count = len(selected)
        if count != len(batch["starts"]):  # The number of labels varies, so it gets few sizes too.
            size = round_up(count, max(bucket_step(count), len(batch["line"]) // 8))
            selected = nn.functional.pad(selected, (0, size - count))
        return self.run_line(selected=selected, **inputs, **options)[:count]

    def _line_inputs(self, batch: Packed) -> dict[str, Any]:
        inputs = varlen.line_inputs(batch, self._max_length)
        inputs["position_ids"] += self.line_offset
        # transformers builds no mask of its own if it is given one with four dimensions.
        return inputs | {"attention_mask": batch["line"].new_ones(1, 1, 1, 1, dtype=torch.bool)}

    def run_line(self, selected: Tensor, **inputs: object) -> Tensor:
        return self._selected_logits(selected, inputs)

    def _padded_logits(self, batch: Packed) -> Tensor:
        outputs = self.network(**self._padded_inputs(batch))
        return self._at_label_positions(outputs[self.output], batch)

    def _packed_logits(self, batch: Packed) -> Tensor:
        return self._selected_logits(batch["label_positions"], self._packed_inputs(batch))

    def _selected_logits(self, selected: Tensor, inputs: dict[str, Any]) -> Tensor:
        self._selected = selected
        try:
            return self.network(**inputs)[self.output].flatten(1)
        finally:
            self._selected = None

    def _packed_inputs(self, batch: Packed) -> dict[str, Tensor]:
        assert self.offset is not None
        segments = batch["segments"]
        is_eager_cpu = segments.is_cpu and not torch.compiler.is_compiling()
        has_own_rows = len(segments) == len(batch["starts"]) and batch["real"].shape[1] > 256
        if self.causal and not self.offset and has_own_rows and is_eager_cpu:
            return _tokens(batch)  # Without a mask, causal attention does half the work.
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
            output["last_hidden_state"] = _tokens_at(output[0], self._selected)

    def _select_early(
        self, module: nn.Module, inputs: object, output: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...] | None:
        """Selects the label positions after the last attention, where tokens stop interacting."""
        # Activation checkpointing replaces a layer's `forward`, and would run this hook twice.
        is_recomputed = "forward" in vars(self.network.base_model.encoder.layer[-1])
        if self._selected is None or is_recomputed:
            return None
        selected, self._selected = self._selected, None
        return _tokens_at(output[0], selected), *output[1:]

    @torch.no_grad()
    def test_packing(self, probe: Packed, max_length: int) -> None:
        """Turns packing on if it gives the padded logits on `probe`, and no sequence leaks."""
        self.offset = self.line_offset = None
        self._max_length = max_length
        self._probe = {}
        self.eval()
        self.final_logits = probing.final_logits(self.network) if self.causal else None
        is_packable = probing.mixes_tokens_by_attention_only(self.network, max_length)
        if is_packable and (not self.causal or self.final_logits == probing.FinalLogits()):
            self._probe = probe | {"input_ids": probe["input_ids"] % self.text_config.vocab_size}
        if self._probe and not probing.has_short_window(self.network, max_length):
            attention = self.network.config._attn_implementation
            is_for_cpu = attention == "sdpa" and not torch.accelerator.is_available()
            self._find_offset("offset", self._packed_logits, "short" if is_for_cpu else attention)
        self.train()
        if not self.pretrained:
            self.register_load_state_dict_post_hook(PackedModel._test_loaded_weights)

    @torch.no_grad()
    def test_varlen(self) -> None:
        """Turns variable-length attention on, if the model passes the same tests in a line."""
        if not self._probe or self.network.config._attn_implementation not in ("sdpa", "short"):
            return
        windows: list[int] = []
        logits_of = partial(self._line_logits, seen_windows=windows)
        self.eval()._find_offset("line_offset", logits_of, "varlen")
        if probing.has_short_window(self.network, self._max_length) and not windows:
            self.line_offset = None  # Only a mask would give this model its window.
        self.train()

    def prepare_for_gpu(self, device: torch.device) -> None:
        """The engine calls this, unless `gpu.varlen_attention` is false."""
        if varlen.kernel_works(device):
            self.test_varlen()

    def _find_offset(self, name: str, logits_of: Callable[[Packed], Tensor], kernel: str) -> None:
        """Sets the attribute `name` to an offset that gives the padded logits, or to None."""
        network, probe = self.network, self._probe
        expected = self._padded_logits(probe)
        usual_kernel = network.config._attn_implementation
        network.set_attn_implementation(kernel)
        for offset in (0, self.text_config.pad_token_id + 1):
            setattr(self, name, offset)
            with suppress(*REFUSALS):
                agrees = are_close(logits_of(probe), expected)
                in_line = name == "line_offset"
                if agrees and probing.keeps_sequences_apart(network, logits_of, probe, in_line):
                    return
        setattr(self, name, None)
        network.set_attn_implementation(usual_kernel)

    @torch.no_grad()
    def _test_loaded_weights(self, missing_keys: object) -> None:
        """Repeats the comparison after loading, as a reopened run was tested on random weights."""
        weight, probe = next(self.parameters()), self._probe
        is_packed = self.offset is not None or self.line_offset is not None
        if not is_packed or not weight.is_cpu or weight.dtype != torch.float32:
            return
        training = self.training
        expected = self.eval()._padded_logits(probe)
        if self.offset is not None and not are_close(self._packed_logits(probe), expected):
            self.offset = None
        if self.line_offset is not None and not are_close(self._line_logits(probe), expected):
            self.line_offset = None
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


def are_close(logits: Tensor, expected: Tensor) -> bool:
    """Compares logits relative to their spread across rows, as a new head's are all small."""
    return bool((logits - expected).abs().max() < 2e-3 * expected.std(0).max())


def _tokens_at(states: Tensor, selected: Tensor) -> Tensor:
    """Takes [rows, width, size], and returns [selected, 1, size]."""
    return states.flatten(0, 1).index_select(0, selected)[:, None]


def _tokens(batch: Packed) -> dict[str, Tensor]:
    return {name: batch[name] for name in ("input_ids", "token_type_ids") if name in batch}
