"""Maps an image with a text, such as a question, to a class, several labels or a number."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from ..engine import Columns, Rows, Stats, text, vision
from .augmentation import Cropping
from .supervised import Supervised


class ImageTextPreprocessor(vision.SharedImages, Cropping):
    roles = ("image", "text", "label")
    has_target = True  # The engine encodes the label, and adds it to each batch as "label".
    collate_settings = ("crop_area", "stretch", "flip", "transforms")

    def __init__(self, name: Path, image_name: Path, max_length: int, **cropping: Any) -> None:
        super().__init__(image_name, **cropping)
        self.folder = name
        self.words = text.Tokenizing(name, max_length)

    def survey(self, rows: pa.Table) -> Stats:
        return super().survey(rows) | self.words.survey(rows)

    def encode(self, rows: pa.Table) -> Columns:
        columns = super().encode(rows)
        texts = self.words.texts(rows["text"])
        encoded = self.words.tokenizer(texts, truncation=True, max_length=self.words.max_length)
        tokens = encoded["input_ids"]
        pairs = zip(columns["reason"], tokens, strict=True)
        return columns | {
            "input_ids": text.list_column([ids or [0] for ids in tokens]),
            "truncated": self.words.were_truncated(encoded),
            "reason": [reason or (None if ids else "no tokens") for reason, ids in pairs],
        }

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        return self.words.show(source, rows)

    def collate(self, rows: Rows) -> Columns:
        packed = text.pack(input_ids=rows.lists("input_ids"))
        return super().collate(rows) | packed | {"label_positions": packed["starts"]}

    def save(self, folder: Path) -> None:
        self.words.save(folder)

    def describe(self, train: Rows) -> tuple[dict[str, object], list[str]]:
        image_facts, _ = super().describe(train)
        text_facts, warnings = self.words.describe(train)
        return image_facts | text_facts, warnings


class ImageText(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        self.normalise = vision.Normalise(self.stats["input"]["mean"], self.stats["input"]["std"])
        network = model(outputs=self.target.width)
        text.enable_packing(getattr(network, "text", None), self.stats, first_token_only=True)
        return network

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(batch, self.normalise(batch["image"]))

    def example(
        self, preprocessor: ImageTextPreprocessor, rows: int, length: int
    ) -> dict[str, Tensor]:
        size = self.stats["input"]["size"]
        images = torch.randn(rows, 3, size, size)
        return preprocessor.words.example(rows, length) | {"pixel_values": images}

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The exported model takes padded texts, as a tokenizer gives them."""
        encoder = self.model.text.network
        words = encoder(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        return {"logits": self.model.fuse(words, self.model.image(inputs["pixel_values"]))}
