"""Runs the project's scripts as real processes, without paying for the imports each time.

One clean server process imports the libraries, and every command is forked from it.
"""

import contextlib
import csv
import json
import multiprocessing
import os
import re
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import torch

from kindling_project import engine

ROOT = Path(__file__).parents[1]
PACKAGE = "kindling_project"
TIME_LIMIT = 180
QUIET = ("trainer.accelerator=cpu", "logger=none", "trainer.enable_model_summary=false")

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR")
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
SERVER = multiprocessing.get_context("forkserver")
PRELOADED = [
    "tests.harness",
    f"{PACKAGE}.engine.commands.cli",
    f"{PACKAGE}.engine.commands.notebook",
    f"{PACKAGE}.engine.run",
    f"{PACKAGE}.datamodule",
    *(f"{PACKAGE}.tasks.{path.stem}" for path in ROOT.glob("*/tasks/*.py")),
    *(f"{PACKAGE}.models.{path.stem}" for path in ROOT.glob("*/models/*.py")),
    "transformers.models.bert.modeling_bert",
]
SERVER.set_forkserver_preload(PRELOADED)


def _execute(script, arguments, folder, log, environment):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    multiprocessing.set_start_method(environment.get("START_METHOD"), force=True)
    sys.argv = [script, *arguments]
    sys.path[:0] = [str(folder), str(Path(script).parent)]
    runpy.run_path(script, run_name="__main__")


class Command:
    """A script, started in `folder` as the leader of its own process group.

    `script` is a name such as "train", or the absolute path of a script without its suffix.
    """

    def __init__(self, folder, script, *arguments, **environment):
        handle, self.log = tempfile.mkstemp(".log", ".", folder)
        os.close(handle)
        details = (
            str(ROOT / f"{script}.py"),
            list(map(str, arguments)),
            folder,
            self.log,
            environment,
        )
        self.process = SERVER.Process(target=_execute, args=details)
        self.process.start()

    @property
    def output(self):
        return Path(self.log).read_text("utf-8")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def wait(self):
        self.process.join(TIME_LIMIT)
        if self.process.is_alive():
            self.kill()
            raise TimeoutError(self.output)
        return self.process.exitcode

    def succeeds(self):
        assert self.wait() == 0, self.output
        return self.output

    def is_refused(self):
        """Its message, after checking that it failed as for a user's mistake."""
        assert self.wait() == 1, self.output
        assert "Traceback" not in self.output, self.output
        return self.output


def start(folder, experiment, name, *arguments, **environment):
    overrides = (f"+experiment={experiment}", f"run_dir={name}", *QUIET, *arguments)
    last = {str(item).partition("=")[0]: item for item in overrides}
    return Command(folder, "train", *last.values(), **environment)


def train(folder, experiment, name, *arguments, **environment):
    """The metrics of a run in `folder / name`."""
    start(folder, experiment, name, *arguments, **environment).succeeds()
    return read_json(folder / name / "metrics.json")


def prepare(folder, experiment, *overrides):
    """An experiment's prepared data, in this process."""
    cache = (f"data.cache_dir='{folder / '.cache'}'", "data.num_proc=0")
    datamodule = engine.build_datamodule(engine.compose(experiment, *cache, *overrides))
    datamodule.prepare_data()
    data = datamodule.data
    data.prepared.report["warnings"] += data.source.notes
    return data.prepared


def read_json(path):
    return json.loads(path.read_bytes())


def read_scores(path):
    """evaluation.json, without the entries that say which data it is of."""
    return {name: value for name, value in read_json(path).items() if not name.startswith("data/")}


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_history(run):
    """history.csv as numbers, without the speed, which differs each time."""
    return [
        {name: float(cell) for name, cell in row.items() if cell and "per_second" not in name}
        for row in read_csv(run / "history.csv")
    ]


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def weights(run, name="last"):
    return torch.load(run / f"checkpoints/{name}.ckpt", weights_only=True)["state_dict"]


def same_weights(first, second, name="last"):
    first, second = weights(first, name), weights(second, name)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def tiny_overrides(experiment, folder):
    """What makes an experiment tiny, offline and free of dropout."""
    text = (ROOT / f"configs/experiment/{experiment}.yaml").read_text("utf-8")
    model = re.search(r"/model: (\w+)", text)[1]
    text += (ROOT / f"configs/model/{model}.yaml").read_text("utf-8")
    found = []
    if "\npretrained:" in text:
        from . import tiny  # only in a project with pretrained models

        if model in tiny.MODELS:
            found.append(f"model.name={tiny.MODELS[model](folder / 'model')}")
        if "image_name:" in text:
            found.append(f"model.image_name={tiny.image_model(folder / 'image_model')}")
    smaller = {"max_new_tokens:": "task.max_new_tokens=4", "\ndropout:": "model.dropout=0"}
    smaller |= {"min_score:": "task.min_score=0.01", "frame:": "preprocessor.size=64"}
    return found + [override for mark, override in smaller.items() if mark in text]
