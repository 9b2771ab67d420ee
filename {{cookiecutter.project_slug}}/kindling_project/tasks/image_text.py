"""An image with a text, such as a question or a caption, to classes, several labels or a number."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from ..engine.preparation.duplicates import join
from ..engine.preprocessing.encoding import file_identity, hash_cells
from ..engine.preprocessing.preprocessor import Stats
from ..engine.preprocessing.rows import Rows
from ..engine.text import tokenizing
from ..engine.text.packing import try_packing
from ..engine.vision.crops import Cropping
from ..models.image import Normalise
from .supervised import Supervised


class ImageTextPreprocessor(Cropping):
    """An image's pixels are kept with its first row, and the others say how far `back` that is."""

    roles, shared_role, has_target = ("image", "text", "label"), "image", True
    collate_settings = ("crop_area", "stretch", "flip", "transforms")

    def __init__(self, name: Path, image_name: Path, max_length: int, **cropping: Any) -> None:
        super().__init__(image_name, **cropping)
        self.folder, self.texts = name, tokenizing.WholeTexts(name, max_length)

    def cache_key(self) -> object:
        return super().cache_key(), self.texts.max_length

    def survey(self, rows: pa.Table) -> Stats:
        # As many rows as there are images, since that decides the form of the cache.
        return super().survey(rows[: len(_first_rows(rows)[0])]) | self.texts.survey(rows)

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        firsts, which = _first_rows(rows)
        pictures = super().encode(rows.take(firsts))
        texts = self.texts.encode(rows)
        back = np.arange(len(rows)) - firsts[which]
        shared = pictures["key"][which]
        reasons = [
            pictures["reason"][n] or own for n, own in zip(which, texts["reason"], strict=True)
        ]
        return texts | {
            "pixels": pictures["pixels"].take(pa.array(which, mask=back != 0)),
            "back": back,
            "height": pictures["height"][which],
            "perceptual_hash": pictures["perceptual_hash"][which],
            "shared": shared,
            "key": shared ^ hash_cells(rows, ["text"]),
            "reason": reasons,
        }

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        near, warnings = super().ties(rows)
        return {"an image": join([rows.array("shared"), near["copies"]])}, warnings

    def collate(self, rows: Rows) -> dict[str, Any]:
        firsts = rows.index - rows.array("back")
        holders = Rows(rows.examples, firsts, rows.training, rows.seed, rows.place)
        return super().collate(holders) | self.texts.collate(rows)

    def save(self, folder: Path) -> None:
        self.texts.save(folder)

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        facts, warnings = self.texts.describe(train)
        cached = int((train.examples.column("back").to_numpy() == 0).sum())
        return super().describe(train)[0] | facts | {"cached_images": cached}, warnings


def _first_rows(rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each distinct image, and for each row which of those it has."""
    names = np.array([file_identity(file.as_py()) or "" for file in rows["image"]], object)
    return np.unique(names, return_index=True, return_inverse=True)[1:]


class ImageText(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        self.normalise = Normalise(self.stats["input"]["mean"], self.stats["input"]["std"])
        network = model(outputs=self.target.width)
        try_packing(getattr(network, "text", None), self.stats, first_only=True)
        return network

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(batch, self.normalise(batch["image"]))

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        images = torch.randn(rows, 3, *[self.stats["input"]["size"]] * 2)
        return preprocessor.texts.example(rows, length) | {"pixel_values": images}

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        model: Any = self.model
        words = model.text.network(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        return {"logits": model.fuse(words.logits, model.image(inputs["pixel_values"]))}
