"""Your own code and files in Kindling, beside the plain way: python benchmarks/interfaces.py

Each work runs on a small and a large synthetic input, in this process, so imports are not timed.
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import lightning
import numpy as np
import pandas as pd
import torch
import transformers
from common import header, row
from gpu_inputs import WORDS, make
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from kindling_project import engine

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}
#: This empties the experiment `custom`, and gives it the module below.
BLANK = ("custom", "task._target_=__main__.Module", "data.dataset=null")
BLANK += ("~task.compile", "~task.activation_checkpointing")
#: A work takes a number of rows, and returns Kindling's side and the plain one.
Sides = tuple[Callable[[], object], Callable[[], object]]


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = torch.nn.Linear(16, 3)

    def training_step(self, batch: Any) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters())


class Stream(IterableDataset):
    def __init__(self, rows: TensorDataset) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[object]:
        return (self.rows[number] for number in range(len(self.rows)))


class Data(lightning.LightningDataModule):
    def __init__(self, rows: int, streams: bool) -> None:
        super().__init__()
        self.rows = TensorDataset(torch.randn(rows, 16), torch.randint(3, (rows,)))
        self.streams = streams

    def train_dataloader(self) -> DataLoader:
        if self.streams:
            return DataLoader(Stream(self.rows), 64)
        return DataLoader(self.rows, 64, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(*self.rows[: len(self.rows) // 8]), 64)


def own_lightning(rows: int, streams: bool) -> Sides:
    settings = [*BLANK, "data.path=null", "datamodule._target_=__main__.Data"]
    settings += [f"datamodule.rows={rows}", f"datamodule.streams={streams}"]

    def plain() -> None:
        lightning.Trainer(max_epochs=1, **QUIET).fit(Module(), Data(rows, streams))  # type: ignore[arg-type]

    return lambda: engine.train(engine.compose(*settings, "trainer.max_epochs=1")), plain


class Tokenize:
    def __init__(self) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained("bert")

    def __call__(self, rows: dict[str, Any]) -> Any:
        return self.tokenizer(rows["text"])


class Mapped(engine.MapPreprocessor):
    roles = ("text", "label")

    def __init__(self) -> None:
        function = Tokenize()
        super().__init__(function, transformers.DataCollatorWithPadding(function.tokenizer))


def own_map(rows: int) -> Sides:
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS, size)) for size in generator.integers(3, 60, rows)]
    pd.DataFrame({"text": texts, "label": np.arange(rows) % 3}).to_csv("texts.csv", index=False)

    def plain() -> None:
        function = Tokenize()
        table = datasets.Dataset.from_csv("texts.csv", cache_dir=tempfile.mkdtemp(dir="."))
        table = table.map(function, batched=True, remove_columns="text").train_test_split(0.2)
        collator = transformers.DataCollatorWithPadding(function.tokenizer)
        list(DataLoader(table["train"], 32, shuffle=True, collate_fn=collator))

    settings = [*BLANK, "preprocessor={_target_: __main__.Mapped}"]
    return partial(first_epoch, *settings, "data.path=texts.csv"), plain


def first_epoch(*settings: str) -> None:
    """Reads, checks and encodes the data from a cold cache, and makes an epoch's batches."""
    config = engine.compose(*settings, f"data.cache_dir={tempfile.mkdtemp(dir='.')}")
    datamodule = engine.build_datamodule(config)
    datamodule.setup("fit")
    list(datamodule.train_dataloader())


def table(rows: int) -> pd.DataFrame:
    generator = np.random.default_rng(0)
    numbers = {f"number{n}": generator.normal(size=rows).round(3) for n in range(6)}
    kinds = {f"kind{n}": generator.choice(WORDS[:12], rows) for n in range(4)}
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.integers(0, 999, rows), "D")
    others = {"date": days.strftime("%d.%m.%Y"), "label": generator.choice(["yes", "no"], rows)}
    return pd.DataFrame(numbers | kinds | others)


def read_table(rows: int, suffix: str) -> Sides:
    path, frame = f"table{rows}.{suffix}", table(rows)
    read: Callable[..., object]
    if suffix == "xlsx":
        frame.to_excel(path, index=False)
        read = partial(pd.read_excel, engine="calamine")
    elif suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
        read = partial(pd.read_json, lines=True)
    else:
        frame.to_csv(path, index=False, sep=";", decimal=",")
        read = partial(pd.read_csv, sep=";", decimal=",")
    return partial(first_epoch, "tabular", f"data.path={path}"), partial(read, path)


def predict(rows: int) -> Sides:
    settings = ("text_classification", "model.name=./bert", "trainer.max_steps=1")
    model = engine.train(engine.compose(*settings))
    texts = [" ".join(own) for own in np.random.default_rng(0).choice(WORDS, (rows, 16))]
    classify = transformers.pipeline("text-classification", "bert", batch_size=64)
    return partial(model.predict, [{"text": text} for text in texts]), partial(classify, texts)


#: Each work's function, its plain side's name and its numbers of rows.
WORKS: dict[str, tuple[Callable[[int], Sides], str, tuple[int, ...]]] = {
    "A LightningModule": (partial(own_lightning, streams=False), "Lightning", (2_000, 400_000)),
    "An IterableDataset": (partial(own_lightning, streams=True), "Lightning", (2_000, 400_000)),
    "A MapPreprocessor": (own_map, "datasets", (2_000, 100_000)),
    "A CSV file": (partial(read_table, suffix="csv"), "pandas", (2_000, 400_000)),
    "A JSON Lines file": (partial(read_table, suffix="jsonl"), "pandas", (2_000, 400_000)),
    "An Excel file": (partial(read_table, suffix="xlsx"), "pandas", (2_000, 40_000)),
    "TrainedModel.predict": (predict, "pipeline", (1, 20_000)),
}


def seconds(side: Callable[[], object]) -> float:
    start = time.perf_counter()
    side()
    return time.perf_counter() - start


def main(*patterns: str) -> None:
    datasets.disable_progress_bars()
    make("bert", Path(), toy=True)
    header("Work", "Rows", "Kindling, s", "Beside", "Its seconds", "Times Kindling's")
    for name, (work, peer, sizes) in WORKS.items():
        if patterns and not any(pattern in name for pattern in patterns):
            continue
        for rows in sizes:
            with contextlib.redirect_stdout(io.StringIO()):
                sides = work(rows)
                # The small input runs twice, since its first round pays for further imports.
                for _ in range(2 if rows == sizes[0] else 1):
                    ours, plain = map(seconds, sides)
            row(name, f"{rows:,}", f"{ours:.3f}", peer, f"{plain:.3f}", f"{plain / ours:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(*sys.argv[1:])
