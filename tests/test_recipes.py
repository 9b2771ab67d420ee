"""Each recipe does what it says, on any number of devices and through a resume."""

import pytest
import torch
from layouts import BLANK, assert_exact
from torch import nn

from kindling_project import engine
from kindling_project.engine.modules.blocks import depths
from tests import tiny
from tests.harness import (
    ROOT,
    Command,
    read_history,
    read_json,
    read_scores,
    start,
    train,
    weights,
    write_csv,
)

SHORT = ("trainer.max_epochs=3", "data.batch_size=50")  # An epoch has 7 steps.
SPREAD = ("trainer.devices=2", "trainer.accumulate_grad_batches=2")
FIRST_LAYER = "model.layers.0.0.weight"


def initial_weights():
    return engine.build_task(engine.compose("custom"), {}).state_dict()


def test_averaged_weights_are_validated_kept_and_tested(lab):
    options = (*SHORT, "averaging.decay=0.9", "scheduler=constant", "scheduler.warmup=0")
    scores = assert_exact(lab, "custom", options, ["9"], SPREAD)
    saved = torch.load(lab / "whole/checkpoints/last.ckpt", weights_only=True)
    assert not torch.equal(
        saved["current_model_state"][FIRST_LAYER], saved["state_dict"][FIRST_LAYER]
    )
    torch.testing.assert_close(weights(lab / "whole", "best"), saved["state_dict"])
    assert abs(scores["test/loss"] - scores["validation/loss"]) < 0.15
    train(lab, "custom", "short", *options, "trainer.max_epochs=2")
    assert train(lab, "custom", "short", *options, "extend=true") == scores


def test_a_torch_schedule_is_stepped_after_each_epoch(lab):
    assert_exact(lab, "custom", (*SHORT, "scheduler=step", "scheduler.step_size=2"), ["14"])
    rates = {row["step"]: row["lr"] for row in read_history(lab / "whole")}
    assert rates == pytest.approx({7: 0.01, 14: 0.001, 20: 0.001, 21: 0.001})


def test_a_plateau_schedule_follows_the_monitor(lab):
    options = [*SHORT, "trainer.max_epochs=4", "scheduler=plateau", "scheduler.patience=0"]
    options += ["checkpoint.monitor=loss", "checkpoint.mode=max"]
    assert_exact(lab, "custom", options, ["16"], SPREAD)
    assert read_history(lab / "whole")[-1]["lr"] == 0.01 / 4


def test_frozen_parameters_stay_until_their_epoch(lab):
    options = (*SHORT, "freeze.parameters=[layers.0]", "freeze.epochs=1.5")
    command = start(lab, "custom", "early", *options, "trainer.max_steps=11")
    command.succeeds()
    assert torch.equal(weights(lab / "early")[FIRST_LAYER], initial_weights()[FIRST_LAYER])
    assert_exact(lab, "custom", options, ["9", "13"], SPREAD)
    assert not torch.equal(weights(lab / "whole")[FIRST_LAYER], initial_weights()[FIRST_LAYER])
    refusal = start(lab, "custom", "run", "freeze.parameters=[layer]").is_refused()
    assert "'layer' matches none of" in refusal


def test_a_task_may_unfreeze_by_itself_and_log_numbers_of_its_own(lab):
    options = (*SHORT, "task._target_=ordinary.Thawing", "trainer.log_every_n_steps=7")
    assert_exact(lab, "custom", options, ["16"], SPREAD)
    assert not torch.equal(weights(lab / "whole")[FIRST_LAYER], initial_weights()[FIRST_LAYER])
    history = read_history(lab / "whole")
    assert [row["step"] for row in history] == [7, 14, 21]
    assert {(row["train/is_training"], row["validation/is_training"]) for row in history} == {
        (1, 0)
    }
    assert history[0]["validation/ones"] == pytest.approx(0.5)
    assert history[0]["train/ones"] == pytest.approx(0.5, abs=0.05)


def test_layer_decay_and_freezing_agree_with_fsdp(tmp_path):
    options = [f"model.name={tiny.encoder(tmp_path / 'model')}", "task.new_lr_factor=1"]
    options += ["scheduler=constant", "scheduler.warmup=0", "optimizer.lr=1e-3"]
    options += ["task.layer_decay=0.5", "trainer.max_epochs=2"]
    options += ["freeze.parameters=pretrained", "freeze.epochs=1"]
    sharded = ("trainer=fsdp", "trainer.devices=2")
    assert_exact(tmp_path, "text_classification", options, [], sharded, tolerance=2e-3)
    frozen, thawed = (
        {rate for name, rate in row.items() if name.startswith("lr/")}
        for row in read_history(tmp_path / "whole")
    )
    assert frozen == {1e-3} and thawed == {1e-3 / 2**depth for depth in range(len(thawed))}
    assert len(thawed) >= 3


def test_depths_count_the_blocks_above_a_parameter():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(1, 1, bias=False)) for _ in range(2))
    parts = {"embedding": nn.Embedding(1, 1), "blocks": blocks, "head": nn.Linear(1, 1, bias=False)}
    assert list(depths(nn.ModuleDict(parts)).values()) == [3, 2, 1, 0]


def test_muon_is_torchs_for_hidden_matrices_and_adamw_for_the_rest():
    torch.manual_seed(0)
    ours, theirs = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    hidden, *others = theirs.parameters()
    muon = torch.optim.Muon([hidden], weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    optimizers = [engine.Muon(ours.parameters(), model=ours), muon, torch.optim.AdamW(others)]
    for points in torch.randn(3, 5, 4):
        (ours(points).square().sum() + theirs(points).square().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_muon_trains_and_resumes(lab):
    """Its orthogonalisation is in bfloat16, which enlarges the rounding between layouts."""
    assert_exact(lab, "custom", (*SHORT, "optimizer=muon"), ["9"], SPREAD, tolerance=3e-2)


def test_mixed_images_are_the_same_on_any_layout(lab):
    options = ["preprocessor.mixup=0.8", "preprocessor.cutmix=1", "model.dropout=0"]
    options += ["data.subset=100", "data.batch_size=13", "trainer.max_epochs=2", "optimizer=sgd"]
    assert_exact(lab, "digits", options, ["9"], SPREAD, tolerance=1e-4)
    config = engine.compose("digits", *options, f"data.cache_dir='{lab}/.cache'")
    datamodule = engine.build_datamodule(config)
    datamodule.setup("fit")
    for batch in datamodule.train_dataloader():
        own = nn.functional.one_hot(batch["label"], 10)
        share = (batch["soft_label"] * own).sum(1).min()
        torch.testing.assert_close(batch["soft_label"], share * own + (1 - share) * own.roll(1, 0))
    assert "soft_label" not in next(iter(datamodule.val_dataloader())).inputs


def test_any_of_the_best_checkpoints_can_be_opened(lab):
    assert_exact(lab, "custom", (*SHORT, "trainer.max_epochs=4", "checkpoint.keep_best=2"), ["23"])
    kept = {file.stem for file in (lab / "parts/checkpoints").iterdir()}
    assert kept == {"best", "last", "step-21", "step-28"}
    Command(lab, "evaluate", "run_dir=parts", "checkpoint=step-21").succeeds()
    scores = read_scores(lab / "parts/evaluation.json")
    [row] = [row for row in read_history(lab / "parts") if row["step"] == 21]
    assert (scores["validation/loss"], scores["checkpoint"]) == (
        row["validation/loss"],
        "step-21.ckpt",
    )
    assert scores["test/loss"] != read_json(lab / "parts/metrics.json")["test/loss"]
    second = engine.TrainedModel(lab / "parts/checkpoints/step-21.ckpt")
    torch.testing.assert_close(second.task.state_dict(), weights(lab / "parts", "step-21"))
    refusal = Command(lab, "export", "run_dir=parts", "checkpoint=step-7", "output=out")
    assert "'step-21'" in refusal.is_refused()


def test_a_named_validation_set_is_scored_as_evaluate_scores_it(lab):
    header, *rows = (ROOT / "samples/subscribers.csv").read_text().splitlines()
    write_csv(lab / "far.csv", [line.split(",") for line in (header, *rows[:31])])
    options = ("data.extra_validation.far=far.csv", "trainer.max_epochs=2", "model.dropout=0")
    scores = assert_exact(lab, "tabular", options, [], SPREAD, tolerance=1e-3)
    Command(lab, "evaluate", "run_dir=whole", "data.path=far.csv").succeeds()
    evaluated = read_json(lab / "whole/evaluation.json")
    assert scores["validation/far/rows"] == 31
    assert scores["validation/far/loss"] == pytest.approx(evaluated["test/loss"])
    warning = f"{evaluated['data/trained_rows']} rows of validation_far are training rows"
    assert warning in (lab / "whole/report.html").read_text("utf-8")


IN_CODE = (*BLANK, "data.path=null", "optimizer=sgd")


def test_a_gathered_batch_gives_one_loss_for_uneven_and_empty_shards(lab):
    options = [*IN_CODE, "data.dataset._target_=ordinary.pairs", "data.batch_size=8"]
    options += ["task._target_=ordinary.Contrastive"]
    assert_exact(lab, "custom", options, [], ["trainer.devices=3"])
    refusal = start(lab, "custom", "run", *options, "trainer.accumulate_grad_batches=2")
    assert "needs the whole batch" in refusal.is_refused()
    uneven = ("task._target_=ordinary.Gathering", "trainer.devices=3")
    assert "call self.gather_batch" in start(lab, "custom", "run", *options, *uneven).is_refused()


def test_a_datasets_loss_terms_make_an_ignored_index_exact(lab):
    options = (*IN_CODE, "data.dataset._target_=ordinary.Tokens", "task._target_=ordinary.Tagger")
    assert_exact(lab, "custom", (*options, "data.batch_size=7"), [], SPREAD)
