"""What language models that generate text share: decoding, and a loss that needs little memory."""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ..hub.loading import Options
from . import experts, varlen
from .packed_model import Packed, PackedModel
from .probing import FinalLogits
from .sampling import Sampling
from .tokenizing import load_tokenizer

#: The most logits that a CPU holds at once. Beyond that, each chunk's logits are computed again
#: for the gradient. A GPU needs larger chunks to stay busy, so there they follow its memory.
CHUNK_LOGITS = 1 << 23
GPU_BYTES_PER_LOGIT = 256


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A larger exponent would overflow.


class TextGenerator:
    """Gives a model `generate`. The model needs the attributes `network` and `folder`."""

    network: PreTrainedModel
    folder: Path

    def set_up_generation(self) -> None:
        """Keeps only the special tokens of the model's generation config.

        Its other settings, such as those for sampling, suit the task that it had before.
        """
        self.tokenizer = load_tokenizer(self.folder)
        stored = self.network.generation_config
        if (self.folder / "generation_config.json").exists():
            stored = GenerationConfig.from_pretrained(self.folder)
        end = self.tokenizer.eos_token_id
        stored_ends = stored.eos_token_id
        if not isinstance(stored_ends, list):
            stored_ends = [stored_ends]
        ends = {end, *stored_ends} - {None}
        kept = {key: value for key, value in stored.to_dict().items() if key.endswith("_token_id")}
        kept["bad_words_ids"] = stored.bad_words_ids  # Marian must never give its padding token.
        kept |= {"eos_token_id": sorted(ends), "pad_token_id": end}
        self.network.generation_config = GenerationConfig(**kept)

    def generate(
        self, batch: dict[str, Tensor], sampling: Sampling | None = None, **options: object
    ) -> list[str]:
        """Returns a new text for each row. `options` go to transformers' `generate`.

        Sampling needs a number for each row in the batch's `seeds`.
        """
        if sampling and sampling.temperature:
            options["logits_processor"] = sampling.processors(batch["seeds"].tolist())
        if not hasattr(self, "tokenizer"):
            self.set_up_generation()
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        tokens = self.network.generate(**inputs, **options)
        start = 0 if self.network.config.is_encoder_decoder else batch["input_ids"].shape[1]
        return self.tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)


class PackedCausalModel(PackedModel, TextGenerator):
    """Takes a packed batch, and gives a loss for each of its `labels`.

    Logits are computed only at the `label_positions`, a chunk at a time. A subclass computes the
    losses of a chunk in `token_losses`.
    """

    causal = True
    #: These are compiled too, whenever the network's blocks are.
    compiled_methods = ("_head_losses",)

    def __init__(self, name: Path, pretrained: bool, options: Options) -> None:
        super().__init__(AutoModelForCausalLM, name, pretrained, experts.balancing_options(options))
        self.balances_experts = experts.wants_balancing(self.network)

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Packed) -> Tensor:
        if self._uses_line(batch):
            return self._chunked_losses(self._line_states(batch), batch["labels"])
        if self.offset is None and self.final_logits:
            output = self.network.base_model(**self._padded_inputs(batch), use_cache=False)
            states = self._at_label_positions(output[0], batch)
            losses = self._chunked_losses(states, batch["labels"])
        elif self.offset is None:
            output = self.network(**self._padded_inputs(batch), use_cache=False)
            logits = self._at_label_positions(output.logits, batch)
            losses = self.token_losses(logits.float(), batch["labels"])
        else:
            output = self._body(batch)
            states = output[0].flatten(0, 1)[batch["label_positions"]]
            losses = self._chunked_losses(states, batch["labels"])
        if self.training and self.balances_experts:
            return losses + self._balancing_losses(output, batch)
        return losses

    def _packed_logits(self, batch: Packed) -> Tensor:
        """Computes logits as the loss does, so a model that rescales them fails `test_packing`."""
        states = self._body(batch)[0].flatten(0, 1)[batch["label_positions"]]
        return self.network.get_output_embeddings()(states)

    def _line_logits(self, batch: Packed, **options: object) -> Tensor:
        return self.network.get_output_embeddings()(self._line_states(batch, **options))

    def _line_states(self, batch: Packed, **options: object) -> Tensor:
        states = self.run_line(**self._line_inputs(batch), **options)
        return states.index_select(0, varlen.line_positions(batch))

    def run_line(self, **inputs: object) -> Tensor:  # type: ignore[override]
        return self.network.base_model(**inputs, use_cache=False)[0][0]

    def test_varlen(self) -> None:
        if not self.balances_experts:  # That loss reads the routers' logits by packed row.
            super().test_varlen()

    def _body(self, batch: Packed) -> ModelOutput:
        return self.network.base_model(**self._packed_inputs(batch), use_cache=False)

    def _chunked_losses(self, states: Tensor, labels: Tensor) -> Tensor:
        max_logits = CHUNK_LOGITS
        if labels.is_cuda:
            memory = torch.cuda.get_device_properties(labels.device).total_memory
            max_logits = memory // GPU_BYTES_PER_LOGIT
        size = max(1, max_logits // self.text_config.vocab_size)
        if len(labels) <= size:
            return self._head_losses(states, labels)
        count = math.ceil(len(labels) / size)
        chunks = zip(states.tensor_split(count), labels.tensor_split(count), strict=True)
        head = self.network.get_output_embeddings()
        if states.requires_grad and not any(p.requires_grad for p in head.parameters()):
            return torch.cat([self._with_gradient_ahead(*chunk) for chunk in chunks])
        losses = [checkpoint(self._head_losses, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat(losses)

    def _head_losses(self, states: Tensor, labels: Tensor) -> Tensor:
        logits = self.network.get_output_embeddings()(states).float()
        return self.token_losses((self.final_logits or FinalLogits())(logits), labels)

    def _with_gradient_ahead(self, states: Tensor, labels: Tensor) -> Tensor:
        """With a frozen head, each loss depends on one state, so its gradient can be kept instead.

        That spares computing the logits a second time.
        """
        detached = states.detach().requires_grad_()
        losses = self._head_losses(detached, labels)
        [gradient] = torch.autograd.grad(losses.sum(), detached)
        return losses.detach() + ((states - states.detach()) * gradient).sum(1)

    def _balancing_losses(self, output: ModelOutput, batch: Packed) -> Tensor:
        """Gives each label the load-balancing loss of its sequence."""
        sequences = batch["segments"]
        if self.offset is None:
            numbers = torch.arange(len(batch["real"]), device=sequences.device)
            sequences = numbers[:, None].where(batch["real"], -1)
        losses = experts.balancing_losses(self.network, output.router_logits, sequences)
        return losses[batch["segments"].flatten()[batch["label_positions"]]]
