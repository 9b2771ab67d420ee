"""The data report: the checks' findings, one real batch, and whether the machine can keep up."""

import itertools
import os
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import cast

import numpy as np
import torch

from .. import ranks
from ..batches.batch import Batch
from ..batches.loader import DataLoader
from ..files import replacing, write_json
from ..ordinary.datamodule import LoaderData
from ..pipeline import PreparedData
from ..preparation.export import export_splits
from ..preprocessing.hooks import Picture
from ..preprocessing.rows import Rows
from ..terminal import say, say_data
from .charts import line_chart
from .first_rows import first_rows, unused_columns
from .pages import write_page
from .profiles import profiles


def report_loaders(data: LoaderData, folder: Path, has_ancestor: bool) -> None:
    """Writes data_report.json for a data module of the user's, whose rows cannot be checked."""
    warnings = list(data.warnings)
    if has_ancestor:
        warnings.append(
            "It is not known whether the run of init_from trained on these validation or test "
            "rows, since your own loaders give them."
        )
    if data.rows:
        say("Rows: " + ", ".join(f"{count:,} {name}" for name, count in data.rows.items()))
    for warning in warnings:
        say(f"Warning: {warning}")
    report = {"rows": data.rows, "warnings": warnings, "fold_split": None}
    write_json(folder / "data_report.json", report)


def report_data(
    data: PreparedData, folder: Path, splits_format: str | None, loader: DataLoader | None = None
) -> None:
    """Writes the data report and splits.csv into `folder`.

    With a `splits_format`, it also writes the splits' rows. With a `loader`, it measures its speed.
    """
    prepared = data.prepared
    report = prepared.report | {"notes": data.source.notes}
    report["batch"], pictures = _batch(data)
    report["examples"], example_pictures = first_rows(prepared)
    report["column_names"] = data.column_names
    report["columns"] = profiles(data)
    report["unused_columns"] = unused_columns(data)
    report["limits"], warnings = _limits(folder, Path(data.settings.cache_dir).expanduser())
    report["warnings"] = report["warnings"] + warnings + _extra_set_warnings(data)
    extra_rows = {name: len(extra.prepared.rows("test")) for name, extra in data.extra.items()}
    report["rows"] = prepared.report["rows"] | extra_rows
    if data.settings.streaming:
        report["notes"] = [
            *data.source.notes,
            "These counts cover only a sample of the stream (data.stream_head).",
        ]
    say_data(report)
    if loader is not None:
        counts = [0, *(count for count in (1, 2, 4, 8) if count <= ranks.cores())]
        report["loader_rows_per_second"] = _rows_per_second(loader)
        speeds = {count: _rows_per_second(_with_workers(loader, count)) for count in counts}
        report["loader_rows_per_second_by_workers"] = speeds
        say("Loader: " + ", ".join(f"{v:,.0f} rows/s with {n} workers" for n, v in speeds.items()))
    with (
        replacing(folder / "splits.csv") as copy,
        (prepared.folder / "splits.csv").open("rb") as file,
    ):
        shutil.copyfileobj(file, copy)
    write_json(folder / "data_report.json", report)
    train = Rows(prepared.examples, prepared.rows("train"))
    write_page(
        folder / "data_report.html",
        report=report,
        pictures=pictures,
        example_pictures=example_pictures,
        charts=[line_chart(*each) for each in prepared.encoder.preprocessor.plots(train)],
    )
    if splits_format:
        export_splits(prepared, folder / "splits", splits_format)


def _extra_set_warnings(data: PreparedData) -> list[str]:
    warnings = []
    for name, extra in data.extra.items():
        if trained := extra.count_trained(data.prepared.lineage(data.settings)):
            warnings.append(
                f"{trained:,} rows of {name} are training rows, which inflates its scores."
            )
        if dropped := sum(kind["rows"] for kind in extra.prepared.report["dropped"]):
            warnings.append(f"{dropped:,} rows of {name} cannot be used, and are not scored.")
    return warnings


def _batch(data: PreparedData) -> tuple[dict[str, object], list[tuple[str, Picture]]]:
    """Describes the tensors of a training batch. Also returns its pictures, with their row ids."""
    prepared = data.prepared
    index = np.random.default_rng(0).permutation(prepared.rows("train"))[: data.settings.batch_size]
    batch = prepared.encoder.collate(Rows(prepared.examples, index, training=True))
    facts: dict[str, object] = {}
    for name, tensor in _by_name(batch).items():
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            values = tensor.double().nan_to_num()
            facts[str(name)] = {
                "shape": list(tensor.shape),
                "type": str(tensor.dtype).removeprefix("torch."),
                "range": [values.min().item(), values.max().item()],
                "is_infinite": bool(tensor.isinf().any()),
            }
    pictures = prepared.encoder.preprocessor.pictures(batch)
    return facts, list(zip(prepared.ids(index[:32]), pictures, strict=False))


def _by_name(batch: object) -> dict[object, object]:
    """Returns a batch as a dictionary. The parts of any other kind of batch are numbered."""
    if isinstance(batch, dict):
        return batch
    parts = batch if isinstance(batch, list | tuple) else [batch]
    return dict(enumerate(parts))


def _limits(folder: Path, cache: Path) -> tuple[dict[str, object], list[str]]:
    """Returns the machine's free space and its limit on open files, and warnings about them."""
    places = {"run folder": folder, "cache": cache, "shared memory": Path("/dev/shm")}
    free = {
        name: shutil.disk_usage(path).free / 1e9 for name, path in places.items() if path.exists()
    }
    facts: dict[str, object] = {f"{name}, free GB": round(value, 1) for name, value in free.items()}
    warnings = [
        f"The {name} has only {value:.2f} GB free, which training may fill."
        for name, value in free.items()
        if value < (0.5 if name == "shared memory" else 2)
    ]
    if sys.platform != "win32":
        max_open_files = os.sysconf("SC_OPEN_MAX")
        facts["open files"] = max_open_files
        if max_open_files < 1024:
            warnings.append("Workers may run out of open files. Raise the limit: ulimit -n 4096.")
    return facts | {"sufficient": not warnings}, warnings


def _with_workers(loader: DataLoader, workers: int) -> DataLoader:
    return DataLoader(
        loader.dataset,
        sampler=loader.sampler,
        batch_size=None,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=loader.pin_memory,
    )


def _rows_per_second(loader: DataLoader) -> float:
    """Times a loader for at least a second, after skipping the batches that workers prefetch."""
    with closing(loader):
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in range(2 + 4 * loader.num_workers):
            next(batches)
        rows, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 1:
            rows += len(cast(Batch, next(batches)).shard.index)
    return round(rows / seconds, 1)
