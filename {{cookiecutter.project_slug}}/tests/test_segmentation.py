import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from kindling_project.engine import Rows, UserError, masks
from kindling_project.models.segmentation import Segmenter

from . import tiny
from .harness import ROOT, Command, prepare, read_csv, train, write_csv

COLOURS = np.array([(0, 0, 0), (0, 128, 0), (200, 0, 0)], np.uint8)


def truth(number):
    classes = np.zeros((32, 48), np.uint8)
    classes[4:12, 2 * number : 2 * number + 10], classes[20:28, 8:40] = 1, 2
    return classes


def in_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette(COLOURS.tobytes())
    return image


SPELLINGS = {
    "indices": Image.fromarray,
    "greys": lambda classes: Image.fromarray(np.uint8([0, 128, 255])[classes]),
    "16 bits": lambda classes: Image.fromarray(classes.astype(np.uint16) * 1000),
    "palette": in_palette,
    "colours": lambda classes: Image.fromarray(COLOURS[classes]),
    "quantised": lambda classes: (
        Image.fromarray(COLOURS[classes])
        .quantize(3 + int(classes[4, 0]))
        .remap_palette([1, 0, 2] if classes[4, 0] else [0, 1, 2])
    ),
    "half the size": lambda classes: Image.fromarray(classes[::2, ::2]),
}
LAYOUTS = [
    ("{}.bmp", "{}.png"),
    ("{}.png", "{}_mask.png"),
    ("photos/{}.png", "outlines/{}.png"),
    ("JPEGImages/{}.jpg", "SegmentationClass/{}.PNG"),
    ("case{}/image.png", "case{}/label.png"),
    ("images/img_{}.tif", "masks/mask_{}.png"),
]


def write_set(folder, layout=("images/{}.png", "masks/{}.png"), spell=Image.fromarray):
    for number in range(12):
        image, mask = (folder / "data" / name.format(f"{number:02}") for name in layout)
        for path in (image, mask):
            path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(
            np.random.default_rng(number).integers(256, size=(32, 48, 3), dtype=np.uint8)
        ).save(image)
        spell(truth(number)).save(mask)


def read(folder, *options, path="data"):
    model = f"model.name={tiny.image_model(folder / 'model')}"
    data = prepare(folder, "segmentation", f"data.path={folder / path}", model, *options)
    return data, np.array(list(data.encoder.preprocessor.masks(Rows(data.examples, np.arange(12)))))


def assert_true(found):
    assert np.array_equal(found, list(map(truth, range(12))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_are_paired_by_name(tmp_path, layout):
    write_set(tmp_path, layout)
    assert_true(read(tmp_path)[1])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_classes(tmp_path, spelling):
    write_set(tmp_path, spell=SPELLINGS[spelling])
    assert_true(read(tmp_path)[1])


def test_a_table_and_coco_polygons_give_the_same_classes(tmp_path):
    write_set(tmp_path)
    rows = [(f"data/images/{n:02}.png", f"data/masks/{n:02}.png") for n in range(12)]
    write_csv(tmp_path / "d.csv", [("image", "mask"), *rows])
    assert_true(read(tmp_path, path="d.csv")[1])
    coco = {
        "images": [
            {"id": n, "file_name": f"{n:02}.png", "width": 48, "height": 32} for n in range(12)
        ],
        "categories": [{"id": 0, "name": "bar"}, {"id": 7, "name": "a box"}],
        "annotations": [
            {
                "image_id": n,
                "category_id": kind,
                "segmentation": [[x, y, end, y, end, y + 8, x, y + 8]],
            }
            for n in range(12)
            for kind, x, end, y in ((7, 2 * n, 2 * n + 10, 4), (0, 8, 40, 20))
        ],
    }
    (tmp_path / "data/images/coco.json").write_text(json.dumps(coco))
    data, found = read(tmp_path, path="data/images")
    assert data.stats["labels"] == ["background", "a box", "bar"]
    assert_true(found)


def test_255_is_ignored_among_indices_and_is_a_class_beside_0(tmp_path):
    write_set(tmp_path, spell=lambda classes: Image.fromarray(np.uint8([0, 1, 255])[classes]))
    data, found = read(tmp_path)
    assert data.stats["labels"] == ["0", "1"] and found[0, 20, 8] == masks.IGNORED
    layout = ("images/{}.png", "masks/{}.jpg")
    write_set(
        tmp_path / "b", layout, lambda classes: Image.fromarray(np.uint8([0, 255, 255])[classes])
    )
    assert np.array_equal(read(tmp_path / "b")[1][3], truth(3) > 0)


def test_a_mask_of_another_shape_is_reported(tmp_path):
    write_set(tmp_path, spell=lambda classes: Image.fromarray(classes.T))
    with pytest.raises(UserError, match="32 by 48, and its image 48 by 32"):
        read(tmp_path)


def test_augmentation_moves_an_image_and_its_mask_together(tmp_path):
    write_set(tmp_path)
    preprocessor = read(tmp_path)[0].encoder.preprocessor
    for draws in np.random.default_rng(0).random((20, 5)):
        image, mask = preprocessor.augment((100 * truth(3), truth(3)), draws)
        assert np.mean((np.round(image / 100) == mask)[mask != masks.IGNORED]) > 0.92


@pytest.mark.parametrize("shape", [(1, 1), (20, 90), (32, 32), (33, 200)])
def test_tiles_put_each_pixel_back_in_its_place(shape):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    logits = masks.tiled_logits(image, 32, lambda tiles: tiles.transpose(0, 3, 1, 2))
    assert np.allclose(logits, image.transpose(2, 0, 1), atol=1e-3)


def test_the_score_is_that_of_the_written_masks_and_an_edited_one_is_kept(tmp_path):
    options = (f"model.name={tiny.image_model(tmp_path / 'model')}", "preprocessor.short_side=40")
    options += ("preprocessor.tile=32", "trainer.max_epochs=15", "optimizer.lr=3e-3")
    scores = train(tmp_path, "segmentation", "run", *options)
    predict = ("predict", "run_dir=run", "output=out.csv")
    Command(tmp_path, *predict).succeeds()
    rows = read_csv(tmp_path / "out.csv")
    found = np.concatenate([np.ravel(Image.open(tmp_path / row["prediction"])) for row in rows])
    files = [ROOT / "samples/regions" / row["row"].replace("images", "masks") for row in rows]
    true = np.concatenate([np.ravel(Image.open(file)) for file in files])
    ious = [
        ((found == n) & (true == n)).sum() / ((found == n) | (true == n)).sum() for n in range(3)
    ]
    assert scores["test/miou"] == pytest.approx(np.mean(ious)) and scores["test/miou"] > 0.7
    Command(tmp_path, *predict).succeeds()
    (tmp_path / rows[0]["prediction"]).write_bytes(b"corrected by hand")
    assert "not an earlier prediction" in Command(tmp_path, *predict).is_refused()


ENCODERS = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "segformer": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4},
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4},
    "vit": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "dinov2": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_a_transformers_encoder_is_trained_through(tmp_path, kind):
    transformers.AutoConfig.for_model(kind, **ENCODERS[kind]).save_pretrained(tmp_path)
    model = Segmenter(3, 64, tmp_path, pretrained=False)
    logits = model(torch.randn(2, 3, 64, 64))
    assert logits.shape == (2, 3, 64, 64)
    logits.square().sum().backward()
    assert any(own.grad is not None and own.grad.any() for own in model.backbone.parameters())
