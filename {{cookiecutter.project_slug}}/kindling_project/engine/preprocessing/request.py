"""Builds the request to the sources: a Preprocessor's roles, under their `data.columns` names."""

import copy

from ..errors import UserError, suggestion
from ..settings import DataSettings
from ..sources.base import FEATURE, Request
from ..sources.derived import name_regex
from ..sources.spelling import Dialect
from .preprocessor import Preprocessor
from .rows import Stats

#: Roles that any task can have. They are read only if `data.columns` names them.
BY_NAME = ("group", "split")


#: The keys that a torch Dataset has no use for, since it reads its own files.
READING_KEYS: tuple[str, ...] = (
    "column_names",
    "sheet",
    "encoding",
    "decimal",
    "day_first",
    "files_in",
    "map",
)
READING_KEYS += ("separator", "name_pattern")


def check_settings(preprocessor: Preprocessor, settings: DataSettings, reads_itself: bool) -> None:
    """Refuses the keys that would have no effect on a new run's data."""
    if not preprocessor.has_target:
        chosen: dict[str, object] = {
            "target": settings.target != "auto",
            "label_separator": settings.label_separator,
        }
        if key := _first_set(chosen):
            raise UserError(f"This task has no use for data.{key}. Leave it out.")
    if reads_itself:
        chosen = {key: getattr(settings, key) is not None for key in READING_KEYS}
        chosen |= {f"columns.{role}": name for role, name in settings.columns.items()}
        chosen |= {f"splits.{split}": names for split, names in settings.splits.items()}
        chosen |= {"label_names": settings.label_names, "pair.path": settings.pair.path}
        if key := _first_set(chosen):
            raise UserError(
                f"data.{key} has no effect on a torch Dataset, which reads its own rows. To "
                "stratify or group its splits, give it the attribute `targets` or `groups`."
            )


def _first_set(values: dict[str, object]) -> str | None:
    return next((key for key, value in values.items() if value), None)


def make_request(
    preprocessor: Preprocessor,
    settings: DataSettings,
    stats: Stats | None = None,
    predicting: bool = False,
) -> Request:
    """Asks for the columns to train on or, given a model's `stats`, those it was trained on."""
    named = {role: str(name) for role, name in settings.columns.items() if name is not None}
    label_columns = _label_columns(preprocessor, settings)
    if label_columns:
        named["label"] = label_columns[0]
    time = settings.columns.get("time")
    time_columns = list(map(str, time)) if isinstance(time, list) else []
    if time_columns:
        named["time"] = time_columns[0]
    if settings.name_pattern:  # A field that is named after one of these roles has that role.
        fields = name_regex(settings.name_pattern).groupindex
        named = {role: role for role in BY_NAME if role in fields} | named
    known = [*preprocessor.roles, *preprocessor.optional_roles, *BY_NAME, "id", "time", "ignore"]
    unknown = [role for role in named if role not in known]
    if unknown:
        role = unknown[0]
        hint = suggestion(role, known, "data.columns.")
        raise UserError(f"This task has no data.columns.{role}. {hint}")

    if stats is None:
        optional = [*preprocessor.optional_roles, "id"]
        required = [*preprocessor.roles, *(role for role in (*optional, *BY_NAME) if role in named)]
        if settings.split.by == "time":
            required.append("time")
    else:
        optional = ["id"]
        required = _trained_roles(preprocessor, stats, predicting)

    ignore = settings.columns.get("ignore") or []
    if not isinstance(ignore, list):
        ignore = [ignore]
    sources = settings.path if isinstance(settings.path, list) else []
    mapped = settings.map or any(isinstance(item, dict) and "map" in item for item in sources)
    request = Request(
        required={role: named.get(role, role.removeprefix(FEATURE)) for role in required},
        optional={role: named.get(role, role) for role in optional if role not in required},
        file_roles=dict(preprocessor.file_roles),
        ignore=[str(name) for name in ignore],
        in_file=not mapped,
        label_columns=[] if predicting else label_columns,
        time_columns=time_columns if len(time_columns) > 1 else [],
        dialect=_trained_dialect(stats, settings) if stats else {},
        typed=("time",) if "label" in preprocessor.answer_roles else ("time", "label"),
        for_trained_model=stats is not None,
        predicting=predicting,
        layouts=preprocessor.layouts,
        readers=preprocessor.readers(),
    )
    return preprocessor.adjust_request(request)


def _label_columns(preprocessor: Preprocessor, settings: DataSettings) -> list[str]:
    """Returns `data.columns.label` if it is a list, which names a 0/1 column for each label."""
    names = settings.columns.get("label")
    if not isinstance(names, list):
        return []
    if not preprocessor.has_target or len(names) < 2:
        raise UserError(
            "data.columns.label takes one name. Only a classifier takes a list of two or more, "
            "with a column of 0 and 1 for each label."
        )
    return list(map(str, names))


def _trained_dialect(stats: Stats, settings: DataSettings) -> Dialect:
    """Returns the dialect of a model's training data, with what its config said about the file."""
    described = {key: value for key, value in settings.training_file.items() if value}
    if "column_names" in described:
        described["classes"] = stats.get("target", {}).get("names", [])
    return copy.deepcopy(stats["dialect"]) | described


def _trained_roles(preprocessor: Preprocessor, stats: Stats, predicting: bool) -> list[str]:
    used = set(stats["inputs"])
    if "label" in preprocessor.roles:
        used.add("label")
    if predicting:
        used -= set(preprocessor.answer_roles)
    roles = [role for role in (*preprocessor.roles, *preprocessor.optional_roles) if role in used]
    return roles + [role for role in stats["inputs"] if role.startswith(FEATURE)]
