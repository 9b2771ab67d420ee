"""The images under a folder, each with the boxes of its VOC, YOLO or COCO annotation."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import yaml

from ..errors import UserError, listing
from ..files import read_json, write_json
from ..fingerprints import code_state, digest, file_state
from ..settings import DataSettings
from ..sources.base import LEFT_OUT, REASON, ROW, Part, Request, split_named
from ..sources.decoding import given_names, read_text
from ..sources.files import Finder, list_files
from ..sources.records import from_records
from . import box_formats
from .matching import KINDS, Images, assign_splits

SUFFIXES = (".xml", ".txt", ".json", ".yaml", ".yml", ".names")


def find_annotations(finder: Finder, root: Path, files: list[str]) -> list[Part] | None:
    """A layout. A COCO file or YOLO's data.yaml, given alone, stands for the images around it."""
    request, settings, only = finder.request, finder.settings, None
    if len(files) == 1 and _describes_images(path := root / files[0]):
        root = path.parents[1] if path.parent.name.lower() in KINDS else path.parent
        files = list_files(root)
        only = path.relative_to(root).as_posix() if path.suffix.lower() == ".json" else None
    images = [file for file in files if file.lower().endswith(request.file_roles["image"])]
    others = [only] if only else [file for file in files if file.lower().endswith(SUFFIXES)]
    if not images:
        return None
    labelled = "objects" in request.required

    def build(folder: Path) -> None:
        scan, splits = _Scan(root, images, others, settings), defaultdict(list)
        rows = scan.rows(labelled, listed_only=bool(only))
        has_training = labelled and any(row["split"] == "train" for row in rows)
        if labelled and not has_training and rows:
            scan.notes.append(f"{root} has no training split, so its images count as one set.")
        for row in rows:
            splits[row["split"] if has_training else "train"].append(json.dumps(row) + "\n")
        for split, lines in splits.items():
            (folder / f"{split}.jsonl").write_text("".join(lines), "utf-8")
        write_json(folder / "notes.json", scan.notes)

    named = labelled and settings.label_names and given_names(settings.label_names)
    state = [str(root), digest(images), file_state(root / file for file in others), labelled]
    folder = finder.cache.entry(
        "boxes", [state, named, settings.encoding, code_state(_Scan)], build
    )
    parts = [
        Part(str(root), partial(_read, file, request), [folder.name, file.stem], file.stem, root)
        for file in sorted(folder.glob("*.jsonl"))
    ]
    if not parts and not any(file.endswith((".jsonl", ".parquet", ".csv")) for file in files):
        raise UserError(
            f"{root} has images, and no VOC, YOLO or COCO annotations of them. Give the folder "
            "that holds both."
        )
    finder.notes += read_json(folder / "notes.json")
    return parts


def _describes_images(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        return '"categories"' in read_text(path, None)
    return path.suffix.lower() in (".yaml", ".yml")


def _read(path: Path, request: Request) -> Iterator[pa.Table]:
    names = request.columns

    def record(row: dict[str, Any]) -> dict[str, Any]:
        cells = {names.get(role, role): row.get(role) for role in ("image", "objects", "coco")}
        return cells | {ROW: row["image"], REASON: row.get("reason")}

    with path.open(encoding="utf-8") as lines:
        yield from from_records(map(record, map(json.loads, lines)), request.batch_rows)


class _Scan:
    def __init__(self, root: Path, images: list[str], others: list[str], settings: DataSettings):
        self.root, self.others, self.settings = root, others, settings
        self.images = Images(root, images)
        self.notes: list[str] = []
        self.by_folder = defaultdict(list)
        for file in others:
            if not file.lower().endswith((".xml", ".json")):
                self.by_folder[PurePosixPath(file).parent].append(file)
        self.yolo_names = cache(self._yolo_names)

    def text(self, file: str) -> str:
        return read_text(self.root / file, self.settings.encoding)

    def rows(self, labelled: bool, listed_only: bool) -> list[dict[str, Any]]:
        """One for each image. Where formats describe the same image, COCO counts, then VOC."""
        rows: dict[str, dict[str, Any]] = {}
        twice = []
        for row in [*self._coco(labelled), *(self._beside() if labelled else ())]:
            if rows.setdefault(row["image"], row) is not row:
                twice.append(row["source"])
        if twice:
            self.notes.append(
                f"Not used where another file has the image: {listing(set(twice), 3)}."
            )
        if labelled and not rows:
            return []
        # VOC and YOLO tools write no file for an image with no box. COCO lists every image.
        drawn = {os.path.dirname(image) for image, row in rows.items() if "coco" not in row}
        empty = 0
        for image in (
            image for image in self.images.files if image not in rows and not listed_only
        ):
            rows[image] = {"image": image, "objects": {"bbox": [], "category": []}}
            if labelled and os.path.dirname(image) not in drawn:
                rows[image]["reason"] = f"{LEFT_OUT}: in no annotation file"
            empty += labelled and "reason" not in rows[image]
        if empty:
            self.notes.append(f"{empty:,} images have no annotation file, and count as empty.")
        lists = self.others if labelled else []
        if absent := assign_splits(rows, self.images, lists, self.settings.encoding):
            self.notes.append(f"The split lists name images that are absent: {listing(absent, 3)}.")
        return [rows[image] for image in sorted(rows)]

    def _coco(self, labelled: bool) -> Iterator[dict[str, Any]]:
        files = [file for file in self.others if file.lower().endswith(".json")]
        order = ("test", "validation", "train", None)  # an image in two is never trained on
        for file in sorted(files, key=lambda file: order.index(split_named(file))):
            if '"categories"' not in (text := self.text(file)):
                continue
            try:
                content = json.loads(text)
                found = list(box_formats.read_coco(content)) if box_formats.is_coco(content) else []
            except ValueError as error:
                raise UserError(f"{self.root / file} is not valid COCO: {error}.") from error
            for name, objects, ids in found:
                row = {"source": file, "split": split_named(file), "objects": objects}
                row["coco"] = {"image_id": ids["image_id"]} if labelled else ids
                if image := self.images.find(name, file):
                    yield row | {"image": image}
                elif labelled:
                    yield row | {"image": name, "reason": f"no such image: listed in {file}"}

    def _beside(self) -> Iterator[dict[str, Any]]:
        """The rows of VOC and YOLO, which have a file for each image."""
        named, numbered, orphans = False, None, []
        for file in sorted(self.others, key=lambda file: not file.lower().endswith(".xml")):
            if (path := PurePosixPath(file.lower())).suffix not in (".xml", ".txt"):
                continue
            if not (image := self.images.find(file, file)):
                own = path.suffix == ".xml" or path.stem.isdecimal() or "labels" in path.parts
                if own and path.stem != "classes":
                    orphans.append(file)
                continue
            row: dict[str, Any] = {"image": image, "source": file}
            try:
                if path.suffix == ".xml":
                    row["objects"] = box_formats.read_voc(self.text(file))
                    named = True
                else:
                    names, keypoints = self.yolo_names(PurePosixPath(file).parent)
                    row["objects"] = box_formats.read_yolo(self.text(file), names, keypoints)
                    numbered = numbered or (file if names is None else None)
            except ValueError as error:
                row["reason"] = f"unreadable annotation: {file}: {error}"
            if row.get("objects") or "reason" in row:
                yield row
        if numbered and named:
            raise UserError(
                f"{self.root / numbered} has class numbers, and other files have names. Put a "
                "classes.txt or data.yaml beside it, or set data.label_names."
            )
        if orphans:
            self.notes.append(f"These annotations have no image: {listing(orphans, 3)}.")

    def _yolo_names(self, folder: PurePosixPath) -> tuple[dict[int, str] | None, bool]:
        """From the nearest file that names the classes, and whether lines end in keypoints."""
        for file in (file for up in (folder, *folder.parents) for file in self.by_folder[up]):
            if file.lower().endswith((".names", "classes.txt")):
                return dict(enumerate(map(str.strip, self.text(file).strip().splitlines()))), False
            if file.lower().endswith((".yaml", ".yml")):
                try:  # as text throughout: a class may be called `no` or `007`
                    content = yaml.load(self.text(file), yaml.BaseLoader)
                except yaml.YAMLError as error:
                    raise UserError(f"{self.root / file} is not valid YAML: {error}") from error
                names = content.get("names") if isinstance(content, dict) else None
                if isinstance(names, list | dict):
                    pairs = names.items() if isinstance(names, dict) else enumerate(names)
                    return {int(index): name for index, name in pairs}, "kpt_shape" in content
        given = self.settings.label_names
        return dict(enumerate(given_names(given))) if given else None, False
