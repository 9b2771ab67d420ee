"""Tasks under a plain Trainer, the calls for notebooks, and a run's record of its code."""

import json
import shutil
from functools import partial

import lightning
import nbclient
import nbformat
import pandas as pd
import pytest
import torch
from generating import generate, shell
from layouts import STOPPING
from torch.utils.data import DataLoader, TensorDataset

from kindling_project import engine
from kindling_project.engine.runs.code import _without_secrets
from kindling_project.tasks.custom import Custom, Perceptron
from kindling_project.tasks.schedules import warmup_then_decay
from kindling_project.tasks.text_classification import TextClassification
from tests.harness import QUIET, ROOT, Command, read_json, tiny_overrides, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|srun|LeafSpec)")


def test_a_task_made_by_hand_trains_loads_and_predicts_under_a_plain_trainer(tmp_path):
    torch.manual_seed(0)
    schedule = partial(warmup_then_decay, decay="linear", warmup=0)
    task = Custom(
        {}, partial(Perceptron, width=8, dropout=0), partial(torch.optim.AdamW, lr=0.1), schedule
    )
    points = torch.randn(50, 2)
    labels = (points[:, 0] > 0).long()
    loader = DataLoader(TensorDataset(points, labels), batch_size=8)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=5, logger=False, default_root_dir=tmp_path
    )
    trainer.fit(task, loader)
    loaded = Custom.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), task.state_dict())
    predictions = torch.cat([batch["prediction"] for batch in trainer.predict(loaded, loader)])
    assert (predictions == labels).float().mean() > 0.9


def test_a_runs_checkpoint_loads_with_its_model_files_and_predicts(tmp_path):
    options = [*tiny_overrides("text_classification", tmp_path), "loss=cross_entropy"]
    options += ["loss.weight=[1,2,3]", f"data.cache_dir='{tmp_path}/.cache'"]
    train(tmp_path, "text_classification", "run", *options, "trainer.max_steps=2")
    datamodule = engine.build_datamodule(engine.compose("text_classification", *options))
    copied = shutil.copy(tmp_path / "run/checkpoints/best.ckpt", tmp_path / "model")
    tasks = [TextClassification.load_from_checkpoint(copied)]
    (tmp_path / "model/config.json").unlink()
    tasks.append(TextClassification.load_from_checkpoint(tmp_path / "run/checkpoints/best.ckpt"))
    expected = engine.TrainedModel(tmp_path / "run").predict()["prediction"].to_pylist()
    for task in tasks:
        torch.testing.assert_close(task.state_dict(), weights(tmp_path / "run", "best"))
        trainer = lightning.Trainer(accelerator="cpu", logger=False)
        batches = trainer.predict(task, datamodule=datamodule)
        assert [label for batch in batches for label in batch["prediction"]] == expected


def test_a_checkpoint_cannot_name_code_to_run(tmp_path):
    arguments = {"model": {"_target_": "os.mkdir", "path": str(tmp_path / "made")}}
    torch.save({"task_arguments": arguments, "state_dict": {}}, tmp_path / "other.ckpt")
    with pytest.raises(engine.UserError, match="allow-list"):
        Custom.load_from_checkpoint(tmp_path / "other.ckpt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(("task", "sample"), [("custom", "spirals"), ("tabular", "subscribers")])
def test_a_data_frame_gets_the_predictions_of_its_file(tmp_path, task, sample):
    train(tmp_path, task, "run", "trainer.max_steps=2")
    model = engine.TrainedModel(tmp_path / "run", cache_dir=str(tmp_path / ".cache"))
    file = ROOT / f"samples/{sample}.csv"
    assert model.predict(pd.read_csv(file)).to_pylist() == model.predict(file).to_pylist()


def test_the_notebook_runs_in_a_kernel(tmp_path):
    project = generate(tmp_path, "tasks=tabular")
    notebook = nbformat.read(project / "example.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": project}}).execute()
    [run] = project.glob("outputs/*")
    assert read_json(run / "metrics.json")["test/accuracy"] > 0.7
    assert "prediction" in json.dumps(notebook.cells[-1].outputs)


def test_a_run_keeps_uncommitted_code_and_names_what_changed_before_a_resume(lab):
    project = generate(lab, "tasks=custom")
    shell(project, "git init -q; git add -A; git commit -qm Start; echo '# Edit' >> train.py")
    shutil.copy(lab / "ordinary.py", project)
    options = ("+experiment=custom", "run_dir=run", "trainer.max_epochs=2", STOPPING, *QUIET)
    assert Command(project, project / "train", *options, STOP="3").wait() == 143
    edited = project / "my_project/tasks/custom.py"
    edited.write_text(edited.read_text().replace(".relu().square()", ".relu()"))
    warning = "The code changed at step 3: 'my_project/tasks/custom.py'."
    assert warning in Command(project, project / "train", *options).succeeds()
    assert "my_project/tasks/custom.py" in (project / "run/report.html").read_text("utf-8")
    code = project / "run/code"
    kept = {file.relative_to(code).as_posix() for file in code.rglob("*.py")}
    assert kept == {
        "attempt-1/train.py",
        "attempt-1/ordinary.py",
        "attempt-2/my_project/tasks/custom.py",
    }
    assert (code / "attempt-2/my_project/tasks/custom.py").read_text() == edited.read_text()


def test_recorded_code_has_its_secrets_masked_and_nothing_else(tmp_path):
    key = "3f9a" * 10
    lines = [
        'API_KEY: str = "{}"',
        'wandb.login(key="{}")',
        'os.environ["HF_TOKEN"] = "{}"',
        'def connect(host="db", password="{}"): ...',
        'URL = "postgres://ada:{}@db/rows"',
        "token = tokenizer.decode(3)",
    ]
    for line in lines:
        (tmp_path / "own.py").write_text(line.format(key))
        assert _without_secrets(tmp_path / "own.py") == line.format("***")


def test_compose_deletes_a_key_as_the_command_line_does():
    assert "compile" in engine.compose("custom").raw["task"]
    assert "compile" not in engine.compose("custom", "~task.compile").raw["task"]


def test_a_list_of_records_is_predicted_in_large_batches(tmp_path):
    train(tmp_path, "text_classification", "run", *tiny_overrides("text_classification", tmp_path))
    model, records = engine.TrainedModel(tmp_path / "run"), [{"text": "my card"}] * 100
    assert [len(table) for table in model.batches(records, None)] == [100]
    assert model.config.data.batch_size < 100
