"""Maps a text to another text, as in translation, summaries or descriptions of records.

An input may have several references, in a list or in rows of their own. Such rows stay in one
split, and are scored as one input. Validation measures the loss, and only the test generates text.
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
from torch import Tensor, nn

from ..engine import Columns, Outputs, Rows, hub, text
from .base import Task

ROUGES = ("rouge1", "rouge2", "rougeL")
#: Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so a character counts as a word.
UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


class PairPreprocessor(text.Tokenizing):
    """`prefix` goes before each prompt, as T5 expects."""

    roles = ("prompt", "response")
    answer_roles = ("response",)

    def __init__(self, name: Path, max_length: int, prefix: str) -> None:
        super().__init__(name, max_length)
        self.prefix = prefix

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        prompts = [self.prefix + prompt for prompt in self.texts(rows["prompt"])]
        encoded = self.tokenizer(prompts, truncation=True, max_length=self.max_length)
        return {
            "input_ids": text.list_column(encoded["input_ids"]),
            "truncated": self.were_truncated(encoded),
            "length": self.true_lengths(encoded, prompts),
        }

    def encode(self, rows: pa.Table) -> Columns:
        """`targets` holds a row's references end to end, and `sizes` their lengths."""
        columns = self.encode_for_prediction(rows)
        cells = rows["response"].to_pylist()
        references = list(map(text.references, cells))
        flat = list(itertools.chain(*references)) or [""]
        encoded = self.tokenizer(text_target=flat, truncation=True, max_length=self.max_length)
        tokens, truncated = encoded["input_ids"], self.were_truncated(encoded)
        targets, sizes, start = [], [], 0
        for row, own in enumerate(references):
            end = start + len(own)
            targets.append(list(itertools.chain(*tokens[start:end])))
            sizes.append(list(map(len, tokens[start:end])))
            columns["truncated"][row] |= truncated[start:end].any()
            start = end
        return columns | {
            "targets": text.list_column(targets),
            "sizes": text.list_column(sizes),
            "loss_terms": np.array(list(map(len, targets))),
            "references": cells,
            "reason": [None if own else "missing response" for own in references],
        }

    def collate(self, rows: Rows) -> Columns:
        """Makes a sequence for each reference. `first_sequences` says where each row's begin."""
        inputs, padding = rows.lists("input_ids"), self.tokenizer.pad_token_id
        if rows.predicting:
            tokens, mask = text.pad(inputs, padding)
            return {"input_ids": tokens, "attention_mask": mask}
        pairs = zip(rows.lists("targets"), rows.lists("sizes"), strict=True)
        targets = [np.split(tokens, sizes.cumsum()[:-1]) for tokens, sizes in pairs]
        inputs = [ids for ids, own in zip(inputs, targets, strict=True) for _ in own]
        batch: Columns = text.pack_pairs(inputs, list(itertools.chain(*targets)), padding)
        if not rows.training:
            batch["references"] = rows.values("references")
            batch["keys"] = rows.array("key").tolist()  # Equal prompts have equal keys.
            batch["first_sequences"] = [0, *itertools.accumulate(map(len, targets))][:-1]
        return batch


class Seq2Seq(Task):
    has_onnx = False
    shown_rows = 6

    def __init__(self, max_new_tokens: int, beams: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.generation = {"max_new_tokens": max_new_tokens, "num_beams": beams}

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        translator = model()
        if hasattr(translator, "network"):
            hub.grow_embeddings(translator.network, self.stats)
        return translator

    def step(self, batch: Columns) -> Outputs:
        losses = self.model(batch)  # models/generative.py has the loss.
        if self.training or not self.trainer.testing:
            return {"loss": losses.mean()}
        # Text is generated once for each of the batch's distinct prompts.
        firsts = dict(zip(batch["keys"], batch["first_sequences"], strict=True))
        sequences = list(firsts.values())
        inputs = {name: batch[name][sequences] for name in ("input_ids", "attention_mask")}
        generated = dict(zip(firsts, self.predict(inputs)["prediction"], strict=True))
        return {
            "loss": losses.mean(),
            "losses": losses,
            "cluster": batch["keys"],
            "texts": [generated[key] for key in batch["keys"]],
            "references": batch["references"],
        }

    def score(self, outputs: Outputs) -> dict[str, float]:
        scores = {"perplexity": text.perplexity(outputs["loss"])}
        if "texts" not in outputs:
            return scores
        references: dict[int, list[str]] = defaultdict(list)
        for key, cell in zip(outputs["cluster"], outputs["references"], strict=True):
            references[key] += text.references(cell)
        texts = dict(zip(outputs["cluster"], outputs["texts"], strict=True))
        return scores | generation_scores(list(texts.values()), list(references.values()))

    def predict(self, batch: Columns) -> Outputs:
        return {"prediction": self.model.generate(batch, **self.generation)}

    def example(self, preprocessor: text.Tokenizing, rows: int, length: int) -> dict[str, Tensor]:
        inputs = preprocessor.example(rows, length)
        return inputs | {"decoder_input_ids": inputs["input_ids"]}


def generation_scores(texts: list[str], references: list[list[str]]) -> dict[str, float]:
    """Returns corpus BLEU from 0 to 100, and the mean ROUGE F1 against each best reference.

    They come from the reference libraries, which take any number of references for each text.
    """
    import sacrebleu  # These two imports take seconds, and only the test needs them.
    from rouge_score.rouge_scorer import RougeScorer

    texts = list(map(_add_spaces, texts))
    references = [list(map(_add_spaces, own)) for own in references]
    bleu = sacrebleu.corpus_bleu(texts, list(itertools.zip_longest(*references)), force=True)
    scorer = RougeScorer(ROUGES, tokenizer=SimpleNamespace(tokenize=_words))
    rouges = list(map(scorer.score_multi, references, texts))
    means = {name: float(np.mean([own[name].fmeasure for own in rouges])) for name in ROUGES}
    return {"bleu": bleu.score, **means}


def _add_spaces(sentence: str) -> str:
    return UNSPACED.sub(r" \g<0> ", sentence)


def _words(sentence: str) -> list[str]:
    """Splits as rouge_score does, but keeps the letters of every script."""
    kept = (c if unicodedata.category(c)[0] in "LMN" else " " for c in sentence.lower())
    return "".join(kept).split()
