"""The direction of imports that docs/architecture.md describes."""

import ast
import importlib.util

from tests.harness import PACKAGE, ROOT

LAYERS = ["data", "models", "tasks", "runs", "training", "reports", "exports", "commands"]


def imports():
    """Pairs of a module and a name that it imports, both split at their dots."""
    for file in (ROOT / PACKAGE).rglob("*.py"):
        module = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    start = getattr(node, "module", None)
                    name = "." * getattr(node, "level", 0) + ".".join(
                        filter(None, [start, alias.name])
                    )
                    yield (
                        module,
                        importlib.util.resolve_name(name, ".".join(module[:-1])).split("."),
                    )


def test_a_folder_imports_only_those_before_it():
    pairs = {(own[1], other[1]) for own, other in imports() if other[0] == PACKAGE}
    assert ("tasks", "data") in pairs
    for own, other in pairs:
        if other in LAYERS:
            assert own in LAYERS[LAYERS.index(other) :], (own, other)
    assert ("models", "data") not in pairs


def test_only_runs_and_commands_know_hydra():
    assert {own[1] for own, other in imports() if other[0] in ("hydra", "omegaconf")} == {
        "runs",
        "commands",
    }
