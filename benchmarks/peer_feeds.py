"""The usual loaders, each over the training rows of Kindling's prepared data.

A function's docstring names it in the table.
"""

import io
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import soundfile
import soxr
import timm.data
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import tv_tensors
from torchvision.datasets import VOCDetection
from torchvision.transforms import v2


class Mapped(torch.utils.data.Dataset):
    def __init__(self, items: Any, function: Any) -> None:
        self.items, self.function = items, function

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.function(self.items[index])


def _paths(data: Any, role: str) -> list[str]:
    index = data.examples.column("index").to_numpy()[data.rows("train")]
    return [file["path"] for file in data.source[role].take(index).to_pylist()]


def _images(data: Any, size: int, transform: Any) -> Any:
    images = Mapped(_paths(data, "image"), lambda path: transform(Image.open(path).convert("RGB")))
    return DataLoader(images, size, shuffle=True)


def image_folder(data: Any, size: int) -> Any:
    """PIL and torchvision, to float32"""
    steps = [v2.RandomResizedCrop(224, (0.4, 1)), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    return _images(data, size, v2.Compose(steps))


def timm_images(data: Any, size: int) -> Any:
    """timm, to uint8"""
    options = {"scale": (0.4, 1), "color_jitter": 0, "use_prefetcher": True}
    return _images(data, size, timm.data.create_transform(224, is_training=True, **options))


def _small_jpeg(path: str) -> Any:
    v2.Resize(256)(Image.open(path)).save(file := io.BytesIO(), "JPEG", quality=90)
    return Image.open(file)


def litdata_images(data: Any, size: int) -> Any:
    """litdata, JPEG at 256 pixels"""
    import litdata

    if not Path("litdata").exists():
        options = {
            "chunk_bytes": "64MB",
            "num_workers": 1,
            "start_method": "fork",
            "verbose": False,
        }
        litdata.optimize(_small_jpeg, _paths(data, "image"), "litdata", **options)
    crop = v2.Compose([v2.RandomResizedCrop(224, (0.4, 1)), v2.RandomHorizontalFlip()])
    stream = litdata.StreamingDataset("litdata", shuffle=True, transform=crop)
    return litdata.StreamingDataLoader(stream, batch_size=size)


def voc_boxes(data: Any, size: int) -> Any:
    """torchvision's VOC reader and v2 transforms, to uint8"""
    from xml.etree import ElementTree

    steps = [v2.ToImage(), v2.ScaleJitter((416, 416), (0.77, 1.3)), v2.RandomHorizontalFlip()]
    steps += [v2.RandomCrop((320, 416), pad_if_needed=True), v2.SanitizeBoundingBoxes()]
    transform = v2.Compose(steps)

    def read(path: str) -> Any:
        file = Path(path).parents[1] / f"Annotations/{Path(path).stem}.xml"
        image, found = (
            Image.open(path),
            VOCDetection.parse_voc_xml(ElementTree.parse(file).getroot()),
        )
        corners = [list(map(int, own["bndbox"].values())) for own in found["annotation"]["object"]]
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        return transform(image, {"boxes": boxes, "labels": torch.zeros(len(corners))})

    def collate(items: list[Any]) -> Any:
        return torch.stack([image for image, _ in items]), [target for _, target in items]

    return DataLoader(Mapped(_paths(data, "image"), read), size, shuffle=True, collate_fn=collate)


def _features(data: Any, path: str) -> dict[str, Any]:
    samples, rate = soundfile.read(path, dtype="float32")
    wave, extractor = (
        soxr.resample(samples.mean(1), rate, 16_000),
        data.encoder.preprocessor.extractor,
    )
    return {"input_values": extractor(wave, sampling_rate=16_000)["input_values"][0]}


def _padded_sounds(data: Any, size: int, rows: Any) -> Any:
    collator = transformers.DataCollatorWithPadding(data.encoder.preprocessor.extractor)
    return DataLoader(rows, size, shuffle=True, collate_fn=collator)


def sounds(data: Any, size: int) -> Any:
    """Decoding and resampling in each epoch"""
    return _padded_sounds(data, size, Mapped(_paths(data, "audio"), partial(_features, data)))


def stored_sounds(data: Any, size: int) -> Any:
    """datasets, with the features stored"""
    rows = datasets.Dataset.from_list([_features(data, path) for path in _paths(data, "audio")])
    return _padded_sounds(data, size, rows.with_format("numpy"))


def padded_texts(data: Any, size: int) -> Any:
    """DataCollatorWithPadding"""
    rows = datasets.Dataset(data.examples.table.select(["input_ids", "label"]))
    collator = transformers.DataCollatorWithPadding(data.encoder.preprocessor.tokenizer)
    return DataLoader(rows.select(data.rows("train")), size, shuffle=True, collate_fn=collator)


def tensors(data: Any, size: int) -> Any:
    """TensorDataset"""
    from kindling_project.engine.preprocessing.rows import Rows

    batch = data.encoder.collate(Rows(data.examples, data.rows("train"), training=True))
    return DataLoader(TensorDataset(*(v.contiguous() for v in batch.values())), size, shuffle=True)
