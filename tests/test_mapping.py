"""A `map` function and a transformers collator get the cache and any number of devices."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

from tests import tiny
from tests.harness import Command, start, train

HEADS = {"Masked": "MaskedLM", "Causal": "CausalLM", "Tagged": "TokenClassification"}


def overrides(folder, kind):
    shutil.copy(Path(__file__).with_name("tutorials.py"), folder)
    (tiny.decoder if kind == "Causal" else tiny.encoder)(folder / "model")
    random = np.random.default_rng(0)
    with (folder / "rows.jsonl").open("w") as file:
        for length in random.integers(1, 12, 50):
            tokens = [str(number) for number in random.integers(0, 300, length)]
            tags = [len(token) % 2 for token in tokens]
            row = {"text": " ".join(tokens), "tokens": tokens, "ner_tags": tags}
            print(json.dumps(row), file=file)
    return (
        "task._target_=tutorials.Stock",
        f"task.head={HEADS.get(kind, 'MaskedLM')}",
        f"preprocessor._target_=tutorials.{kind}",
        "data.dataset=null",
        "data.path=rows.jsonl",
        "data.batch_size=7",
        "trainer.max_epochs=2",
        "optimizer=sgd",
    )


@pytest.mark.parametrize("kind", HEADS)
def test_token_losses_are_the_same_on_any_number_of_devices(tmp_path, kind):
    options = overrides(tmp_path, kind)
    one = train(tmp_path, "custom", "one", *options)
    spread = ("trainer.devices=2", "trainer.accumulate_grad_batches=2")
    assert train(tmp_path, "custom", "two", *options, *spread) == pytest.approx(one, rel=1e-5)
    assert one["test/rows"] == 5


def test_the_function_runs_again_only_when_its_tokenizer_changes(tmp_path):
    arguments = ("+experiment=custom", *overrides(tmp_path, "Masked"))

    def calls_after_preparing():
        Command(tmp_path, "prepare", *arguments).succeeds()
        return len(set((tmp_path / "calls.txt").read_text().split()))

    assert [calls_after_preparing(), calls_after_preparing()] == [1, 1]
    words = tiny.tokenizer()
    words.add_tokens(["17"])
    words.save_pretrained(tmp_path / "model")
    assert calls_after_preparing() == 2


def test_class_labels_of_a_saved_dataset_reach_the_function_as_indices(tmp_path):
    options = overrides(tmp_path, "Tagged")
    rows = datasets.Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=tmp_path / "hf")
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-X"]))
    rows.cast_column("ner_tags", tags).save_to_disk(tmp_path / "saved")
    from_json = train(tmp_path, "custom", "json", *options)
    assert train(tmp_path, "custom", "disk", *options, "data.path=saved") == from_json


def test_a_function_that_changes_the_number_of_rows_is_refused(tmp_path):
    message = start(tmp_path, "custom", "run", *overrides(tmp_path, "Halved")).is_refused()
    assert "returned 25 rows for 50" in message
