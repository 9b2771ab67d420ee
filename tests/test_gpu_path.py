"""What the GPU path needs, as far as a CPU can show it. tests/gpu_check.py shows the rest."""

import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils._pytree import tree_flatten
from torchvision.ops import generalized_box_iou_loss

from kindling_project import engine
from kindling_project.engine import text
from kindling_project.engine.batches import evaluation
from kindling_project.engine.gpu import capture, micro_batches
from kindling_project.engine.preprocessing.rows import Examples
from kindling_project.engine.text import varlen
from kindling_project.models.detection import _giou_loss
from kindling_project.models.generative import CausalLanguageModel, Translator
from kindling_project.models.text import MaskFiller
from tests import tiny
from tests.harness import ROOT, tiny_overrides
from tests.test_experiments import SAMPLES


def built(experiment, folder, *settings):
    """An experiment's task, and the batches of an epoch."""
    cache = (f"data.cache_dir={folder}", "data.num_proc=0", "data.num_workers=0")
    config = engine.compose(experiment, *cache, *tiny_overrides(experiment, folder), *settings)
    datamodule = engine.build_datamodule(config)
    datamodule.setup("fit")
    task = engine.build_task(config, datamodule.data.stats)
    return task, [batch.inputs for batch in datamodule.train_dataloader()]


# torch's CTC loss cannot run on the meta device.
@pytest.mark.parametrize("experiment", [name for name in SAMPLES if name != "speech_recognition"])
def test_a_training_step_never_reads_a_value_from_its_device(tmp_path, experiment):
    """A tensor on the meta device has no values, so reading one is an error."""
    task, batches = built(experiment, tmp_path)
    task.to("meta").step(move_data_to_device(batches[0], "meta"))["loss"].backward()
    assert any(parameter.grad is not None for parameter in task.parameters())


@pytest.mark.parametrize("experiment", SAMPLES)
def test_an_epoch_compiles_whole_and_at_most_twice(tmp_path, monkeypatch, experiment):
    compiled = Counter()

    def backend(graph, inputs):
        shapes = [value.shape for value in inputs if isinstance(value, torch.nn.Parameter)]
        compiled[tuple(shapes)] += 1  # T5 has several kinds of block.
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(varlen, "is_usable", lambda *_: True)
    settings = ["task.compile=true", "data.batch_size=13"]
    if experiment in ("audio_classification", "speech_recognition"):
        # Blocks must make up most of it, as in a real model.
        settings += ["model.pretrained=false", "+model.num_hidden_layers=2"]
        settings += ["+model.intermediate_size=512"]
    task, batches = built(experiment, tmp_path, *settings)
    getattr(task.model, "test_varlen", lambda: None)()
    compiled.clear()
    for batch in batches:
        task.step(batch)["loss"].backward()
    assert 1 <= max(compiled.values()) <= 2


TOKENS = {"eos_token_id": 3, "bos_token_id": 2, "cls_token_id": 2, "sep_token_id": 3}


@pytest.mark.parametrize(
    ("kind", "options", "has_line"),
    [
        ("bert", {}, True),
        ("roberta", {}, True),
        ("modernbert", {"local_attention": 8, "global_attn_every_n_layers": 2, **TOKENS}, True),
        ("deberta-v2", {}, False),
        ("llama", {"num_key_value_heads": 1}, True),
        ("mistral", {"sliding_window": 40, "num_key_value_heads": 1}, True),
        ("gemma2", {"num_key_value_heads": 1, "head_dim": 16}, False),
    ],
)
def test_a_line_gives_the_logits_of_each_text_alone(tmp_path, monkeypatch, kind, options, has_line):
    if "bert" in kind:
        model = MaskFiller(tiny.encoder(tmp_path, kind, **options))
    else:
        model = CausalLanguageModel(tiny.decoder(tmp_path, kind, **options))
    text.enable_packing(model, {"max_length": 100}).test_varlen()
    assert (model.line_offset is not None) == has_line
    monkeypatch.setattr(varlen, "is_usable", lambda *_: True)
    random = np.random.default_rng(0)
    sequences = [random.integers(5, 90, size) for size in (100, 1, 47, 12, 63)]
    batch = text.pack(input_ids=sequences)
    batch["label_positions"] = text.packed_positions(batch, [np.arange(len(s)) for s in sequences])
    alone = [model.eval().network(torch.tensor(s)[None]).logits[0] for s in sequences]
    torch.testing.assert_close(model.logits(batch), torch.cat(alone), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("mean", [16, 190, 300])
def test_an_epoch_of_lines_has_few_lengths(mean):
    sizes = np.random.default_rng(0).lognormal(np.log(mean), 0.5, (100, 32)).astype(int) + 1
    lines = [len(text.pack(input_ids=list(map(np.ones, own)))["line"]) for own in sizes]
    assert len(set(lines)) <= 8
    assert sum(lines) < 1.15 * sizes.sum()


@pytest.mark.parametrize("seed", range(3))
def test_packed_pairs_give_the_logits_of_each_pair_alone(tmp_path, seed):
    model = Translator(tiny.translator(tmp_path)).eval()
    random = np.random.default_rng(seed)
    sources, targets = (
        [random.integers(5, 90, size) for size in random.integers(1, 30, 9)] for _ in range(2)
    )
    batch = text.pack_pairs(sources, targets, 0)
    assert model.packs
    assert len(batch["source_places"]) < len(sources)
    alone = [
        model.network(torch.tensor(source)[None], labels=torch.tensor(target)[None]).logits[0]
        for source, target in zip(sources, targets, strict=True)
    ]
    torch.testing.assert_close(model.logits(batch), torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_the_box_loss_is_that_of_torchvision():
    corners = torch.rand(2, 500, 2, 2, generator=torch.Generator().manual_seed(0))
    first, second = corners.sort(2).values.flatten(2)
    torch.testing.assert_close(_giou_loss(first, second), generalized_box_iou_loss(first, second))


def test_recording_a_graph_keeps_an_earlier_micro_batchs_gradient():
    """A trial replay overwrites the tensors that autograd has adopted as `.grad`."""
    layer = torch.nn.Linear(2, 1, bias=False)

    def trial(*_):
        recorder.gradients[0].zero_()
        raise capture.Unfit

    with mock.patch.object(torch, "cuda"), mock.patch.object(torch, "autocast"):
        recorder = capture.Recorder(layer, layer.forward, is_size_limited=False)
        recorder.gradients[0] = layer.weight.grad = torch.ones(1, 2)
        recorder._rehearse = trial
        with suppress(capture.Unfit):
            recorder.record(*tree_flatten(((torch.ones(2),), {})))
    assert recorder.gradients[0].tolist() == [[0, 0]]
    assert layer.weight.grad.tolist() == [[1, 1]]


def rehearse(folder, *command):
    done = subprocess.run(
        [sys.executable, *command, "--cpu"], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("experiment", "skipped", "count"),
    [("custom", "compiled|half|weights|resume", 9), ("causal_lm", "^$", 14)],
)
def test_the_gpu_check_passes_on_a_cpu(tmp_path, experiment, skipped, count):
    options = (f"--skip={skipped}", f"--log={tmp_path}/log")
    table = rehearse(ROOT, "-m", "tests.gpu_check", experiment, *options)
    assert f"{count} of {count} checks passed" in table


@pytest.mark.parametrize("works", ["table", "bert-short llama-lora resnet18 train predict"])
def test_the_gpu_benchmark_runs_on_a_cpu(works):
    table = rehearse(ROOT.parent, "benchmarks/gpu.py", *works.split())
    assert all(f"| {work} | Kindling | " in table for work in works.split())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("devices", [1, 2, 5])
def test_evaluation_batches_stay_whole_on_any_number_of_devices(seed, devices):
    lengths = np.random.default_rng(seed).integers(1, 3000, 37)
    table = pa.table({"input_ids": [[1] * size for size in lengths], "key": range(37)})
    batches = evaluation.cut_into_batches(Examples(table), np.arange(37), None, lambda _: {}, 4)
    assert sorted(np.concatenate(batches)) == list(range(37))
    assert all(len(batch) * lengths[batch].max() <= evaluation.MAX_TOKENS for batch in batches)
    plans = [evaluation.EvaluationPlan(batches, None, rank, devices) for rank in range(devices)]
    dealt = [
        shard for shards in zip(*plans, strict=True) for shard in shards if not shard.is_filler
    ]
    assert [list(shard.index) for shard in dealt] == list(map(list, batches))


def test_an_evaluation_batch_counts_the_tokens_of_all_texts_in_a_row():
    columns = {"input_ids": 8, "token_type_ids": 8, "passage_ids": 248}
    table = pa.table({name: [[1] * size] * 64 for name, size in columns.items()})
    batches = evaluation.cut_into_batches(Examples(table), np.arange(64), None, lambda _: {}, 4)
    assert list(map(len, batches)) == [32, 32]


@pytest.mark.parametrize(("most_rows", "parts"), [(32, 1), (9, 4), (0, None)])
def test_automatic_accumulation_finds_the_fewest_parts(tmp_path, monkeypatch, most_rows, parts):
    def try_steps(task, inputs, shard, dtype):
        if len(shard.index) > most_rows:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(micro_batches, "_try_steps", try_steps)
    config = engine.compose("tabular", f"data.cache_dir={tmp_path}", "data.batch_size=32")
    datamodule = engine.build_datamodule(config)
    datamodule.setup("fit")
    task = engine.build_task(config, datamodule.data.stats)
    find = partial(micro_batches.fewest_that_fit, task, datamodule.data, torch.device("cpu"), None)
    if parts:
        assert find() == parts
    else:
        with pytest.raises(engine.UserError, match="activation_checkpointing"):
            find()
