"""Checks which code a saved run's config names, since a run's folder may come from someone else.

A config may name this project's tasks and models, the user's own modules, and torch's layers,
optimizers, transforms and metrics. Importing a module runs it, so the decision is made from paths
and source text alone.
"""

import ast
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import yaml

from ..errors import UserError
from .folder import RunFolder
from .raw_config import CONFIGS, PACKAGE, ROOT, RawConfig

#: The project's own code. configs/allow_list.yaml has any further prefixes that are trusted.
OWN = tuple(f"{PACKAGE.name}.{part}." for part in ("datamodule", "tasks", "models"))
#: The engine's own names that a config may hold.
IN_ENGINE = (f"{PACKAGE.name}.engine.Muon", f"{PACKAGE.name}.engine.modules.muon.Muon")
#: The library modules whose classes a config may name. None of those reads or runs a file.
LIBRARY_MODULES = (
    r"torch\.nn(\.modules(\.[a-z]+)?)?",
    r"torch\.optim(\.(adamw?|sgd|rmsprop|lr_scheduler))?",
    r"torchvision\.transforms(\.v2)?",
    r"torchmetrics(\.(aggregation|classification|regression))?",
)
LAYER = re.compile(rf"({'|'.join(LIBRARY_MODULES)})\.[A-Z]\w*")
#: These scripts and the tests are refused: they start commands and write files, and no config
#: needs them.
TOOLS = ("train", "prepare", "evaluate", "predict", "export", "compare", "search", "audit", "cache")
TOOLS_FOLDER = "tests"


def check_code(config: RawConfig, run: RunFolder) -> None:
    for name in _code_named(config):
        if not (LAYER.fullmatch(name) or name in IN_ENGINE or _is_trusted(name, run)):
            raise UserError(
                f"{run.path}/config.yaml would run {name}, which is not on the allow-list. Code "
                "must be part of this project, in a folder that holds no runs. If you trust it, "
                "add its prefix to configs/allow_list.yaml."
            )


def _code_named(value: RawConfig | list[object]) -> Iterator[str]:
    """Yields the dotted name of every `_target_` and `map` function, at any depth."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if key in ("_target_", "map") and item:
            yield str(item).replace(":", ".")
        elif isinstance(item, dict | list):
            yield from _code_named(item)


def _is_trusted(name: str, run: RunFolder, depth: int = 0) -> bool:
    """Says whether trusted source defines `name`, or imports it from other trusted source."""
    parts = name.split(".")
    if depth > 8 or len(parts) < 2 or not all(map(str.isidentifier, parts)):
        return False
    if parts[0] == "__main__":
        return _is_defined_by_caller(parts[1:])
    listed = f"{name}.".startswith((*OWN, *_further_prefixes()))
    if parts[0] == PACKAGE.name:
        if not listed:
            return False
    elif listed:  # The project's owner has added this library's prefix.
        return True
    steps, attributes = _locate(parts)
    if not steps:
        raise UserError(f"{run.path} needs {name}, which this project lacks.")
    if _came_with_a_run(steps, run) or (not listed and _is_library_or_tool(steps[0])):
        return False
    file = steps[-1] / "__init__.py" if steps[-1].is_dir() else steps[-1]
    if not (attributes and file.suffix == ".py" and file.is_file()):
        return False
    if any(attribute.startswith("__") for attribute in attributes) or len(attributes) > 2:
        return False
    module = parts[: len(steps)]
    package = ".".join(module if steps[-1].is_dir() else module[:-1])
    for node in _top_level(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == attributes[0]:
                    relative = "." * node.level + (node.module or "")
                    origin = [importlib.util.resolve_name(relative, package), alias.name]
                    return _is_trusted(".".join(origin + attributes[1:]), run, depth + 1)
        elif _defines(node, attributes):
            return True
    if attributes[0] not in file.read_text("utf-8"):
        raise UserError(f"{run.path} needs {name}, which this project lacks.")
    return False


def _is_defined_by_caller(attributes: list[str]) -> bool:
    """Says whether the running notebook or script of the user's has defined this name."""
    main = sys.modules["__main__"]
    if len(attributes) > 1 or Path(getattr(main, "__file__", "")).stem.split("-")[-1] in TOOLS:
        return False
    return getattr(getattr(main, attributes[0], None), "__module__", None) == "__main__"


def _further_prefixes() -> list[str]:
    listed = yaml.safe_load((CONFIGS / "allow_list.yaml").read_bytes())["prefixes"]
    return [f"{prefix.removesuffix('.')}." for prefix in listed]


def _locate(parts: list[str]) -> tuple[list[Path], list[str]]:
    """Returns the folders and the file that importing a dotted name passes through.

    It also returns the remaining parts of the name, which are attributes of that module.
    """
    spec = importlib.util.find_spec(parts[0])  # For a top-level name, this imports nothing.
    if spec is None:
        return [], parts
    location = next(iter(spec.submodule_search_locations or [spec.origin or ""]))
    if not spec.has_location and not spec.submodule_search_locations:  # It is built into Python.
        location = sysconfig.get_path("stdlib") + "/builtin"
    steps = [Path(str(location)).absolute()]
    for part in parts[1:-1]:
        folder, file = steps[-1] / part, steps[-1] / f"{part}.py"
        if (folder / "__init__.py").is_file() or (folder.is_dir() and not file.is_file()):
            steps.append(folder)
        elif file.is_file():
            steps.append(file)
        else:
            break
    return steps, parts[len(steps) :]


def _came_with_a_run(steps: list[Path], run: RunFolder) -> bool:
    """Says whether the code lies in a run's folder, or in a package that holds runs."""
    for resolve in (Path.absolute, Path.resolve):
        run_path = resolve(run.path)
        paths = [resolve(step) for step in steps]
        is_inside_run = any(path.is_relative_to(run_path) for path in paths)
        if is_inside_run and not ROOT.is_relative_to(run_path):
            return True
        if paths[0] != PACKAGE and run_path.is_relative_to(paths[0]):
            return True
    return any(any(step.glob("run.json")) or any(step.glob("*/run.json")) for step in steps)


def _is_library_or_tool(top: Path) -> bool:
    libraries = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    libraries += [*site.getsitepackages(), site.getusersitepackages()]
    is_tool = top.parent == ROOT and top.stem in (*TOOLS, TOOLS_FOLDER)
    return is_tool or any(top.is_relative_to(folder) for folder in libraries)


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """Yields a module's statements, including those under an `if`, a `try` or a `with`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _top_level(child)


def _defines(node: ast.AST, attributes: list[str]) -> bool:
    """Says whether a statement defines the function, class or method that `attributes` names."""
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
        return [ast.unparse(target) for target in node.targets] == attributes
    if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name != attributes[0]:
        return False
    return len(attributes) == 1 or any(_defines(child, attributes[1:]) for child in node.body)
