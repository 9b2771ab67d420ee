import json
import math

import pytest

from kindling_project.tasks.preference import PreferencePreprocessor

from . import tiny
from .harness import ROOT, Command, read_history, read_json, train


def chat(*said):
    roles = ["user", "assistant"] * len(said)
    return json.dumps([{"role": r, "content": s} for r, s in zip(roles, said, strict=False)])


def test_every_form_of_a_pair_gives_the_same_tokens(tmp_path):
    preprocessor = PreferencePreprocessor(tiny.decoder(tmp_path), 64)
    forms = [
        {"prompt": [chat("a", "b", "c")], "chosen": ["x"], "rejected": ["y z"]},
        {"chosen": [chat("a", "b", "c", "x")], "rejected": [chat("a", "b", "c", "y z")]},
        {
            "prompt": ["c"],
            "chosen": [chat("a", "b", "c", "x")],
            "rejected": [chat("a", "b", "c", "y z")],
        },
        {
            "prompt": [chat("a", "b", "c")],
            "chosen": ['{"from": "gpt", "value": "x"}'],
            "rejected": ['{"from": "gpt", "value": "y z"}'],
        },
    ]
    results = [tiny.rows(preprocessor, **form) for form in forms]
    assert len({encoded["pair"][0] for encoded, _ in results}) == 1
    learnt = preprocessor.tokenizer.convert_ids_to_tokens(results[0][1]["labels"].tolist())
    assert learnt == ["x", "[SEP]", "y", "z", "[SEP]"]


def test_a_shared_start_is_the_prompt_and_a_long_one_loses_its_start(tmp_path):
    preprocessor = PreferencePreprocessor(tiny.decoder(tmp_path), 8)
    chosen, rejected = (
        ["a b card", "a b c d e f g h x", "a b", "p"],
        ["a b cards", "a b c d e f g h y", "a b", "q"],
    )
    encoded, _ = tiny.rows(preprocessor, chosen=chosen, rejected=rejected)
    decode = preprocessor.tokenizer.decode
    assert decode(encoded["input_ids"][0][encoded["targets"][0][0] :]) == "card [SEP]"
    assert decode(encoded["rejected_ids"][1]) == "c d e f g h y [SEP]"
    assert "equal" in encoded["reason"][2] and "missing prompt" in encoded["reason"][3]


def test_it_starts_from_a_tuned_model_and_learns_to_rank(tmp_path):
    options = (f"model.name={tiny.decoder(tmp_path / 'model')}", "task.max_new_tokens=2")
    first = "causal_lm" if (ROOT / "configs/experiment/causal_lm.yaml").exists() else "preference"
    train(tmp_path, first, "tuned", *options, "optimizer.lr=3e-3", "trainer.max_steps=5")
    options += ("init_from=tuned", "model.lora_rank=4", "optimizer.lr=3e-3")
    scores = train(tmp_path, "preference", "run", *options, "trainer.log_every_n_steps=1")
    assert read_history(tmp_path / "run")[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert scores["test/accuracy"] == 1 and scores["test/loss"] < math.log(2) - 0.02

    # Other rows need the reference again. These are the run's own test rows.
    lines = (ROOT / "samples/preferences.jsonl").read_text("utf-8").splitlines()
    splits = (tmp_path / "run/splits.csv").read_text("utf-8").splitlines()[1:]
    tested = [line for line, split in zip(lines, splits, strict=True) if "test" in split]
    (tmp_path / "other.jsonl").write_text("\n".join(tested), "utf-8")
    Command(tmp_path, "evaluate", "run_dir=run", "data.path=other.jsonl").succeeds()
    again = read_json(tmp_path / "run/evaluation.json")["test/loss"]
    assert again == pytest.approx(scores["test/loss"], rel=1e-4)
