"""A text to another text: translation, summaries, or descriptions of records.

An input may have several references, in a list or in rows of their own. Such rows stay in one
split, and are scored as one input. Validation measures the loss; only the test split is generated.
"""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from ..engine.hub.loading import grow_embeddings
from ..engine.preprocessing.rows import Rows, list_column
from ..engine.sources.cells import LIST_MARK, items
from ..engine.text import tokenizing
from ..engine.text.padding import pad
from .base import Outputs, Task
from .metrics import perplexity

ROUGES = ("rouge1", "rouge2", "rougeL")
#: Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces. A character counts as a word.
UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def _references(cell: str) -> list[str]:
    """A response that only looks like a list, such as JSON to be written, is one reference."""
    return items(cell) if LIST_MARK in cell else [cell]


class PairPreprocessor(tokenizing.Tokenizing):
    """`prefix` goes before each prompt, as T5 expects."""

    roles = ("prompt", "response")
    answer_roles = ("response",)

    def __init__(self, name: Path, max_length: int, prefix: str) -> None:
        super().__init__(name, max_length)
        self.prefix = prefix

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        options = {"truncation": True, "max_length": self.max_length}
        prompts = [
            self.prefix + cell for cell in tokenizing.cut_cells(rows["prompt"], self.max_length)
        ]
        inputs = self.tokenizer(prompts, **options)
        cut = tokenizing.were_truncated(inputs, self.max_length)
        columns = {"input_ids": list_column(inputs["input_ids"]), "truncated": cut}
        if self.predicting:
            return columns
        cells = rows["response"].to_pylist()
        references = list(map(_references, cells))
        flat = self.tokenizer(text_target=[*itertools.chain(*references), "a"], **options)
        encoded = iter(flat["input_ids"])
        targets = [list(itertools.islice(encoded, len(own))) for own in references]
        sizes = [list(map(len, own)) for own in targets]
        cut_references = iter(tokenizing.were_truncated(flat, self.max_length))
        answer_cut = [sum(itertools.islice(cut_references, len(own))) > 0 for own in references]
        return columns | {
            "targets": list_column([list(itertools.chain(*own)) for own in targets]),
            "sizes": list_column(sizes),
            "loss_terms": np.array(list(map(sum, sizes))),
            "truncated": cut | np.array(answer_cut),
            "references": cells,
            "reason": [None if own else "missing response" for own in references],
        }

    def collate(self, rows: Rows) -> dict[str, Any]:
        """A sequence for each reference. `firsts` says where each row's begin."""
        inputs, batch = rows.lists("input_ids"), dict[str, Any]()
        if not self.predicting:
            pairs = zip(rows.lists("targets"), rows.lists("sizes"), strict=True)
            targets = [np.split(tokens, sizes.cumsum()[:-1]) for tokens, sizes in pairs]
            inputs = [ids for ids, own in zip(inputs, targets, strict=True) for _ in own]
            labels, real = pad(list(itertools.chain(*targets)), -100)
            batch = {"labels": labels, "label_positions": real.flatten().nonzero()[:, 0]}
            if not rows.training:
                column = rows.examples.column("references")
                batch["references"] = [column[row].as_py() for row in rows.index]
                batch["keys"] = rows.array("key").tolist()
                batch["firsts"] = [0, *itertools.accumulate(map(len, targets))][:-1]
        tokens, mask = pad(inputs, self.tokenizer.pad_token_id)
        return batch | {"input_ids": tokens, "attention_mask": mask}


class Seq2Seq(Task):
    has_onnx, shown_rows = False, 6

    def __init__(self, max_new_tokens: int, beams: int, **task: Any) -> None:
        super().__init__(**task)
        self.generation = {"max_new_tokens": max_new_tokens, "num_beams": beams}
        self.written: dict[int, str] = {}

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        translator = model()
        if hasattr(translator, "network"):
            grow_embeddings(translator.network, self.stats)
        return translator

    def on_test_start(self) -> None:
        self.written = {}

    def step(self, batch: dict[str, Any]) -> Outputs:
        losses = self.model(batch)
        if not self.trainer.testing:
            return {"loss": losses.mean()}
        keys = batch["keys"]
        new = {k: n for k, n in zip(keys, batch["firsts"], strict=True) if k not in self.written}
        if firsts := list(new.values()):
            inputs = {name: batch[name][firsts] for name in ("input_ids", "attention_mask")}
            self.written |= zip(new, self.predict(inputs)["prediction"], strict=True)
        return {
            "loss": losses.mean(),
            "losses": losses,
            "cluster": keys,
            "texts": [self.written[key] for key in keys],
            "references": batch["references"],
        }

    def score(self, outputs: Outputs) -> dict[str, Any]:
        scores = {"perplexity": perplexity(outputs["loss"])}
        if "texts" not in outputs:
            return scores
        references: dict[int, list[str]] = defaultdict(list)
        for key, cell in zip(outputs["cluster"], outputs["references"], strict=True):
            references[key] += _references(cell)
        texts = dict(zip(outputs["cluster"], outputs["texts"], strict=True))
        return scores | generation_scores(list(texts.values()), list(references.values()))

    def predict(self, batch: dict[str, Any]) -> Outputs:
        model: Any = self.model
        return {"prediction": model.generate(batch, **self.generation)}

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Any]:
        inputs = preprocessor.example(rows, length)
        return inputs | {"decoder_input_ids": inputs["input_ids"]}


def generation_scores(texts: list[str], references: list[list[str]]) -> dict[str, float]:
    """Corpus BLEU from 0 to 100, and the mean ROUGE F1 against each text's best reference."""
    import sacrebleu  # with rouge_score, seconds of imports that only the test needs
    from rouge_score.rouge_scorer import RougeScorer

    texts = list(map(_spaced, texts))
    references = [list(map(_spaced, own)) for own in references]
    bleu = sacrebleu.corpus_bleu(texts, list(itertools.zip_longest(*references)), force=True)
    scorer = RougeScorer(ROUGES, tokenizer=SimpleNamespace(tokenize=_words))
    rouges = list(map(scorer.score_multi, references, texts))
    means = {name: float(np.mean([own[name].fmeasure for own in rouges])) for name in ROUGES}
    return {"bleu": bleu.score, **means}


def _spaced(text: str) -> str:
    return UNSPACED.sub(r" \g<0> ", text)


def _words(text: str) -> list[str]:
    """rouge_score's own rule, for every script: it would keep only a to z and digits."""
    kept = (c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower())
    return "".join(kept).split()
