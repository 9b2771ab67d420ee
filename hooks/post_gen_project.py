"""Turns the copied project into the one that was asked for: prunes, renames, and fills in answers.

No file is rendered by Jinja, so the template's folder is itself a project that runs. The hook is
deterministic and offline, as `cruft update` needs.
"""

import json
import re
import shutil
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | jsonify }}""")
PACKAGE, SLUG = "kindling_project", "kindling-project"
LOGGERS = {"tensorboard": "tensorboard>=2.19", "wandb": "wandb>=0.22", "mlflow": "mlflow>=3.5"}
#: Left behind by working in the template's folder.
STRAY = ("__pycache__", ".*_cache", ".cache", ".venv", "outputs")


def needs(task: str, kind: str) -> set[str]:
    """A task's files or dependencies. Whatever no task lists belongs to every project."""
    own = [f"{PACKAGE}/tasks/{task}.py", f"configs/experiment/{task}.yaml"]
    own += [
        f"docs/tasks/{task}.md",
        f"tests/test_{task}.py",
        f"{PACKAGE}/engine/exports/usage/{task}.py",
    ]
    entry = ANSWERS["_tasks"][task]
    entries = [entry, *(ANSWERS["_parts"][name] for name in entry["parts"])]
    listed = [item.replace("PACKAGE", PACKAGE) for part in entries for item in part.get(kind, [])]
    return {*listed, *(own if kind == "files" else [])}


def unneeded(tasks: list[str], kind: str) -> set[str]:
    everything = {item for task in ANSWERS["_tasks"] for item in needs(task, kind)}
    return everything - {item for task in tasks for item in needs(task, kind)}


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def edit(name: str | Path, changes: dict[str, str], drop: tuple[str, ...] = ()) -> None:
    """Replaces texts, in one pass, and drops the lines that hold any of `drop`."""
    lines = Path(name).read_bytes().decode().splitlines(keepends=True)
    text = "".join(line for line in lines if not any(mark in line for mark in drop))
    if changes:
        text = re.sub("|".join(map(re.escape, changes)), lambda match: changes[match[0]], text)
    Path(name).write_bytes(text.encode())


def toml(text: str) -> str:
    return json.dumps(" ".join(text.split()), ensure_ascii=False)


def main() -> None:
    asked = re.findall(r"[^,\s]+", ANSWERS["tasks"].lower().replace("-", "_"))
    tasks = list(ANSWERS["_tasks"]) if "all" in asked else asked
    files, libraries = unneeded(tasks, "files"), unneeded(tasks, "dependencies")
    for path in [*map(Path, files), *(path for name in STRAY for path in Path().rglob(name))]:
        remove(path)

    names = {PACKAGE: ANSWERS["package_name"], SLUG: ANSWERS["project_slug"]}
    for path in Path().rglob("*"):
        if path.suffix in (".py", ".yaml", ".toml", ".md") or "docker" in path.name.lower():
            edit(path, names)
    Path(PACKAGE).rename(ANSWERS["package_name"])

    author, logger = ANSWERS["author"].strip(), ANSWERS["logger"]
    licence = ANSWERS["license"].replace("Proprietary", "LicenseRef-Proprietary")
    Path(f"licenses/{licence}.txt").rename("LICENSE")
    remove(Path("licenses"))
    edit("LICENSE", {"COPYRIGHT_HOLDER": author or f"the authors of {ANSWERS['project_name']}"})
    description = "A PyTorch Lightning training project."
    edit(
        "pyproject.toml",
        {
            toml(description): toml(ANSWERS["description"]),
            'name = "Kindling"': f"name = {toml(author)}",
            'license = "MIT"': f"license = {toml(licence)}",
            LOGGERS["tensorboard"]: LOGGERS[logger],
        },
        drop=(
            *(f'    "{name}>' for name in libraries),
            *(["-audit = ", '"audit.py"'] if "audit.py" in files else []),
            *([] if author else ["authors = "]),
        ),
    )
    edit("constraints.txt", {}, drop=tuple(f"{name}==" for name in libraries))
    pages = tuple(name for name in files if name.startswith("docs/"))
    edit("configs/train.yaml", {"logger: tensorboard": f"logger: {logger}"}, drop=pages)
    edit(
        "README.md",
        {
            "# Kindling project": f"# {ANSWERS['project_name']}",
            description: ANSWERS["description"],
            "+experiment=tabular": f"+experiment={tasks[0]}",
        },
        drop=pages,
    )


if __name__ == "__main__":
    main()
