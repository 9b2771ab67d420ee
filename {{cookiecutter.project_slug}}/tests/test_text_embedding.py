import json

import numpy as np
import pytest
import torch

from kindling_project import engine
from kindling_project.engine import text
from kindling_project.tasks.text_embedding import contrastive_loss

from . import tiny
from .harness import prepare, read_csv, read_history, train, write_csv


@pytest.mark.parametrize("seed", range(4))
def test_the_scores_are_those_of_a_plain_ranking(seed, monkeypatch):
    monkeypatch.setattr("kindling_project.engine.text.retrieval.BLOCK", 200)
    generator = torch.Generator().manual_seed(seed)
    vectors = torch.randn(60, 8, generator=generator)
    keys = torch.randint(1, 30, (50, 2), generator=generator) + torch.tensor([0, 30])
    found = text.rank_passages(vectors[keys], keys, keys[:, 0], 1.0)
    passages = keys[:, 1].unique().tolist()
    for row, query in enumerate(keys[:, 0].tolist()):
        relevant = set(keys[keys[:, 0] == query, 1].tolist())
        ranked = sorted(passages, key=lambda passage: -vectors[query] @ vectors[passage])[:10]
        ranks = [rank for rank, passage in enumerate(ranked, 1) if passage in relevant]
        ideal = sum(1 / np.log2(rank + 2) for rank in range(len(relevant)))
        expected = [sum(1 / np.log2(rank + 1) for rank in ranks) / ideal]
        expected += [len(ranks) / len(relevant), 1 / min(ranks, default=np.inf)]
        assert [found[name][row] for name in ("ndcg", "recall", "mrr")] == pytest.approx(
            expected, abs=1e-6
        )


@pytest.mark.parametrize("keys", [[[1, 5], [2, 5]], [[1, 5], [1, 6]], [[1, 5, 0], [2, 5, 5]]])
def test_a_duplicate_or_an_empty_cell_is_never_a_negative(keys):
    keys = torch.tensor(keys)
    assert contrastive_loss(torch.randn(*keys.shape, 4), keys, keys[:, 0], 20) == 0


def test_a_paragraphs_questions_stay_in_one_split(tmp_path):
    paragraphs = [
        {"context": f"page {n}", "qas": [{"question": f"what {n} {m}"} for m in range(3)]}
        for n in range(30)
    ]
    (tmp_path / "d.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    options = (f"data.path={tmp_path}/d.json", f"model.name={tiny.encoder(tmp_path / 'model')}")
    splits = prepare(tmp_path, "text_embedding", *options).splits.reshape(30, 3)
    assert (splits == splits[:, :1]).all() and len(np.unique(splits)) == 3


def test_labels_are_learnt_alike_with_and_without_accumulation(tmp_path):
    words = ["card", "fee", "login", "parcel"]
    rows = [(f"{n} {words[n % 4]} {n * 7 % 31}", n % 4) for n in range(125)]
    write_csv(tmp_path / "d.csv", [("text", "label"), *rows])
    options = (f"model.name={tiny.encoder(tmp_path / 'model')}", "data.path=d.csv")
    options += ("optimizer.lr=3e-3", "data.batch_size=11", "trainer.log_every_n_steps=1")
    scores = train(tmp_path, "text_embedding", "one", *options)
    assert scores["test/ndcg"] > max(0.9, scores["initial/ndcg"])
    train(tmp_path, "text_embedding", "parts", *options, "trainer.accumulate_grad_batches=3")
    one, parts = (read_history(tmp_path / run)[:9] for run in ("one", "parts"))
    for key in ("train/loss", "train/grad_norm"):
        assert [row[key] for row in parts] == pytest.approx([row[key] for row in one], rel=2e-3)
    assert len(read_csv(tmp_path / "one/splits.csv")) == 125


def test_pooling_and_prompts_come_from_the_model_and_go_into_its_export(tmp_path):
    settings = {"pooling": "cls", "query_prompt": "q : ", "passage_prompt": "p : "}
    text.save_sentence_settings(tiny.encoder(tmp_path / "model"), settings, 17)
    assert text.sentence_settings(tmp_path / "model") == settings
    data = prepare(tmp_path, "text_embedding", f"model.name={tmp_path / 'model'}")
    assert data.stats["pooling"] == "cls" and data.stats["max_length"] == 17
    source, rows = data.first_rows(1)
    [shown] = data.encoder.preprocessor.show(source, rows)
    assert shown["text"].startswith("q") and shown["passage"].startswith("p")


def test_a_repeated_text_is_computed_once_and_keeps_its_embedding(tmp_path):
    rows = [(f"what is {n}", f"page {n % 3} " * 9) for n in range(12)]
    write_csv(tmp_path / "d.csv", [("query", "passage"), *rows])
    options = (f"data.path={tmp_path}/d.csv", f"model.name={tiny.encoder(tmp_path / 'model')}")
    options += ("data.split.validation=0", "data.split.test=0")
    data = prepare(tmp_path, "text_embedding", *options)
    task = engine.build_task(engine.compose("text_embedding", *options), data.stats).eval()
    whole, *alone = (
        data.encoder.collate(engine.Rows(data.examples, own))
        for own in (np.arange(12), *np.arange(12)[:, None])
    )
    assert (whole["real"].sum(1) > 1).sum() == 12 + 3
    torch.testing.assert_close(task(whole), torch.cat([task(batch) for batch in alone]))
