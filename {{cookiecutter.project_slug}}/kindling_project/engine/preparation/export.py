"""Writes each prepared split as a file, with the cells as they were read."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, check_choice
from ..sources.base import BOOKKEEPING, FEATURE
from ..sources.cells import FILE, LIST_MARK, items
from ..table_files import FORMATS, write_table
from .prepare import Prepared
from .splits import DROPPED, SPLITS


def export_splits(data: Prepared, folder: Path, format: str) -> None:
    check_choice("export_splits", format, [suffix[1:] for suffix in FORMATS])
    index = data.examples.column("index").to_numpy()
    texts = [field.name for field in data.source.schema if field.type == pa.string()]
    lists = [name for name in texts if pc.any(pc.ends_with(data.source[name], LIST_MARK)).as_py()]
    for split in SPLITS[:DROPPED]:
        chosen = np.zeros(len(data.source), bool)
        chosen[index[data.splits == SPLITS.index(split)]] = True
        if chosen.any():
            write_table(folder / f"{split}.{format}", _batches(data, chosen, lists, format))


def _batches(
    data: Prepared, chosen: np.ndarray, lists: list[str], format: str
) -> Iterator[pa.Table]:
    target = data.encoder.target
    for start in range(0, len(chosen), 4096):
        rows = data.source.slice(start, 4096).filter(chosen[start : start + 4096])
        columns = {"id": rows["row"]}
        for name in rows.column_names[len(BOOKKEEPING) :]:
            column = rows[name]
            if name == "label" and target and target.kind == "multi_label":
                column = pa.array(
                    [target.parts(cell or "") for cell in column.to_pylist()], pa.list_(pa.string())
                )
            elif name in lists:
                column = pa.array(map(items, column.to_pylist()), pa.list_(pa.string()))
            elif column.type == FILE and format != "parquet":
                if pc.count(pc.struct_field(column, "bytes")).as_py():
                    raise UserError(
                        f"The {name} files are inside the data, so use export_splits=parquet."
                    )
                column = pc.struct_field(column, "path")
            columns[name.removeprefix(FEATURE)] = column
        yield pa.table(columns)
