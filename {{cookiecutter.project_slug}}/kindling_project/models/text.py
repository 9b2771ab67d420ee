"""transformers encoders with their stock heads.

Each takes a packed batch, and gives a row of logits for each of its `label_positions`. The stock
model is `self.network`. `options` are arguments of its config, such as hidden_dropout_prob.
"""

from pathlib import Path

from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from ..engine import text


class TextClassifier(text.PackedModel):
    def __init__(
        self, name: Path, outputs: int, pretrained: bool = True, **options: object
    ) -> None:
        super().__init__(AutoModelForSequenceClassification, name, pretrained, options, outputs)


class WordClassifier(text.PackedModel):
    def __init__(
        self, name: Path, outputs: int, pretrained: bool = True, **options: object
    ) -> None:
        super().__init__(AutoModelForTokenClassification, name, pretrained, options, outputs)


class MaskFiller(text.PackedModel):
    def __init__(self, name: Path, pretrained: bool = True, **options: object) -> None:
        super().__init__(AutoModelForMaskedLM, name, pretrained, options)


class TextEmbedder(text.PackedModel):
    """It has no head, so it gives the last hidden state of each label position."""

    output = "last_hidden_state"

    def __init__(self, name: Path, pretrained: bool = True, **options: object) -> None:
        super().__init__(AutoModel, name, pretrained, options)
        self.learning_rate /= 2  # This is `optimizer.lr=auto`. An embedder forgets more easily.
