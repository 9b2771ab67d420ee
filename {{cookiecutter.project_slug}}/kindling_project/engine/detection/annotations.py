"""Finds the images under a folder, each with the boxes of its annotation in any known format."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path, PurePosixPath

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
from .matching import KINDS, ImageRow, Images, assign_splits

SUFFIXES = (".xml", ".txt", ".json", ".yaml", ".yml", ".names")


def find_annotations(finder: Finder, root: Path, files: list[str]) -> list[Part] | None:
    """Finds the parts in a folder of annotated images. This function is a Layout.

    Given only a COCO file, a CVAT file or YOLO's data.yaml, it reads the images around that.
    """
    request, settings = finder.request, finder.settings
    coco_file = None
    if len(files) == 1 and _describes_images(root / files[0]):
        path = root / files[0]
        root = path.parents[1] if path.parent.name.lower() in KINDS else path.parent
        files = list_files(root)
        if path.suffix.lower() in (".json", ".xml"):
            coco_file = path.relative_to(root).as_posix()
    images = [file for file in files if file.lower().endswith(request.file_roles["image"])]
    others = (
        [coco_file] if coco_file else [file for file in files if file.lower().endswith(SUFFIXES)]
    )
    if not images:
        return None
    labelled = "objects" in request.required

    def build(folder: Path) -> None:
        scan = _Scan(root, images, others, settings)
        rows = scan.rows(labelled, listed_only=bool(coco_file))
        has_training = labelled and any(row["split"] == "train" for row in rows)
        if labelled and not has_training and rows:
            scan.notes.append(f"{root} has no training split, so its images count as one set.")
        splits = defaultdict(list)
        for row in rows:
            splits[row["split"] if has_training else "train"].append(json.dumps(row) + "\n")
        for split, lines in splits.items():
            (folder / f"{split}.jsonl").write_text("".join(lines), "utf-8")
        write_json(folder / "notes.json", scan.notes)

    label_names = labelled and settings.label_names and given_names(settings.label_names)
    state = [str(root), digest(images), file_state(root / file for file in others), labelled]
    key = [state, label_names, settings.encoding, code_state(_Scan)]
    folder = finder.cache.entry("boxes", key, build)
    parts = [
        Part(str(root), partial(_read, file, request), [folder.name, file.stem], file.stem, root)
        for file in sorted(folder.glob("*.jsonl"))
    ]
    if not parts and not any(file.endswith((".jsonl", ".parquet", ".csv")) for file in files):
        raise UserError(
            f"{root} has images, and no VOC, YOLO, COCO, LabelMe or CVAT annotations of them. "
            "Give the folder that holds both."
        )
    finder.notes += read_json(folder / "notes.json")
    return parts


def _describes_images(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        return '"categories"' in read_text(path, None)
    if path.suffix.lower() == ".xml":
        return _is_cvat(read_text(path, None, 1000))
    return path.suffix.lower() in (".yaml", ".yml")


def _is_cvat(text: str) -> bool:
    return "<annotations" in text[:1000]


def _read(path: Path, request: Request) -> Iterator[pa.Table]:
    names = request.columns

    def record(row: ImageRow) -> dict[str, object]:
        # The flags change only the scores, so they travel outside the data's fingerprint.
        if any(difficult := (row.get("objects") or {}).pop("difficult", ())):
            row["coco"] = {"difficult": difficult}
        cells = {names.get(role, role): row.get(role) for role in ("image", "objects", "coco")}
        return cells | {ROW: row["image"], REASON: row.get("reason")}

    with path.open(encoding="utf-8") as lines:
        yield from from_records(map(record, map(json.loads, lines)), request.batch_rows)


class _Scan:
    """Reads the annotations under `root`. `others` are the files that may be annotations."""

    def __init__(self, root: Path, images: list[str], others: list[str], settings: DataSettings):
        self.root = root
        self.others = others
        self.settings = settings
        self.images = Images(root, images)
        self.notes: list[str] = []
        self.cvat_files: set[str] = set()
        self.by_folder = defaultdict(list)
        for file in others:
            if not file.lower().endswith((".xml", ".json")):
                self.by_folder[PurePosixPath(file).parent].append(file)
        self.yolo_names = cache(self._yolo_names)

    def text(self, file: str) -> str:
        return read_text(self.root / file, self.settings.encoding)

    def rows(self, labelled: bool, listed_only: bool) -> list[ImageRow]:
        """Returns one row for each image. With `listed_only`, it skips unannotated images.

        If several formats describe the same image, the order is COCO, CVAT, LabelMe, VOC and YOLO.
        """
        annotated = list(self._coco_rows(labelled))
        if labelled:
            annotated += self._cvat_rows()
            annotated += self._labelme_rows()
            annotated += self._voc_and_yolo_rows()
        rows: dict[str, ImageRow] = {}
        overruled = []
        for row in annotated:
            if row["image"] in rows:
                overruled.append(row["source"])
            else:
                rows[row["image"]] = row
        if overruled:
            self.notes.append(
                "These annotations are not used for images that another file also describes: "
                f"{listing(set(overruled), 3)}."
            )
        if labelled and not rows:
            return []
        if not listed_only:
            self._add_unannotated(rows, labelled)
        lists = self.others if labelled else []
        absent = assign_splits(rows, self.images, lists, self.settings.encoding)
        if absent:
            self.notes.append(f"The split lists name images that are absent: {listing(absent, 3)}.")
        return [rows[image] for image in sorted(rows)]

    def _add_unannotated(self, rows: dict[str, ImageRow], labelled: bool) -> None:
        """Adds a row with no boxes for each image that has no annotation.

        The tools that write a file for each image write none if it has no box, so in their folders
        such an image counts as empty. COCO and CVAT list every image, so elsewhere it is left out.
        """
        by_image = [image for image, row in rows.items() if not row.get("is_listed")]
        with_own_files = set(map(os.path.dirname, by_image))
        empty = 0
        for image in self.images.files:
            if image in rows:
                continue
            rows[image] = {"image": image, "objects": {"bbox": [], "category": []}}
            if not labelled:
                continue
            if os.path.dirname(image) in with_own_files:
                empty += 1
            else:
                rows[image]["reason"] = f"{LEFT_OUT}: in no annotation file"
        if empty:
            self.notes.append(f"{empty:,} images have no annotation file, and count as empty.")

    def _coco_rows(self, labelled: bool) -> Iterator[ImageRow]:
        files = [file for file in self.others if file.lower().endswith(".json")]
        # The first file with an image wins, so that an image in two splits is never trained on.
        order = ("test", "validation", "train", None)
        for file in sorted(files, key=lambda file: order.index(split_named(file))):
            text = self.text(file)
            if '"categories"' not in text:
                continue
            try:
                content = json.loads(text)
                if not box_formats.is_coco(content):
                    continue
                entries = list(box_formats.read_coco(content))
            except ValueError as error:
                raise UserError(f"{self.root / file} is not valid COCO: {error}.") from error
            # COCO's own test files list their images, and keep their boxes back.
            is_test = split_named(file) == "test" and not content.get("annotations")
            is_unlabelled = is_test or "annotations" not in content
            for name, objects, ids in entries:
                image = self.images.find(name, file)
                row: ImageRow = {
                    "source": file,
                    "split": split_named(file),
                    "objects": objects,
                    "coco": {"image_id": ids["image_id"]} if labelled else ids,
                    "image": image or name,
                    "is_listed": True,
                }
                if labelled and is_unlabelled:
                    row["reason"] = f"{LEFT_OUT}: {file} has no annotations"
                if image:
                    yield row
                elif labelled:
                    row["reason"] = f"no such image: listed in {file}"
                    yield row

    def _cvat_rows(self) -> Iterator[ImageRow]:
        for file in self.others:
            if not file.lower().endswith(".xml") or self.images.find(file, file):
                continue
            if not _is_cvat(text := self.text(file)):
                continue
            self.cvat_files.add(file)
            try:
                entries = list(box_formats.read_cvat(text))
            except ValueError as error:
                raise UserError(f"{self.root / file} cannot be read as CVAT: {error}.") from error
            for name, objects in entries:
                image = self.images.find(name, file)
                row: ImageRow = {"image": image or name, "source": file, "objects": objects}
                row |= {"split": split_named(file), "is_listed": True}
                if not image:
                    row["reason"] = f"no such image: listed in {file}"
                yield row

    def _labelme_rows(self) -> Iterator[ImageRow]:
        for file in self.others:
            image = self.images.find(file, file) if file.lower().endswith(".json") else None
            if not image or '"shapes"' not in (text := self.text(file)):
                continue
            row: ImageRow = {"image": image, "source": file}
            try:
                row["objects"] = box_formats.read_labelme(json.loads(text))
            except ValueError as error:
                row["reason"] = f"unreadable annotation: {file}: {error}"
            yield row

    def _voc_and_yolo_rows(self) -> Iterator[ImageRow]:
        """Yields the rows of the formats that have one file for each image, VOC first."""
        has_voc = False
        file_without_names = None
        orphans = []
        for file in sorted(self.others, key=lambda file: not file.lower().endswith(".xml")):
            path = PurePosixPath(file.lower())
            if path.suffix not in (".xml", ".txt") or file in self.cvat_files:
                continue
            image = self.images.find(file, file)
            if not image:
                is_annotation = (
                    path.suffix == ".xml" or path.stem.isdecimal() or "labels" in path.parts
                )
                if is_annotation and path.stem != "classes":
                    orphans.append(file)
                continue
            row: ImageRow = {"image": image, "source": file}
            try:
                if path.suffix == ".xml":
                    row["objects"] = box_formats.read_voc(self.text(file))
                    has_voc = True
                else:
                    names, keypoints = self.yolo_names(PurePosixPath(file).parent)
                    row["objects"] = box_formats.read_yolo(self.text(file), names, keypoints)
                    if names is None and not file_without_names:
                        file_without_names = file
            except ValueError as error:
                row["reason"] = f"unreadable annotation: {file}: {error}"
            if row.get("objects") or "reason" in row:
                yield row
        if file_without_names and has_voc:
            raise UserError(
                f"{self.root / file_without_names} has class numbers, and other files have names. "
                "Put a classes.txt or data.yaml beside it, or set data.label_names."
            )
        if orphans:
            self.notes.append(f"These annotations have no image: {listing(orphans, 3)}.")

    def _yolo_names(self, folder: PurePosixPath) -> tuple[dict[int, str] | None, bool]:
        """Returns the class names for a folder's YOLO files, and whether lines end in keypoints.

        The names come from the nearest file that has them, or else from `data.label_names`.
        """
        for file in (file for up in (folder, *folder.parents) for file in self.by_folder[up]):
            if file.lower().endswith((".names", "classes.txt")):
                lines = self.text(file).strip().splitlines()
                return dict(enumerate(map(str.strip, lines))), False
            if file.lower().endswith((".yaml", ".yml")):
                try:
                    # BaseLoader keeps every value as text. A class may be called `no` or `007`.
                    content = yaml.load(self.text(file), yaml.BaseLoader)
                except yaml.YAMLError as error:
                    raise UserError(f"{self.root / file} is not valid YAML: {error}") from error
                names = content.get("names") if isinstance(content, dict) else None
                if isinstance(names, list | dict):
                    pairs = names.items() if isinstance(names, dict) else enumerate(names)
                    return {int(index): name for index, name in pairs}, "kpt_shape" in content
        if self.settings.label_names:
            return dict(enumerate(given_names(self.settings.label_names))), False
        return None, False
