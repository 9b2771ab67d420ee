"""The number of processes, accumulation, sharding and compilation do not change the result."""

import random
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from probes import OVERRIDES, batches, seen

from kindling_project.engine.preprocessing.rows import Examples, Rows
from kindling_project.engine.preprocessing.torch_dataset import TorchRows
from tests import tiny
from tests.harness import (
    Command,
    read_csv,
    read_scores,
    start,
    train,
    weights,
    write_csv,
)


def run(lab, name, *arguments, **environment):
    return train(lab, "custom", name, *OVERRIDES, *arguments, LOG=name, **environment)


def losses(folder):
    return [float(row["train/loss"]) for row in read_csv(folder / "history.csv")]


@pytest.mark.parametrize("sampler", ["shuffle", "balanced"])
def test_one_two_and_three_processes_agree(lab, sampler):
    """49 training rows in batches of 8: the last has one row, and 8 does not divide by 3."""
    one = run(lab, "one", f"data.sampler={sampler}")
    assert len(batches(lab, "one")[6]) == 1
    for name, devices, rounds in (("two", 2, 1), ("three", 3, 2), ("rounds", 1, 3)):
        layout = (f"trainer.devices={devices}", f"trainer.accumulate_grad_batches={rounds}")
        assert run(lab, name, f"data.sampler={sampler}", *layout) == pytest.approx(one, abs=1e-5)
        assert batches(lab, name) == batches(lab, "one")
        assert losses(lab / name) == pytest.approx(losses(lab / "one"), abs=1e-5)


def test_ranks_differ_in_dropout_and_a_row_keeps_its_augmentation(lab):
    run(lab, "one")
    run(lab, "two", "trainer.devices=2", "data.num_workers=2")
    draws = [entry["draw"] for entry in seen(lab, "two")]
    assert len(set(draws)) == len(draws)
    one, two = (
        {(e["step"], row): noise for e in seen(lab, name) for row, noise in e["noise"].items()}
        for name in ("one", "two")
    )
    assert one == two
    assert len(set(one.values())) == len(one)


@pytest.mark.parametrize(("rows", "devices"), [(7, 3), (1, 2)])
def test_every_metric_is_that_of_one_process(tmp_path, rows, devices):
    table = [(n % 5, n % 7, "abc"[n * n % 7 % 3]) for n in range(80)]
    write_csv(tmp_path / "train.csv", [("x", "y", "label"), *table])
    write_csv(tmp_path / "few.csv", [("x", "y", "label"), *table[:rows]])
    one = train(
        tmp_path,
        "tabular",
        "run",
        "data.path=train.csv",
        "data.test_path=few.csv",
        "trainer.max_epochs=1",
    )
    Command(
        tmp_path, "evaluate", "run_dir=run", "trainer.accelerator=cpu", f"trainer.devices={devices}"
    ).succeeds()
    assert read_scores(tmp_path / "run/evaluation.json") == pytest.approx(one, abs=1e-6)
    assert one["test/rows"] == rows
    assert ("test/auroc" in one) == (rows > 1)


def test_class_weights_do_not_depend_on_the_processes(tmp_path):
    options = ("loss=cross_entropy", "loss.weight=[1,9]", "model.dropout=0", "trainer.max_epochs=2")
    one = train(tmp_path, "tabular", "one", *options)
    assert train(tmp_path, "tabular", "three", *options, "trainer.devices=3") == pytest.approx(
        one, abs=1e-4
    )


def test_fsdp_matches_ddp_and_its_checkpoints_move_both_ways(tmp_path):
    options = [
        f"model.name={tiny.encoder(tmp_path / 'model')}",
        "scheduler=constant",
        "scheduler.warmup=0",
    ]
    options += ["trainer.max_epochs=3", "optimizer.lr=1e-3"]
    sharded = ("trainer=fsdp", "trainer.devices=2")

    def go(name, *more):
        return train(tmp_path, "text_classification", name, *options, *more, "extend=true")

    ddp = go("ddp", "trainer.devices=2")
    assert go("fsdp", *sharded, "task.activation_checkpointing=true") == pytest.approx(
        ddp, abs=1e-4
    )
    go("mixed", *sharded, "trainer.max_steps=2")
    go("mixed", "trainer.max_steps=5")
    assert go("mixed", *sharded)["test/loss"] == pytest.approx(ddp["test/loss"], abs=1e-4)
    assert losses(tmp_path / "mixed")[-1] == pytest.approx(losses(tmp_path / "ddp")[-1], abs=1e-4)
    Command(tmp_path, "evaluate", "run_dir=fsdp").succeeds()
    assert read_scores(tmp_path / "fsdp/evaluation.json") == pytest.approx(ddp, abs=1e-4)
    write_csv(tmp_path / "new.csv", [("text",), ("my parcel is late",)])
    Command(tmp_path, "predict", "run_dir=fsdp", "input=new.csv", "output=out.csv").succeeds()
    assert read_csv(tmp_path / "out.csv")[0]["prediction"] in ("billing", "delivery", "login")


def test_checkpoints_load_with_and_without_compilation_and_recomputation(lab):
    steady = (
        "scheduler=constant",
        "scheduler.warmup=0",
        "model.dropout=0",
        "extend=true",
        "data.batch_size=49",
    )
    run(lab, "plain", *steady)
    run(lab, "switched", *steady, "trainer.max_epochs=1", "task.activation_checkpointing=true")
    run(lab, "switched", *steady, "trainer.max_epochs=2", "task.compile=true")
    run(lab, "switched", *steady)
    torch.testing.assert_close(weights(lab / "switched"), weights(lab / "plain"), atol=1e-4, rtol=0)


def test_spawned_ranks_and_workers_agree_with_forked_ones(lab):
    layout = ("trainer.devices=2", "trainer.max_epochs=1")
    forked = run(lab, "forked", *layout)
    assert run(lab, "spawned", *layout, START_METHOD="spawn") == forked
    options = (
        "debug=one_batch",
        "data.num_workers=1",
        "data.split.test=0",
        "data.split.validation=0",
    )
    train(lab, "digits", "workers", *options, START_METHOD="spawn")


def test_sync_batchnorm_on_cpu_processes_is_refused(lab):
    command = start(lab, "custom", "run", "trainer.devices=2", "trainer.sync_batchnorm=true")
    assert command.is_refused().count("SyncBatchNorm for GPUs only") == 1


def test_sync_batchnorm_keeps_the_activation_of_timms_layers():
    from timm.layers import BatchNormAct2d

    from kindling_project.engine.training.trainers import SyncedBatchNorm

    model, images = torch.nn.Sequential(BatchNormAct2d(3)).eval(), torch.randn(2, 3, 4, 4)
    expected, synced = model(images), SyncedBatchNorm().apply(model).eval()
    assert isinstance(synced[0], torch.nn.SyncBatchNorm)
    assert torch.equal(synced(images), expected)


def test_an_ordinary_lightning_module_trains_and_resumes(lab):
    options = (
        *OVERRIDES,
        "task._target_=probes.Ordinary",
        "~task.compile",
        "~task.activation_checkpointing",
    )
    scores = train(lab, "custom", "whole", *options, "+task.width=3", "trainer.devices=2")
    assert scores.keys() == {"validation/loss", "test/loss"}
    train(
        lab,
        "custom",
        "parts",
        *options,
        "+task.width=3",
        "trainer.devices=2",
        "trainer.max_steps=9",
    )
    train(lab, "custom", "parts", *options, "+task.width=3", "trainer.devices=2", "extend=true")
    torch.testing.assert_close(weights(lab / "parts"), weights(lab / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(1).item()])
def test_an_item_draws_the_same_from_any_generator_in_any_share(draw):
    class Sometimes(list):
        def __getitem__(self, index):
            return draw() if index % 2 else 0.0

    def fetch(*places):
        examples, items = Examples(pa.table({"position": range(4)})), Sometimes(range(4))
        rows = Rows(examples, np.array(places), True, (7,), np.array(places))
        return TorchRows(items, items, SimpleNamespace(path=None)).collate(rows).tolist()

    whole = fetch(0, 1, 2, 3)
    assert whole[1] != whole[3]
    assert [*fetch(0), *fetch(1), *fetch(2, 3)] == whole


def test_half_precision_scores_are_the_same_on_any_number_of_devices(tmp_path):
    model = f"model.name={tiny.encoder(tmp_path / 'model')}"
    options = ("trainer.precision=bf16-mixed", "trainer.max_steps=3", "data.eval_batch_size=5")
    train(tmp_path, "text_classification", "run", model, *options)
    scores = []
    for devices in (1, 3):
        layout = ("trainer.accelerator=cpu", f"trainer.devices={devices}")
        Command(tmp_path, "evaluate", "run_dir=run", *layout).succeeds()
        scores.append(read_scores(tmp_path / "run/evaluation.json"))
    assert scores[0] == scores[1]
