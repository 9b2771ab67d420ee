import io

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image

from kindling_project.engine.preprocessing.rows import Examples, Rows
from kindling_project.engine.vision import pixels
from kindling_project.engine.vision.similar import NEAR_BITS, near_duplicates
from kindling_project.tasks import image_classification as task

from . import tiny
from .harness import ROOT, read_json, train, write_csv


def as_file(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return {"bytes": buffer.getvalue(), "path": None}


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("L", (4, 2), 100), "PNG", [100, 100, 100]),
        (Image.new("I;16", (4, 2), 25700), "PNG", [100, 100, 100]),
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), "PNG", [255, 255, 255]),
        (Image.new("CMYK", (4, 2), (0, 255, 255, 0)), "JPEG", [255, 0, 0]),
        (Image.new("RGB", (4, 2), (0, 0, 255)).convert("P"), "GIF", [0, 0, 255]),
    ],
)
def test_every_mode_becomes_rgb(image, format, colour):
    decoded = pixels.decode(as_file(image, format), 8)
    assert decoded.shape == (2, 4, 3)
    assert decoded[0, 0].tolist() == colour


@pytest.mark.parametrize(("values", "expected"), [([0, 4095], [0, 255]), ([-1.0, 1.01], [0, 255])])
def test_deep_images_use_their_whole_range(values, expected):
    file = as_file(
        Image.fromarray(np.array([values], np.float32 if values[0] else np.uint16)), "TIFF"
    )
    assert pixels.decode(file, 8, pixels.find_levels([file]))[0, :, 0].tolist() == expected


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[274] = 6
    assert pixels.decode(as_file(Image.new("RGB", (40, 20)), "JPEG", exif=exif), 10).shape == (
        20,
        10,
        3,
    )


@pytest.mark.parametrize("limit", [16, 0])
def test_only_training_augments_and_a_row_is_the_same_in_any_share(limit):
    noise = np.random.default_rng(0).integers(0, 255, (40, 50, 3), np.uint8)
    rows = pa.table({"image": [as_file(Image.fromarray(noise))] * 4})
    preprocessor = task.ImagePreprocessor(size=16, decoded_cache_gb=limit, crop_area=0.3, flip=0.5)
    preprocessor = preprocessor.with_stats(preprocessor.survey(rows))
    assert preprocessor.stats["jpeg"] == (limit == 0)
    examples = Examples(pa.table(preprocessor.encode(rows)))

    def batch(place, training, seed):
        return preprocessor.collate(
            Rows(examples, np.array(place), training, (seed,), np.array(place))
        )["image"]

    assert len(torch.cat([batch([0, 1], False, 0), batch([2, 3], False, 1)]).unique(dim=0)) == 1
    assert len(batch([0, 1, 2, 3], True, 0).unique(dim=0)) == 4
    assert torch.equal(batch([1, 3], True, 0), batch([0, 1, 2, 3], True, 0)[1::2])


def test_a_transformers_model_trains_with_its_own_normalisation(tmp_path):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    size = {"height": 16, "width": 16}
    transformers.ViTImageProcessor(size=size, image_mean=[0.1, 0.2, 0.3]).save_pretrained(
        tmp_path / "vit"
    )
    train(tmp_path, "image_classification", "run", "model.name=vit", "debug=one_batch")
    found = read_json(tmp_path / "run/data_report.json")["details"]["input"]
    assert found == {"size": 16, "crop": None, "mean": [0.1, 0.2, 0.3], "std": [0.5] * 3}


def test_a_table_of_paths_with_several_labels(tmp_path):
    files = sorted(ROOT.glob("samples/shapes/*/*.png"))
    rows = [
        (file, file.parent.name + ";odd" * (n % 2) if n else "odd") for n, file in enumerate(files)
    ]
    write_csv(tmp_path / "d.csv", [("image", "label"), *rows, ("absent.png", "odd")])
    model = f"model.name={tiny.image_model(tmp_path / 'model')}"
    transforms = "preprocessor.transforms=[{_target_: torchvision.transforms.v2.RandAugment}]"
    train(
        tmp_path,
        "image_classification",
        "run",
        model,
        "data.path=d.csv",
        transforms,
        "debug=one_batch",
    )
    report = read_json(tmp_path / "run/data_report.json")
    assert (report["target"], report["labels"]) == (
        "multi_label",
        ["circle", "odd", "square", "triangle"],
    )
    assert [(kind["reason"], kind["rows"]) for kind in report["dropped"]] == [
        ("unreadable image", 1)
    ]


def test_near_duplicates_match_a_comparison_of_all_pairs():
    random = np.random.default_rng(0)
    hashes = random.integers(0, 1 << 64, 500, np.uint64)
    flips = [sum(1 << int(bit) for bit in random.choice(64, n % 8, False)) for n in range(500)]
    hashes = np.concatenate([hashes, hashes ^ np.array(flips, np.uint64)])
    clusters, alike, complete = near_duplicates(hashes)
    near = np.bitwise_count(hashes[:, None] ^ hashes) <= NEAR_BITS
    assert ((clusters[:, None] == clusters) == near).all()
    assert alike == 0 and complete
