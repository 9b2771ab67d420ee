"""Which image a name in an annotation file or a split list means, and so each image's split."""

import os
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import UserError, listing
from ..sources.base import LEFT_OUT, SPLIT_NAMES, split_named
from ..sources.decoding import read_text

#: Folders that only say what kind of file they hold.
KINDS = ("images", "jpegimages", "imgs", "img", "labels", "annotations", "xml", "xmls")
LISTS = SPLIT_NAMES | {"trainval": "train"} | {f"autosplit_{k}": v for k, v in SPLIT_NAMES.items()}


def _place(file: str) -> tuple[str, ...]:
    """Equal for train/images/1.jpg and train/labels/1.txt."""
    path = PurePosixPath(file.replace("\\", "/").lower())
    return *(step for step in path.parent.parts if step not in KINDS), path.stem


class Images:
    """`files`, and all other names here, are relative to `root`."""

    def __init__(self, root: Path, files: list[str]) -> None:
        self.root, self.files = root, files
        self.homes = {_place(file)[:-1] for file in files}
        self.by_stem = defaultdict(list)
        for file in files:
            self.by_stem[_place(file)[-1]].append(file)

    def find(self, name: str, source: str) -> str | None:
        """The one image that `name`, in the file `source`, can mean."""
        place = _place(name)
        split = split_named(source if name != source else os.path.dirname(name))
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


def assign_splits(
    rows: dict[str, dict[str, Any]], images: Images, others: list[str], encoding: str | None
) -> list[str]:
    """Gives each image's row a `split`, and returns the listed names that match no row.

    A COCO file's name counts first, then lists such as ImageSets/Main/val.txt, then a folder's.
    """
    covered, absent = [], []
    for file, split in _split_lists(others):
        home = str(file).rpartition("ImageSets")[0]
        if split == "train":
            covered.append(home or str(file).removesuffix(file.name))
        lines = read_text(images.root / file, encoding).splitlines()
        for line in filter(None, map(str.strip, lines)):
            name = line if _place(line)[-1] in images.by_stem else f"{line}.jpg"
            if row := rows.get(images.find(name, home + file.name if home else str(file)) or ""):
                row["split"] = row.get("split") or split
            else:
                absent.append(line)
    for image, row in rows.items():
        named = row.get("split") or split_named(os.path.dirname(image))
        if not named and image.startswith(tuple(covered)):
            row.setdefault("reason", f"{LEFT_OUT}: in no split list")
        row["split"] = named or "train"
    return absent


def _split_lists(files: list[str]) -> list[tuple[PurePosixPath, str]]:
    """Test lists come first, so that an image in two is never trained on."""
    found = [
        (path, LISTS[path.stem.lower()])
        for path in map(PurePosixPath, files)
        if path.suffix == ".txt" and path.stem.lower() in LISTS
        if "ImageSets" not in path.parts[:-2] or "Main" in path.parts
    ]
    return sorted(found, key=lambda item: ("test", "validation", "train").index(item[1]))
