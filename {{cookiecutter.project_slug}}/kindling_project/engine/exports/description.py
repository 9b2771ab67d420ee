"""What goes beside an exported model: its settings, the code that applies them, and its card."""

import re
import shutil
from pathlib import Path

from ..files import write_json
from ..reports.pages import write_page
from ..runs.trained import TrainedModel
from ..sources.base import FEATURE
from ..sources.cells import MISSING

USAGE = Path(__file__).parent / "usage"


def describe(model: TrainedModel, folder: Path, library: str, signature: dict[str, str]) -> None:
    run, config = model.run, model.run.config
    sections = (config["preprocessor"] or {}) | config["task"]  # as stored, so without secrets
    if "prefix" in sections:  # usage/ needs the real text, wherever it came from
        sections["prefix"] = model.config["preprocessor"]["prefix"]
    settings = {k: v for k, v in sections.items() if not k.endswith(("name", "_target_"))}
    settings |= {k: v for k, v in model.stats.items() if k not in ("notes", "dialect")}
    write_json(folder / "preprocessing.json", settings | {"missing": MISSING})

    section = config["model"] or {}
    from_hub = section.get("pretrained") and re.fullmatch(
        r"\w[\w.-]*/[\w.-]+", str(section.get("name"))
    )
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
    """Copies the script named after the task, or a class it derives from. Gives its example."""
    named = (USAGE / f"{kind.__module__.rpartition('.')[2]}.py" for kind in task.__mro__)
    if not (script := next(filter(Path.exists, named), None)):
        return None
    code = script.read_text("utf-8")
    folder.mkdir()
    shutil.copyfile(script, folder / "__init__.py")
    for name in re.findall(r"^from \.(\w+) import", code, re.MULTILINE):
        shutil.copyfile(USAGE / f"{name}.py", folder / f"{name}.py")
    return code.split('"""')[1]
