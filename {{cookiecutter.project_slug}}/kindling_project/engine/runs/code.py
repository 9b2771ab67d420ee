"""Records the owner's code in a run's folder, and notices when it changes between attempts.

run.json has the commit, and a hash of each Python file. The files that the commit lacks or has in
another form are copied to code/attempt-N/. The settings are recorded in config.yaml.
"""

import ast
import os
import re
import site
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import xxhash

from ..errors import listing
from ..files import write_text
from ..secrets import MASK, hide, masked
from .folder import RunFolder, RunRecord
from .raw_config import PACKAGE, ROOT

ENGINE = PACKAGE / "engine"
RANDOM_KEY = re.compile(r"(?=.*\d)[\w+/=-]{20,}")


def record_code(run: RunFolder, earlier: list[RunRecord], step: int | None) -> RunRecord:
    """Returns the entries for an attempt in run.json.

    `step` is the step that it resumes from, or None if it starts over.
    """
    files = _owners_files()
    hashes = {name: xxhash.xxh3_64_hexdigest(file.read_bytes()) for name, file in files.items()}
    before: dict[str, str] = {}
    for attempt in earlier if step is not None else []:
        before |= attempt.get("code", {})
    changed = [name for name in hashes if before.get(name, hashes[name]) != hashes[name]]
    committed = _as_committed()
    for name, file in files.items():
        if before.get(name) != hashes[name] and file not in committed:
            text = _without_secrets(file)
            write_text(run.path / f"code/attempt-{len(earlier) + 1}" / name, text)
    return {"code": hashes, "changed_code": changed, "first_step": step or 0}


def code_changes(record: RunRecord) -> list[str]:
    """Returns a warning for each of a run's attempts that resumed it with other code."""
    warnings: list[str] = []
    for attempt in record.get("attempts", []):
        if attempt.get("first_step") == 0:  # What came before has left nothing in the run.
            warnings = []
        elif attempt.get("changed_code"):
            warnings.append(change_warning(attempt))
    return warnings


def change_warning(attempt: RunRecord) -> str:
    files = listing(attempt["changed_code"], 20)
    return (
        f"The code changed at step {attempt['first_step']:,}: {files}. The steps and scores before "
        "it, and possibly the best checkpoint, come from the old code."
    )


def _without_secrets(file: Path) -> str:
    """Returns a file's text. A string that looks like a secret, or is named as one, is masked."""
    text = file.read_text("utf-8", "replace")
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:  # The file has not been imported, and is being edited.
        return hide(text)
    for node in nodes:
        for name, value in _named_values(node):
            if isinstance(value, ast.Constant) and isinstance(secret := value.value, str):
                is_key = "key" in name.lower() and RANDOM_KEY.fullmatch(secret)
                hidden = MASK if is_key else masked(name, secret)
                for quote in "'\"" if hidden != secret else "":
                    text = text.replace(quote + secret + quote, quote + hidden + quote)
    return text


def _named_values(node: ast.AST) -> list[tuple[str, ast.AST | None]]:
    """Returns the values that a node assigns, passes or is, each with its name if it has one."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        return [(re.findall(r"\w+", "_ " + ast.unparse(target))[-1], node.value)]
    if isinstance(node, ast.keyword):
        return [(node.arg or "", node.value)]
    if isinstance(node, ast.Dict):
        names = [str(getattr(key, "value", "")) for key in node.keys]
        return list(zip(names, node.values, strict=True))
    if isinstance(node, ast.arguments):
        positional = [*node.posonlyargs, *node.args][::-1]
        pairs = zip(
            [*node.kwonlyargs, *positional], [*node.kw_defaults, *node.defaults[::-1]], strict=False
        )
        return [(argument.arg, default) for argument, default in pairs]
    return [("", node)]


def _owners_files() -> dict[str, Path]:
    """Returns train.py, the package's files outside the engine, and the user's imported modules."""
    files = {ROOT / "train.py", *PACKAGE.rglob("*.py")}
    roots = [PACKAGE.parent, Path.cwd()]
    libraries = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    for module in list(sys.modules.values()):
        name = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(name, str) and name.endswith(".py") and not name.startswith(libraries):
            files.add(Path(name).absolute())
    named = {}
    for file in sorted(files):
        root = next((root for root in roots if file.is_relative_to(root)), None)
        if root and not file.is_relative_to(ENGINE) and file.is_file():
            named[file.relative_to(root).as_posix()] = file
    return named


def _as_committed() -> set[Path]:
    """Returns the Python files that git's latest commit has just as they are now."""

    def listed(*arguments: str) -> set[Path]:
        command = ["git", *arguments, "--", "*.py"]
        output = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
        return {ROOT / os.fsdecode(name) for name in output.split(b"\0") if name}

    with suppress(OSError, subprocess.CalledProcessError):
        return listed("ls-files", "-z") - listed("diff", "HEAD", "--name-only", "--relative", "-z")
    return set()
