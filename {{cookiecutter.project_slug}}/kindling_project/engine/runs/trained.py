"""Predictions from a run's best checkpoint. They need neither the training data nor the network."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from .. import ranks
from ..errors import UserError
from ..memory import Trimmer
from ..modules.spreading import wait_for_others
from ..preparation.prepare import Prepared
from ..preparation.source import Source, find_source
from ..preprocessing.encoding import Encoded, Encoder
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Rows
from ..sources.base import KEPT, Observed
from ..sources.standard import read_rows
from . import build, devices, precision, storage
from .config import Config
from .folder import RunFolder, open_run
from .overwriting import check_output
from .predicting import check_can_predict, pieces, predict_encoded, predict_loaders, with_one_schema
from .raw_config import RawConfig
from .saved import open_config, open_data, with_path
from .storage import ENTRY
from .weights import load_weights, set_up_for_predicting

#: One row to predict on, by column name or by role.
Record = dict[str, Any]
RECORDS_AT_ONCE = 4096


def _scores_of(checkpoint: storage.Checkpoint, run: RunFolder) -> dict[str, float]:
    """Returns the scores in metrics.json, or else the checkpoint's own validation scores.

    If the run was extended, metrics.json may describe earlier weights than the checkpoint's.
    """
    saved = checkpoint[ENTRY]["validation"]
    validation = {f"validation/{name}": value for name, value in saved.items()}
    is_best = run.weights.resolve() == run.best.resolve()
    if (
        not is_best
        or run.record["status"] != "finished"
        or not (run.path / "metrics.json").exists()
    ):
        return validation
    # Comparing with repr makes NaN equal to NaN.
    same = all(repr(run.scores.get(name)) == repr(value) for name, value in validation.items())
    return run.scores if same else validation


class TrainedModel:
    """Predicts with a run's best checkpoint, or with the checkpoint at a path within a run.

    In a notebook: `TrainedModel("outputs/my-run").predict("new.csv").to_pandas()`.
    """

    def __init__(
        self,
        run_dir: str | Path,
        trainer: RawConfig | None = None,
        bfloat16: bool | str = "auto",
        overrides: RawConfig | None = None,
        use: str = "predict",
        checkpoint: str | None = None,
        **data: object,
    ) -> None:
        """Loads the model. Further keywords override `data` keys, as in columns={"text": "body"}.

        `overrides` changes other sections, as in {"task": {"max_new_tokens": 20}}.
        """
        if trainer is None:
            trainer = {"accelerator": "auto", "devices": 1, "num_nodes": 1}
            devices.settle(trainer, launched=False)
        self.run = open_run(run_dir, checkpoint)
        changes = {"data": data} | (overrides or {}) | {"trainer": trainer}
        self.config = open_config(self.run, changes, use)
        self._changes = changes
        #: Notes on the input of the latest call.
        self.notes: list[str] = []
        #: How many of that call's rows were truncated, and how many got an error.
        self.truncated = 0
        self.failed = 0
        #: The id and the error of the first row that failed.
        self.first_failure = ""
        saved = storage.load(self.run.weights, mmap=True)
        self.stats = saved[ENTRY]["stats"]
        self.scores = _scores_of(saved, self.run)
        self.task: Any = build.build_task(self.config, self.stats, for_checkpoint=True)
        set_up_for_predicting(self.task, self.config, self.run.record.get("own_loaders", False))
        load_weights(self.task, saved, self.config)
        device = devices.own_device(trainer)
        #: The type that autocast computes in, or None for float32.
        self.dtype = precision.for_predicting(bfloat16, saved, self.task, device)
        precision.hold_frozen(self.task, self.dtype)
        self.task.to(device).eval()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.task.device.type, self.dtype, enabled=self.dtype is not None)

    @cached_property
    def preprocessor(self) -> Preprocessor | None:
        return build.build_preprocessor(self.config)

    def predict(self, source: str | Path | list[Record] | pd.DataFrame | None = None) -> pa.Table:
        """Predicts each row of a path, a DataFrame, or a list such as [{"text": "Hello"}].

        With no source, it predicts the run's own test rows.
        """
        if isinstance(source, pd.DataFrame):
            source = pa.Table.from_pandas(source, preserve_index=False).to_pylist()
        if isinstance(source, list) and not self.config.preprocessor:
            return self._predict_through_file(source)
        return pa.concat_tables(self.batches(source))

    def _predict_through_file(self, records: list[Record]) -> pa.Table:
        """A torch Dataset reads its own rows, so it gets a file of the kind that it trained on."""
        suffix = Path(str(self.run.config["data"]["path"])).suffix.lower()
        if suffix not in (".csv", ".jsonl", ".parquet"):
            raise UserError("This run's own code reads its rows, so give it a path, not records.")
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"rows{suffix}")
            frame = pd.DataFrame(records)
            writers = {
                ".csv": partial(frame.to_csv, index=False),
                ".jsonl": partial(frame.to_json, orient="records", lines=True, double_precision=15),
                ".parquet": frame.to_parquet,
            }
            writers[suffix](file)
            return pa.concat_tables(self.batches(file))

    def batches(
        self, source: str | Path | list[Record] | None, output: Path | None = None
    ) -> Iterator[pa.Table]:
        """Yields the predictions in input order, on rank 0. The other ranks must exhaust it too.

        If `output` names the file that they will go to, this first checks that it may be replaced.
        """
        self.truncated = self.failed = 0
        self.first_failure = ""
        check_can_predict(self.task)
        self._observed = Observed()
        if source is None or self.run.record.get("own_loaders"):
            if self._changes.get("input_columns"):
                raise UserError("input_columns needs an input that this project reads itself.")
            tables = self._predict_loaded(source, output)
        else:
            tables = self._predict(self.find_source(source), output)
        tables = with_one_schema(tables)
        if self.preprocessor and ranks.rank() == 0:
            tables = self.finish(tables, self._observed)
        for table in tables:
            faulty = table.select(["row", "error"]).drop_null()
            if len(faulty) and not self.failed:
                self.first_failure = "{row}: {error}".format(**faulty[:1].to_pylist()[0])
            self.failed += len(faulty)
            yield table

    def finish(self, tables: Iterator[pa.Table], observed: Observed) -> Iterator[pa.Table]:
        assert self.preprocessor is not None
        first = list(itertools.islice(tables, 1))  # The columns' names are known after this.
        preprocessor = self.preprocessor.with_stats(self.stats)
        yield from preprocessor.finish_predictions(itertools.chain(first, tables), observed.names)

    def _predict_loaded(self, source: object, output: Path | None) -> Iterator[pa.Table]:
        """Predicts what the run's data module gives: its test split, or a loader of the user's."""
        changes = self._changes
        if source is not None:
            changes = changes | {"data": changes["data"] | {"path": str(source)}}
        config = open_config(self.run, changes)
        if output:
            inputs = [Path(str(source)).resolve()] if source else []
            ranks.on_rank_zero(lambda: check_output(output, inputs, self.run))
        if self.run.record.get("own_loaders"):
            datamodule = build.build_datamodule(config)
            datamodule.prepare_data()
            datamodule.trainer = self.task._trainer
            with self._autocast():
                yield from predict_loaders(self.task, datamodule)
            return
        data = open_data(config, self.run).data
        prepared, self._observed.names = data.prepared, data.column_names
        rows = prepared.rows("test")
        if not len(rows):
            raise UserError("The run has no test rows. Give the rows to predict on as input=PATH.")
        self.notes = ["No input was given, so these are the rows of the run's test split."]
        size = self._piece_size(prepared.encoder)
        parts = np.split(rows, range(size, len(rows), size))
        for first in range(0, len(parts), ranks.world_size()):
            done = []
            for own in parts[first + ranks.rank() :][:1]:
                table = self._predict_prepared(prepared, own)
                done.append(table.add_column(0, "row", pa.array(prepared.ids(own), pa.string())))
            wait_for_others(self.task)
            yield from itertools.chain(*ranks.gather(done))

    def _predict_prepared(self, prepared: Prepared, rows: np.ndarray) -> pa.Table:
        """A row whose encoding holds its answer, as a language model's does, is encoded again."""
        preprocessor = prepared.encoder.preprocessor
        is_same = type(preprocessor).encode_for_prediction is Preprocessor.encode_for_prediction
        if is_same or prepared.identities.request.needs_all_rows:
            encoded = Encoded(prepared.examples, rows, pa.nulls(len(rows), pa.string()))
            return self.predict_piece(prepared.encoder, encoded, predicting=False)
        source = prepared.source.take(Rows(prepared.examples, rows).array("index"))
        answers = [name for name in preprocessor.answer_roles if name in source.column_names]
        encoder = Encoder(preprocessor, self.stats, predicting=True)
        encoded = encoder.encode_now(source.drop_columns(answers))
        return self.predict_piece(encoder, encoded, predicting=True)

    @property
    def _batch_size(self) -> int:
        data = self.config.data
        if data.eval_batch_size != "auto":
            return int(data.eval_batch_size)
        return data.batch_size // self.config.trainer.get("accumulate_grad_batches")

    def _piece_size(self, encoder: Encoder) -> int:
        """A piece goes whole to one rank, so its batches are the same on any number of them."""
        size = self._batch_size
        return max(size, min(encoder.preprocessor.encode_batch_size, 128 * size))

    def predict_piece(self, encoder: Encoder, encoded: Encoded, predicting: bool) -> pa.Table:
        fits_size = self.config.data.eval_batch_size == "auto"
        with self._autocast():
            return predict_encoded(
                self.task, encoder, encoded, self._batch_size, fits_size, predicting
            )

    @cached_property
    def _for_records(self) -> Config:
        """Checking a config takes longer than predicting a few records, so it is done once."""
        config = with_path(self.config, None)
        # They come from a generator, which is read a batch at a time in case it is a live feed.
        config.data.batch_size = RECORDS_AT_ONCE
        return config

    def find_source(self, rows: str | Path | list[Record]) -> Source:
        config = self._for_records if isinstance(rows, list) else with_path(self.config, str(rows))
        make_dataset = build.dataset_factory(config)
        if isinstance(rows, list):
            make_dataset = partial(_with_column_names, rows, config.data.columns)
        source = find_source(config.data, self.preprocessor, make_dataset, self.stats, True)
        kept: Any = self._changes.get("input_columns") or []
        source.request.kept = kept if kept == "all" else list(map(str, np.ravel(kept)))
        return source

    def _predict(self, source: Source, output: Path | None) -> Iterator[pa.Table]:
        """Splits the rows into pieces, which the ranks take in turn and rank 0 gathers."""
        if output:
            ranks.on_rank_zero(lambda: check_output(output, source.files, self.run))
        self.notes = source.notes
        several_files = len({part.name for part in source.parts}) > 1
        encoder = Encoder(source.preprocessor, self.stats, predicting=True)
        preprocessor = encoder.preprocessor
        settings = source.settings
        tables = read_rows(source.parts, source.request, settings, observed=self._observed)
        waiting = pieces(tables, encoder, self._piece_size(encoder), source.request.needs_all_rows)
        truncated = 0
        trim = Trimmer()
        while one_for_each_rank := list(itertools.islice(waiting, ranks.world_size())):
            done = []
            if ranks.rank() < len(one_for_each_rank):  # At the end, some ranks may get no piece.
                rows, encode = one_for_each_rank[ranks.rank()]
                encoded = encode()
                truncated += preprocessor.count_truncated(Rows(encoded.examples, encoded.usable))
                table = self.predict_piece(encoder, encoded, predicting=True)
                table = _with_inputs(table, rows)
                done.append(table.append_column("file", rows["file"]) if several_files else table)
            wait_for_others(self.task)
            yield from itertools.chain(*ranks.gather(done))
            trim()
        self.truncated = int(ranks.all_sum(truncated)[0])


def _with_inputs(predictions: pa.Table, rows: pa.Table) -> pa.Table:
    """Puts the rows' ids and their kept columns first. A name that is taken gets a prefix."""
    columns = {"row": rows["row"]}
    for name in (name.removeprefix(KEPT) for name in rows.column_names if name.startswith(KEPT)):
        is_taken = name in (
            "row",
            "prediction",
            "score",
            "error",
            "file",
            *predictions.column_names,
        )
        columns[f"input_{name}" if is_taken else name] = rows[KEPT + name]
    return pa.table(columns | dict(zip(predictions.column_names, predictions.columns, strict=True)))


def _with_column_names(records: list[Record], columns: RawConfig) -> Iterator[Record]:
    """Renames each key that is a role, such as `text`, to the run's column for that role."""
    names = {role: name for role, name in columns.items() if isinstance(name, str)}
    names = {role: name for role, name in names.items() if role not in names.values()}
    for record in records:
        yield {names.get(key, key): value for key, value in record.items()}
