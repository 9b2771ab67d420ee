"""A text, or a pair of texts, to classes, several labels or a number."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..engine.sources.folders import find_class_folders
from ..engine.text import tokenizing
from ..engine.text.packing import try_packing
from .supervised import Supervised


class TextPreprocessor(tokenizing.WholeTexts):
    roles = ("text", "label")
    optional_roles = ("text_pair",)
    has_target = True
    layouts = (find_class_folders,)


class TextClassification(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return try_packing(model(outputs=self.target.width), self.stats, first_only=True)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(batch)

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length, pairs="text_pair" in self.stats["inputs"])
