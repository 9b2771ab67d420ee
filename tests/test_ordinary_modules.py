"""An ordinary LightningModule trains, resumes, evaluates and predicts as Lightning would."""

import subprocess
import sys

import ordinary
import pytest
import torch
import yaml
from layouts import BLANK, OWN_DATA, assert_exact

from tests.harness import ROOT, Command, read_csv, read_history, read_scores, start, train, weights

PLAIN = (*BLANK, "task._target_=ordinary.Plain", "data.batch_size=8", "data.path=null")
PLAIN += ("data.dataset._target_=ordinary.splits",)


def test_each_way_of_counting_counts_a_row_once(lab):
    options = (*PLAIN, "task._target_=ordinary.Counting")
    scores = assert_exact(lab, "custom", options, [], ["trainer.devices=3"])
    counted = [scores[f"validation/{name}"] for name in ("metric", "synced", "listed", "gathered")]
    assert counted == [13] * 4


def test_two_optimizers_train_for_every_epoch_and_log_no_loss(lab):
    options = (*PLAIN, "task._target_=ordinary.Adversarial")
    assert_exact(lab, "custom", options, ["8"], ["trainer.devices=2"])
    history = read_history(lab / "whole")
    assert [row["step"] for row in history] == [6, 12, 18]
    assert not any("train/loss" in row for row in history)


def test_a_plateau_schedule_steps_in_the_epoch_that_resumes(lab):
    options = (*PLAIN, "task.schedule=plateau", "trainer.max_epochs=4")
    assert_exact(lab, "custom", options, ["8", "12", "18 validating"])
    saved = torch.load(lab / "parts/checkpoints/last.ckpt", weights_only=True)
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == 0.1 / 8


def test_hyperparameters_with_objects_leave_a_plain_checkpoint_without_secrets(lab):
    options = [*PLAIN, "task._target_=ordinary.Saving", "task.login=${oc.env:LOGIN}"]
    options += ["task.optimizer={_target_:torch.optim.SGD,_partial_:true,lr:0.25}"]
    options += ["task.net={_target_:torch.nn.Linear,in_features:1,out_features:1}"]
    scores = train(lab, "custom", "run", *options, LOGIN="open-sesame")
    saved = torch.load(lab / "run/checkpoints/best.ckpt", weights_only=True)
    assert saved["hyper_parameters"] == {"width": 3}
    assert read_history(lab / "run")[0]["lr"] == 0.25
    assert yaml.safe_load((lab / "run/config.yaml").read_text())["optimizer"] is None
    Command(lab, "evaluate", "run_dir=run", LOGIN="open-sesame").succeeds()
    assert read_scores(lab / "run/evaluation.json") == scores
    refusal = start(lab, "custom", "other", *options, LOGIN="x", OBJECT="1").is_refused()
    assert "entry counts is a type" in refusal and "Epoch 2" not in refusal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((*PLAIN, "optimizer.lr=10"), "Plain does not take the argument `optimizer`"),
        ((*OWN_DATA, "data.batch_size=4"), "datamodule.KEY=VALUE"),
        ((*OWN_DATA, "debug=overfit"), "data.overfit has no effect"),
        ((*OWN_DATA, "datamodule.kind=two sets", "task._target_=ordinary.Counting"), "would mix"),
        (
            (*PLAIN, "task._target_=ordinary.Adversarial", "trainer.accumulate_grad_batches=2"),
            "Man",
        ),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(lab, options, message):
    assert message in start(lab, "custom", "run", *options).is_refused()


def test_predict_uses_predict_step(lab):
    train(lab, "custom", "run", *PLAIN)
    devices = ("trainer.accelerator=cpu", "trainer.devices=2")
    Command(lab, "predict", "run_dir=run", "output=out.csv", *devices).succeeds()
    module = ordinary.Plain()
    module.load_state_dict(weights(lab / "run", "best"))
    expected = module.predict_step(ordinary.splits()["test"][:], 0).tolist()
    assert [int(row["prediction"]) for row in read_csv(lab / "out.csv")] == expected


def test_a_further_validation_set_gets_scores_of_its_own(lab):
    options = (*PLAIN, "data.dataset._target_=ordinary.two_validation_sets")
    scores = train(lab, "custom", "run", *options, "checkpoint.monitor=far/loss")
    assert scores["validation/far/loss"] == scores["test/loss"] != scores["validation/loss"]


def test_a_module_may_bring_its_own_loaders(lab):
    options = (*BLANK, "task._target_=ordinary.WithLoaders", "data.path=null", "data.dataset=null")
    scores = assert_exact(lab, "custom", options, [], ["trainer.devices=2"])
    assert scores.keys() == {"validation/loss"}


def test_a_module_that_builds_a_layer_in_setup_keeps_its_weights(lab):
    options = [*OWN_DATA, "task._target_=ordinary.Tutorial", "trainer.log_every_n_steps=1"]
    options += ["trainer.accumulate_grad_batches=2", "trainer.num_sanity_val_steps=2"]
    options += ["checkpoint.mode=max"]
    scores = assert_exact(lab, "custom", options, ["16", "24 validating"])
    draws = [row["train/draw"] for row in read_history(lab / "whole")]
    assert len(set(draws)) == len(draws) == 18
    module = ordinary.Plain()
    module.load_state_dict(weights(lab / "whole", "best"))
    points, labels = ordinary.blobs(11, 2)[:]
    loss = torch.nn.functional.cross_entropy(module(points), labels).item()
    assert scores["test/loss"] == pytest.approx(loss) and scores["test/threshold"] < 18
    Command(lab, "evaluate", "run_dir=whole").succeeds()
    assert read_scores(lab / "whole/evaluation.json") == scores
    Command(lab, "predict", "run_dir=whole", "output=out.csv").succeeds()
    predicted = [int(row["prediction"]) for row in read_csv(lab / "out.csv")]
    assert predicted == module(points).argmax(1).tolist()
    train(lab, "custom", "again", *options, "init_from=whole", "task.lr=0", "trainer.max_epochs=1")
    torch.testing.assert_close(weights(lab / "again"), weights(lab / "whole", "best"))


def test_a_breakpoint_gives_a_prompt_on_rank_zero(lab):
    options = ["+experiment=custom", "task._target_=ordinary.Breaking", "trainer.max_steps=2"]
    options += ["trainer.accelerator=cpu", "trainer.devices=2", "logger=none"]
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", code, ROOT / "train.py", *options]
    typed = "p 6 * 7 + self.global_step\nc\n"
    done = subprocess.run(command, cwd=lab, input=typed, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0 and "(Pdb) 43" in done.stdout, done.stdout + done.stderr
