"""Generated projects in clean environments, and under the defaults of other systems."""

import re
import shlex
import sys

import pytest
from generating import TASKS, generate, shell

from tests.harness import tiny_overrides

pytestmark = pytest.mark.install
#: What macOS and Windows do.
SPAWN = """
import multiprocessing, runpy, sys
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "VIRTUAL_ENV": ""}


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """The projects take turns in it, so that torch is compiled to bytecode only once.

    `uv sync` removes whatever the current project does not declare.
    """
    folder = tmp_path_factory.mktemp("shared")
    shell(folder, f"uv venv --python {shlex.quote(sys.executable)} 'my environment'")
    return folder / "my environment"


@pytest.mark.parametrize("task", TASKS)
def test_a_task_runs_on_what_it_declares_spawned_in_ascii_under_a_space(tmp_path, venv, task):
    (folder := tmp_path / "my work").mkdir()
    project = generate(folder, f"tasks={task}")
    (project / ".venv").symlink_to(venv)
    (project / "spawned.py").write_text(SPAWN)
    sample = re.search("project:(.*)}", (project / f"configs/experiment/{task}.yaml").read_text())[
        1
    ]
    options = shlex.join(
        [*tiny_overrides(task, folder), "trainer.max_steps=2", "data.num_workers=1"]
    )
    shell(project, "uv sync", VIRTUAL_ENV="")
    commands = f"""
        .venv/bin/python spawned.py train.py +experiment={task} run_dir=run {options}
        .venv/bin/my-project-predict run_dir=run input={sample} output=out.csv
        .venv/bin/my-project-export run_dir=run output=exported
    """
    assert not re.search(r"\w+Warning|WARNING|leaked", shell(project, commands, **ASCII))
    shell(project, "uv sync --extra dev; .venv/bin/pytest -q", VIRTUAL_ENV="")


def test_the_oldest_declared_versions(tmp_path):
    options = "--python 3.12 --resolution lowest-direct"
    project = generate(tmp_path, "tasks=all")
    shell(project, f"uv sync --extra dev {options}; .venv/bin/pytest -q", VIRTUAL_ENV="")


def test_the_workflow_is_valid(tmp_path):
    assert not shell(generate(tmp_path), "actionlint .github/workflows/test.yml")
