"""Matches the images under a folder with their VOC, YOLO and COCO annotations, and their splits."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import yaml

from ...errors import UserError, listing
from ...files import read_json, write_json
from ..cache import Cache, code_state, digest, file_state
from ..settings import DataSettings
from ..targets import given_names
from . import box_formats
from .base import REASON, ROW, SPLIT_NAMES, Part, Request, split_named
from .custom import LEFT_OUT
from .decoding import open_text
from .folders import list_files
from .records import from_records

SUFFIXES = (".xml", ".txt", ".json", ".yaml", ".yml", ".names")
#: Folders that only say what kind of file they hold.
KINDS = ("images", "jpegimages", "imgs", "img", "labels", "annotations", "xml", "xmls")
LISTS = SPLIT_NAMES | {"trainval": "train"} | {f"autosplit_{k}": v for k, v in SPLIT_NAMES.items()}


def find_parts(
    path: Path,
    files: list[str] | None,
    request: Request,
    settings: DataSettings,
    store: Cache,
    notes: list[str],
) -> list[Part] | None:
    """`path` is a folder with these `files`, a COCO file or YOLO's data.yaml. Else None."""
    root, suffixes, only = path, request.file_roles["image"], None
    if files is None:
        if path.suffix.lower() not in (".json", ".yaml", ".yml") or not _describes_images(path):
            return None
        root = path.parents[path.parent.name.lower() in KINDS]
        files = list_files(root)
        only = path.relative_to(root).as_posix() if path.suffix.lower() == ".json" else None
    images = [file for file in files if file.lower().endswith(suffixes)]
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
    folder = store.entry("boxes", [state, named, settings.encoding, code_state(_Scan)], build)
    parts = [
        Part(str(root), partial(_read, file, request), [folder.name, file.stem], file.stem, root)
        for file in sorted(folder.glob("*.jsonl"))
    ]
    if not parts and not any(file.endswith((".jsonl", ".parquet", ".csv")) for file in files):
        raise UserError(
            f"{root} has images, and no VOC, YOLO or COCO annotations of them. Give the folder "
            "that holds both."
        )
    notes += read_json(folder / "notes.json")
    return parts


def _describes_images(path: Path) -> bool:
    with open_text(path, None) as text:
        return path.suffix.lower() != ".json" or '"categories"' in text.read()


def _read(path: Path, request: Request) -> Iterator[pa.Table]:
    names = request.optional | request.required

    def record(row: dict[str, Any]) -> dict[str, Any]:
        cells = {names.get(role, role): row.get(role) for role in ("image", "objects", "coco")}
        return cells | {ROW: row["image"], REASON: row.get("reason")}

    with path.open(encoding="utf-8") as lines:
        yield from from_records(map(record, map(json.loads, lines)), request.batch_rows)


def _place(file: str) -> tuple[str, ...]:
    """Equal for train/images/1.jpg and train/labels/1.txt."""
    path = PurePosixPath(file.replace("\\", "/").lower())
    return *(step for step in path.parent.parts if step not in KINDS), path.stem


class _Scan:
    def __init__(self, root: Path, images: list[str], others: list[str], settings: DataSettings):
        self.root, self.images, self.others, self.settings = root, images, others, settings
        self.notes: list[str] = []
        self.by_stem, self.by_folder = defaultdict(list), defaultdict(list)
        for image in images:
            self.by_stem[_place(image)[-1]].append(image)
        for file in others:
            if not file.lower().endswith((".xml", ".json")):
                self.by_folder[PurePosixPath(file).parent].append(file)
        self.homes = {_place(image)[:-1] for image in images}
        self.yolo_names = cache(self._yolo_names)

    def text(self, file: str) -> str:
        with open_text(self.root / file, self.settings.encoding) as text:
            return text.read().removeprefix("\ufeff")

    def image_of(self, name: str, source: str) -> str | None:
        """The one image that `name`, in the file `source`, can mean."""
        place, split = (
            _place(name),
            split_named(source if name != source else os.path.dirname(name)),
        )
        found = self.by_stem.get(place[-1], [])
        if same := [image for image in found if image.endswith(PurePosixPath(name).suffix)]:
            found = same
        beside = (place, (*_place(source)[:-1], *place))
        if near := [image for image in found if _place(image) in beside]:
            found = near
        else:  # never an image of the same name in another split
            splits = {image: split_named(os.path.dirname(image)) for image in found}
            found = [image for image in found if not split or splits[image] in (None, split)]
            if (home := _place(source)[:-1]) in self.homes:  # nor one of another set
                found = [image for image in found if _place(image)[: len(home)] == home]
        if len(found) > 1:
            shared = [len(os.path.commonpath([image, source])) for image in found]
            found = [image for image, n in zip(found, shared, strict=True) if n == max(shared)]
        if len(found) > 1:
            raise UserError(f"{self.root / source} could describe {listing(found)}. Rename one.")
        return found[0] if found else None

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
        for image in (image for image in self.images if image not in rows and not listed_only):
            rows[image] = {"image": image, "objects": {"bbox": [], "category": []}}
            if labelled and os.path.dirname(image) not in drawn:
                rows[image]["reason"] = f"{LEFT_OUT}: in no annotation file"
            empty += labelled and "reason" not in rows[image]
        if empty:
            self.notes.append(f"{empty:,} images have no annotation file, and count as empty.")
        self._assign_splits(rows, labelled)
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
                if image := self.image_of(name, file):
                    yield row | {"image": image}
                elif labelled:
                    yield row | {"image": name, "reason": f"no such image: listed in {file}"}

    def _beside(self) -> Iterator[dict[str, Any]]:
        """The rows of VOC and YOLO, which have a file for each image."""
        named, numbered, orphans = False, None, []
        for file in sorted(self.others, key=lambda file: not file.lower().endswith(".xml")):
            if (path := PurePosixPath(file.lower())).suffix not in (".xml", ".txt"):
                continue
            if not (image := self.image_of(file, file)):
                own = path.suffix == ".xml" or path.stem.isdecimal() or "labels" in path.parts
                orphans += [file] * (own and path.stem != "classes")
                continue
            row: dict[str, Any] = {"image": image, "source": file}
            try:
                if path.suffix == ".xml":
                    row["objects"], named = box_formats.read_voc(self.text(file)), True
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
                if isinstance(content, dict) and isinstance(
                    names := content.get("names"), list | dict
                ):
                    pairs = names.items() if isinstance(names, dict) else enumerate(names)
                    return {int(index): name for index, name in pairs}, "kpt_shape" in content
        given = self.settings.label_names
        return dict(enumerate(given_names(given))) if given else None, False

    def _assign_splits(self, rows: dict[str, dict[str, Any]], labelled: bool) -> None:
        """By lists such as ImageSets/Main/val.txt, else by a COCO file's or a folder's name."""
        lists = [PurePosixPath(file) for file in self.others if labelled and file.endswith(".txt")]
        lists = [file for file in lists if file.stem.lower() in LISTS]
        lists = [
            file for file in lists if "ImageSets" not in file.parts[:-2] or "Main" in file.parts
        ]
        order = ("test", "validation", "train")
        covered, absent = [], []
        for file in sorted(lists, key=lambda file: order.index(LISTS[file.stem.lower()])):
            split, home = LISTS[file.stem.lower()], str(file).rpartition("ImageSets")[0]
            covered += [home or str(file).removesuffix(file.name)] * (split == "train")
            for line in filter(None, map(str.strip, self.text(str(file)).splitlines())):
                name = line if _place(line)[-1] in self.by_stem else f"{line}.jpg"
                if (
                    image := self.image_of(name, home + file.name if home else str(file))
                ) and image in rows:
                    rows[image]["split"] = rows[image].get("split") or split
                else:
                    absent.append(line)
        if absent:
            self.notes.append(f"The split lists name images that are absent: {listing(absent, 3)}.")
        for image, row in rows.items():
            named = row.get("split") or split_named(os.path.dirname(image))
            if not named and image.startswith(tuple(covered)):
                row.setdefault("reason", f"{LEFT_OUT}: in no split list")
            row["split"] = named or "train"
