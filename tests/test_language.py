"""Readers of running and tagged text, and agreement with seqeval."""

import random

import pytest
from reading import TASKS, cells, prepared
from seqeval.metrics import f1_score

from kindling_project.engine.sources.cells import items
from kindling_project.tasks.token_classification import TokenClassification
from tests import tiny


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(10))
def test_entity_f1_is_seqevals(seed, prefixes):
    generator = random.Random(seed)
    tags = ["O", "O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("a", "b-c"))]
    truth = [generator.choices(tags, k=generator.randrange(1, 12)) for _ in range(30)]
    found = [[generator.choice([tag] * 30 + tags) for tag in row] for row in truth]
    scores = TokenClassification.score(None, {"found": found, "truth": truth})
    assert scores["f1"] == pytest.approx(f1_score(truth, found))


def conllu(*lines):
    return "".join(f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, word, tag in lines)


TAGGED = {
    "tabs.conll": "#\tO\n#win\tB-x\n\t\nNew\tB-x\n",
    "spaces.txt": "-DOCSTART- -X- O\r\n\r\n# SYM O\r\n#win NN B-x\r\n \r\n\r\nNew NN B-x",
    "tree.conllu": "# sent_id = 1\n"
    + conllu(("1-2", "#win", "_"), (1, "#", "O"), (2, "#win", "B-x"))
    + "\n# text = New\n"
    + conllu((1, "New", "B-x")),
    "lists.jsonl": '{"text": ["#", "#win"], "label": ["O", "B-x"]}\n'
    '{"text": ["New"], "label": ["B-x"]}',
}


@pytest.mark.parametrize("name", TAGGED)
def test_forms_of_tagged_text(tmp_path, name):
    (tmp_path / name).write_bytes(TAGGED[name].encode())
    words = {"_target_": f"{TASKS}.token_classification.WordPreprocessor", "max_length": 16}
    data = prepared(words | {"name": str(tiny.encoder(tmp_path / "model"))}, tmp_path / name)
    found = [tuple(map(items, row)) for row in cells(data, "text", "label")]
    assert found == [(["#", "#win"], ["O", "B-x"]), (["New"], ["B-x"])]


def test_passages_lose_no_word(tmp_path):
    content = "\n".join(
        " ".join(f"w{line}x{n}" for n in range(line * 7 % 31)) for line in range(60)
    )
    (tmp_path / "book.txt").write_text(content)
    causal = {"_target_": f"{TASKS}.causal_lm.CausalPreprocessor", "max_length": 40}
    data = prepared(causal | {"name": str(tiny.decoder(tmp_path / "model"))}, tmp_path / "book.txt")
    passages = [passage for (passage,) in cells(data, "text")]
    assert " ".join(passages).split() == content.split()
    assert max(map(len, passages)) <= 100
    assert data.report["details"]["truncated_rows"] > 0
