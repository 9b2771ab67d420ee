"""Language models that generate text. Each gives a loss for every label of a batch.

The stock transformers model is `self.network`. `options` are arguments of its config, and the
settings for LoRA.
"""

from pathlib import Path

from torch import Tensor
from torch.nn import functional

from ..engine import text


class CausalLanguageModel(text.PackedCausalModel):
    def __init__(self, name: Path, pretrained: bool = True, **options: object) -> None:
        super().__init__(name, pretrained, options)

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="none")


class Translator(text.PackedTranslator):
    def __init__(self, name: Path, pretrained: bool = True, **options: object) -> None:
        super().__init__(name, pretrained, options)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        labels = batch["labels"].flatten()[batch["label_positions"]]
        return functional.cross_entropy(self.logits(batch).float(), labels, reduction="none")
