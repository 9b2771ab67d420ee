"""An ordinary LightningDataModule gives the same batches on any layout, and after a resume."""

import pickle
from types import SimpleNamespace

import numpy as np
import ordinary
import pytest
import torch
from layouts import BLANK, OWN_DATA, assert_exact
from torch.utils.data import DataLoader

from kindling_project import engine
from kindling_project.engine.batches.batch import Shard
from kindling_project.engine.ordinary.planned import planned
from kindling_project.engine.ordinary.replayed import ReplayedLoader
from kindling_project.engine.ordinary.splitting import Layout, shard_batch
from tests.harness import Command, read_csv, read_json, read_scores, start, train

SPREAD = ("trainer.devices=2", "trainer.accumulate_grad_batches=2")


@pytest.mark.parametrize("kind", ["noisy", "stream", "two"])
def test_a_loader_gives_one_result_on_any_layout_and_through_a_resume(lab, kind):
    workers = ["data.num_workers=2"] if kind == "noisy" else []
    assert_exact(lab, "custom", (*OWN_DATA, f"datamodule.kind={kind}"), ["8"], [*SPREAD, *workers])
    warnings = read_json(lab / "whole/data_report.json")["warnings"]
    assert any("reads its epoch again" in text for text in warnings) == (kind != "noisy")


def loaded(kind, epoch, rank=0, world_size=1, micro_batches=1, start=(0, 0)):
    torch.manual_seed(0)
    data = ordinary.Data(kind)
    data.setup("fit")
    layout = Layout(3, True, rank, world_size, micro_batches, start)
    if kind == "stream":
        loader = ReplayedLoader(data.train_dataloader(), layout, is_sharded=False)
    else:
        loader = planned(data.train_dataloader(), layout)
    loader.sampler.set_epoch(epoch)
    return list(loader)


@pytest.mark.parametrize(
    "kind", ["ordered", "noisy", "weighted", "distributed", "mixing", "stream"]
)
@pytest.mark.parametrize("seed", range(4))
def test_the_shards_of_any_layout_make_up_the_batches_of_one_process(kind, seed):
    world_size, micro_batches, first = np.random.default_rng(seed).integers(1, 5, 3).tolist()
    whole = loaded(kind, 1)
    assert sum(len(batch.shard.batch) for batch in whole) == 41
    assert torch.equal(whole[0][0], loaded(kind, 0)[0][0]) == (kind == "ordered")
    weights = np.zeros(len(whole))
    for rank in range(world_size):
        for batch in loaded(kind, 0, rank, world_size, micro_batches, start=(1, first)):
            shard, step = batch.shard, batch.shard.seed[2]
            assert torch.equal(batch[0], whole[step][0][shard.place])
            weights[step] += shard.weight / shard.parts
    assert weights.tolist() == pytest.approx([0] * first + [1] * (len(whole) - first))


@pytest.mark.parametrize(
    "batch",
    [
        (torch.zeros(7, 3), torch.zeros(7, 3)),  # Time comes first.
        [torch.zeros(3, 8, 8)] * 3,  # It is a list of images.
        {"x": torch.zeros(3), "graph": object()},
    ],
)
def test_a_batch_whose_rows_are_unclear_is_not_split(batch):
    taken = shard_batch(batch, Shard(np.arange(3), np.ones(3), (), 1, 2))
    assert taken.inputs is batch and taken.shard.weight == 1


def test_shards_are_weighted_by_a_datasets_loss_terms_also_through_a_subset():
    rows = torch.utils.data.Subset(ordinary.Tokens(), [5, 0])
    [batch] = planned(DataLoader(rows, 2), Layout(0, True, world_size=2))
    assert batch.shard.weight == pytest.approx(2 * 6 / 7)


def test_a_stream_that_shards_itself_is_scored_whole_and_trains_on_each_row(lab):
    options = (*OWN_DATA, "task._target_=ordinary.Counting", "datamodule.kind=sharded stream")
    output = start(lab, "custom", "run", *options, "trainer.devices=3").succeeds()
    assert "gives each process other rows" in output and "Epoch 3, step 6:" in output
    assert read_json(lab / "run/metrics.json")["validation/metric"] == 13


def test_data_with_a_generator_of_its_own_is_named_at_the_start(lab):
    output = start(lab, "custom", "run", *OWN_DATA, "datamodule.kind=own generator").succeeds()
    assert output.index("random generator of its own") < output.index("Epoch 1")
    assert "random generator of its own" in (lab / "run/report.html").read_text("utf-8")


def test_the_other_scripts_open_the_run(lab):
    options = (
        *OWN_DATA,
        "datamodule.kind=combined",
        "datamodule.path=${data.path}",
        "data.path='11'",
    )
    scores = train(lab, "custom", "run", *options)
    assert scores["validation/1/loss"] == scores["test/loss"]
    devices = ("trainer.accelerator=cpu", "trainer.devices=2")
    Command(lab, "evaluate", "run_dir=run", *devices).succeeds()
    assert read_scores(lab / "run/evaluation.json") == scores
    Command(lab, "evaluate", "run_dir=run", "datamodule.test_seed=5").succeeds()
    assert read_scores(lab / "run/evaluation.json")["test/loss"] != scores["test/loss"]
    Command(lab, "predict", "run_dir=run", "input=9", "output=out.csv", *devices).succeeds()
    assert [row["row"] for row in read_csv(lab / "out.csv")] == list(map(str, range(9)))


def test_a_task_takes_an_ordinary_data_module(lab):
    options = (*BLANK, "task._target_=ordinary.Classifier", "datamodule._target_=ordinary.Data")
    scores = assert_exact(lab, "custom", (*options, "datamodule.kind=two sets"), [], SPREAD)
    assert (scores["validation/rows"], scores["validation/1/rows"]) == (13, 11)


def test_a_data_module_pickles_for_spawned_workers_without_its_trainer(tmp_path):
    config = engine.compose("custom", "datamodule._target_=ordinary.Data")
    datamodule = engine.build_datamodule(config)
    datamodule.trainer = SimpleNamespace(hook=lambda: None)
    assert pickle.loads(pickle.dumps(datamodule.wrapped)).trainer.world_size == 1
