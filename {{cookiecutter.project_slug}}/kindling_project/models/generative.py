"""Language models that write. They give a loss for each label, and compute no other logits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from ..engine.hub.cpu import quicken_dropout
from ..engine.hub.loading import load_transformer
from ..engine.text import experts
from .text import PackedModel

#: The most logits that are held at once. Past it, each chunk's are computed again for the gradient.
#: A GPU needs larger chunks to stay busy.
CHUNK_LOGITS = {"cpu": 1 << 23, "gpu": 1 << 26}


def add_lora(network: nn.Module, rank: int) -> None:
    """In place, and freezing all else."""
    import peft  # seconds of imports that full fine-tuning does without

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    peft.inject_adapter_in_model(config, network)


class TextGenerator:
    """Greedy generation, or beam search, as text. It needs `network` and `folder`."""

    network: Any
    folder: Path

    def set_up_generation(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        own = self.network.generation_config
        if (self.folder / "generation_config.json").exists():
            own = GenerationConfig.from_pretrained(self.folder)
        known, end = own.eos_token_id, self.tokenizer.eos_token_id
        ends = {end, *(known if isinstance(known, list) else [known])} - {None}
        # Only its special tokens: a model's own settings for sampling suit its earlier task.
        special = {key: value for key, value in own.to_dict().items() if key.endswith("_token_id")}
        special["bad_words_ids"] = own.bad_words_ids  # Marian must never write its padding token
        special |= {"eos_token_id": sorted(ends), "pad_token_id": end}
        self.network.generation_config = GenerationConfig(**special)

    def generate(self, batch: dict[str, Tensor], **options: Any) -> list[str]:
        if not hasattr(self, "tokenizer"):
            self.set_up_generation()
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        tokens = self.network.generate(**inputs, **options)
        start = 0 if self.network.config.is_encoder_decoder else batch["input_ids"].shape[1]
        return self.tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)


class CausalLanguageModel(PackedModel, TextGenerator):
    """A packed batch to the losses of predicting `labels` from the slots in `label_positions`."""

    auto_class, causal = "AutoModelForCausalLM", True

    def __init__(
        self, name: Path, pretrained: bool = True, lora_rank: int = 0, **options: Any
    ) -> None:
        super().__init__(name, None, pretrained, **experts.balancing_options(options))
        self.balances_experts = experts.wants_balancing(self.network)
        if lora_rank:
            add_lora(self.network, lora_rank)
            self.learning_rate = 3e-4

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        if self.offset is None:
            output = self.network(**self._padded(batch), use_cache=False)
            logits = self._at_label_positions(output.logits, batch).float()
            losses = cross_entropy(logits, batch["labels"], reduction="none")
        else:
            output = self._body(batch)
            losses = self._chunked_losses(
                output[0].flatten(0, 1)[batch["label_positions"]], batch["labels"]
            )
        if not (self.training and self.balances_experts):
            return losses
        sequences = batch["segments"]
        if self.offset is None:
            numbers = torch.arange(len(batch["real"]), device=sequences.device)
            sequences = numbers[:, None].where(batch["real"], -1)
        balancing = experts.balancing_losses(self.network, output.router_logits, sequences)
        return losses + balancing[batch["segments"].flatten()[batch["label_positions"]]]

    def _chunked_losses(self, states: Tensor, labels: Tensor) -> Tensor:
        most = CHUNK_LOGITS["cpu" if labels.is_cpu else "gpu"]
        size = max(1, most // self.text_config.vocab_size)
        if len(labels) <= size:
            return self._losses(states, labels)
        chunks = zip(states.split(size), labels.split(size), strict=True)
        losses = [checkpoint(self._losses, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat(losses)

    def logits(self, batch: dict[str, Tensor]) -> Tensor:
        """The same path as the loss's, so a model that rescales its logits fails the probe."""
        if self.offset is None:
            return super().logits(batch)
        states = self._body(batch)[0].flatten(0, 1)[batch["label_positions"]]
        return self.network.get_output_embeddings()(states)

    def _body(self, batch: dict[str, Tensor]) -> Any:
        return self.network.base_model(**self.packed(batch), use_cache=False)

    def _losses(self, states: Tensor, labels: Tensor) -> Tensor:
        logits = self.network.get_output_embeddings()(states)
        return cross_entropy(logits.float(), labels, reduction="none")


class Translator(nn.Module, TextGenerator):
    """Padded inputs and `labels` (-100 for none) to the losses at the slots in `label_positions`."""

    def __init__(
        self, name: Path, pretrained: bool = True, lora_rank: int = 0, **options: Any
    ) -> None:
        super().__init__()
        self.network, _ = load_transformer(AutoModelForSeq2SeqLM, name, pretrained, options)
        quicken_dropout(self.network)
        self.folder = name
        if lora_rank:
            add_lora(self.network, lora_rank)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        def pick(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1)[batch["label_positions"]]

        labels = batch["labels"]
        with self.network.get_output_embeddings().register_forward_pre_hook(pick):
            logits = self.network(
                input_ids=batch["input_ids"],
                attention_mask=batch["attention_mask"],
                decoder_input_ids=self._shifted(labels),
                use_cache=False,
            ).logits
        return cross_entropy(
            logits.float(), labels.flatten()[batch["label_positions"]], reduction="none"
        )

    def _shifted(self, labels: Tensor) -> Tensor:
        if hasattr(self.network, "prepare_decoder_input_ids_from_labels"):
            return self.network.prepare_decoder_input_ids_from_labels(labels=labels)
        start, config = self.network.config.decoder_start_token_id, self.network.config
        shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=start)
        return shifted.masked_fill(shifted < 0, config.pad_token_id)
