import json

import numpy as np
import pytest
import torch

from kindling_project.engine.text import Sampling, enable_packing, generation
from kindling_project.models import generative
from kindling_project.tasks.causal_lm import CausalPreprocessor

from . import tiny
from .harness import Command, prepare, read_csv, train, write_csv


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
        ("gemma2", {"final_logit_softcapping": 0.5, "num_key_value_heads": 2}, False),
    ],
)
@pytest.mark.parametrize("rank", [0, 2])
def test_packed_and_chunked_loss_is_that_of_each_text_alone(
    tmp_path, monkeypatch, kind, options, packs, rank
):
    folder = tiny.decoder(tmp_path, kind, initializer_range=0.2, **options)
    model = generative.CausalLanguageModel(folder, lora_rank=rank)
    model = enable_packing(model, {"max_length": 100}).eval()
    assert (model.offset is not None) == packs and model.final_logits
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
    parameters = [each for each in model.parameters() if each.requires_grad]
    torch.testing.assert_close(loss := model(batch).mean(), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, parameters) for value in (loss, expected)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_long_chat_is_cut_after_an_answer(tmp_path):
    turns = zip(["user", "assistant"] * 2, ["a", "x", "b", "y y y y y y"], strict=True)
    messages = json.dumps([{"role": role, "content": said} for role, said in turns])
    chat = CausalPreprocessor(tiny.decoder(tmp_path), 21, keep_whole=True)
    encoded, batch = tiny.rows(chat, messages=[messages, messages.replace("x", "x " * 20)])
    assert learnt(chat, batch) == ["x", "[SEP]"]
    assert encoded["length"][0] == 25 and "ends past" in encoded["reason"][1]


def test_a_long_text_is_continued_in_rows_of_one_split(tmp_path):
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(["card", "zq", "fee"], 3 * n + 1)) for n in range(30)]
    write_csv(tmp_path / "d.csv", [("text",), *zip(texts)])
    model = tiny.decoder(tmp_path / "model")
    options = (f"model.name={model}", "preprocessor.max_length=24", f"data.path={tmp_path}/d.csv")
    data = prepare(tmp_path, "causal_lm", *options, "data.split.duplicates_together=false")
    wholes = [row.partition(" ")[0] for row in data.source["row"].to_pylist()]
    tokens = data.examples.column("input_ids").to_pylist()
    tokenizer = data.encoder.preprocessor.tokenizer
    for number, original in enumerate(texts):
        own = [place for place, whole in enumerate(wholes) if whole == str(number)]
        joined = [token for place in own for token in tokens[place] if token != 2]
        assert joined == tokenizer(original)["input_ids"][1:]
        assert len(set(data.splits[own])) == 1


def test_a_sampled_answer_depends_on_its_seed_and_not_on_its_batch(tmp_path):
    model = generative.CausalLanguageModel(tiny.decoder(tmp_path)).eval()

    def sample(seeds, seed=0):
        tokens = torch.full((len(seeds), 2), 9)
        batch = {"input_ids": tokens, "attention_mask": tokens > 0, "seeds": torch.tensor(seeds)}
        return model.generate(batch, Sampling(1.0, 0.9, 50, seed), max_new_tokens=5)

    together = sample([1, 2, -3])
    assert len({*together, *sample([1], seed=1)}) == 4 and sample([-3]) == together[2:]


def test_a_model_from_a_config_learns_to_answer(tmp_path):
    rows = [(f"{n} {'abc'[n % 3]}", "xyz"[n % 3]) for n in range(90)]
    write_csv(tmp_path / "d.csv", [("prompt", "response"), *rows])
    options = (
        f"model.name={tiny.decoder(tmp_path / 'model')}",
        "model.pretrained=false",
        "optimizer.lr=5e-3",
    )
    options += ("data.path=d.csv", "trainer.max_epochs=12", "task.answer_pattern='[xyz]'")
    scores = train(tmp_path, "causal_lm", "run", *options, "task.max_new_tokens=4")
    Command(tmp_path, "predict", "run_dir=run", "output=test.csv").succeeds()
    tested = read_csv(tmp_path / "test.csv")
    right = [row["prediction"] == rows[int(row["row"])][1] for row in tested]
    assert scores["test/exact_match"] == pytest.approx(np.mean(right)) and np.mean(right) > 0.8
    assert "after training" in (tmp_path / "run/report.html").read_text("utf-8")
    assert scores["test/perplexity"] == pytest.approx(np.exp(scores["test/loss"]))
    (tmp_path / "new.txt").write_text("7 c\n31 a\n")
    Command(tmp_path, "predict", "run_dir=run", "input=new.txt", "output=out.csv").succeeds()
    assert [row["prediction"] for row in read_csv(tmp_path / "out.csv")] == ["z", "x"]
