import numpy as np
import pytest
import torch

from kindling_project.engine.hub.cpu import QuickDropout
from kindling_project.engine.modules.blocks import checkpoint_activations
from kindling_project.engine.text import enable_packing, pack
from kindling_project.models.text import TextClassifier

from . import tiny
from .harness import Command, read_csv, read_json, train, weights, write_csv

FAST = ("optimizer.lr=3e-3", "task.new_lr_factor=1", "trainer.max_epochs=25", "data.batch_size=8")
WORDS = ["a", "b", "c", "d"]


@pytest.mark.parametrize("seed", range(20))
def test_pack_keeps_each_sequence_whole(seed):
    generator = np.random.default_rng(seed)
    sequences = [generator.integers(1, 99, n) for n in generator.integers(1, 40, 1 + 2 * seed)]
    packed = pack(input_ids=sequences)
    for number, sequence in enumerate(sequences):
        own = packed["segments"] == number
        assert own.any(1).sum() == 1
        assert packed["input_ids"][own].tolist() == sequence.tolist()
        assert packed["positions"][own].tolist() == list(range(len(sequence)))
        assert packed["starts"][number] == own.flatten().nonzero()[0]
    assert (packed["segments"] < 0).float().mean() < 0.2


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_packed_batch_has_the_gradient_of_the_padded_one(tmp_path, recomputed):
    model = TextClassifier(tiny.encoder(tmp_path, initializer_range=0.2), 3)
    enable_packing(model, {"max_length": 64}, first_token_only=True)
    if recomputed:
        checkpoint_activations(model)
    batch = pack(input_ids=[np.arange(5, 5 + n) for n in (9, 2, 4, 3)])
    gradients = []
    assert model.offset == 0
    for offset in (0, None):
        model.offset = offset
        loss = model(batch | {"label_positions": batch["starts"]}).square().sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_quick_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout, ones = QuickDropout(0.2), torch.ones(100_000, 4)
    assert dropout(ones).unique().tolist() == [0, 1.25]
    assert dropout(ones).mean(0).tolist() == pytest.approx([1] * 4, abs=0.01)
    assert torch.equal(dropout.eval()(ones), ones)


def test_a_model_that_mixes_neighbours_is_not_packed(tmp_path):
    model = TextClassifier(
        tiny.encoder(tmp_path, "convbert", initializer_range=0.2, embedding_size=32), 3
    )
    assert enable_packing(model, {"max_length": 190}, first_token_only=True).offset is None


@pytest.mark.parametrize(
    ("kind", "options", "packs"),
    [
        ("bert", {}, True),
        ("roberta", {"pad_token_id": 1}, True),
        ("distilbert", {}, True),
        ("electra", {}, True),
        ("mpnet", {"pad_token_id": 1}, None),
        ("deberta-v2", {"pooler_hidden_size": 32}, None),
        ("modernbert", {}, None),
        ("gpt2", {}, False),
    ],
)
def test_logits_are_those_of_each_text_alone(tmp_path, kind, options, packs):
    model = TextClassifier(tiny.encoder(tmp_path, kind, initializer_range=0.2, **options), 3)
    enable_packing(model, {"max_length": 190}, first_token_only=True)
    assert packs in (None, model.offset is not None)
    texts = [np.random.default_rng(n).integers(5, 60, n) for n in (3, 150, 8, 90, 4, 11)]
    with torch.no_grad():
        batch = pack(input_ids=texts)
        logits = model.eval()(batch | {"label_positions": batch["starts"]})
        alone = [model.network(input_ids=torch.from_numpy(ids)[None]).logits for ids in texts]
    torch.testing.assert_close(logits, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_several_labels_are_learnt_and_predicted(tmp_path):
    marks = np.random.default_rng(0).random((200, 4)) < 0.4
    chosen = [np.array(WORDS)[row].tolist() for row in marks]
    rows = [(" ".join([*names, "."]), "|".join(names)) for names in chosen]
    write_csv(tmp_path / "d.csv", [("text", "label"), *rows])
    model = f"model.name={tiny.encoder(tmp_path / 'model', initializer_range=0.15)}"
    options = (model, "data.path=d.csv", "data.split.duplicates_together=false", *FAST)
    assert train(tmp_path, "text_classification", "run", *options)["test/f1"] > 0.9
    write_csv(tmp_path / "new.csv", [("id", "text"), ("x", "a c ."), ("y", "")])
    Command(tmp_path, "predict", "run_dir=run", "input=new.csv", "output=out.csv").succeeds()
    found = [
        (row["row"], row["prediction"], row["error"]) for row in read_csv(tmp_path / "out.csv")
    ]
    assert found == [("x", '["a", "c"]', ""), ("y", "", "missing text")]


def test_a_number_is_learnt_from_the_second_text_of_a_pair(tmp_path):
    rows = [(f"row {n}", WORDS[n % 4], 1000.5 + 100 * (n % 4)) for n in range(160)]
    write_csv(tmp_path / "d.csv", [("text", "text_pair", "label"), *rows])
    model = f"model.name={tiny.encoder(tmp_path / 'model')}"
    scores = train(tmp_path, "text_classification", "run", model, "data.path=d.csv", *FAST)
    assert read_json(tmp_path / "run/data_report.json")["target"] == "regression"
    assert scores["test/r2"] > 0.9
    assert 0.01 < scores["test/mae"] < 30  # in the label's own units


def test_a_head_for_several_labels_starts_at_their_frequencies(tmp_path):
    rows = [(n, "a|b" if n % 10 == 0 else "b" if n == 1 else "a") for n in range(200)]
    write_csv(tmp_path / "d.csv", [("text", "label"), *rows])
    options = (
        f"model.name={tiny.encoder(tmp_path / 'model')}",
        "optimizer.lr=0",
        "debug=one_batch",
    )
    train(tmp_path, "text_classification", "run", "data.path=d.csv", *options)
    bias = weights(tmp_path / "run")["model.network.classifier.bias"]
    assert bias.sigmoid().tolist() == pytest.approx([0.99, 0.11], abs=0.015)
