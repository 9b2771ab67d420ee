"""Prepares data in this process, for tests of readers, checks and the cache."""

import copy
import json
from unittest import mock

import pyarrow.compute as pc
import yaml

from kindling_project import engine
from kindling_project.engine.preparation.source import find_source
from kindling_project.engine.preprocessing.preprocessor import Preprocessor
from kindling_project.engine.reports import first_rows
from kindling_project.engine.sources.folders import find_class_folders
from tests.harness import ROOT, prepare

DEFAULTS = yaml.safe_load((ROOT / "configs/train.yaml").read_text())
TASKS = "kindling_project.tasks"
PREPROCESSORS = {
    "table": {
        "_target_": f"{TASKS}.tabular.TablePreprocessor",
        "categorical": [],
        "bins": 8,
        "min_count": 1,
    },
    "image": {"_target_": f"{TASKS}.image_classification.ImagePreprocessor", "size": 16},
    "text": {"_target_": "reading.Lengths"},
}


class Lengths(Preprocessor):
    roles, has_target, encode_batch_size = ("text", "label"), True, 4
    layouts = (find_class_folders,)

    def encode(self, rows):
        return {"length": pc.utf8_length(rows["text"])}

    def collate(self, rows):
        return {}


class Prefixed(Preprocessor):
    roles = ("timeline", "identifier")


def pipeline(kind, path, folder, **data):
    """No splits are made unless `split` asks for them."""
    config = copy.deepcopy(DEFAULTS) | {
        "trainer": {},
        "preprocessor": PREPROCESSORS.get(kind) if isinstance(kind, str) else kind,
    }
    config["data"]["split"] |= {"validation": 0, "test": 0} | data.pop("split", {})
    config["data"]["columns"] |= data.pop("columns", {})
    path = path if isinstance(path, list) else path and str(path)
    config["data"] |= {"path": path, "cache_dir": str(folder / ".cache"), "num_proc": 0} | data
    return engine.build_datamodule(engine.Config.read(config)).pipeline


def source(kind, path, folder, stats=None, **data):
    """Where the rows come from. With a model's `stats`, they are rows to predict on."""
    own = pipeline(kind, path, folder, **data)
    return find_source(own.settings, own.preprocessor, own.make_dataset, stats, bool(stats))


def module(kind, path, folder, **data):
    own = pipeline(kind, path, folder, **data)
    return own.split(own.encode(own.read()))


def prepared(kind, path, folder=None, **data):
    return module(kind, path, folder or path.parent, **data).prepared


def shown(experiment, path, *overrides, model=None):
    """Every training row of an experiment as the data report shows it, with no splits made."""
    folder = path.parent
    options = [f"model.name={model}"] if model else []
    options += [f"data.path={path}", "data.split.test=0", "data.split.validation=0", *overrides]
    with mock.patch.object(first_rows, "SHOWN_ROWS", 1000):
        return first_rows.first_rows(prepare(folder, experiment, *options))[0]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def cells(data, *names):
    """The given columns of every usable row, as tuples."""
    rows = data.source.take(data.examples.column("index").to_numpy()[data.splits < 3])
    return list(zip(*(rows[name].to_pylist() for name in names), strict=True))
