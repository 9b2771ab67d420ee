"""Writes what goes beside an exported model: its settings, its usage code and its model card."""

import ast
import re
from pathlib import Path

from ..files import write_json
from ..reports.pages import write_page
from ..runs.trained import TrainedModel
from ..sources.base import FEATURE
from ..sources.names import MISSING

ENGINE = Path(__file__).parents[1]
RELATIVE_IMPORT = re.compile(r"^from (?P<dots>\.+)(?P<module>[\w.]+) import", re.MULTILINE)
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def describe(model: TrainedModel, folder: Path, library: str, signature: dict[str, str]) -> None:
    run, config = model.run, model.run.config
    # The stored config holds no secrets. Only `prefix` is resolved, since usage/ needs its text.
    sections = (config["preprocessor"] or {}) | config["task"]
    if "prefix" in sections:
        sections["prefix"] = model.config.preprocessor.get("prefix")
    settings = {k: v for k, v in sections.items() if not k.endswith(("name", "_target_"))}
    settings |= {k: v for k, v in model.stats.items() if k not in ("notes", "dialect")}
    write_json(folder / "preprocessing.json", settings | {"missing": MISSING})

    section = config["model"] or {}
    from_hub = section.get("pretrained") and HUB_NAME.fullmatch(str(section.get("name")))
    write_page(
        folder / "README.md",
        "model_card.md",
        experiment=config["experiment"],
        library=library,
        base=section["name"] if from_hub else None,
        scores=model.scores,
        signature=signature,
        columns=[name.removeprefix(FEATURE) for name in model.stats["inputs"] if FEATURE in name],
        usage=_copy_usage(type(model.task), folder / "usage"),
        versions=run.record["versions"],
    )


def _copy_usage(task: type, folder: Path) -> str | None:
    """Copies the script that is named after the task or a base class, and returns its example."""
    modules = [base.__module__.rpartition(".")[2] for base in task.__mro__]
    scripts = [script for module in modules for script in ENGINE.glob(f"*/usage/{module}.py")]
    if not scripts:
        return None
    folder.mkdir()
    _copy_with_imports(scripts[0], folder / "__init__.py")
    return ast.get_docstring(ast.parse(scripts[0].read_bytes()), clean=False)


def _copy_with_imports(source: Path, target: Path) -> None:
    """Copies a module, and puts the engine's modules that it imports beside it."""

    def copy_imported(match: re.Match[str]) -> str:
        parts = match["module"].split(".")
        imported = source.parents[len(match["dots"]) - 1].joinpath(*parts).with_suffix(".py")
        _copy_with_imports(imported, target.with_name(imported.name))
        return f"from .{imported.stem} import"

    target.write_text(RELATIVE_IMPORT.sub(copy_imported, source.read_text("utf-8")), "utf-8")
