"""Generates projects, and runs commands in them as a user would."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.harness import ROOT

REPOSITORY = Path(__file__).parents[1]
TASKS = list(tomllib.loads((ROOT / "parts.toml").read_text())["tasks"])


def python(folder, *arguments, path=""):
    """Without the template's folder on the path, so that a project must stand by itself."""
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )


def succeeds(folder, *arguments, **options):
    done = python(folder, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cookiecutter(folder, *arguments, template=REPOSITORY):
    (folder.parent / "settings.json").write_text(
        json.dumps(
            {f"{name}_dir": str(folder.parent / name) for name in ("replay", "cookiecutters")}
        )
    )
    options = ("--no-input", "--config-file", folder.parent / "settings.json")
    folder.mkdir(exist_ok=True)
    return python(folder, "-m", "cookiecutter", template, *options, *arguments)


def generate(tmp_path, *answers, **options):
    done = cookiecutter(tmp_path / "out", *answers, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    [project] = (tmp_path / "out").iterdir()
    return project


def shell(folder, commands, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    names = {
        f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    environment = os.environ | {"PYTHONPATH": "", "PATH": path} | names | variables
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    done = subprocess.run(
        ["bash", "-ec", commands], cwd=folder, env=environment, timeout=1800, **options
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def write_guides_files(project, name):
    """Gives the files' names."""
    page = (project / f"docs/guides/{name}.md").read_text("utf-8")
    files = dict(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', page, re.DOTALL))
    for file, content in files.items():
        assert not (project / file).exists()
        (project / file).parent.mkdir(parents=True, exist_ok=True)
        (project / file).write_text(content, "utf-8")
    return list(files)


def follow_guide(project, name):
    """Writes the guide's files and runs its commands. Gives their output."""
    write_guides_files(project, name)
    page = (project / f"docs/guides/{name}.md").read_text("utf-8")
    return shell(project, "".join(re.findall(r"```bash\n(.*?)```", page, re.DOTALL)))


def committed_template(folder):
    """The working tree, as a repository of its own."""
    folder.mkdir()
    shell(REPOSITORY, f"cp -r cookiecutter.json hooks .gitignore *project_slug* '{folder}'")
    shell(folder, "git init -q; git add -A; git commit -qm Template")
    return folder
