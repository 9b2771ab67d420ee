"""Boxes come back from every annotation format, and from each convention of a table."""

import json

import datasets
import numpy as np
import pytest
from PIL import Image
from reading import shown, write_lines

from kindling_project.engine import UserError
from kindling_project.engine.detection import without_difficult
from tests import tiny
from tests.harness import prepare

WIDTH, HEIGHT = 64, 48


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.image_model(tmp_path_factory.mktemp("model"))


def images_with_boxes(folder, seed):
    """Gives each image's name and its one box, as corners and a class."""
    folder.mkdir()
    generator, boxes = np.random.default_rng(seed), {}
    for number in range(10):
        pixels = generator.integers(255, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        left, top, width, height = (2 * generator.integers(4, 10, 4)).tolist()
        boxes[f"{number}.png"] = [left, top, left + width, top + height, "ab"[number % 2]]
    return boxes


def on_its_side(left, top, right, bottom):
    """The box that gives this one when it is rotated by 90 degrees."""
    x, y, width, height = (left + right) / 2, (top + bottom) / 2, bottom - top, right - left
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def labelme(folder, boxes):
    for number, (name, (left, top, right, bottom, label)) in enumerate(boxes.items()):
        shape = {"shape_type": "rectangle", "points": [[right, bottom], [left, top]]}
        if number % 2:
            shape = {"shape_type": "polygon", "points": [[left, top], [right, top], [left, bottom]]}
        point = {"shape_type": "point", "points": [[1, 1]], "label": "c"}
        content = {
            "shapes": [shape | {"label": label}, point],
            "imageWidth": WIDTH,
            "imageHeight": HEIGHT,
        }
        (folder / name).with_suffix(".json").write_text(json.dumps(content))


def cvat(folder, boxes):
    box = '<box label="{4}" xtl="{0}" ytl="{1}" xbr="{2}" ybr="{3}" rotation="90"/>'
    images = [
        f'<image name="{name}" width="{WIDTH}" height="{HEIGHT}">'
        f"{box.format(*on_its_side(*corners), label)}</image>"
        for name, (*corners, label) in boxes.items()
    ]
    (folder / "annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>")


def coco_from_cvat(folder, boxes):
    content = {"images": [], "annotations": [], "categories": [{"id": k, "name": k} for k in "ab"]}
    for name, (*corners, label) in boxes.items():
        left, top, right, bottom = on_its_side(*corners)
        content["images"].append({"id": name, "file_name": name})
        item = {"bbox": [left, top, right - left, bottom - top], "attributes": {"rotation": 90}}
        content["annotations"].append(item | {"image_id": name, "category_id": label})
    (folder / "instances.json").write_text(json.dumps(content))


def predicted_polygons(folder, boxes):
    (folder / "classes.txt").write_text("a\nb\n")
    for name, (left, top, right, bottom, label) in boxes.items():
        points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        numbers = [label == "b", *(points / [WIDTH, HEIGHT]).ravel(), 0.91]
        (folder / name).with_suffix(".txt").write_text(" ".join(f"{n:.6f}" for n in numbers))


@pytest.mark.parametrize("write", [labelme, cvat, coco_from_cvat, predicted_polygons])
@pytest.mark.parametrize("seed", range(2))
def test_boxes_come_back_from_annotation_files(tmp_path, model, write, seed):
    boxes = images_with_boxes(tmp_path / "images", seed)
    write(tmp_path / "images", boxes)
    examples = shown("object_detection", tmp_path / "images", model=model)
    assert {row["row"]: row["boxes"][0] for row in examples} == boxes
    assert all(len(row["boxes"]) == 1 for row in examples)


CONVENTIONS = {
    "xywh": lambda left, top, right, bottom: [left, top, right - left, bottom - top],
    "xyxy": lambda *corners: list(corners),
    "cxcywh": lambda x0, y0, x1, y1: [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0],
}


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("prefix", ["", "relative_"])
def test_boxes_come_back_from_a_table(tmp_path, model, convention, prefix):
    boxes = images_with_boxes(tmp_path / "images", 0)
    scale = [WIDTH, HEIGHT] * 2 if prefix else 1
    rows = []
    for name, (*corners, label) in boxes.items():
        box = np.divide(CONVENTIONS[convention](*corners), scale).tolist()
        rows.append({"image": name, "objects": [{"bbox": box, "label": "ab".index(label)}]})
    path = write_lines(tmp_path / "images/metadata.jsonl", rows)
    options = (f"preprocessor.box_format={prefix}{convention}", "data.label_names=[a,b]")
    examples = shown("object_detection", path, *options, model=model)
    assert {row["row"]: row["boxes"][0] for row in examples} == boxes
    if prefix or convention == "xyxy":
        with pytest.raises(UserError, match="box_format"):
            shown("object_detection", path, model=model)


def test_class_names_inside_records_are_kept(tmp_path, model):
    names = datasets.List(datasets.ClassLabel(names=["mask", "glove"]))
    corners = datasets.List(datasets.List(datasets.Value("float32"), 4))
    features = datasets.Features(
        image=datasets.Image(), objects={"bbox": corners, "category": names}
    )
    files = [tmp_path / "images" / name for name in images_with_boxes(tmp_path / "images", 0)]
    rows = [
        {
            "image": {"bytes": file.read_bytes()},
            "objects": {"bbox": [[9, 9, 4, 4]], "category": [n % 2]},
        }
        for n, file in enumerate(files)
    ]
    datasets.Dataset.from_list(rows, features).save_to_disk(tmp_path / "saved")
    examples = shown("object_detection", tmp_path / "saved", model=model)
    assert [row["boxes"][0][4] for row in examples[:2]] == ["mask", "glove"]


def test_a_coco_test_file_with_no_annotations_is_left_out(tmp_path, model):
    (root := tmp_path / "set").mkdir()
    coco_from_cvat(root / "train", images_with_boxes(root / "train", 0))
    listed = [{"id": name, "file_name": name} for name in images_with_boxes(root / "test", 1)]
    (root / "test/info.json").write_text(json.dumps({"images": listed, "categories": []}))
    report = prepare(
        tmp_path, "object_detection", f"model.name={model}", f"data.path={root}"
    ).report
    assert report["rows"] == {"train": 8, "validation": 1, "test": 1, "dropped": 10}


def test_a_difficult_box_is_neither_a_miss_nor_a_false_alarm(tmp_path, model):
    corners = "<bndbox><xmin>{}</xmin><ymin>0</ymin><xmax>{}</xmax><ymax>20</ymax></bndbox>"
    objects = "".join(
        f"<object><name>a</name><difficult>{flag}</difficult>"
        f"{corners.format(left, left + 20)}</object>"
        for flag, left in ((0, 0), (1, 30))
    )
    for name in images_with_boxes(tmp_path / "images", 0):
        (tmp_path / "images" / name).with_suffix(".xml").write_text(
            f"<annotation>{objects}</annotation>"
        )
    data = prepare(
        tmp_path, "object_detection", f"model.name={model}", f"data.path={tmp_path}/images"
    )
    truth = data.examples.column("boxes")[0].values.to_numpy().reshape(-1, 6)
    found = np.float32([[0, 0, 20, 20, 0, 0.9], [31, 0, 50, 20, 0, 0.8], [32, 2, 36, 6, 0, 0.7]])
    found, truth = without_difficult(found, truth)
    assert found[:, 0].tolist() == [0, 32] and truth[:, 0].tolist() == [0]
