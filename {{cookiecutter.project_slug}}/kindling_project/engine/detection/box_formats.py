"""Reads VOC, YOLO, COCO, LabelMe and CVAT annotations as one `objects` dictionary for each image.

As on the Hugging Face Hub, the dictionary has `bbox` (x, y, width, height) and `category` (names).
It may also have `iscrowd`, `difficult`, `category_id`, the image `size` that the boxes were drawn
at, and `relative` if the boxes are in fractions of the image's size. A shape that is not an upright
box becomes the box around it. A file that cannot be read raises ValueError.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

Objects = dict[str, Any]


def _number(text: object) -> float:
    return float(str(text).replace(",", "."))


def _around(xs: list[float], ys: list[float]) -> list[float]:
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _rotated(box: list[float], degrees: object) -> list[float]:
    """Returns the box around one that CVAT has rotated about its centre."""
    if not degrees or not _number(degrees):
        return box
    left, top, width, height = box
    angle = math.radians(_number(degrees))
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    new_width, new_height = width * cos + height * sin, width * sin + height * cos
    return [left + (width - new_width) / 2, top + (height - new_height) / 2, new_width, new_height]


def _parse_xml(text: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(str(error)) from error


def read_voc(text: str) -> Objects | None:
    """Returns the objects in a VOC file, or None if it is some other XML.

    Pixel coordinates are taken to start at 0, as current labelling tools write them.
    """
    root = _parse_xml(text)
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
    flags = [(item.findtext("difficult") or "").strip().lower() for item in root.findall("object")]
    difficult = [flag in ("1", "true") for flag in flags]
    return {"bbox": boxes, "category": names, "size": size, "difficult": difficult}


def read_cvat(text: str) -> Iterator[tuple[str, Objects]]:
    """Yields each image's name and objects, from the XML of "CVAT for images"."""
    root = _parse_xml(text)
    if root.find("track") is not None:
        raise ValueError('it has tracks. Export it as "CVAT for images"')
    try:
        for image in root.findall("image"):
            shapes = [
                shape for shape in image if shape.tag in ("box", "polygon", "ellipse", "mask")
            ]
            objects = {
                "bbox": [
                    _rotated(_cvat_box(shape.attrib), shape.get("rotation")) for shape in shapes
                ],
                "category": [shape.attrib["label"].strip() for shape in shapes],
                "size": [_number(image.get(side, 0)) for side in ("width", "height")],
            }
            yield image.attrib["name"], objects
    except KeyError as error:
        raise ValueError(f"an attribute is missing: {error}") from error


def _cvat_box(shape: dict[str, str]) -> list[float]:
    def numbers(*names: str) -> list[float]:
        return [_number(shape[name]) for name in names]

    if "points" in shape:
        values = list(map(float, re.split("[,;]", shape["points"])))
        return _around(values[::2], values[1::2])
    if "rx" in shape:
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return [x - radius_x, y - radius_y, 2 * radius_x, 2 * radius_y]
    if "rle" in shape:
        return numbers("left", "top", "width", "height")
    return _around(numbers("xtl", "xbr"), numbers("ytl", "ybr"))


def read_labelme(content: dict[str, Any]) -> Objects:
    """Returns the objects in a LabelMe file. Points and lines enclose nothing, and are left out."""
    boxes, names = [], []
    try:
        for shape in content["shapes"]:
            xs, ys = ([_number(point[axis]) for point in shape["points"]] for axis in (0, 1))
            if shape.get("shape_type") == "circle":  # It has its centre and a point on its edge.
                radius = math.dist((xs[0], ys[0]), (xs[1], ys[1]))
                xs, ys = ([centre - radius, centre + radius] for centre in (xs[0], ys[0]))
            if shape.get("shape_type") not in ("point", "points", "line", "linestrip"):
                boxes.append(_around(xs, ys))
                names.append(str(shape["label"]).strip())
    except (LookupError, TypeError) as error:
        raise ValueError(f"a shape lacks its label or its points: {error}") from error
    size = [_number(content.get(side) or 0) for side in ("imageWidth", "imageHeight")]
    return {"bbox": boxes, "category": names, "size": size}


def read_yolo(text: str, names: dict[int, str] | None, keypoints: bool = False) -> Objects:
    """Returns the objects in a YOLO file.

    Each line has a class number, and then a box's centre and size or a polygon's corners. A line
    that a model predicted ends in its confidence, and one for poses ends in keypoints.
    """
    boxes, classes = [], []
    for number, line in enumerate(text.splitlines(), 1):
        words = [word.rstrip(",") for word in line.split()]
        if not words:
            continue
        index, *values = map(_number, words)
        # Each keypoint has a third number, which is 0, 1 or 2.
        is_pose = len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}
        if len(values) >= 6 and not keypoints and not is_pose:
            box = _around(values[:-1:2], values[1::2])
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


def _coco_box(item: dict[str, Any]) -> list[float]:
    attributes = item.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    return _rotated(list(map(_number, item["bbox"])), rotation)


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
                "bbox": list(map(_coco_box, items)),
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
