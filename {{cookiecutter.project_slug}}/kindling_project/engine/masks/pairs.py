"""Pairs the images under a folder with their masks, by their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath

import pyarrow as pa
from PIL import Image

from ..errors import UserError, listing
from ..fingerprints import digest, file_state
from ..sources.base import LEFT_OUT, REASON, ROW, SPLIT_NAMES, Part, split_named
from ..sources.decoding import read_text
from ..sources.files import Finder, list_files, name_splits
from ..sources.records import from_records
from ..vision.pixels import DECODE_ERRORS
from .polygons import coco_records

_MASK_WORDS = (
    "masks?|labels?|labelids|ann|annot|annotations?|gt|gtfine|ground_?truths?|segs?|segmentations?"
    "|segmentationclass|trimaps?|targets?"
)
_IMAGE_WORDS = r"images?|imgs?|jpegimages|leftimg8bit|sat|rgb"
MASK_WORD = re.compile(rf"(?<![a-z])({_MASK_WORDS})(?![a-z])")
ANY_WORD = re.compile(rf"[_. -]?(?<![a-z])({_MASK_WORDS}|{_IMAGE_WORDS})(?![a-z])[_. -]?")
#: Pascal VOC's and Cityscapes' pictures of instances lie beside the masks of classes.
OTHER_PICTURES = re.compile(r"segmentationobject/|_gtfine_(color|instanceids)\.")


def find_masks(finder: Finder, folder: Path, files: list[str]) -> list[Part] | None:
    """This function is a Layout. It leaves a table of images and masks to the usual readers."""
    request = finder.request
    labelled = "mask" in request.required
    if len(files) == 1 and labelled and _is_coco(folder / files[0]):
        root = folder.parent if folder.name.lower() == "annotations" else folder
        coco = (folder / files[0]).relative_to(root).as_posix()
        return _coco_parts(finder, root, [coco], list_files(root))
    pictures = [file for file in files if file.lower().endswith(request.file_roles["image"])]
    pictures = [file for file in pictures if not OTHER_PICTURES.search(file.lower())]
    if not pictures or (labelled and finder.fitting_tables(folder, files)):
        return None
    masks = _pair(folder, pictures)
    if labelled and not masks:
        if coco_files := [file for file in files if _is_coco(folder / file)]:
            return _coco_parts(finder, folder, coco_files, pictures)
        raise UserError(
            f"{folder} has images, and no masks of the same names or COCO polygons. Give the "
            "folder that holds both, or a table with the columns image and mask."
        )
    alone = set(pictures) - masks.keys() - set(masks.values())
    mask_kinds = set(map(_kind, masks.values())) - set(map(_kind, masks))
    stray = {file for file in alone if _kind(file) in mask_kinds}
    if stray:
        finder.notes.append(f"These masks have no image: {listing(sorted(stray))}.")
    images = sorted(masks.keys() | alone - stray)
    splits = _splits(finder, folder, files, images) if labelled else dict.fromkeys(images, "train")
    labelled_splits = {splits[image] for image in masks}
    records = defaultdict(list)
    for image in images:
        record = {ROW: image, request.columns["image"]: image}
        if labelled and image in masks and splits[image]:
            record[request.columns["mask"]] = masks[image]
        elif labelled and splits[image] and splits[image] in labelled_splits:
            record[REASON] = "no mask has its name"
        elif labelled:
            record[REASON] = f"{LEFT_OUT}: in no split that has masks"
        if labelled:
            record.setdefault(request.columns["mask"], "")
        records[splits[image] or "train"].append(record)
    return [
        Part(
            str(folder), partial(from_records, own, 256), [str(folder), digest(own)], split, folder
        )
        for split, own in records.items()
    ]


def _mask_words(file: str) -> int:
    return len(MASK_WORD.findall(file.lower()))


def _kind(file: str) -> tuple[object, ...]:
    """Returns what tells a set's masks from its images, apart from their pixels."""
    path = PurePosixPath(file.lower())
    return path.parent, path.suffix, _mask_words(path.name)


def _pair(folder: Path, files: list[str]) -> dict[str, str]:
    """Returns each image's mask. Files whose names are not enough must agree in their folders."""

    def steps(file: str) -> list[str]:
        return [ANY_WORD.sub("", step) for step in file.lower().rpartition(".")[0].split("/")]

    def groups(files: Iterable[str], key: Callable[[str], object]) -> list[list[str]]:
        found = defaultdict(list)
        for file in files:
            found[key(file)].append(file)
        return list(found.values())

    @cache
    def colours(file: str) -> int:
        with suppress(*DECODE_ERRORS), Image.open(folder / file) as image:
            small = image.resize((64, 64), Image.Resampling.NEAREST)
            return len(small.convert("RGB").getcolors(4096) or ())
        return 0

    pairs = []
    for group in groups(files, lambda file: (split_named(file), steps(file)[-1])):
        own = [group] if len(group) < 3 else groups(group, lambda f: (*filter(None, steps(f)),))
        pairs += [sorted(pair, key=_mask_words) for pair in own if len(pair) == 2]

    # If no word marks the mask, it is the kind of file that has far fewer colours.
    masks = {image: mask for image, mask in pairs if _mask_words(mask) > _mask_words(image)}
    kinds = defaultdict(list)
    for pair in (pair for pair in pairs if pair[0] not in masks):
        kinds[*map(_kind, pair)].append(pair)
    for alike in kinds.values():
        first, second = (sum(colours(pair[side]) for pair in alike[:8]) for side in (0, 1))
        if max(first, second) > 2 * min(first, second):
            masks |= {pair[first < second]: pair[first > second] for pair in alike}
    return masks


def _splits(
    finder: Finder, folder: Path, files: list[str], images: list[str]
) -> dict[str, str | None]:
    """Returns each image's split, by lists such as train.txt or else by its folder."""
    lists = [
        f for f in files if f.endswith(".txt") and PurePosixPath(f).stem.lower() in SPLIT_NAMES
    ]
    lists = [file for file in lists if "segmentation" in file.lower()] or lists
    listed = {
        PurePosixPath(line.split()[0]).stem: SPLIT_NAMES[PurePosixPath(file).stem.lower()]
        for file in lists
        for line in read_text(folder / file, finder.settings.encoding).splitlines()
        if line.strip()
    }
    stems = {image: PurePosixPath(image).stem for image in images}
    splits = {
        image: listed.get(stem) or listed.get(PurePosixPath(stem).stem)
        for image, stem in stems.items()
    }
    if "train" in splits.values():
        return splits
    folders = {image: image.rpartition("/")[0] + "/" for image in images}
    named = name_splits(sorted(set(folders.values())), finder.settings.splits)
    return {
        image: (named[own] or "train") if own in named else None for image, own in folders.items()
    }


def _is_coco(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    text = read_text(path, None)
    return '"categories"' in text and '"segmentation"' in text


def _coco_parts(
    finder: Finder, folder: Path, coco_files: list[str], images: list[str]
) -> list[Part]:
    columns, encoding = finder.request.columns, finder.settings.encoding

    def read(file: str) -> Iterator[pa.Table]:
        return from_records(coco_records(folder, file, images, columns, encoding), 256)

    return [
        Part(
            str(folder / file),
            partial(read, file),
            [file_state([folder / file]), digest(images)],
            split or "train",
            folder,
        )
        for file, split in name_splits(coco_files, finder.settings.splits).items()
    ]
