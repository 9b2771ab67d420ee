import json

from kindling_project.tasks.token_classification import WordPreprocessor, entities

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
    assert batch["real"].shape[1] == 12 < len(encoded["input_ids"][0])
    picked = preprocessor.tokenizer.convert_ids_to_tokens(
        batch["input_ids"].flatten()[batch["picks"]].tolist()
    )
    assert picked == [word[0] for word in words]
    assert [preprocessor.stats["labels"][tag] for tag in batch["labels"]] == ["O", "B-x"] * 13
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
