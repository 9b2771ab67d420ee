"""Reads Pascal VOC, YOLO and COCO annotations as one `objects` dictionary for each image.

As on the Hugging Face Hub, the dictionary has `bbox` (x, y, width, height) and `category` (names).
It may also have `iscrowd`, `category_id`, the image `size` that the boxes were drawn at, and
`relative` if the boxes are in fractions of the image's size. A file that cannot be read raises
ValueError.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

Objects = dict[str, Any]


def _number(text: object) -> float:
    return float(str(text).replace(",", "."))


def read_voc(text: str) -> Objects | None:
    """Returns the objects in a VOC file, or None if it is some other XML.

    Pixel coordinates are taken to start at 0, as current labelling tools write them.
    """
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(str(error)) from error
    if root.tag != "annotation":
        return None
    boxes, names = [], []
    for item in root.findall("object"):
        corners = [item.findtext(f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax")]
        name = (item.findtext("name") or "").strip()
        if not name or not all(corners):
            raise ValueError("an object lacks its name or a corner")
        left, top, right, bottom = map(_number, corners)
        boxes.append([min(left, right), min(top, bottom), abs(right - left), abs(bottom - top)])
        names.append(name)
    size = [_number(root.findtext(f"size/{side}") or 0) for side in ("width", "height")]
    return {"bbox": boxes, "category": names, "size": size}


def read_yolo(text: str, names: dict[int, str] | None, keypoints: bool = False) -> Objects:
    """Returns the objects in a YOLO file.

    Each line has a class number, and then a box's centre and size or a polygon's corners.
    """
    boxes, classes = [], []
    for number, line in enumerate(text.splitlines(), 1):
        words = [word.rstrip(",") for word in line.split()]
        if not words:
            continue
        index, *values = map(_number, words)
        if len(values) >= 6 and len(values) % 2 == 0 and not keypoints:
            xs, ys = values[::2], values[1::2]
            box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
        elif len(values) >= 4:
            centre_x, centre_y, width, height = values[:4]
            box = [centre_x - width / 2, centre_y - height / 2, width, height]
        else:
            raise ValueError(f"line {number} needs a class and four numbers")
        if max(box) > 2:
            raise ValueError(f"line {number} is in pixels, and YOLO's numbers go from 0 to 1")
        if index % 1 or (names is not None and index not in names):
            raise ValueError(f"line {number} has the class {words[0]}, which has no name")
        boxes.append(box)
        classes.append(str(int(index)) if names is None else names[int(index)])
    return {"bbox": boxes, "category": classes, "relative": True}


def is_coco(content: object) -> bool:
    return isinstance(content, dict) and {"images", "categories"} <= content.keys()


def read_coco(content: dict[str, Any]) -> Iterator[tuple[str, Objects, dict[str, object]]]:
    """Yields each image's file name, its objects, and the ids that its results must carry."""
    try:
        names = {str(kind["id"]): str(kind["name"]).strip() for kind in content["categories"]}
        ids = {str(kind["name"]).strip(): kind["id"] for kind in content["categories"]}
        by_image = defaultdict(list)
        for item in content.get("annotations") or []:
            by_image[str(item["image_id"])].append(item)
        files: dict[str, str] = {}
        for image in content["images"]:
            first = files.setdefault(str(image["id"]), image["file_name"])
            if first != image["file_name"]:
                raise ValueError(f"{first} and {image['file_name']} have the same id")
            items = by_image.pop(str(image["id"]), [])
            objects = {
                "bbox": [list(map(_number, item["bbox"])) for item in items],
                "category": [names[str(item["category_id"])] for item in items],
                "category_id": [item["category_id"] for item in items],
                "iscrowd": [int(item.get("iscrowd") or 0) for item in items],
                "size": [_number(image.get(side) or 0) for side in ("width", "height")],
            }
            yield image["file_name"], objects, {"image_id": image["id"], "category_ids": ids}
    except (KeyError, TypeError) as error:
        raise ValueError(f"a key or a category is missing: {error}") from error
    if by_image:
        image_id = next(iter(by_image))
        raise ValueError(f"it has boxes for the image {image_id}, which is not among its images")
