"""Shows the first training rows as the model gets them, and names the columns that it does not."""

from ..pipeline import PreparedData
from ..preparation.prepare import Prepared
from ..preprocessing.hooks import Picture, PreprocessorHooks
from ..preprocessing.rows import Rows
from ..preprocessing.targets import Target
from ..sources.base import BOOKKEEPING, FEATURE

SHOWN_ROWS = 10


def first_rows(prepared: Prepared) -> tuple[list[dict[str, object]], list[Picture]]:
    """Returns `examples` for data_report.json, and a picture of each row if the task has them."""
    source, rows = prepared.first_rows(SHOWN_ROWS)
    preprocessor, target = prepared.encoder.preprocessor, prepared.encoder.target
    ids = source["row"].to_pylist()
    shown = [
        {"row": id_} | each for id_, each in zip(ids, preprocessor.show(source, rows), strict=True)
    ]
    if target:
        for example, label in zip(shown, _labels(rows, target), strict=True):
            example["label"] = label
    if type(preprocessor).pictures is PreprocessorHooks.pictures:
        return shown, []
    return shown, list(preprocessor.pictures(prepared.encoder.collate(rows)))


def _labels(rows: Rows, target: Target) -> list[object]:
    if target.kind == "regression":
        return rows.values("label")
    if target.kind == "classes":
        return [target.names[index] for index in rows.values("label")]
    return [[target.names[index] for index in indices] for indices in rows.values("label")]


def unused_columns(data: PreparedData) -> list[str]:
    """Lists the columns that were not read, and those that the preprocessor then passed over."""
    request = data.source.request
    used = {*data.stats["inputs"], *BOOKKEEPING, "label", "group", "time"}
    passed_over = [name for name in data.prepared.source.column_names if name not in used]
    names = [request.columns.get(name, name.removeprefix(FEATURE)) for name in passed_over]
    return data.unused_columns + names
