"""Predictions from a run's best checkpoint. They need neither the training data nor the network."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .. import ranks
from ..data.encoding import Encoder
from ..data.rows import Examples
from ..data.sources.standard import read_rows
from ..errors import UserError
from ..tasks.base import predict_rows
from . import build, devices, storage
from .cli import Config
from .folder import RunFolder
from .saved import open_config
from .storage import ENTRY


class TrainedModel:
    """In a notebook: `TrainedModel("outputs/my-run").predict("new.csv").to_pandas()`."""

    def __init__(
        self,
        run_dir: str | Path,
        trainer: Config | None = None,
        bfloat16: bool = False,
        **data: Any,
    ) -> None:
        """`data` overrides keys of that section, as in columns={"text": "body"}."""
        if trainer is None:
            devices.settle(trainer := {"accelerator": "auto", "devices": 1, "num_nodes": 1}, False)
        self.run, self.overrides = RunFolder(run_dir), {"data": data, "trainer": trainer}
        self.bfloat16, self.config = bfloat16, open_config(self.run, self.overrides)
        saved = storage.load(self.run.best, mmap=True)
        self.stats = saved[ENTRY]["stats"]
        self.task: Any = build.task(self.config, self.stats)
        if not hasattr(self.task, "predict"):
            raise UserError(f"{type(self.task).__name__} needs a predict(batch) method.")
        self.task.setup("predict")
        self.task.load_state_dict(saved["state_dict"])
        self.task.to(devices.own_device(trainer)).eval()

    def predict(self, source: str | Path | list[dict[str, Any]]) -> pa.Table:
        """One row for each row of a path, or of a list of records such as [{"text": "Hello"}]."""
        return pa.concat_tables(self.batches(source))

    def batches(self, source: str | Path | list[dict[str, Any]]) -> Iterator[pa.Table]:
        """The predictions in input order, on rank 0. The other ranks must exhaust it too."""
        held, schema, self.failed = [], None, 0
        for table in self._pieces(source):
            held.append(table)
            faulty = table.select(["row", "error"]).drop_null()
            if len(faulty) and not self.failed:
                self.first_failure = "{row}: {error}".format(**faulty[:1].to_pylist()[0])
            self.failed += len(faulty)
            if schema is None and table.num_columns > 2:
                schema = table.schema
            if schema is not None:  # pieces with only errors wait until the columns are known
                merged = pa.concat_tables(
                    [schema.empty_table(), *held], promote_options="permissive"
                )
                held = []
                yield merged.cast(schema)
        yield from held

    def _pieces(self, source: Any) -> Iterator[pa.Table]:
        records = isinstance(source, list)
        given = self.overrides["data"] | {
            "path": None if records else str(source),
            "streaming": True,
        }
        config = open_config(self.run, self.overrides | {"data": given})
        data = build.datamodule(config, self.stats)
        if records:
            names = {k: v for k, v in data.settings.columns.items() if isinstance(v, str)}
            names = {k: v for k, v in names.items() if k not in names.values()}
            data.dataset = lambda: ({names.get(k, k): v for k, v in r.items()} for r in source)
        parts, request, preprocessor = data.source(labelled=False)
        encoder, size = Encoder(preprocessor, self.stats), data.settings.batch_size // data.rounds
        preprocessor.predicting, self.notes = True, data.notes
        step = max(size, min(preprocessor.encode_rows, 32 * size))
        tables = read_rows(parts, request, data.settings)
        pieces = _encodable_pieces(tables, encoder, step)
        while round_ := list(itertools.islice(pieces, ranks.world_size())):
            mine = round_[ranks.rank() :][:1]
            done = [self._predict(ids, encode(), encoder, size) for ids, encode in mine]
            yield from itertools.chain(*ranks.gather(done))

    def _predict(
        self, ids: Any, encoded: tuple[Examples, np.ndarray, pa.Array], encoder: Encoder, size: int
    ) -> pa.Table:
        (examples, usable, errors), columns = encoded, {}
        if len(usable):
            good = errors.is_null().to_numpy(False)
            with torch.autocast(self.task.device.type, torch.bfloat16, self.bfloat16):
                found = predict_rows(self.task, encoder, examples, usable, size)
            spread = found.take(pa.array(good.cumsum() - 1, mask=~good))
            columns = dict(zip(spread.column_names, spread.columns, strict=True))
        return pa.table({"row": ids, **columns, "error": errors})


def _encodable_pieces(tables: Iterator[pa.Table], encoder: Encoder, step: int) -> Iterator[Any]:
    """Each piece's ids, and a function that encodes it. Only its own rank calls that."""
    if not encoder.preprocessor.needs_all_rows:
        for rows in (table.slice(n, step) for table in tables for n in range(0, len(table), step)):
            yield rows["row"], partial(encoder.encode_now, rows)
        return
    rows = pa.concat_tables(tables)
    examples, usable, errors = encoder.encode_now(rows)
    before = np.append(0, errors.is_null().to_numpy(False).cumsum())
    for start in range(0, len(rows), step):
        end = min(start + step, len(rows))
        piece = examples, usable[before[start] : before[end]], errors[start:end]
        yield rows["row"][start:end], partial(tuple, piece)
