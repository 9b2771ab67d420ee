"""The base of the text preprocessors, which holds a pretrained model's own tokenizer."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, BatchEncoding, PreTrainedTokenizerBase

from ..errors import UserError
from ..preprocessing.hooks import Description
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Rows, Stats
from ..sources.cells import LIST_MARK, items

#: A text is truncated to this many characters for each token that fits. That is far more than any
#: tokenizer puts into a token, and it spares the tokenizer a cell that holds a whole book.
CHARACTERS_PER_TOKEN = 100


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"model.name: {folder} has no usable tokenizer: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"model.name: {folder} has no tokenizer. Save the model's tokenizer there.")
    return tokenizer


def references(cell: str) -> list[str]:
    """Returns the texts in a cell that was a list. Text that only looks like a list is one text."""
    return items(cell) if LIST_MARK in cell else [cell]


class Tokenizing(Preprocessor):
    """Has the model's `tokenizer`, and a `max_length` that the model can take."""

    def __init__(self, name: Path, max_length: int) -> None:
        self.folder = name
        self.tokenizer = load_tokenizer(name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not config.is_encoder_decoder:
            config = config.get_text_config()
        positions = getattr(config, "max_position_embeddings", max_length)
        if "roberta" in config.model_type:  # Its first two positions are reserved.
            positions -= 2
        self.max_length = min(max_length, self.tokenizer.model_max_length, positions)
        self.max_characters = CHARACTERS_PER_TOKEN * self.max_length

    def texts(self, column: pa.ChunkedArray) -> list[str]:
        """Returns a column as strings for the tokenizer."""
        return pc.utf8_slice_codeunits(column.fill_null(""), 0, self.max_characters).to_pylist()

    def were_truncated(self, encoded: BatchEncoding) -> np.ndarray:
        """Says for each text of the tokenizer's output whether it lost tokens."""
        full = np.array([len(tokens) >= self.max_length for tokens in encoded["input_ids"]], bool)
        if encoded.is_fast:  # Only these tokenizers can tell that a text fits exactly.
            for row in np.flatnonzero(full).tolist():
                full[row] = bool(encoded.encodings[row].overflowing)
        return full

    def true_lengths(self, encoded: BatchEncoding, *texts: list[str]) -> np.ndarray:
        """Returns how many tokens each row had before the tokenizer truncated it."""
        lengths = np.array(list(map(len, encoded["input_ids"])))
        if len(full := np.flatnonzero(lengths >= self.max_length)):
            whole = self.tokenizer(*([own[row] for row in full] for own in texts))
            lengths[full] = list(map(len, whole["input_ids"]))
        return lengths

    def survey(self, rows: pa.Table) -> Stats:
        return {"max_length": self.max_length, "vocabulary": len(self.tokenizer)}

    def fit(self, train: Rows) -> Stats:
        """Records the highest token id, which shows whether the data has tokens the model lacks."""
        names = [name for name in ("input_ids", "targets") if name in train.examples]
        highest = [pc.max(pc.list_flatten(train.examples.column(name))).as_py() for name in names]
        return {"highest_token": max(filter(None, highest), default=0)}

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        """Decodes `input_ids`, and any answers that lie end to end in `targets`, with `sizes`."""
        shown: list[dict[str, object]] = []
        for tokens in rows.lists("input_ids"):
            shown.append({"text": self.tokenizer.decode(tokens, skip_special_tokens=True)})
        if "sizes" in rows.examples:
            lists = zip(shown, rows.lists("targets"), rows.lists("sizes"), strict=True)
            for example, tokens, sizes in lists:
                answers = np.split(tokens, sizes.cumsum()[:-1])
                example["learnt"] = self.tokenizer.batch_decode(answers, skip_special_tokens=True)
        return shown

    def describe(self, train: Rows) -> Description:
        lengths = pc.list_value_length(train.examples.column("input_ids")).to_numpy()[train.index]
        if "truncated" in train.examples:
            count = int(train.array("truncated").sum())
        else:
            count = int((lengths >= self.max_length).sum())
        if "length" in train.examples:  # This covers the rows that were too long to be used, too.
            lengths = train.examples.column("length").to_numpy()
        median, high = np.quantile(lengths, [0.5, 0.95])
        tokens = {"median": int(median), "95th percentile": int(high), "most": int(lengths.max())}
        facts: dict[str, object] = {"tokens": tokens, "truncated_rows": count}
        if "length" in train.examples and lengths.max() > min(self.max_length, 128):
            limits = {
                self.max_length,
                *(1 << n for n in range(7, int(lengths.max()).bit_length() + 1)),
            }
            facts["lost_at_each_max_length"] = {
                str(limit): f"{(lengths - limit).clip(0).sum() / lengths.sum():.1%} of the tokens, "
                f"from {(lengths > limit).sum():,} rows"
                for limit in sorted(limits)
            }
        warning = (
            f"{count:,} training rows are truncated to {self.max_length} tokens "
            "(preprocessor.max_length)."
        )
        return facts, [warning] if count else []

    def save(self, folder: Path) -> None:
        self.tokenizer.model_max_length = self.max_length
        self.tokenizer.save_pretrained(folder)

    def example(self, rows: int, length: int, pairs: bool = False) -> dict[str, Tensor]:
        """Makes up random tokens in the tokenizer's form. The first row is padded."""
        tokens = torch.randint(5, len(self.tokenizer), (rows, min(length, self.max_length)))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        tokens[0, -1] = self.tokenizer.pad_token_id or 0
        inputs["attention_mask"][0, -1] = 0
        if pairs and "token_type_ids" in self.tokenizer.model_input_names:
            inputs["token_type_ids"] = torch.randint_like(tokens, 2)
        return inputs
