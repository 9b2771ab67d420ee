import pytest
import torch

from kindling_project.models.generative import Translator
from kindling_project.tasks.seq2seq import PairPreprocessor, generation_scores

from . import tiny
from .harness import read_csv, train, write_csv


def test_the_loss_is_the_stock_models_over_every_reference(tmp_path):
    folder = tiny.translator(tmp_path)
    encoded, batch = tiny.rows(
        PairPreprocessor(folder, 32, ""), prompt=["a b c", "d"], response=["x", "p q\x1fr\x1f"]
    )
    assert (encoded["loss_terms"], batch["first_sequences"], len(batch["labels"])) == (
        [3, 7],
        [0, 1],
        3,
    )
    model = Translator(folder).eval()
    stock = model.network(
        **{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    )
    torch.testing.assert_close(model(batch).mean(), stock.loss)


def test_a_text_is_scored_against_all_its_references():
    texts = ["the cat sat on the mat", "a b c d"]
    perfect = generation_scores(texts, [["something else", texts[0]], [texts[1]]])
    assert perfect == pytest.approx({"bleu": 100, "rouge1": 1, "rouge2": 1, "rougeL": 1})
    assert generation_scores(["a b c d"], [["a b x y"]])["rouge2"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("words", ["один два три четыре пять", "एक दो तीन चार पाँच", "一二三四五"])
def test_other_scripts_score_as_latin_does(words):
    expected = generation_scores(["a b c d"], [["a b c d e"]])
    shorter = words.rpartition(" ")[0] or words[:-1]
    assert generation_scores([shorter], [[words]]) == pytest.approx(expected)
    assert expected["rouge1"] == pytest.approx(8 / 9)


def test_rows_that_share_a_prompt_share_a_split(tmp_path):
    write_csv(tmp_path / "d.csv", [("prompt", "response"), *((n % 20, n) for n in range(60))])
    model = f"model.name={tiny.translator(tmp_path / 'model')}"
    scores = train(
        tmp_path,
        "seq2seq",
        "run",
        model,
        "data.path=d.csv",
        "debug=one_batch",
        "task.max_new_tokens=3",
    )
    splits = [row["split"] for row in read_csv(tmp_path / "run/splits.csv")]
    assert splits == splits[:20] * 3
    assert {"test/bleu", "test/rougeL"} <= scores.keys()
