"""No secret is written out, no ordinary value is destroyed, and nothing is built from a mask."""

import json

import pytest
import yaml

from kindling_project.engine.secrets import masked
from tests.harness import ROOT, Command, read_csv, read_json, start, train

SECRET = "Zq8hunter2Zq8"
ECHO = """
from kindling_project.tasks.custom import Custom
class Echo(Custom):
    def __init__(self, word=None, api_key=None, unk_token=None, **task):
        super().__init__(**task)
        self.answer = (word or api_key or unk_token)[::-1]
    def predict(self, batch):
        return {"prediction": [self.answer] * len(batch[0])}
"""
OPTIONS = ("task._target_=echo.Echo", "trainer.max_steps=2")


@pytest.mark.parametrize(
    "section",
    [
        *({name: SECRET} for name in ("secret_key", "accessToken", "apiKey", "DB_PASS", "token")),
        {"aws_access_key_id": SECRET},
        {"password": 80081355},
        {"credentials": {"value": SECRET}},
        {"auth": ["me", SECRET]},
        {"headers": {"Authorization": f"Bearer {SECRET}", "X-API-Key": SECRET}},
        {"headers": [f"X-Api-Key: {SECRET}", ["Authorization", SECRET]]},
        {"url": f"postgresql://me:{SECRET}@db:5432/x"},
        {"url": f"postgresql://me:p@ss{SECRET}@db/x"},
        {"url": f"redis://:a/{SECRET}@db"},
        {"url": f"https://host/x?id=1&client_secret={SECRET}&y=2"},
        {"url": f"https://host/x?sv=1&sig={SECRET}"},
        {"url": f"https://host/x?key={SECRET}"},
        {"dsn": f"host=db user=me password={SECRET} port=1"},
        {"dsn": f"Server=db;Uid=me;Pwd={{a;{SECRET}}};"},
        {"dsn": f"AccountName=me;AccountKey={SECRET}==;"},
        {"dsn": f"me:{SECRET}@tcp(db:3306)/x"},
        {"options": f'{{"api_key": "{SECRET}"}}'},
    ],
)
def test_a_secret_is_masked(section):
    shown = str(masked("data.dataset", section))
    assert "hunter" not in shown
    assert "80081355" not in shown


@pytest.mark.parametrize(
    "section",
    [
        {"unk_token": "UNK", "pad_token": "<|endoftext|>", "eos_token_id": 2, "max_token": 512},
        {"key": "images", "sort_key": "customer_id", "tokenizer": "bert-base", "use_auth": True},
        {"password_file": "/run/secrets/db", "first_pass": 1, "secret": None},
        {"prefix": "secret: a story about a Basic income", "filter": "token == abc"},
        {"url": "ssh://git@host/repo", "other": "https://host:8080/a@b?monkey=1"},
        {"path": "data/postgres/rows.csv", "run_dir": "outputs/sweep/seed=0,model.width=8"},
    ],
)
def test_an_ordinary_value_is_kept(section, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("SORT_KEY", "customer_id")
    assert masked("task", section) == section


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    return tmp_path


def predict(lab, *arguments, **environment):
    files = (f"input={ROOT}/samples/spirals.csv", "output=answers.csv")
    return Command(lab, "predict", "run_dir=run", *files, *arguments, **environment)


def answer(lab, *arguments, **environment):
    predict(lab, *arguments, **environment).succeeds()
    return read_csv(lab / "answers.csv")[0]["prediction"][::-1]


def files_with_the_secret(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return [file for file in files if SECRET.encode() in file.read_bytes()]


def test_a_reference_is_stored_unresolved_and_its_secret_may_be_rotated(lab):
    options = (*OPTIONS, "task.api_key=${oc.env:LAB}", "logger=tensorboard")
    train(lab, "custom", "run", *options, LAB=SECRET)
    Command(lab, "export", "run_dir=run", "output=exported", LAB=SECRET).succeeds()
    assert not files_with_the_secret(lab)
    assert (
        yaml.safe_load((lab / "run/config.yaml").read_text())["task"]["api_key"] == "${oc.env:LAB}"
    )
    assert "Set LAB" in predict(lab).is_refused()
    assert answer(lab, LAB="rotated") == "rotated"
    assert "finished already" in start(lab, "custom", "run", *options, LAB="rotated").succeeds()


def test_a_reference_to_an_ordinary_value_must_keep_that_value(lab):
    options = (*OPTIONS, "task.word=${oc.env:LAB}")
    train(lab, "custom", "run", *options, LAB="first")
    assert answer(lab, LAB="first") == "first"
    assert "another value" in predict(lab, LAB="second").is_refused()
    assert "task.word" in start(lab, "custom", "run", *options, LAB="second").is_refused()


@pytest.mark.parametrize("logger", ["mlflow", "wandb"])
def test_a_literal_secret_is_masked_everywhere_and_must_be_given_again(lab, logger):
    options = [*OPTIONS, f"task.api_key={SECRET}", f"logger={logger}"]
    options += ["logger.offline=true"] * (logger == "wandb")
    environment = {f"WANDB_{kind}_DIR": str(lab) for kind in ("CACHE", "CONFIG", "DATA")}
    arguments = ("+experiment=custom", "run_dir=sweep", *options, "--multirun")
    Command(lab, "train", *arguments, WANDB_ERROR_REPORTING="false", **environment).succeeds()
    assert not files_with_the_secret(lab)
    (lab / "sweep/trial").rename(lab / "run")
    assert "add task.api_key=VALUE" in predict(lab).is_refused()
    assert answer(lab, "task.api_key=again") == "again"


@pytest.mark.parametrize("word", ["UNK", "***"])
def test_a_value_that_is_no_secret_comes_back(lab, word):
    train(lab, "custom", "run", *OPTIONS, f"task.unk_token='{word}'")
    assert answer(lab) == word


def test_nothing_is_built_from_what_format_1_masked(lab):
    train(lab, "custom", "run", *OPTIONS, "task.unk_token='***'")
    record = read_json(lab / "run/run.json") | {"format": 1}
    del record["masked"], record["from_environment"]
    (lab / "run/run.json").write_text(json.dumps(record))
    assert "task.unk_token" in predict(lab).is_refused()
    assert answer(lab, "task.unk_token=UNK") == "UNK"
