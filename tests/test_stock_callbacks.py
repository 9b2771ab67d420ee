"""Each of Lightning's own callbacks does in a run what it does under a plain Trainer."""

import inspect
import json

import hydra
import lightning
import ordinary
import pytest
import torch
from layouts import OWN_DATA, assert_exact
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness import Command, read_history, read_json, read_scores, start, train, weights

#: The arguments of each. Those that only watch share one run.
WATCHING = {
    "DeviceStatsMonitor": {},
    "LambdaCallback": {},
    "LearningRateMonitor": {},
    "ModelCheckpoint": {"monitor": "val_loss", "save_last": True},
    "OnExceptionCheckpoint": {"dirpath": "on_exception"},
    "RichModelSummary": {},
    "ThroughputMonitor": {"batch_size_fn": {"_target_": "builtins.len", "_partial_": True}},
    "Timer": {},
    "TQDMProgressBar": {},
}
CASES = {
    "watching": WATCHING,
    "stopping by a training score": {
        "EarlyStopping": {"monitor": "batch_loss", "mode": "max", "patience": 1}
    },
    "other displays": {"ModelSummary": {}, "RichProgressBar": {}},
    **{
        name: {name: arguments}
        for name, arguments in {
            "BackboneFinetuning": {"unfreeze_backbone_at_epoch": 1},
            "EarlyStopping": {"monitor": "val_loss", "mode": "max", "patience": 1},
            "EMAWeightAveraging": {"decay": 0.8},
            "GradientAccumulationScheduler": {"scheduling": {1: 2}},
            "LearningRateFinder": {"num_training_steps": 25, "early_stop_threshold": None},
            "ModelPruning": {"pruning_fn": "l1_unstructured", "amount": 0.2},
            "SpikeDetection": {},
            "StochasticWeightAveraging": {"swa_lrs": 0.05, "swa_epoch_start": 2},
            "WeightAveraging": {},
        }.items()
    },
}
ABSTRACT = {"BaseFinetuning", "BasePredictionWriter", "Callback", "Checkpoint", "ProgressBar"}


def configured(case):
    prefix = "lightning.pytorch.callbacks."
    return {name: {"_target_": prefix + name, **values} for name, values in CASES[case].items()}


def override(case):
    def flow(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{" + ",".join(f"{key}:{flow(item)}" for key, item in value.items()) + "}"

    return f"trainer.callbacks={flow(configured(case))}"


def test_every_stock_callback_has_a_case():
    stock = {name for name in callbacks.__all__ if inspect.isclass(getattr(callbacks, name))}
    assert stock - ABSTRACT == {
        "BatchSizeFinder",
        *(name for case in CASES.values() for name in case),
    }


class SameSplit(ordinary.Data):
    def setup(self, stage):
        torch.manual_seed(0)
        super().setup(stage)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_a_callback_gives_the_weights_of_plain_lightning(lab, case, monkeypatch):
    monkeypatch.chdir(lab)
    scores = train(lab, "custom", "run", *OWN_DATA, override(case))
    torch.manual_seed(0)
    module = ordinary.Plain()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        num_sanity_val_steps=0,
        logger=CSVLogger("plain"),
        callbacks=list(hydra.utils.instantiate(configured(case), _convert_="all").values()),
    )
    trainer.fit(module, datamodule=SameSplit())
    torch.testing.assert_close(weights(lab / "run"), module.state_dict())
    # best.ckpt holds the weights that gave its validation score.
    module = ordinary.Plain()
    module.load_state_dict(weights(lab / "run", "best"))
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    [again] = trainer.validate(module, datamodule=SameSplit())
    assert scores["validation/loss"] == pytest.approx(again["val_loss"])
    if case == "StochasticWeightAveraging":
        torch.testing.assert_close(weights(lab / "run", "best"), weights(lab / "run"))
    if case == "watching":
        assert read_history(lab / "run")[0]["lr-SGD"] == 0.1
        Command(lab, "evaluate", "run_dir=run/model_checkpoints/last.ckpt").succeeds()
        assert read_scores(lab / "run/evaluation.json").items() >= scores.items()


@pytest.mark.parametrize(
    ("case", "stops"),
    [
        ("BackboneFinetuning", ["6", "8"]),
        ("EMAWeightAveraging", ["12 validating"]),
        ("GradientAccumulationScheduler", ["9"]),
    ],
)
def test_a_callback_with_state_resumes_exactly_and_on_two_processes(lab, case, stops):
    options = (*OWN_DATA, override(case))
    assert_exact(lab, "custom", options, stops, ["trainer.devices=2"])


def test_a_batch_size_finder_is_refused(lab):
    finder = "trainer.callbacks=[{_target_:lightning.pytorch.callbacks.BatchSizeFinder}]"
    assert "accumulate_grad_batches" in start(lab, "custom", "run", finder).is_refused()


def test_trainer_logger_is_the_chosen_one_in_training_and_in_the_test(lab):
    options = ("trainer.callbacks=[{_target_:ordinary.Images}]", "logger=tensorboard")
    train(lab, "custom", "run", *OWN_DATA, *options)
    events = EventAccumulator(str(lab / "run/tensorboard")).Reload()
    assert set(events.Tags()["images"]) == {"validated", "tested"}
    assert [event.step for event in events.Scalars("val_loss")] == [6, 12, 18]
    [tested] = events.Scalars("test/loss")
    assert (tested.step, tested.value) == (18, read_json(lab / "run/metrics.json")["test/loss"])
