"""Keys, values and presets, as people type them."""

import html
import os
import random
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml
from hydra.utils import instantiate

from kindling_project.engine.commands import cli, overrides
from kindling_project.engine.errors import setting
from kindling_project.engine.reports.pages import markdown_text
from kindling_project.engine.runs.config import Section
from kindling_project.engine.runs.instantiation import as_partial
from tests import tiny
from tests.harness import ROOT, Command, read_csv, read_json, start, train


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.batchsize=3"], "Did you mean data.batch_size?"),
        (["+data.batchsize=3"], "Did you mean data.batch_size?"),
        (["++data.split.tset=0.2"], "Did you mean data.split.test?"),
        (["+experimnt=tabular"], "Did you mean experiment?"),
        (["lr=0.1"], "Did you mean optimizer.lr?"),
        (["trainer.max_epoch=1"], "Did you mean trainer.max_epochs?"),
        (["+trainer.max_epoch=1"], "Did you mean trainer.max_epochs?"),
        (["+model.widht=3"], "Did you mean model.width?"),
        (["+task.compil=true"], "Did you mean task.compile?"),
        (["+data.columns.lable=x"], "Did you mean data.columns.label?"),
        (["optimizer=adam"], "Did you mean adamw?"),
        (["data.sampler=balance"], "Did you mean balanced?"),
        (["data.batch_size=many"], "data.batch_size"),
        (["data.path=nowhere.csv"], "nowhere.csv does not exist"),
        (["data.columns.label=lable"], "Set data.columns.label=label"),
        (["loss=huber"], "does not suit"),
        (["checkpoint.monitor=acuracy"], "Did you mean accuracy?"),
        (["trainer.precision=half"], "In the trainer section"),
        (["optimizer.lr=fast"], "optimizer"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(tmp_path, arguments, message):
    output = start(tmp_path, "tabular", "run", *arguments).is_refused()
    assert message in output
    assert "Epoch" not in output


def test_a_typo_in_an_experiment_file_is_refused_before_torch_is_imported(tmp_path):
    project = shutil.copytree(ROOT, tmp_path / "project")
    file = project / "configs/experiment/tabular.yaml"
    original = file.read_text()
    (project / "torch.py").write_text("raise SystemExit('torch was imported')")

    def output(*arguments):
        command = [sys.executable, "train.py", *arguments]
        done = subprocess.run(
            command,
            cwd=project,
            capture_output=True,
            text=True,
            env=os.environ | {"PYTHONPATH": ""},
        )
        return done.stdout + done.stderr

    assert "digits" in output()
    assert "batch_size" in output("--help")
    file.write_text(original.replace("batch_size", "bach_size"))
    assert (
        "data.bach_size in configs/experiment/tabular.yaml. Did you mean data.batch_size?"
        in output("experiment=tabular")
    )
    file.write_text(original.replace("# @package _global_", "").replace("defaults", "other"))
    assert "# @package _global_" in output("+experiment=tabular")


def test_a_models_and_lightnings_own_arguments_can_be_added(tmp_path):
    common = (f"model.name={tiny.encoder(tmp_path / 'model')}", "debug=one_batch")
    train(
        tmp_path,
        "text_classification",
        "run",
        *common,
        "+model.classifier_dropout=0.3",
        "trainer.benchmark=false",
    )
    refused = start(
        tmp_path, "text_classification", "other", *common, "+model.clasifier_dropout=0.3"
    )
    assert "Did you mean model.classifier_dropout?" in refused.is_refused()


@pytest.mark.parametrize(
    "name",
    [
        "données",
        "数据",
        "a,b",
        "data (1)",
        "[2024] it's",
        "2024_01",
        "1.10",
        "epoch=1",
        "~/data",
        "C:\\my data\\",
    ],
)
def test_a_path_is_taken_as_typed(name):
    override = overrides.parse(f"data.path={name}")
    assert overrides.OverridesParser.create().parse_override(str(override)).value() == name


def test_a_run_folder_has_its_files_and_no_secret(tmp_path):
    folder = tmp_path / "数据 [1], x"
    folder.mkdir()
    shutil.copy(ROOT / "samples/subscribers.csv", folder / "hunter2-secret.csv")
    path = f"data.path={folder.name}/${{oc.env:MY_TOKEN}}.csv"
    start(
        tmp_path,
        "tabular",
        "run",
        path,
        "trainer.max_epochs=2",
        "logger=tensorboard",
        MY_TOKEN="hunter2-secret",
    ).succeeds()
    names = {
        "config.yaml",
        "run.json",
        "metrics.json",
        "history.csv",
        "splits.csv",
        "report.html",
        "tensorboard",
    }
    assert names | {"data_report.json", "data_report.html"} <= set(os.listdir(tmp_path / "run"))
    assert (
        yaml.safe_load((tmp_path / "run/config.yaml").read_bytes())["data"]["path"]
        == f"{folder.name}/${{oc.env:MY_TOKEN}}.csv"
    )


@pytest.mark.parametrize(
    ("preset", "shown"), [("profiler", "Profiler Report"), ("anomaly", "Test")]
)
def test_debug_presets(tmp_path, preset, shown):
    assert (
        shown
        in start(tmp_path, "tabular", "run", f"debug={preset}", "trainer.max_epochs=1").succeeds()
    )


def test_overfit_learns_one_batch_by_heart(tmp_path):
    assert train(tmp_path, "digits", "run", "debug=overfit")["validation/loss"] < 0.01


@pytest.mark.parametrize(
    ("decay", "halfway"), [("linear", 0.75), ("cosine", 0.853553), ("constant", 1)]
)
def test_schedules(tmp_path, decay, halfway):
    options = (f"scheduler={decay}", "scheduler.warmup=4", "optimizer=sgd", "optimizer.lr=0.01")
    train(
        tmp_path, "custom", "run", *options, "trainer.max_steps=12", "trainer.log_every_n_steps=1"
    )
    rates = [float(row["lr"]) / 0.01 for row in read_csv(tmp_path / "run/history.csv")]
    assert rates[:4] == pytest.approx([0.4, 0.6, 0.8, 1])
    assert rates[5] == pytest.approx(halfway)


def test_the_seed_moves_no_row(tmp_path):
    for seed in (1, 2):
        Command(
            tmp_path, "prepare", "+experiment=custom", f"seed={seed}", f"run_dir={seed}"
        ).succeeds()
    assert read_csv(tmp_path / "1/splits.csv") == read_csv(tmp_path / "2/splits.csv")
    assert read_json(tmp_path / "1/data_report.json")["loader_rows_per_second"] > 0


def test_a_run_folder_cannot_name_foreign_code(tmp_path):
    train(tmp_path, "custom", "run", "debug=one_batch")
    file = tmp_path / "run/config.yaml"
    original = file.read_text()
    for target in (
        "os.mkdir",
        "torch.nn.modules.module.torch.load",
        "kindling_project.tasks.custom.np.load",
    ):
        file.write_text(original.replace("kindling_project.tasks.custom.Perceptron", target))
        assert "not on the allow-list" in Command(tmp_path, "evaluate", "run_dir=run").is_refused()


def test_the_direction_of_an_unknown_score_is_asked_for(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from kindling_project.tasks.custom import Custom\n"
        "class Mine(Custom):\n"
        "    def score(self, outputs):\n"
        "        return {'brier': 10 - self.current_epoch}\n"
    )
    options = ("task._target_=mine.Mine", "checkpoint.monitor=brier", "trainer.max_epochs=3")
    assert "checkpoint.mode=min or max" in start(tmp_path, "custom", "a", *options).is_refused()
    assert train(tmp_path, "custom", "b", *options, "checkpoint.mode=min")["validation/brier"] == 8


@pytest.mark.parametrize("seed", range(12))
def test_a_suggested_setting_gives_back_the_columns_name(seed):
    pieces = ["$(date)", "`id`", "${oc.env:HOME}", "null", "é", *"'\"\\,; []*=a1"]
    generator = random.Random(seed)
    names = ["".join(generator.choices(pieces, k=generator.randint(1, 5))) for _ in range(3)]
    typed = f"{setting('data.columns.label', names[0])} {setting('data.columns.ignore', names)}"
    assert shlex.join(shlex.split(typed)) == typed  # so the shell expands nothing
    columns = cli.compose("tabular", *shlex.split(typed)).data.columns
    assert (columns["label"], columns["ignore"]) == (names[0], names)


def test_a_columns_name_stays_text_in_markdown():
    name = "![a](http://example.org/a) <b>*x*</b> `y` | _z_\n# title"
    assert html.unescape(markdown_text(name)) == name
    assert not {*markdown_text(name)} & {*"![]<>*`|:\n"}
    assert markdown_text("unit_price (m2)") == "unit_price (m2)"


def test_a_section_is_built_as_hydra_builds_it():
    linear = {"_target_": "torch.nn.Linear", "_args_": [2, 3], "bias": False}
    heads = {"_target_": "torch.nn.ModuleDict", "modules": {"first": linear}}
    section = {"_target_": "torch.nn.Sequential", "_args_": [linear, heads]}
    assert repr(as_partial(Section("model", section))()) == repr(
        instantiate(section, _convert_="all")
    )
    unbuilt = {"_target_": "types.SimpleNamespace", "_recursive_": False, "layer": linear}
    assert as_partial(Section("model", unbuilt))().layer == linear


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "a\\${b}", "a\\\\${", "C:\\new\\"])
def test_text_that_looks_like_an_interpolation_reaches_its_target_as_it_is(text):
    inner = {"_target_": "types.SimpleNamespace", "word": text}
    section = Section("task", {"_target_": "types.SimpleNamespace", "own": [text], "inner": inner})
    built = as_partial(section)(given=text)
    assert (built.own, built.inner.word, built.given) == ([text], text, text)
