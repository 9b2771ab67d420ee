"""Every script honours a key or refuses it."""

import pytest

from tests.harness import ROOT, Command, read_csv, start, tiny_overrides, train

PREDICT = f"predict run_dir=run input={ROOT}/samples/replies.jsonl output=out.csv"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    train(folder, "causal_lm", "run", *tiny_overrides("causal_lm", folder), "trainer.max_steps=1")
    return folder


@pytest.mark.parametrize(
    ("command", "key"),
    [
        *(
            (PREDICT, key)
            for key in ("task.nonsense=1", "task.new_lr_factor=2", "model.lora_rank=2")
        ),
        *((PREDICT, key) for key in ("optimizer.lr=1", "trainer.precision=64", "data.subset=3")),
        *((PREDICT, key) for key in ("data.test_path=a.csv", "preprocessor.max_length=3")),
        ("evaluate run_dir=run", "data.split.test=0.5"),
        ("evaluate run_dir=run", "data.sampler=balanced"),
        ("evaluate run_dir=run", "+trainer.max_epochs=2"),
        ("evaluate run_dir=run", "--multirun"),
        ("export run_dir=run output=exported", "data.batch_size=3"),
        ("export run_dir=run output=exported", "task.max_new_tokens=3"),
        ("compare run_dir=run", "task.beams=3"),
        ("cache", "data.batch_size=3"),
    ],
)
def test_a_key_with_no_effect_is_refused(folder, command, key):
    refusal = Command(folder, *command.split(), key).is_refused()
    assert key.lstrip("+").partition("=")[0] in refusal


def test_a_tasks_settings_for_answering_are_honoured(folder):
    def answers(*keys):
        Command(folder, *PREDICT.split(), *keys).succeeds()
        return [row["prediction"] for row in read_csv(folder / "out.csv")]

    short, long = answers("task.max_new_tokens=1"), answers("task.max_new_tokens=9")
    assert max(map(len, short)) < max(map(len, long))


@pytest.mark.parametrize(
    "key", ["loss=mse", "data.columns.group=a", "data.target=regression", "hydra.run.dir=there"]
)
def test_training_refuses_what_a_task_would_ignore(tmp_path, key):
    refusal = start(tmp_path, "custom", "run", key).is_refused()
    assert key.partition("=")[0] in refusal
    assert "Epoch" not in refusal


def test_training_exports_the_splits_too(tmp_path):
    train(tmp_path, "tabular", "run", "trainer.max_steps=1", "export_splits=csv")
    assert len(read_csv(tmp_path / "run/splits/test.csv")) == 40
