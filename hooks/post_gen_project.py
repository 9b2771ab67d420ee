"""Turns the copied project into the one that was asked for: prunes, renames, and fills in answers.

No file is rendered by Jinja, so the template's folder is itself a project that runs. The hook is
deterministic and offline, as `cruft update` needs.
"""

import json
import re
import shutil
import tomllib
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | jsonify }}""")
TABLE = tomllib.loads(Path("parts.toml").read_text("utf-8"))
PACKAGE, SLUG = "kindling_project", "kindling-project"
LOGGERS = {"tensorboard": "tensorboard>=2.19", "wandb": "wandb>=0.22", "mlflow": "mlflow>=3.5"}
#: Left behind by working in the template's folder.
STRAY = ("__pycache__", ".*_cache", ".cache", ".venv", "outputs")
#: Marks a line of the manual that only some tasks or parts need, as in <!-- needs: text vision -->.
NEEDS = re.compile(r" ?<!-- needs: ([\w ]+) -->")


def needs(task: str, kind: str) -> set[str]:
    """A task's files or dependencies. Whatever no task lists belongs to every project."""
    own = [f"{PACKAGE}/tasks/{task}.py", f"configs/experiment/{task}.yaml"]
    own += [f"docs/tasks/{task}.md", f"tests/test_{task}.py"]
    entry = TABLE["tasks"][task]
    entries = [entry, *(TABLE["parts"][name] for name in entry["parts"])]
    listed = [item.replace("PACKAGE", PACKAGE) for part in entries for item in part.get(kind, [])]
    return {*listed, *(own if kind == "files" else [])}


def unneeded(tasks: list[str], kind: str) -> set[str]:
    everything = {item for task in TABLE["tasks"] for item in needs(task, kind)}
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


def prune_page(page: Path, present: set[str]) -> None:
    """Drops each line whose NEEDS marker names nothing in `present`, and removes the markers.

    A marked heading takes its whole section with it.
    """
    kept: list[str] = []
    dropped_level, in_code = 0, False
    for line in page.read_bytes().decode().splitlines(keepends=True):
        in_code ^= line.startswith("```")
        heading = None if in_code else re.match(r"(#+) ", line)
        if heading and len(heading[1]) <= dropped_level:
            dropped_level = 0
        marker = NEEDS.search(line)
        is_needed = not marker or bool(present.intersection(marker[1].split()))
        if heading and not is_needed and not dropped_level:
            dropped_level = len(heading[1])
        # A dropped paragraph would leave two blank lines in a row.
        is_extra_blank = not in_code and line == "\n" and kept[-1:] == ["\n"]
        if is_needed and not dropped_level and not is_extra_blank:
            kept.append(NEEDS.sub("", line))
    page.write_bytes("".join(kept).rstrip().encode() + b"\n")


def toml(text: str) -> str:
    return json.dumps(" ".join(text.split()), ensure_ascii=False)


def main() -> None:
    asked = re.findall(r"[^,\s]+", ANSWERS["tasks"].lower().replace("-", "_"))
    tasks = list(TABLE["tasks"]) if "all" in asked else asked
    files, libraries = unneeded(tasks, "files"), unneeded(tasks, "dependencies")
    for path in [*map(Path, files), *(path for name in STRAY for path in Path().rglob(name))]:
        remove(path)

    parts = {part for task in tasks for part in TABLE["tasks"][task]["parts"]}
    for page in Path().rglob("*.md"):
        prune_page(page, {*tasks, *parts})

    names = {PACKAGE: ANSWERS["package_name"], SLUG: ANSWERS["project_slug"]}
    for path in Path().rglob("*"):
        if (
            path.suffix in (".py", ".yaml", ".toml", ".md", ".ipynb")
            or "docker" in path.name.lower()
        ):
            edit(path, names)
    Path(PACKAGE).rename(ANSWERS["package_name"])

    author, logger = ANSWERS["author"].strip(), ANSWERS["logger"]
    licence = ANSWERS["license"].replace("Proprietary", "LicenseRef-Proprietary")
    Path(f"licenses/{licence}.txt").rename("LICENSE")
    remove(Path("licenses"))
    remove(Path("parts.toml"))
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
    edit("example.ipynb", {'\\"tabular\\"': f'\\"{tasks[0]}\\"'})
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
