"""Matches the names in annotation files and split lists to images, and assigns their splits."""

import os
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Required, TypedDict

from ..errors import UserError, listing
from ..sources.base import LEFT_OUT, SPLIT_NAMES, split_named
from ..sources.decoding import read_text
from .box_formats import Objects

#: Folders that only say what kind of file they hold.
KINDS = ("images", "jpegimages", "imgs", "img", "labels", "annotations", "xml", "xmls")
#: Maps the name of a split list, without its suffix, to its split.
LISTS = SPLIT_NAMES | {"trainval": "train"} | {f"autosplit_{k}": v for k, v in SPLIT_NAMES.items()}


class ImageRow(TypedDict, total=False):
    """An image with its annotation."""

    image: Required[str]
    #: The annotation file.
    source: str
    split: str | None
    objects: Objects | None
    #: The ids that COCO results for this image must carry.
    coco: dict[str, object]
    #: Whether its annotation file lists all images, so that an unlisted one is not just empty.
    is_listed: bool
    #: Why the row cannot be used.
    reason: str


def _place(file: str) -> tuple[str, ...]:
    """Returns a file's folders and stem, without the folders in KINDS.

    An image and its annotation then have the same place, as train/images/1.jpg and
    train/labels/1.txt do.
    """
    path = PurePosixPath(file.replace("\\", "/").lower())
    return *(step for step in path.parent.parts if step not in KINDS), path.stem


class Images:
    """An index of the image files. `files`, and all other names here, are relative to `root`."""

    def __init__(self, root: Path, files: list[str]) -> None:
        self.root = root
        self.files = files
        self.folders = {_place(file)[:-1] for file in files}
        self.by_stem = defaultdict(list)
        for file in files:
            self.by_stem[_place(file)[-1]].append(file)

    def find(self, name: str, source: str) -> str | None:
        """Returns the image that `name` means in the file `source`, or None if there is none.

        It narrows down the images with the same stem, and raises an error if several remain.
        """
        place = _place(name)
        source_folder = _place(source)[:-1]
        split = split_named(source if name != source else os.path.dirname(name))
        candidates = self.by_stem.get(place[-1], [])
        same_suffix = [image for image in candidates if image.endswith(PurePosixPath(name).suffix)]
        if same_suffix:
            candidates = same_suffix

        # The name may be relative to the root or to the source's folder.
        expected = (place, (*source_folder, *place))
        in_place = [image for image in candidates if _place(image) in expected]
        if in_place:
            candidates = in_place
        else:
            # An image elsewhere may match, but not one in another split or another data set.
            if split:
                candidates = [
                    image
                    for image in candidates
                    if split_named(os.path.dirname(image)) in (None, split)
                ]
            if source_folder in self.folders:
                depth = len(source_folder)
                candidates = [
                    image for image in candidates if _place(image)[:depth] == source_folder
                ]

        if len(candidates) > 1:
            nearness = {image: len(os.path.commonpath([image, source])) for image in candidates}
            nearest = max(nearness.values())
            candidates = [image for image in candidates if nearness[image] == nearest]
        if len(candidates) > 1:
            raise UserError(
                f"{self.root / source} could describe {listing(candidates)}. Rename one."
            )
        return candidates[0] if candidates else None


def assign_splits(
    rows: dict[str, ImageRow], images: Images, others: list[str], encoding: str | None
) -> list[str]:
    """Gives each image's row a `split`, and returns the listed names that match no row.

    The split comes from the first of these that names one: the path of the image's COCO file, a
    list such as ImageSets/Main/val.txt, and the image's folder.
    """
    folders_with_train_list = []
    absent = []
    for file, split in _split_lists(others):
        # A list under ImageSets counts as lying in the folder that holds ImageSets.
        voc_root = str(file).rpartition("ImageSets")[0]
        source = voc_root + file.name if voc_root else str(file)
        if split == "train":
            folders_with_train_list.append(source.removesuffix(file.name))
        lines = read_text(images.root / file, encoding).splitlines()
        for line in filter(None, map(str.strip, lines)):
            name = line if _place(line)[-1] in images.by_stem else f"{line}.jpg"
            image = images.find(name, source)
            if row := rows.get(image or ""):
                row["split"] = row.get("split") or split
            else:
                absent.append(line)
    for image, row in rows.items():
        named = row.get("split") or split_named(os.path.dirname(image))
        if not named and image.startswith(tuple(folders_with_train_list)):
            row.setdefault("reason", f"{LEFT_OUT}: in no split list")
        row["split"] = named or "train"
    return absent


def _split_lists(files: list[str]) -> list[tuple[PurePosixPath, str]]:
    """Returns each split list with its split.

    Training lists come last, so that an image that is in two lists is never trained on.
    """
    lists = [
        (path, LISTS[path.stem.lower()])
        for path in map(PurePosixPath, files)
        if path.suffix == ".txt" and path.stem.lower() in LISTS
        # VOC's other subfolders of ImageSets are for other tasks, such as segmentation.
        if "ImageSets" not in path.parts[:-2] or "Main" in path.parts
    ]
    return sorted(lists, key=lambda item: ("test", "validation", "train").index(item[1]))
