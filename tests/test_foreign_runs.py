"""Opening someone else's run runs none of their code, wherever its folder lies."""

import shutil

import pytest
import yaml

from kindling_project.engine import UserError
from kindling_project.engine.runs import allow_list
from kindling_project.engine.runs.folder import RunFolder
from tests.harness import ROOT, Command, train

MARK = 'open("ran", "w").close()\ndef keep(row):\n    return row\n'


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    train(folder, "tabular", "run", "trainer.max_steps=1")
    return folder / "run"


def predict_with(theirs, folder, place, function):
    run = shutil.copytree(theirs, folder / place, dirs_exist_ok=True)
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["map"] = function
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    files = (f"input={ROOT}/samples/subscribers.csv", "output=out.csv")
    return Command(folder, "predict", f"run_dir={place}", *files)


@pytest.mark.parametrize(
    ("place", "file", "function"),
    [
        ("outputs/theirs", "outputs/theirs/hello.py", "outputs.theirs.hello.keep"),
        ("theirs", "theirs/__init__.py", "theirs.keep"),
        ("theirs", "theirs/hello.py", "theirs.hello:keep"),
        ("outputs/sweep/trial", "outputs/sweep/hello.py", "outputs.sweep.hello.keep"),
        ("theirs/a/b/run", "theirs/code/hello.py", "theirs.code.hello.keep"),
        (".", "hello.py", "hello.keep"),
    ],
)
def test_code_that_came_with_a_run_is_not_imported(theirs, tmp_path, place, file, function):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(MARK)
    assert "allow-list" in predict_with(theirs, tmp_path, place, function).is_refused()
    assert not (tmp_path / "ran").exists()


def test_nor_is_code_in_another_run(theirs, tmp_path):
    (shutil.copytree(theirs, tmp_path / "outputs/other") / "hello.py").write_text(MARK)
    command = predict_with(theirs, tmp_path, "run", "outputs.other.hello.keep")
    assert "allow-list" in command.is_refused()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "function", ["mine.remove", "mine.os.remove", "mine.keep.__globals__", "tests.harness.train"]
)
def test_the_users_modules_lead_to_no_other_code(theirs, tmp_path, function):
    (tmp_path / "mine.py").write_text(f"import os\nfrom os import remove\n{MARK}")
    assert "allow-list" in predict_with(theirs, tmp_path, "run", function).is_refused()
    assert not (tmp_path / "ran").exists()


def test_the_users_own_package_is_allowed(theirs, tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text("from .cleaning import keep\n")
    (tmp_path / "lab/cleaning.py").write_text(MARK)
    predict_with(theirs, tmp_path, "outputs/run", "lab.keep").succeeds()
    assert (tmp_path / "ran").exists()


def test_the_owner_can_allow_a_library(tmp_path, monkeypatch):
    config, run = {"model": {"_target_": "timm.models.resnet18"}}, RunFolder(tmp_path / "run")
    with pytest.raises(UserError, match=r"configs/allow_list\.yaml"):
        allow_list.check_code(config, run)
    (tmp_path / "allow_list.yaml").write_text("prefixes: [timm.models]")
    monkeypatch.setattr(allow_list, "CONFIGS", tmp_path)
    allow_list.check_code(config, run)
    with pytest.raises(UserError):
        allow_list.check_code({"_target_": "timm.models_of_others.net"}, run)
