"""Language models that generate text. Each gives a loss for every label of a batch.

The stock transformers model is `self.network`. `options` are arguments of its config.
"""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM

from ..engine import hub, text


def add_lora(network: nn.Module, rank: int) -> None:
    """Adds LoRA adapters in place, and freezes all other weights."""
    import peft  # Its import takes seconds, which full fine-tuning need not wait for.

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    peft.inject_adapter_in_model(config, network)


class CausalLanguageModel(text.PackedCausalModel):
    def __init__(
        self, name: Path, pretrained: bool = True, lora_rank: int = 0, **options: object
    ) -> None:
        super().__init__(name, pretrained, options)
        if lora_rank:
            add_lora(self.network, lora_rank)
            self.learning_rate = 3e-4

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="none")


class Translator(nn.Module, text.TextGenerator):
    """An encoder-decoder model. Its batches are padded, and `labels` is -100 at the padding."""

    def __init__(
        self, name: Path, pretrained: bool = True, lora_rank: int = 0, **options: object
    ) -> None:
        super().__init__()
        self.folder = name
        self.network = hub.load_transformer(
            AutoModelForSeq2SeqLM, name, pretrained, options
        ).network
        hub.speed_up_dropout(self.network)
        if lora_rank:
            add_lora(self.network, lora_rank)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        labels, positions = batch["labels"], batch["label_positions"]

        def without_padding(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1)[positions]

        # The hook spares the output layer from computing logits for the padding.
        with self.network.get_output_embeddings().register_forward_pre_hook(without_padding):
            logits = self.network(
                input_ids=batch["input_ids"],
                attention_mask=batch["attention_mask"],
                decoder_input_ids=self._shift_right(labels),
                use_cache=False,
            ).logits
        targets = labels.flatten()[positions]
        return functional.cross_entropy(logits.float(), targets, reduction="none")

    def _shift_right(self, labels: Tensor) -> Tensor:
        if hasattr(self.network, "prepare_decoder_input_ids_from_labels"):
            return self.network.prepare_decoder_input_ids_from_labels(labels=labels)
        config = self.network.config
        shifted = functional.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
        return shifted.masked_fill(shifted < 0, config.pad_token_id)
