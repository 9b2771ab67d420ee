"""FSDP with sharded checkpoints, with weights that stay in their files, and across nodes."""

import pytest
import torch
import transformers
from test_buckets import machine, two_nodes

from kindling_project.engine import UserError, hub
from kindling_project.engine.modules import deferred
from kindling_project.engine.runs import storage
from kindling_project.engine.training import votes
from tests import tiny
from tests.harness import ROOT, Command, read_csv, read_json, read_scores, start, train

SHARDED = ("trainer=fsdp", "fsdp.sharded_checkpoints=true")


def in_bfloat16(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def settings(folder):
    model = in_bfloat16(tiny.decoder(folder / "model", tie_word_embeddings=True))
    usual = ("scheduler=constant", "scheduler.warmup=0", "optimizer.lr=1e-3", "data.subset=60")
    return (f"model.name={model}", "task.max_new_tokens=6", "trainer.max_steps=8", *usual)


def test_a_sharded_run_equals_one_device_and_moves_between_layouts(tmp_path):
    options = (*settings(tmp_path), "extend=true", "checkpoint.keep_best=2")
    expected = train(tmp_path, "causal_lm", "one", *options)

    def go(steps, *layout):
        return train(tmp_path, "causal_lm", "run", *options, f"trainer.max_steps={steps}", *layout)

    go(2, *SHARDED, "trainer.devices=3")
    assert len(list(tmp_path.glob("run/checkpoints/last.*.shards/shard-00003-*"))) == 1
    go(4)
    assert not list(tmp_path.glob("run/checkpoints/last.*.shards"))
    go(6, *SHARDED, "trainer.devices=2")
    assert go(8, *SHARDED, "trainer.devices=3") == pytest.approx(expected, rel=1e-4)
    checkpoints = tmp_path / "run/checkpoints"
    owners = [folder.name.partition(".")[0] for folder in checkpoints.glob("*.shards")]
    assert len(set(owners)) == len(owners) and {"best", "last"} <= set(owners)
    assert all((checkpoints / f"{name}.ckpt").exists() for name in owners)

    spread = ("trainer.accelerator=cpu", "trainer.devices=2", "trainer.strategy=fsdp")
    Command(tmp_path, "evaluate", "run_dir=run", *spread).succeeds()
    assert read_scores(tmp_path / "run/evaluation.json") == pytest.approx(expected, rel=1e-4)
    for name, layout in (("whole", ()), ("spread", spread)):
        Command(tmp_path, "predict", "run_dir=run", f"output={name}.csv", *layout).succeeds()
    assert read_csv(tmp_path / "spread.csv") == read_csv(tmp_path / "whole.csv")
    Command(tmp_path, "export", "run_dir=run", "output=exported").succeeds()

    again = (*options, "init_from=run", "trainer.max_steps=1")
    one = train(tmp_path, "causal_lm", "later", *again)
    two = train(tmp_path, "causal_lm", "later2", *again, "trainer=fsdp", "trainer.devices=2")
    assert two == pytest.approx(one, rel=1e-4)

    next(checkpoints.glob("best.*.shards/shard-00002-*")).unlink()
    with pytest.raises(UserError, match="lacks files"):
        storage.load(checkpoints / "best.ckpt")


def test_two_nodes_of_two_ranks_with_their_own_disks(lab):
    (lab / "service").mkdir()
    options = (*settings(lab), f"data.path={ROOT}/samples/replies.jsonl", "extend=true")
    expected = train(lab, "causal_lm", "one", *options)
    for steps, across in ((3, "true"), (5, "false"), (8, "false")):
        own = (*options, *SHARDED, f"trainer.max_steps={steps}", f"fsdp.across_nodes={across}")
        ranks = [
            start(
                machine(lab, f"node{number // 2}-{steps}"),
                "causal_lm",
                "gs://bucket/run",
                *own,
                BUCKETS=str(lab / "service"),
                **variables,
            )
            for number, variables in enumerate(two_nodes(2))
        ]
        for rank in ranks:
            rank.succeeds()
    run = lab / "service/bucket/run"
    assert read_json(run / "metrics.json") == pytest.approx(expected, rel=1e-4)
    assert len({file.parent for file in run.glob("checkpoints/*.shards/*")}) == 2


def test_a_kill_during_a_sharded_save_leaves_the_earlier_checkpoint(lab):
    options = ("task._target_=probes.TableProbe", "trainer.max_epochs=2", "model.dropout=0")
    options += ("data.batch_size=64", "trainer.devices=2", *SHARDED)
    expected = train(lab, "tabular", "whole", *options)
    often = "checkpoint.every_n_steps=2"
    assert start(lab, "tabular", "run", *options, often, AT="3:0:die-saving").wait() == -9
    assert "Continuing from step 2 " in start(lab, "tabular", "run", *options).succeeds()
    assert read_json(lab / "run/metrics.json") == expected
    assert len(list(lab.glob("run/checkpoints/*"))) == 4


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_weights_in_half_precision_load_as_transformers_does_in_float32(tmp_path, kind):
    folder = in_bfloat16(tiny.decoder(tmp_path / "model", kind, num_key_value_heads=2))
    auto, tokens = transformers.AutoModelForCausalLM, torch.arange(5, 20)[None]
    expected = auto.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    for purpose in ("whole", "sharded"):
        with deferred.building(purpose):
            model = hub.load_transformer(auto, folder, True, {}).network.eval()
        assert torch.equal(model(tokens, use_cache=False).logits, expected)
    matrices = [p for p in model.parameters() if deferred.source_of(p) is not None]
    assert len(matrices) >= 8 and {p.untyped_storage().nbytes() for p in matrices} == {4}


def test_many_ranks_vote_every_two_seconds(monkeypatch):
    now, voted = [0.0], []
    monkeypatch.setattr(votes.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(votes.ranks, "world_size", lambda: 64)
    monkeypatch.setattr(votes.ranks, "all_sum", lambda *values: [64 * value for value in values])
    counter = votes.Votes()
    for step in range(40):
        now[0] += 0.25
        if counter.is_due():
            voted.append(step)
            assert counter.count(True, False) == [64, 0]
    assert voted == [0, 9, 18, 27, 36]
