import json

import numpy as np
import pytest
import torch

from kindling_project.engine.text import enable_packing, generation
from kindling_project.models import generative
from kindling_project.tasks.causal_lm import CausalPreprocessor

from . import tiny
from .harness import Command, read_csv, train, weights, write_csv


def learnt(preprocessor, batch):
    return preprocessor.tokenizer.convert_ids_to_tokens(batch["labels"].tolist())


def test_only_responses_are_learnt(tmp_path):
    plain = CausalPreprocessor(tiny.decoder(tmp_path, chat=False), 6)
    encoded, batch = tiny.rows(
        plain, prompt=["a b", "a b c d e f g", "a b c d"], response=["x y", "z", "p q r"]
    )
    assert learnt(plain, batch) == ["x", "y", "[SEP]", "p", "q"]
    assert encoded["truncated"] == [False, True, True]
    assert encoded["reason"][1] == "nothing to learn: the prompt fills preprocessor.max_length"
    assert learnt(plain, tiny.rows(plain, text=["a b c"])[1]) == ["b", "c", "[SEP]"]


def test_only_the_assistants_turns_are_learnt(tmp_path):
    chat = CausalPreprocessor(tiny.decoder(tmp_path), 64)
    turns = zip(["system", "user", "assistant", "user", "assistant"], "bcxdy", strict=True)
    messages = json.dumps([{"role": role, "content": said} for role, said in turns])
    encoded, batch = tiny.rows(chat, messages=[messages, '[{"from": "human"}]'])
    assert learnt(chat, batch) == ["x", "[SEP]", "y", "[SEP]"]
    whole = chat.tokenizer.apply_chat_template(json.loads(messages), return_dict=False)
    assert encoded["input_ids"][0] == whole
    assert encoded["reason"][1] == "nothing to learn: it has no answer"


@pytest.mark.parametrize(
    ("kind", "options", "packs"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 40, "num_key_value_heads": 2}, False),
        ("granite", {"logits_scaling": 4.0}, False),
    ],
)
def test_packed_and_chunked_loss_is_that_of_each_text_alone(
    tmp_path, monkeypatch, kind, options, packs
):
    folder = tiny.decoder(tmp_path, kind, initializer_range=0.2, **options)
    model = enable_packing(generative.CausalLanguageModel(folder), {"max_length": 100}).eval()
    assert (model.offset is not None) == packs
    monkeypatch.setattr(generation, "CHUNK_LOGITS", 7 * model.network.config.vocab_size)
    texts = [" ".join(np.random.default_rng(n).choice(list("abcdef"), n)) for n in (3, 70, 9, 20)]
    encoded, batch = tiny.rows(CausalPreprocessor(folder, 100), text=texts)
    sequences = [torch.tensor([ids]) for ids in encoded["input_ids"]]
    alone = [model.network(ids, labels=ids) for ids in sequences]
    expected = sum(own.loss * n for own, n in zip(alone, encoded["loss_terms"], strict=True)) / sum(
        encoded["loss_terms"]
    )
    logits = torch.cat([own.logits[0, :-1] for own in alone])
    torch.testing.assert_close(model.logits(batch), logits, atol=1e-4, rtol=1e-4)
    parameters = list(model.parameters())
    torch.testing.assert_close(loss := model(batch).mean(), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, parameters) for value in (loss, expected)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_lora_trains_the_adapters_alone(tmp_path):
    model = tiny.decoder(tmp_path / "model")
    train(
        tmp_path, "causal_lm", "run", f"model.name={model}", "model.lora_rank=2", "debug=one_batch"
    )
    stock = generative.CausalLanguageModel(model).state_dict()
    trained = {
        key.removeprefix("model.").replace(".base_layer", ""): v
        for key, v in weights(tmp_path / "run").items()
    }
    assert all(torch.equal(trained[key], stock[key]) for key in stock)
    assert all(value.any() for key, value in trained.items() if "lora_B" in key)


def test_a_model_from_a_config_learns_to_answer(tmp_path):
    rows = [(f"{n} {'abc'[n % 3]}", "xyz"[n % 3]) for n in range(90)]
    write_csv(tmp_path / "d.csv", [("prompt", "response"), *rows])
    options = (
        f"model.name={tiny.decoder(tmp_path / 'model')}",
        "model.pretrained=false",
        "optimizer.lr=5e-3",
    )
    scores = train(
        tmp_path, "causal_lm", "run", *options, "data.path=d.csv", "trainer.max_epochs=12"
    )
    assert scores["test/perplexity"] == pytest.approx(np.exp(scores["test/loss"]))
    (tmp_path / "new.txt").write_text("7 c\n31 a\n")
    Command(tmp_path, "predict", "run_dir=run", "input=new.txt", "output=out.csv").succeeds()
    assert [row["prediction"] for row in read_csv(tmp_path / "out.csv")] == ["z", "x"]
