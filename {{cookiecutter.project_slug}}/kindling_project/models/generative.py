"""Language models that generate text. Each gives a loss for every label of a batch.

The stock transformers model is `self.network`. `options` are arguments of its config.
"""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional

from ..engine import text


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


class Translator(text.PackedTranslator):
    def __init__(
        self, name: Path, pretrained: bool = True, lora_rank: int = 0, **options: object
    ) -> None:
        super().__init__(name, pretrained, options)
        if lora_rank:
            add_lora(self.network, lora_rank)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        labels = batch["labels"].flatten()[batch["label_positions"]]
        return functional.cross_entropy(self.logits(batch).float(), labels, reduction="none")
