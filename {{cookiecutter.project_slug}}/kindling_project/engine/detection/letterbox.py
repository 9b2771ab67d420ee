"""Fits each image, whole and with its boxes, onto a canvas of one fixed size.

The canvas is the smallest that holds every training image. It never depends on the batch, so a
row's result is the same whichever rows are beside it.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from ..errors import UserError, check_choice, listing
from ..preprocessing.hooks import Description, Picture
from ..preprocessing.rows import Columns, Rows, Stats, list_column
from ..preprocessing.targets import Target
from ..sources.base import Request
from ..sources.folders import find_class_folders
from ..vision.cached_images import CachedImages, picture
from ..vision.image_input import has_processor, input_settings, load_processor
from ..vision.pixels import File, geometry
from . import boxes, canvas
from .annotations import find_annotations
from .box_formats import Objects
from .tables import BOX_FORMATS, is_from_table, standard_objects

#: A box is not trained on if less than this fraction of its area is left on the canvas.
MIN_VISIBLE = 0.3


class Letterboxing(CachedImages):
    """Reads the roles `image` and `objects`. A subclass's `collate` calls `place_on_canvas`.

    The cached column `boxes` holds six numbers for each box: its corners in the upright original's
    pixels, its class, and a flag that is 0, CROWD or DIFFICULT.
    """

    roles = ("image", "objects")
    answer_roles = ("objects",)
    layouts = (find_annotations, find_class_folders)
    encode_batch_size = 32

    def __init__(
        self,
        name: Path,
        size: int,
        decoded_cache_gb: float,
        frame: str,
        merge_labels: bool,
        box_format: str = "auto",
    ) -> None:
        super().__init__(name, decoded_cache_gb)
        check_choice("preprocessor.frame", frame, ("auto", "upright", "stored"))
        check_choice("preprocessor.box_format", box_format, ("auto", *BOX_FORMATS))
        if size < 32:
            raise UserError("preprocessor.size must be 32 or more.")
        self.size = size
        self.frame = frame
        self.box_format = box_format
        self.classes = Target("classes", merge=merge_labels)

    def adjust_request(self, request: Request) -> Request:
        """Also asks for `coco`, the ids that a COCO file of results must carry."""
        optional = request.optional | {"coco": "coco"}
        reshape = partial(standard_objects, box_format=self.box_format)
        return replace(
            request, optional=optional, metadata_roles=("coco",), reshape=reshape, joins_rows=True
        )

    def survey(self, rows: pa.Table) -> Stats:
        """Infers the classes, their COCO ids and their order from rarest to commonest."""
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        ids = defaultdict(set)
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
        category_ids = [next(iter(ids[key])) for key in keys if len(ids[key]) == 1]
        if len(set(category_ids)) != len(keys):  # The data lacks a distinct id for each class.
            category_ids = list(range(1, len(keys) + 1))
        merged = [listing(group) for group in spellings.values() if len(group) > 1]
        settings = input_settings(self.folder)
        return self.survey_images(rows["image"], 0.75 * self.size**2) | {
            "input": {"mean": settings["mean"], "std": settings["std"]},
            "labels": [spellings[key].most_common(1)[0][0] for key in keys],
            "category_ids": category_ids,
            "rarity": np.argsort([spellings[key].total() for key in keys]).tolist(),
            "notes": [f"The classes {names} are read as one." for names in merged],
        }

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        columns, _ = self._encode_images(rows)
        columns["boxes"] = list_column([[]] * len(rows), np.float32)
        if "coco" in rows.column_names:
            columns["coco"] = rows["coco"].fill_null("{}")
        return columns

    def encode(self, rows: pa.Table) -> Columns:
        columns, orientations = self._encode_images(rows)
        names = self.stats["labels"]
        index = {self.classes.identity(name): number for number, name in enumerate(names)}
        all_boxes, all_faults, strata = [], [], []
        for row, (width, height) in enumerate(columns["size"].tolist()):
            image_boxes = np.zeros((0, 6))
            faults: dict[str, int] = {}
            if not columns["reason"][row]:
                try:
                    objects = boxes.parse(rows["objects"][row].as_py())
                    if "coco" in rows.column_names:
                        boxes.flag_difficult(objects, rows["coco"][row].as_py())
                    image_boxes, faults = self._boxes(
                        objects, index, width, height, orientations[row]
                    )
                except ValueError as error:
                    columns["reason"][row] = str(error)
            all_boxes.append(image_boxes.astype(np.float32).reshape(-1))
            all_faults.append(json.dumps([rows["row"][row].as_py(), faults]) if faults else "")
            # An image is stratified by its rarest class.
            classes = image_boxes[:, 4]
            ranks = [rank for rank, kind in enumerate(self.stats["rarity"]) if kind in classes]
            strata.append(min(ranks, default=len(names)))
        return columns | {
            "boxes": list_column(all_boxes, np.float32),
            "faults": all_faults,
            "stratum": np.array(strata),
        }

    def _encode_images(self, rows: pa.Table) -> tuple[Columns, list[int]]:
        """Returns the image columns with each original's `size`, and the EXIF orientations."""

        def short_side(file: File) -> int:
            return canvas.short_side(geometry(file)[:2], self.size)

        files = rows["image"].to_pylist()
        columns = self.encode_images(files, short_side)
        pairs = zip(files, columns["reason"], strict=True)
        geometries = np.array([(1, 1, 1) if reason else geometry(file) for file, reason in pairs])
        return columns | {"size": geometries[:, :2]}, geometries[:, 2].tolist()

    def _boxes(
        self, objects: Objects, index: dict[str, int], width: int, height: int, orientation: int
    ) -> tuple[np.ndarray, dict[str, int]]:
        """Returns an image's usable boxes as [boxes, 6], and how many have each fault."""
        classes = [index.get(self.classes.identity(name), -1) for name in objects["category"]]
        if -1 in classes:
            name = objects["category"][classes.index(-1)]
            raise ValueError(f"a class is not one of the model's: {name!r}")
        corners = boxes.upright_corners(objects, width, height, orientation, self.frame)
        kept, faults = boxes.faults(corners, width, height)
        # The size in an annotation shows whether it was drawn before or after EXIF rotation, but
        # only if that rotation changes the image's shape.
        size_tells = orientation >= 5 and all(objects.get("size") or [0]) and width != height
        if orientation > 1 and not size_tells and self.frame == "auto" and len(corners):
            faults["are taken as drawn after EXIF rotation (preprocessor.frame)"] = len(corners)
        return np.column_stack([corners, classes, objects["iscrowd"]])[kept], faults

    def fit(self, train: Rows) -> Stats:
        sizes = train.array("size")
        widest = (sizes * self.size / sizes.max(1, keepdims=True)).round().max(0)
        return {"canvas": (32 * np.ceil(widest / 32)).astype(int).tolist()}

    def fitting_scales(self, rows: Rows) -> np.ndarray:
        """Returns [rows, 2]: the factors for x and y that fit each original onto the canvas."""
        scales = canvas.fitting_scales(
            rows.array("size"), np.array(self.stats["canvas"]), self.size
        )
        return scales[:, None].repeat(2, axis=1)

    def place_on_canvas(self, rows: Rows, scales: np.ndarray, shifts: np.ndarray) -> Columns:
        """Makes a batch in which each original's point (x, y) lies at (x, y) * scale + shift.

          image    uint8 [rows, height, width, 3]
          boxes    [rows, most boxes, 4], as corners on the canvas
          classes  [rows, most boxes], padded with -1

        Outside training, it also has what scoring needs: each original's `size`, its `scale`, its
        `true_boxes` and its `coco` ids.
        """
        canvas_size, sizes = np.array(self.stats["canvas"]), rows.array("size")
        true_boxes = [flat.reshape(-1, 6) for flat in rows.lists("boxes")]
        images = torch.empty((len(rows), *canvas_size[::-1], 3), dtype=torch.uint8)
        max_boxes = max(1, *map(len, true_boxes))
        placed = np.tile(np.array([0, 0, 1, 1], np.float32), (len(rows), max_boxes, 1))
        classes = np.full(placed.shape[:2], -1)
        for row, image in enumerate(self.images(rows)):
            canvas.paint(images[row].numpy(), image, scales[row] * sizes[row], shifts[row])
            targets = true_boxes[row][true_boxes[row][:, 5] != boxes.CROWD]
            points = targets[:, :4].reshape(-1, 2, 2).clip(0, sizes[row])
            points = points * scales[row] + shifts[row]
            moved = np.sort(points, axis=1).reshape(-1, 4)  # Mirroring swaps left and right.
            visible = moved.clip(0, np.tile(canvas_size, 2))
            kept = boxes.areas(visible) > MIN_VISIBLE * boxes.areas(moved)
            placed[row, : kept.sum()] = visible[kept]
            classes[row, : kept.sum()] = targets[kept, 4]
        batch = {
            "image": images,
            "boxes": torch.from_numpy(placed),
            "classes": torch.from_numpy(classes),
        }
        if rows.training:
            return batch
        ids = rows.array("coco") if "coco" in rows.examples else ["{}"] * len(rows)
        return batch | {
            "scale": torch.from_numpy(scales[:, 0]).float(),
            "size": torch.from_numpy(sizes),
            "true_boxes": true_boxes,
            "coco": list(map(json.loads, ids)),
        }

    def pictures(self, batch: Columns) -> Iterator[Picture]:
        rows = zip(batch["image"].numpy(), batch["boxes"], batch["classes"], strict=True)
        for image, corners, classes in rows:
            shown = picture(image, 512)
            shown["boxes"] = boxes.drawn_boxes("truth", corners, classes, self.stats["labels"])
            yield shown

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        names = self.stats["labels"]
        shown: list[dict[str, object]] = []
        for flat in rows.lists("boxes"):
            table = flat.reshape(-1, 6).astype(float).round(2).tolist()
            shown.append({"boxes": [[*box[:4], names[int(box[4])]] for box in table]})
        return shown

    def find_misreading(self, source: pa.Table, rows: Rows) -> str | None:
        per_image = [flat.reshape(-1, 6)[:, :4] for flat in rows.lists("boxes")]
        corners = np.concatenate(per_image)
        starts, sides = corners[:, :2], corners[:, 2:] - corners[:, :2]
        choices = f"Set preprocessor.box_format to one of {listing(BOX_FORMATS, 6)}."
        if 2 * (sides.max(1, initial=0) <= 1).sum() > len(corners):
            return f"Most boxes are under a pixel, so they are probably fractions. {choices}"
        in_table = all(is_from_table(boxes.parse(cell)) for cell in source["objects"].to_pylist())
        if self.box_format != "auto" or not in_table or len(corners) < 5:
            return None
        sizes = rows.array("size").repeat(list(map(len, per_image)), axis=0)
        overflow = (corners[:, 2:] > sizes + 1).any(1).mean()
        could_be_corners = len(corners) >= 10 and (sides > starts).all()
        if overflow > 0.2 or could_be_corners:
            return f"The boxes do not look like x, y, width and height. {choices}"
        return None

    def save(self, folder: Path) -> None:
        if has_processor(self.folder):
            size = dict(zip(("max_width", "max_height"), self.stats["canvas"], strict=True))
            load_processor(self.folder, size=size).save_pretrained(folder)

    def describe(self, train: Rows) -> Description:
        """Describes the boxes of all splits, and not only those of training."""
        every_row = Rows(train.examples, np.flatnonzero(train.examples.usable))
        all_boxes = every_row.lists("boxes")
        names = self.stats["labels"]
        counts = np.bincount(np.concatenate(all_boxes)[4::6].astype(int), minlength=len(names))
        faulty: dict[str, Counter[str]] = defaultdict(Counter)
        for row, faults in map(json.loads, filter(None, every_row.array("faults"))):
            for fault, count in faults.items():
                faulty[fault][row] += count
        facts = {
            "canvas": self.stats["canvas"],
            "boxes": dict(zip(names, counts.tolist(), strict=True)),
            "images_with_no_box": sum(len(image_boxes) == 0 for image_boxes in all_boxes),
            "faulty_boxes": {fault: dict(rows.most_common(100)) for fault, rows in faulty.items()},
        }
        warnings = [
            f"{rows.total():,} boxes {fault}: in {listing(rows, 3)}."
            for fault, rows in faulty.items()
        ]
        return facts, warnings
