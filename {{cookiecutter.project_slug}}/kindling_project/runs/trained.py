"""Predictions from a run's best checkpoint. They need neither the training data nor the network."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection

from .. import ranks
from ..data.encoding import Encoder
from ..data.rows import Rows
from ..data.sources.standard import read_rows
from ..errors import UserError
from . import build, devices, storage
from .cli import Config
from .folder import RunFolder
from .saved import open_config
from .storage import ENTRY


class TrainedModel:
    """In a notebook: `TrainedModel("outputs/my-run").predict("new.csv").to_pandas()`."""

    def __init__(self, run_dir: str | Path, trainer: Config | None = None, **data: Any) -> None:
        """`data` overrides keys of that section, as in columns={"text": "body"}."""
        if trainer is None:
            devices.settle(trainer := {"accelerator": "auto", "devices": 1, "num_nodes": 1}, False)
        self.run, self.overrides = RunFolder(run_dir), {"data": data, "trainer": trainer}
        config = open_config(self.run, self.overrides)
        saved = storage.load(self.run.best, mmap=True)
        self.stats = saved[ENTRY]["stats"]
        self.task: Any = build.task(config, self.stats)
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
            self.failed += len(table) - table["error"].null_count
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
            data.dataset = lambda: iter(source)
        parts, request, preprocessor = data.source(labelled=False)
        encoder, size = Encoder(preprocessor, self.stats), data.settings.batch_size // data.rounds
        preprocessor.predicting, self.notes = True, data.notes
        step = max(size, min(preprocessor.encode_rows, 32 * size))
        tables = read_rows(parts, request, data.settings)
        pieces = (table.slice(n, step) for table in tables for n in range(0, len(table), step))
        while round_ := list(itertools.islice(pieces, ranks.world_size())):
            mine = round_[ranks.rank() :][:1]
            for done in ranks.gather([self._predict(rows, encoder, size) for rows in mine]):
                yield from done

    @torch.inference_mode()
    def _predict(self, rows: pa.Table, encoder: Encoder, size: int) -> pa.Table:
        examples, usable, errors = encoder.encode_now(rows)
        outputs, columns = [], {}
        for start in range(0, len(usable), size):
            batch = encoder.collate(Rows(examples, usable[start : start + size]))
            output = self.task.predict(move_data_to_device(batch, self.task.device))
            outputs.append(pa.table(apply_to_collection(output, torch.Tensor, torch.Tensor.tolist)))
        if outputs:
            good = errors.is_null().to_numpy(False)
            found = pa.concat_tables(outputs, promote_options="permissive")
            spread = found.take(pa.array(good.cumsum() - 1, mask=~good))
            columns = dict(zip(spread.column_names, spread.columns, strict=True))
        return pa.table({"row": rows["row"], **columns, "error": errors})
