"""Predictions from a run's best checkpoint. They need neither the training data nor the network."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from .. import ranks
from ..errors import UserError
from ..memory import Trimmer
from ..preparation.source import Source, find_source
from ..preprocessing.encoding import Encoder
from ..preprocessing.rows import Rows
from ..sources.standard import read_rows
from . import build, devices, storage
from .folder import RunFolder
from .overwriting import check_output
from .predicting import pieces, predict_encoded, with_one_schema
from .raw_config import RawConfig
from .saved import open_config, with_path
from .storage import ENTRY

#: One row to predict on, by column name or by role.
Record = dict[str, Any]


def _scores_of(entry: dict[str, Any], run: RunFolder) -> dict[str, float]:
    """A checkpoint's scores. metrics.json may be of earlier weights, if the run was extended."""
    validation = {f"validation/{name}": value for name, value in entry["validation"].items()}
    if run.record["status"] != "finished" or not (run.path / "metrics.json").exists():
        return validation
    same = all(repr(run.scores.get(name)) == repr(value) for name, value in validation.items())
    return run.scores if same else validation


class TrainedModel:
    """In a notebook: `TrainedModel("outputs/my-run").predict("new.csv").to_pandas()`."""

    def __init__(
        self,
        run_dir: str | Path,
        trainer: RawConfig | None = None,
        bfloat16: bool = False,
        overrides: RawConfig | None = None,
        use: str = "predict",
        **data: Any,
    ) -> None:
        """`data` overrides keys of that section, as in columns={"text": "body"}.

        `overrides` holds other sections, as in {"task": {"max_new_tokens": 20}}.
        """
        if trainer is None:
            trainer = {"accelerator": "auto", "devices": 1, "num_nodes": 1}
            devices.settle(trainer, launched=False)
        self.run, self.bfloat16 = RunFolder(run_dir), bfloat16
        changes = {"data": data} | (overrides or {}) | {"trainer": trainer}
        self.config = open_config(self.run, changes, use)
        #: Of the latest call: notes on its input, and the rows that were cut or got an error.
        self.notes: list[str] = []
        self.truncated, self.failed, self.first_failure = 0, 0, ""
        saved = storage.load(self.run.best, mmap=True)
        self.stats = saved[ENTRY]["stats"]
        self.scores = _scores_of(saved[ENTRY], self.run)
        self.task: Any = build.build_task(self.config, self.stats)
        if not hasattr(self.task, "predict"):
            raise UserError(f"{type(self.task).__name__} needs a predict(batch) method.")
        self.task.setup("predict")
        self.task.load_state_dict(saved["state_dict"])
        self.task.to(devices.own_device(trainer)).eval()

    def predict(self, source: str | Path | list[Record]) -> pa.Table:
        """One row for each row of a path, or of a list of records such as [{"text": "Hello"}]."""
        return pa.concat_tables(self.batches(source))

    def batches(
        self, source: str | Path | list[Record], output: Path | None = None
    ) -> Iterator[pa.Table]:
        """The predictions in input order, on rank 0. The other ranks must exhaust it too.

        If they are meant for the file `output`, it is first checked that it may be replaced.
        """
        self.truncated = self.failed = 0
        for table in with_one_schema(self._predict(self._find_source(source), output)):
            faulty = table.select(["row", "error"]).drop_null()
            if len(faulty) and not self.failed:
                self.first_failure = "{row}: {error}".format(**faulty[:1].to_pylist()[0])
            self.failed += len(faulty)
            yield table

    def _find_source(self, rows: str | Path | list[Record]) -> Source:
        config = with_path(self.config, None if isinstance(rows, list) else str(rows))
        make_dataset = build.dataset_factory(config)
        if isinstance(rows, list):
            make_dataset = partial(_with_column_names, rows, config.data.columns)
        preprocessor = build.build_preprocessor(config)
        return find_source(config.data, preprocessor, make_dataset, self.stats, predicting=True)

    def _predict(self, source: Source, output: Path | None) -> Iterator[pa.Table]:
        """The rows are cut into pieces, and the ranks take one piece each in turn."""
        if output:
            ranks.on_rank_zero(lambda: check_output(output, source.files, self.run))
        self.notes = source.notes
        several_files = len({part.name for part in source.parts}) > 1
        encoder = Encoder(source.preprocessor, self.stats, predicting=True)
        preprocessor, settings = encoder.preprocessor, source.settings
        batch_size = settings.batch_size // self.config.trainer.get("accumulate_grad_batches")
        piece_size = max(batch_size, min(preprocessor.encode_batch_size, 32 * batch_size))
        tables = read_rows(source.parts, source.request, settings)
        waiting = pieces(tables, encoder, piece_size, source.request.needs_all_rows)
        truncated, trim = 0, Trimmer()
        while round_ := list(itertools.islice(waiting, ranks.world_size())):
            done = []
            for rows, encode in round_[ranks.rank() : ranks.rank() + 1]:
                encoded = encode()
                truncated += preprocessor.count_truncated(Rows(encoded.examples, encoded.usable))
                with torch.autocast(self.task.device.type, torch.bfloat16, self.bfloat16):
                    table = predict_encoded(self.task, encoder, encoded, batch_size)
                table = table.add_column(0, "row", rows["row"])
                done.append(table.append_column("file", rows["file"]) if several_files else table)
            yield from itertools.chain(*ranks.gather(done))
            trim()
        self.truncated = int(ranks.all_sum(truncated)[0])


def _with_column_names(records: list[Record], columns: RawConfig) -> Iterator[Record]:
    """Renames the keys that are roles to the columns that the run reads for them."""
    names = {role: name for role, name in columns.items() if isinstance(name, str)}
    names = {role: name for role, name in names.items() if role not in names.values()}
    for record in records:
        yield {names.get(key, key): value for key, value in record.items()}
