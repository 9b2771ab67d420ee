"""LoRA: checkpoints that hold only what is trained, a frozen base in little memory, and exports."""

import json
import shutil

import datasets
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_delivery import USE, without_the_project
from test_sharding import in_bfloat16

from kindling_project import engine
from kindling_project.engine.runs import precision
from kindling_project.engine.text import enable_packing
from kindling_project.models.generative import CausalLanguageModel
from tests import tiny
from tests.harness import Command, read_csv, read_json, read_scores, start, train, weights

LORA = ("model.lora_rank=2", "optimizer.lr=1e-2", "trainer.max_steps=4")


def test_a_run_holds_only_its_adapters_and_knows_its_base(tmp_path):
    base = in_bfloat16(tiny.decoder(tmp_path / "base"))
    options = (f"model.name={base}", *LORA, "task.max_new_tokens=3", "model.lora_alpha=8")
    options += ("model.lora_targets=[q_proj,v_proj]",)
    scores = train(tmp_path, "causal_lm", "run", *options)
    stored = weights(tmp_path / "run")
    assert len(stored) == 9 and all("lora_" in key or "base_digest" in key for key in stored)
    assert read_json(tmp_path / "run/run.json")["base_model"]["name"] == str(base)
    sharded = train(tmp_path, "causal_lm", "two", *options, "trainer=fsdp", "trainer.devices=2")
    assert sharded == pytest.approx(scores, rel=1e-4) and len(weights(tmp_path / "two")) == 9

    for form in ("adapter", "native"):
        Command(tmp_path, "export", "run_dir=run", f"output={form}", f"format={form}").succeeds()
    merged = load_file(tmp_path / "native/model.safetensors")
    assert {value.dtype for value in merged.values()} == {torch.bfloat16}
    tokens, task = torch.arange(5, 15)[None], engine.TrainedModel(tmp_path / "run").task
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32")
    torch.testing.assert_close(loaded(tokens).logits, task.model.network(tokens).logits)

    shutil.move(base, tmp_path / "moved")
    assert "needs its base model" in Command(tmp_path, "evaluate", "run_dir=run").is_refused()
    Command(tmp_path, "evaluate", "run_dir=run", "model.name=moved").succeeds()
    assert read_scores(tmp_path / "run/evaluation.json") == pytest.approx(scores)
    in_bfloat16(tiny.decoder(base, initializer_range=0.03))
    assert "other weights" in Command(tmp_path, "evaluate", "run_dir=run").is_refused()
    other = start(tmp_path, "causal_lm", "full", "model.name=moved", "init_from=run")
    assert "has LoRA adapters" in other.is_refused()


def test_an_encoder_trains_its_head_too_and_its_adapter_answers_as_the_run(tmp_path):
    model = f"model.name={tiny.encoder(tmp_path / 'base')}"
    train(tmp_path, "text_classification", "run", model, *LORA, "model.lora_dropout=0.1")
    assert "model.network.classifier.weight" in weights(tmp_path / "run")
    assert not any("embeddings" in key for key in weights(tmp_path / "run"))
    (tmp_path / "new.txt").write_text("my card is lost\n")
    Command(tmp_path, "predict", "run_dir=run", "input=new.txt", "output=out.csv").succeeds()
    for form in ("adapter", "native"):
        Command(tmp_path, "export", "run_dir=run", f"output={form}", f"format={form}").succeeds()
    rows = [[{"text": "my card is lost"}], {}]
    for [answer] in without_the_project(tmp_path, USE, rows, "adapter", "native"):
        expected = float(read_csv(tmp_path / "out.csv")[0]["score"])
        assert answer["score"] == pytest.approx(expected, abs=1e-4)


def test_a_base_in_bfloat16_is_never_copied_and_changes_no_result(tmp_path):
    model = CausalLanguageModel(in_bfloat16(tiny.decoder(tmp_path)), lora_rank=2).eval()
    frozen = [p for name, p in model.named_parameters() if "base_layer.weight" in name]
    assert {parameter.dtype for parameter in frozen} == {torch.bfloat16}
    results = []
    for dtype in (torch.bfloat16, None):
        precision.hold_frozen(model, dtype)
        for is_mixed in (True, False):
            with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
                results.append(model.network(torch.arange(5, 15)[None]).logits)
    assert torch.equal(results[0], results[2]) and torch.equal(results[1], results[3])


def test_four_bits_compute_what_bitsandbytes_does_and_a_run_reopens(tmp_path):
    import bitsandbytes.functional

    base = tiny.decoder(tmp_path / "base", hidden_size=64)
    model = enable_packing(CausalLanguageModel(base, lora_rank=2, base_bits=4), {"max_length": 9})
    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    for layer in stock.model.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bitsandbytes.functional.quantize_4bit(layer.weight.data, quant_type="nf4")
            layer.weight.data = bitsandbytes.functional.dequantize_4bit(*packed)
    inputs = torch.randn(1, 5, 64, requires_grad=True)
    ours, theirs = (net(inputs_embeds=inputs).logits for net in (model.network, stock))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), inputs) for x in (ours, theirs))
    )
    assert model.offset is not None

    options = (f"model.name={base}", *LORA, "model.base_bits=4", "task.max_new_tokens=2")
    scores = train(tmp_path, "causal_lm", "run", *options)
    Command(tmp_path, "evaluate", "run_dir=run").succeeds()
    assert read_scores(tmp_path / "run/evaluation.json") == pytest.approx(scores)
    for form in ("adapter", "native"):
        Command(tmp_path, "export", "run_dir=run", f"output={form}", f"format={form}").succeeds()


def test_the_preference_loss_is_that_of_trl(tmp_path):
    import trl

    base = tiny.decoder(tmp_path / "base", initializer_range=0.2)
    said = [(f"card {n}", f"x fee {n}", "y " * (n + 1)) for n in range(12)]
    rows = [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "chosen": [{"role": "assistant", "content": chosen}],
            "rejected": [{"role": "assistant", "content": rejected}],
        }
        for prompt, chosen, rejected in said
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    settings = (f"model.name={base}", f"data.path={tmp_path}/pairs.json", "data.batch_size=12")
    settings += (f"data.cache_dir={tmp_path}", "data.split.test=0", "data.split.validation=0")
    config = engine.compose("preference", *settings, "data.num_workers=0")
    datamodule = engine.build_datamodule(config)
    datamodule.setup("fit")
    [batch] = datamodule.train_dataloader()
    task = engine.build_task(config, datamodule.data.stats)
    reference = task.precompute(batch.inputs).detach()
    task.precomputed = lambda _: reference

    arguments = trl.DPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, per_device_eval_batch_size=12
    )
    data = datasets.Dataset.from_list(rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    peer = trl.DPOTrainer(str(base), None, arguments, None, data, data, tokenizer)
    for network in (task.model.network, peer.model):
        torch.manual_seed(0)
        network.lm_head.weight.data += 0.3 * torch.randn_like(network.lm_head.weight)
    loss = task.step(batch.inputs)["loss"].item()
    assert (
        loss == pytest.approx(peer.evaluate()["eval_loss"], rel=1e-4) and abs(loss - 0.693) > 0.01
    )
