"""predict.py may replace only earlier predictions, and never a file that it or its run reads."""

import json
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from ..errors import UserError
from .folder import RunFolder


def check_output(output: Path, inputs: Iterable[Path], run: RunFolder) -> None:
    if not output.exists():
        return
    if any(output.samefile(file) for file in inputs):
        raise UserError(f"output would overwrite the input, {output}. Choose another name.")
    trained_on = [Path(name) for name in run.record["data_files"]]
    if any(file.exists() and output.samefile(file) for file in trained_on):
        raise UserError(f"{run.path} was trained on {output}. Choose another output.")
    if not output.is_file() or (output.stat().st_size and not _holds_predictions(output)):
        raise UserError(
            f"{output} exists, and is not a file of predictions. Choose another output, or "
            "remove it first."
        )


def _holds_predictions(path: Path) -> bool:
    """Recognises predictions by their first and last columns.

    A file to which someone has added a column at either end is their work, and does not count.
    """
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            names = pq.read_schema(path).names
        else:
            with path.open("rb") as file:
                line = file.readline(1 << 26)
            if suffix == ".json":  # This is a detector's results, with one box on each line.
                box = json.loads(line.strip(b"[],\n") or b'{"image_id": 0, "score": 0}')
                return {"image_id", "score"} <= set(box) and line.startswith(b"[")
            if suffix == ".jsonl":
                names = list(json.loads(line))
            else:
                names = pyarrow.csv.read_csv(pa.BufferReader(line)).column_names
    except (OSError, ValueError, TypeError):
        return False
    ends_with_error = names[-1:] == ["error"] or names[-2:] == ["error", "file"]
    return names[:1] == ["row"] and ends_with_error
