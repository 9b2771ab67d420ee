"""Images with boxes, fitted whole onto a canvas of one size.

The canvas is the smallest that holds every training image. As it never depends on the batch, a
row's result is the same beside any other rows.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import torch

from ..errors import UserError, check_choice, listing
from ..preprocessing.preprocessor import Stats
from ..preprocessing.rows import Rows, list_column
from ..preprocessing.targets import Target
from ..vision import images
from ..vision.image_input import has_processor, input_settings, load_processor
from ..vision.pictured import Pictured, picture
from . import boxes

GREY = (114, 114, 114)
#: A box with less of its area left on the canvas is not trained on.
LEAST_VISIBLE = 0.3


class Letterboxing(Pictured):
    """The arguments are explained in configs/experiment/object_detection.yaml."""

    encode_batch_size = 32

    def __init__(
        self,
        name: Path,
        size: int,
        decoded_cache_gb: float = 16,
        frame: str = "auto",
        merge_labels: bool = True,
        zoom: float = 0.0,
        flip: float = 0.0,
    ) -> None:
        check_choice("preprocessor.frame", frame, ("auto", "upright", "stored"))
        if not (size >= 32 and zoom >= 0 and 0 <= flip <= 1):
            raise UserError("preprocessor: size is 32 or more, zoom 0 or more, and flip 0 to 1.")
        self.folder, self.size, self.decoded_cache_gb = name, size, decoded_cache_gb
        self.frame, self.zoom, self.flip = frame, zoom, flip
        self.classes = Target("classes", merge=merge_labels)

    def cache_key(self) -> object:
        return self.size, self.decoded_cache_gb, self.frame

    def survey(self, rows: pa.Table) -> Stats:
        spellings, ids = defaultdict[str, Counter[str]](Counter), defaultdict(set)
        for cell in rows["objects"]:
            with suppress(ValueError):
                objects = boxes.parse(cell.as_py())
                names = objects["category"]
                for name in names:
                    spellings[self.classes.identity(name)][name] += 1
                for name, id_ in zip(names, objects.get("category_id", ()), strict=False):
                    ids[self.classes.identity(name)].add(id_)
        if not spellings:
            raise UserError("No image has a box. Check data.path.")
        keys = sorted(spellings)
        given = [next(iter(ids[key])) for key in keys if len(ids[key]) == 1]
        if len(set(given)) != len(keys):
            given = list(range(1, len(keys) + 1))
        merged = [listing(group) for group in spellings.values() if len(group) > 1]
        settings = input_settings(self.folder)
        return images.survey(rows["image"], 0.75 * self.size**2, self.decoded_cache_gb) | {
            "input": {"mean": settings["mean"], "std": settings["std"]},
            "labels": [spellings[key].most_common(1)[0][0] for key in keys],
            "category_ids": given,
            "rarity": np.argsort([spellings[key].total() for key in keys]).tolist(),
            "notes": [f"The classes {names} are read as one." for names in merged],
        }

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        def short_side(file: dict[str, Any]) -> int:
            sides = images.geometry(file)[:2]
            return max(1, round(self.size * min(sides) / max(sides)))

        files, names = rows["image"].to_pylist(), self.stats["labels"]
        columns = images.encode(files, self.stats, short_side)
        found: dict[str, list[Any]] = defaultdict(list)
        index = {self.classes.identity(name): number for number, name in enumerate(names)}
        for row, file in enumerate(files):
            width, height, turn = (1, 1, 1) if columns["reason"][row] else images.geometry(file)
            marks, faults = np.zeros((0, 6)), dict[str, int]()
            if not (self.predicting or columns["reason"][row]):
                cell = rows["objects"][row].as_py()
                try:
                    marks, faults = self._marks(cell, index, width, height, turn)
                except ValueError as error:
                    columns["reason"][row] = str(error)
            found["size"].append((width, height))
            found["marks"].append(marks.astype(np.float32).reshape(-1))
            found["faults"].append(json.dumps([rows["row"][row].as_py(), faults]) if faults else "")
            present = [n for n, kind in enumerate(self.stats["rarity"]) if kind in marks[:, 4]]
            found["stratum"].append(min(present, default=len(names)))
        if self.predicting and "coco" in rows.column_names:
            columns["coco"] = rows["coco"].fill_null("{}")
        return columns | {
            "size": np.array(found["size"]),
            "marks": list_column(found["marks"], np.float32),
            "faults": found["faults"],
            "stratum": np.array(found["stratum"]),
        }

    def _marks(
        self, cell: str, index: dict[str, int], width: int, height: int, turn: int
    ) -> tuple[np.ndarray, dict[str, int]]:
        """[boxes, 6]: the corners, the class and the crowd mark."""
        objects = boxes.parse(cell)
        classes = [index.get(self.classes.identity(name), -1) for name in objects["category"]]
        if -1 in classes:
            name = objects["category"][classes.index(-1)]
            raise ValueError(f"a class is not one of the model's: {name!r}")
        corners = boxes.upright_corners(objects, width, height, turn, self.frame)
        kept, faults = boxes.faults(corners, width, height)
        unsure = turn > 1 and (turn < 5 or not all(objects.get("size") or [0]) or width == height)
        if unsure and self.frame == "auto" and len(corners):
            faults["are taken as drawn after EXIF rotation (preprocessor.frame)"] = len(corners)
        return np.column_stack([corners, classes, objects["iscrowd"]])[kept], faults

    def fit(self, train: Rows) -> Stats:
        sizes = train.array("size")
        widest = (sizes * self.size / sizes.max(1, keepdims=True)).round().max(0)
        return {"canvas": (32 * np.ceil(widest / 32)).astype(int).tolist()}

    def collate(self, rows: Rows) -> dict[str, Any]:
        """`image` is uint8 [rows, height, width, 3]. `boxes` [rows, most, 4] are on that canvas,
        with `classes` [rows, most], where -1 fills up. `scale` is canvas pixels per original one.
        """
        cv2.setNumThreads(0)
        canvas, sizes = np.array(self.stats["canvas"]), rows.array("size")
        marks = [flat.reshape(-1, 6) for flat in rows.lists("marks")]
        batch = torch.empty((len(rows), *canvas[::-1], 3), dtype=torch.uint8)
        most = max(1, *map(len, marks))
        placed = np.tile(np.array([0, 0, 1, 1], np.float32), (len(rows), most, 1))
        classes = np.full(placed.shape[:2], -1)
        scales = np.minimum(self.size / sizes.max(1), (canvas / sizes).min(1))
        cached = zip(
            rows.lists("pixels"), rows.array("height").tolist(), rows.random(4), strict=True
        )
        for row, (stored, height, draw) in enumerate(cached):
            scale, shift = np.full(2, scales[row]), np.zeros(2)
            if rows.training:
                scale *= (1 + self.zoom) ** (2 * draw[0] - 1)
                shift = (canvas - scale * sizes[row]) * draw[1:3] * bool(self.zoom)
                if draw[3] < self.flip:
                    scale[0], shift[0] = -scale[0], shift[0] + scale[0] * sizes[row, 0]
            pixels = images.restore(stored, height, self.stats["jpeg"])
            _paint(batch[row].numpy(), pixels, scale * sizes[row] / pixels.shape[1::-1], shift)
            own = marks[row][marks[row][:, 5] == 0]
            ends = own[:, :4].reshape(-1, 2, 2).clip(0, sizes[row]) * scale + shift
            moved = np.sort(ends, axis=1).reshape(-1, 4)
            cut = moved.clip(0, np.tile(canvas, 2))
            kept = boxes.areas(cut) > LEAST_VISIBLE * boxes.areas(moved)
            placed[row, : kept.sum()], classes[row, : kept.sum()] = cut[kept], own[kept, 4]
        result = {
            "image": batch,
            "boxes": torch.from_numpy(placed),
            "classes": torch.from_numpy(classes),
        }
        if rows.training:
            return result
        ids = rows.array("coco") if "coco" in rows.examples else ["{}"] * len(rows)
        return result | {
            "scale": torch.from_numpy(scales).float(),
            "size": torch.from_numpy(sizes),
            "marks": marks,
            "coco": list(map(json.loads, ids)),
        }

    def pictures(self, batch: Any) -> Iterator[dict[str, Any]]:
        rows = zip(batch["image"].numpy(), batch["boxes"], batch["classes"], strict=True)
        for pixels, corners, classes in rows:
            truth = boxes.drawn("truth", corners, classes, self.stats["labels"])
            yield picture(pixels, 512) | {"boxes": truth}

    def save(self, folder: Path) -> None:
        if has_processor(self.folder):
            size = dict(zip(("max_width", "max_height"), self.stats["canvas"], strict=True))
            load_processor(self.folder, size=size).save_pretrained(folder)

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        """Of all splits."""
        every = Rows(train.examples, np.flatnonzero(train.examples.usable))
        marks, names = every.lists("marks"), self.stats["labels"]
        counts = np.bincount(np.concatenate(marks)[4::6].astype(int), minlength=len(names))
        faulty: dict[str, Counter[str]] = defaultdict(Counter)
        for row, faults in map(json.loads, filter(None, every.array("faults"))):
            for fault, count in faults.items():
                faulty[fault][row] += count
        facts = {
            "canvas": self.stats["canvas"],
            "boxes": dict(zip(names, counts.tolist(), strict=True)),
            "images_with_no_box": sum(not len(own) for own in marks),
            "faulty_boxes": {fault: dict(rows.most_common(100)) for fault, rows in faulty.items()},
        }
        return facts, [
            f"{r.total():,} boxes {fault}: in {listing(r, 3)}." for fault, r in faulty.items()
        ]


def _paint(canvas: np.ndarray, pixels: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> None:
    """Boxes count from a pixel's edge, and OpenCV from its centre."""
    matrix = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])
    cv2.warpAffine(pixels, matrix, canvas.shape[1::-1], canvas, borderValue=GREY)
