"""The boundary between the owner's half and the engine, as docs/architecture.md describes it."""

import ast
import importlib
import importlib.util

import pytest
from generating import TASKS, generate

from kindling_project import engine
from tests.harness import PACKAGE, ROOT

ENGINE = f"{PACKAGE}.engine"
NAMESPACES = {"classification", "hub", "text", "vision", "detection", "audio", "series", "tables"}
NAMESPACES.add("masks")
#: The folders that a project may lack, each with the others that it may import.
OPTIONAL = {name: set() for name in ("hub", "series", "tables")}
OPTIONAL |= {name: {"hub"} for name in ("text", "vision", "audio")}
OPTIONAL |= {name: {"vision"} for name in ("detection", "masks")}


def owners_files(project):
    files = [*project.glob("*.py"), *project.glob("*/**/*.py")]
    return [file for file in files if not {"engine", "tests"} & {*file.relative_to(project).parts}]


def imports(file):
    """The full name of everything that a file imports."""
    package = ".".join(file.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{start}.{alias.name}" for alias in node.names)


def attributes(file):
    """Each pair of a plain name and an attribute that is read from it."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield node.value.id, node.attr


def test_the_owner_uses_only_the_engines_public_names():
    used = set()
    for file in owners_files(ROOT):
        names = {name.removeprefix(f"{ENGINE}.") for name in imports(file) if f"{ENGINE}." in name}
        names |= {attribute for name, attribute in attributes(file) if name == "engine"}
        assert names <= {*engine.__all__, *NAMESPACES}, file
        used |= names
        for name, attribute in attributes(file):
            if name in names & NAMESPACES:
                assert attribute in importlib.import_module(f"{ENGINE}.{name}").__all__, file
    assert used > NAMESPACES


def test_the_engine_never_imports_the_owners_code_or_a_folder_that_may_be_absent():
    seen = 0
    for file in (ROOT / PACKAGE / "engine").rglob("*.py"):
        folder = file.relative_to(ROOT / PACKAGE / "engine").parts[0]
        for name in imports(file):
            if name.partition(".")[0] == PACKAGE:
                assert name.startswith(f"{ENGINE}."), (file, name)
                other, seen = name.split(".")[2], seen + 1
                assert other not in OPTIONAL or other in {folder, *OPTIONAL.get(folder, ())}, file
    assert seen > 100


def test_every_public_name_is_typed_and_documented():
    typed = {name.rpartition(".")[2] for name in imports(ROOT / PACKAGE / "engine/__init__.py")}
    readme = (ROOT / PACKAGE / "engine/README.md").read_text("utf-8")
    assert typed - {"importlib", "TYPE_CHECKING"} == set(engine.__all__)
    for name in engine.__all__:
        assert getattr(engine, name) is not None
        assert f"`{name}" in readme


@pytest.mark.parametrize("tasks", [*TASKS, "image_classification,text_classification"])
def test_the_owners_half_stays_small(tmp_path, tasks):
    files = owners_files(generate(tmp_path, f"tasks={tasks}"))
    lines = sum(len(file.read_bytes().splitlines()) for file in files)
    assert 300 < lines <= (500 if tasks == "custom" else 900)
