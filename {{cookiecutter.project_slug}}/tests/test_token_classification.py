import json
from functools import partial

import pytest
import torch

from kindling_project.engine.text import entities, tagged_words
from kindling_project.models.text import WordClassifier
from kindling_project.tasks import token_classification
from kindling_project.tasks.token_classification import (
    TokenClassification,
    WordPreprocessor,
)

from . import tiny
from .harness import Command, train


def test_entities():
    tags = ["B-a", "I-a", "B-a", "I-b", "O", "I-a", "E-a", "S-a", "NOUN", "NOUN"]
    expected = [
        ("a", 0, 1),
        ("a", 2, 2),
        ("b", 3, 3),
        ("a", 5, 6),
        ("a", 7, 7),
        ("NOUN", 8, 8),
        ("NOUN", 9, 9),
    ]
    assert list(entities(tags)) == expected


def test_each_word_is_picked_once_at_its_first_piece_in_any_window(tmp_path):
    preprocessor = WordPreprocessor(tiny.encoder(tmp_path), 12, ["O", "B-x"])
    words = [letter + "0" * (n % 4) for n, letter in enumerate("abcdefghijklmnopqrstuvwxyz")]
    tags = [n % 2 for n in range(26)]
    encoded, batch = tiny.rows(
        preprocessor, text=[json.dumps(words), "a b"], label=[json.dumps(tags), "0"]
    )
    [part] = batch["parts"]
    assert part["real"].shape[1] == 12 < len(encoded["input_ids"][0])
    picked = preprocessor.tokenizer.convert_ids_to_tokens(
        part["input_ids"].flatten()[part["label_positions"]].tolist()
    )
    assert picked == [word[0] for word in words]
    assert [("B-x", "O")[tag] for tag in batch["labels"]] == ["O", "B-x"] * 13
    assert encoded["reason"][1] == "words and tags differ in number: 2 and 1"


def test_raw_text_gives_spans(tmp_path):
    options = (
        f"model.name={tiny.encoder(tmp_path / 'model')}",
        "optimizer.lr=5e-3",
        "trainer.max_epochs=20",
    )
    assert train(tmp_path, "token_classification", "run", *options)["test/f1"] > 0.9
    (tmp_path / "new.txt").write_text("The ship reaches  Cape Town on Monday.\n")
    Command(tmp_path, "predict", "run_dir=run", "input=new.txt", "output=out.jsonl").succeeds()
    assert json.loads((tmp_path / "out.jsonl").read_text())["prediction"] == [
        {"label": "place", "start": 18, "end": 27, "text": "Cape Town"},
        {"label": "date", "start": 31, "end": 37, "text": "Monday"},
    ]


@pytest.mark.parametrize("limit", ["WORDS_AT_ONCE", "WINDOWS_AT_ONCE"])
def test_a_long_text_in_parts_gets_the_logits_of_the_whole(tmp_path, monkeypatch, limit):
    folder = tiny.encoder(tmp_path)
    words = ("we met xq17 in paris " * 30).split()
    columns = {"text": [" ".join(words), "we met"], "label": ["O B-X " * 75, "O O"]}
    task = TokenClassification(
        stats={"labels": ["B-X", "O"], "max_length": 16},
        model=partial(WordClassifier, folder),
        optimizer=None,
        scheduler=None,
    ).eval()
    expected = task(tiny.rows(WordPreprocessor(folder, 16), **columns)[1])
    monkeypatch.setattr(tagged_words if "WORDS" in limit else token_classification, limit, 7)
    found = task(tiny.rows(WordPreprocessor(folder, 16), **columns)[1])
    assert found.shape == (152, 2)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
