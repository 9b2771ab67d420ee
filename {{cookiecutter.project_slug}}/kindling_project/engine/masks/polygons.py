"""Draws the polygons and run lengths of a COCO file as masks."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from faster_coco_eval.core import mask as coco_mask
from PIL import Image, PngImagePlugin

from ..errors import UserError
from ..sources.base import REASON, ROW
from ..sources.decoding import read_text
from .classes import IGNORED, NAMES_KEY


def coco_records(
    folder: Path, file: str, images: list[str], columns: dict[str, str], encoding: str | None
) -> Iterator[dict[str, object]]:
    """Yields a row for each image of the COCO file. `images` are the files under `folder`."""
    by_name = defaultdict(list)
    for image in images:
        by_name[PurePosixPath(image).name].append(image)
    try:
        coco = json.loads(read_text(folder / file, encoding))
        annotations = defaultdict(list)
        for annotation in coco["annotations"]:
            annotations[annotation["image_id"]].append(annotation)
        used = {annotation["category_id"] for annotation in coco["annotations"]}
        names = {kind["id"]: kind["name"] for kind in coco["categories"] if kind["id"] in used}
        for image in coco["images"]:
            name = image["file_name"].replace("\\", "/")
            found = by_name[PurePosixPath(name).name]
            beside = (PurePosixPath(file).parent / name).as_posix()
            found = (
                [f for f in found if f == beside]
                or [f for f in found if f"/{f}".endswith(f"/{name}")]
                or found
            )
            if len(found) != 1:
                yield {ROW: name, REASON: f"matches no single image: listed in {file}"}
            elif not all(each.get("segmentation") for each in annotations[image["id"]]):
                yield {ROW: found[0], REASON: "one of its objects has no outline"}
            else:
                mask = _draw(annotations[image["id"]], names, image["height"], image["width"])
                yield {ROW: found[0], columns["image"]: found[0], columns["mask"]: mask}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / file} cannot be read as COCO polygons: {error!r}.") from error


def _draw(
    annotations: list[dict[str, Any]], names: dict[int, str], height: int, width: int
) -> bytes:
    """Draws larger objects first. A crowd has its class's value, like any other object."""
    if len(names) >= IGNORED:
        raise UserError(f"The COCO file has {len(names)} classes, which is too many for masks.")
    shapes = []
    for annotation in annotations:
        outline = annotation["segmentation"]
        if isinstance(outline, list):
            polygons = [points for points in outline if len(points) >= 6]
            if not polygons:
                continue
            outline = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
        elif isinstance(outline["counts"], list):
            outline = coco_mask.frPyObjects(outline, height, width)
        shapes.append((outline, list(names).index(annotation["category_id"]) + 1))
    mask = np.zeros((height, width), np.uint8)
    for outline, value in sorted(shapes, key=lambda shape: -int(coco_mask.area(shape[0]))):
        mask[coco_mask.decode(outline) > 0] = value
    details, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    details.add_text(NAMES_KEY, json.dumps(list(names.values())))
    Image.fromarray(mask).save(buffer, "PNG", pnginfo=details, compress_level=1)
    return buffer.getvalue()
