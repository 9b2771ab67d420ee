import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps

from kindling_project.engine import UserError
from kindling_project.engine.detection import boxes
from kindling_project.engine.preprocessing.rows import Rows
from kindling_project.models import detection

from .harness import Command, prepare, read_json, tiny_overrides, train

NAMES = ["cat", "no", "dog"]
#: Each image's classes and corners. The last has none.
MARKS = [[(0, 8, 4, 24, 20), (2, 30, 10, 60, 40)], [(1, 0, 0, 64, 48)], [(2, 1, 2, 33, 30)], []]


def picture(path, marks, seed):
    """Dark noise, with each box painted in its class's channel."""
    pixels = np.random.default_rng(seed).integers(0, 60, (48, 64, 3), np.uint8)
    for kind, left, top, right, bottom in marks:
        pixels[top:bottom, left:right, kind] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def voc(marks, size=(64, 48)):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    items = [f"<object><name>{NAMES[k]}</name>{box.format(*own)}</object>" for k, *own in marks]
    head = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{head}{''.join(items)}</annotation>"


def labelled(folder, form, images=MARKS, first=0):
    numbered = list(enumerate(images, first))
    for n, marks in numbered:
        picture(folder / f"images/{n}.png", marks, n)
        (folder / "labels").mkdir(exist_ok=True)
        if form == "voc":
            (folder / f"labels/{n}.xml").write_text(voc(marks))
        elif form == "yolo" and marks:
            lines = [
                f"{k} {(a + c) / 128:.6f} {(b + d) / 96:.6f} {(c - a) / 64:.6f} {(d - b) / 48:.6f}"
                for k, a, b, c, d in marks
            ]
            (folder / f"labels/{n}.txt").write_text("\r\n".join(lines))
            (folder / "data.yaml").write_text(f"names: [{', '.join(NAMES)}]")
    if form == "coco":
        found = [(n, *mark) for n, marks in numbered for mark in marks]
        content = {
            "images": [{"id": 2 * n + 5, "file_name": f"images/{n}.png"} for n, _ in numbered],
            "categories": [{"id": 3 * k + 2, "name": name} for k, name in enumerate(NAMES)],
            "annotations": [
                {"id": id_, "image_id": 2 * n + 5, "category_id": 3 * k + 2, "iscrowd": 0}
                | {"bbox": [a, b, c - a, d - b], "area": (c - a) * (d - b)}
                for id_, (n, k, a, b, c, d) in enumerate(found, 1)
            ],
        }
        (folder / "boxes.json").write_text(json.dumps(content))
    return folder


def load(tmp_path, path):
    options = tiny_overrides("object_detection", tmp_path)
    whole = ("data.split.validation=0", "data.split.test=0")
    return prepare(tmp_path, "object_detection", f"data.path='{path}'", *options, *whole)


def batch(data, training=False, seed=0):
    return data.encoder.collate(Rows(data.examples, data.rows("train"), training, (seed,)))


def test_three_formats_alone_or_mixed_give_the_same_tensors(tmp_path):
    for form in ("voc", "yolo", "coco"):
        labelled(tmp_path / form, form)
    for name, form, start, end in (("a", "voc", 0, 1), ("b", "coco", 1, 2), ("c", "yolo", 2, 4)):
        labelled(tmp_path / "mixed" / name, form, MARKS[start:end], start)
    loaded = [load(tmp_path, tmp_path / form) for form in ("voc", "yolo", "coco", "mixed")]
    first = batch(loaded[0])
    assert first["boxes"][0].tolist() == [[8, 4, 24, 20], [30, 10, 60, 40]]
    assert first["classes"].tolist() == [[0, 1], [2, -1], [1, -1], [-1, -1]]
    for data in loaded:
        assert data.stats["labels"] == ["cat", "dog", "no"]
        assert all(torch.equal(batch(data)[k], first[k]) for k in ("image", "boxes", "classes"))


def test_faulty_boxes_are_reported(tmp_path):
    marks = [(0, 5, 5, 5, 9), (0, 70, 0, 80, 9), (0, 50, 5, 70, 9)]
    data = load(tmp_path, labelled(tmp_path / "set", "voc", [marks, MARKS[0]]))
    faults = data.report["details"]["faulty_boxes"]
    assert list(faults.values()) == [{"images/0.png": 1}] * 3
    assert batch(data)["boxes"][0, 0].tolist() == [50, 5, 64, 9]


def test_augmentation_keeps_boxes_on_their_objects(tmp_path):
    data, places = load(tmp_path, labelled(tmp_path / "set", "voc", [[(0, 20, 8, 36, 30)]])), set()
    for seed in range(30):
        drawn = batch(data, training=True, seed=seed)
        ys, xs = (drawn["image"][0, ..., 0] > 160).nonzero().T.tolist()
        painted = min(xs), min(ys), max(xs) + 1, max(ys) + 1
        assert drawn["boxes"][0, 0].tolist() == pytest.approx(painted, abs=1)
        places.add(painted)
    assert len(places) > 20


@pytest.mark.parametrize("turn", range(1, 9))
def test_boxes_of_the_stored_image_follow_its_exif_rotation(turn):
    stored = Image.new("L", (64, 48))
    stored.paste(255, (8, 4, 24, 30))
    stored.getexif()[274] = turn
    upright = ImageOps.exif_transpose(stored)
    objects = {"bbox": np.array([[8.0, 4, 16, 26]]), "size": [64, 48]}
    found = boxes.upright_corners(objects, *upright.size, turn, "auto" if turn > 4 else "stored")
    assert tuple(found[0]) == upright.getbbox()


def test_the_detector_learns_and_its_map_is_that_of_its_written_results(tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    draws = np.random.default_rng(0).integers([0, 0, 0, 14, 14], [3, 36, 20, 28, 28], (72, 5))
    images = [[(k, x, y, x + w, y + h)] for k, x, y, w, h in draws.tolist()]
    labelled(tmp_path / "a", "coco", images[:55])
    truth = labelled(tmp_path / "b", "coco", [*images[55:], []], 55) / "boxes.json"
    options = ("data.path=a", "data.test_path=b", "trainer.max_epochs=12", "optimizer.lr=2e-3")
    tiny_model = (*tiny_overrides("object_detection", tmp_path), "preprocessor.size=96")
    scores = train(tmp_path, "object_detection", "run", *tiny_model, *options)
    assert scores["test/map_50"] > 0.5
    devices = ("trainer.accelerator=cpu", "trainer.devices=2")
    Command(tmp_path, "evaluate", "run_dir=run", *devices).succeeds()
    Command(tmp_path, "predict", "run_dir=run", f"input={truth}", "output=out.json").succeeds()
    known = coco.COCO(truth)
    known.dataset["info"] = {}
    judge = COCOeval(known, known.loadRes(str(tmp_path / "out.json")), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    for own in (scores, read_json(tmp_path / "run/evaluation.json")):
        found = [own[f"test/{name}"] for name in ("map", "map_50", "map_75")]
        assert found == pytest.approx(judge.stats[:3], abs=1e-6)
    assert 'class="truth"' in (tmp_path / "run/report.html").read_text("utf-8")


def test_a_transformers_detector_trains_and_exports(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.YolosConfig(image_size=[64, 64], num_detection_tokens=8, **sizes)
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path / "yolos")
    transformers.YolosImageProcessor().save_pretrained(tmp_path / "yolos")
    options = ("model.name=yolos", "preprocessor.size=64", "trainer.max_steps=2")
    assert train(tmp_path, "object_detection", "run", *options)["test/loss"] > 0
    Command(tmp_path, "export", "run_dir=run", "output=out").succeeds()
    names = read_json(tmp_path / "run/data_report.json")["labels"]
    assert list(read_json(tmp_path / "out/config.json")["id2label"].values()) == names


def test_an_annotation_whose_image_is_gone_takes_no_other_sets_image(tmp_path):
    labelled(tmp_path / "set/a", "voc", MARKS[:2])
    labelled(tmp_path / "set/b", "voc", [MARKS[2]])
    (tmp_path / "set/a/images/0.png").unlink()
    data = load(tmp_path, tmp_path / "set")
    assert batch(data)["boxes"][:, 0].tolist() == [[0, 0, 64, 48], [1, 2, 33, 30]]
    assert any("have no image: 'a/labels/0.xml'" in text for text in data.report["warnings"])


def test_split_lists_name_photographs_and_not_their_masks(tmp_path):
    home = labelled(tmp_path / "kit/2007", "voc")
    picture(home / "SegmentationClass/0.png", [], 9)
    (home / "ImageSets/Main").mkdir(parents=True)
    (home / "ImageSets/Main/trainval.txt").write_text("0\n1\n3\n")
    (home / "ImageSets/Main/val.txt").write_text("1\n")
    rows = load(tmp_path, tmp_path / "kit").report["rows"]
    assert rows == {"train": 2, "validation": 1, "test": 0, "dropped": 2}


def test_two_images_with_one_id_are_refused(tmp_path):
    file = labelled(tmp_path / "set", "coco") / "boxes.json"
    content = read_json(file)
    content["images"][3]["id"] = content["images"][0]["id"]
    file.write_text(json.dumps(content))
    with pytest.raises(UserError, match="the same id"):
        load(tmp_path, tmp_path / "set")


def test_rt_detr_gives_each_image_the_loss_that_it_has_alone(tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
    backbone = transformers.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4])
    sizes = {"encoder_hidden_dim": 16, "d_model": 16, "decoder_layers": 2, "num_queries": 10}
    sizes |= {"encoder_in_channels": [8, 16, 16], "decoder_in_channels": [16] * 3}
    config = transformers.RTDetrConfig(backbone_config=backbone, num_denoising=0, **sizes)
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="any_size=false needs a timm backbone"):
        detection.detector(2, tmp_path, pretrained=False, any_size=False)
    model = detection.detector(2, tmp_path, pretrained=False)
    images, classes = torch.randn(2, 3, 64, 64), torch.tensor([[0, -1], [1, 0]])
    boxes = torch.tensor([[8.0, 8, 30, 30], [20, 30, 60, 50]]).expand(2, 2, 4)
    alone = [model(images[[n]], boxes[[n]], classes[[n]])["losses"] for n in (0, 1)]
    assert torch.allclose(model(images, boxes, classes)["losses"], torch.cat(alone))
