"""Writes what goes beside an exported model: its settings, its usage code and its model card."""

import ast
import json
import re
import sys
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from ..files import read_json, write_json, write_text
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
    report = {}
    with suppress(OSError):
        report = read_json(run.path / "data_report.json")
    roles = getattr(model.preprocessor, "roles", ())
    answer_roles = getattr(model.preprocessor, "answer_roles", ())
    named = config["data"]["columns"].items()
    own_names = {role: name for role, name in named if isinstance(name, str) and role != "ignore"}
    settings["column_names"] = own_names | report.get("column_names", {})
    settings["required"] = [role for role in roles if role not in answer_roles]
    if model.stats.get("target", {}).get("names") and hasattr(model.task, "decision"):
        settings["decision"] = asdict(model.task.decision)
    write_json(folder / "preprocessing.json", settings | {"missing": MISSING})
    usage = _copy_usage(type(model.task), folder / "usage")
    _write_requirements(folder, library)
    # The stored scores belong to the run's own threshold.
    is_unchanged = config["task"].get("threshold") == model.config.task.get("threshold")
    scores = model.scores if is_unchanged else {}

    section = config["model"] or {}
    from_hub = section.get("pretrained") and HUB_NAME.fullmatch(str(section.get("name")))
    write_page(
        folder / "README.md",
        "model_card.md",
        experiment=config["experiment"],
        library=library,
        base=section["name"] if from_hub else None,
        scores=scores,
        titles=dict(model.task.score_titles),
        breakdown=run.record.get("breakdown") if "test/rows" in scores else {},
        rows=report.get("rows", {}),
        decision=settings.get("decision"),
        signature=signature,
        usage=usage and _example(usage, settings),
        versions=run.record["versions"],
    )


def _example(docstring: str, settings: dict[str, Any]) -> str:
    """Rewrites a usage script's example with the training data's own column names."""
    names = settings["column_names"]
    if "centres" in settings:  # A table's row is made up of each column's usual value.
        row = dict(zip(settings["numbers"], settings["centres"], strict=False))
        row |= dict.fromkeys(settings["dates"], "2024-05-01")
        row |= {name: values[0] for name, values in settings["categories"].items()}
        own = {names.get(name, name.removeprefix(FEATURE)): value for name, value in row.items()}
        return re.sub(r"predict\(\[.*", lambda _: f"predict([{_literal(own)}])", docstring)
    if "horizon" in settings:
        row = dict.fromkeys(settings["columns"], 1.0)
        row |= {name: own[0] for name, own in settings.get("levels", {}).items()}
        row["time"] = "2025-03-03" if settings["dates"] else 0
        own = {names.get(name, name.removeprefix(FEATURE)): value for name, value in row.items()}
        if not settings.get("known"):
            return re.sub(r"predict\(\[.*", lambda _: f"predict([{_literal(own)}])", docstring)
        future = {name: "" if name == next(iter(own)) else value for name, value in own.items()}
        rows = f"[{_literal(own)}] + [{_literal(future)}] * {settings['horizon']}"
        return re.sub(r"predict\(\[.*", lambda _: f"predict({rows})", docstring)
    return re.sub(r'"(\w+)":', lambda key: _literal(names.get(key[1], key[1])) + ":", docstring)


def _literal(value: object) -> str:
    """Returns Python code that cannot end the model card's code block."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\x60").replace("<", "\\x3c")


def _write_requirements(folder: Path, library: str) -> None:
    """Lists the libraries that the model and its usage code need, in the versions here."""
    code = "".join(file.read_text("utf-8") for file in folder.glob("usage/*.py"))
    modules = {"numpy", *re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)}
    modules |= {"onnxruntime"} if library == "onnx" else {"torch", library}
    if re.search(r'load\("Auto(Tokenizer|FeatureExtractor|Processor)', code):
        modules.add("transformers")
    known = metadata.packages_distributions()
    names = sorted({known[name][0] for name in modules - sys.stdlib_module_names if name in known})
    lines = [f"{name}>={metadata.version(name).partition('+')[0]}\n" for name in names]
    write_text(folder / "requirements.txt", "".join(lines))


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
