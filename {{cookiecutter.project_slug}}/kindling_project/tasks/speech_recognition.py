"""Transcribes recordings, with Whisper or a CTC model. models/speech.py has both, and their losses.

A long recording is predicted in pieces that are cut at pauses. It cannot be trained on, since its
transcript does not say where to cut.
"""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, Wav2Vec2FeatureExtractor

from ..engine import Columns, Outputs, Rows, Stats, UserError, audio
from .base import Task

#: At most this many pieces of a long recording are transcribed at once.
MOST_PIECES = 16


class SpeechPreprocessor(audio.Recordings):
    roles = ("audio", "text")
    answer_roles = ("text",)
    layouts = (audio.find_transcripts, *audio.Recordings.layouts)

    def __init__(self, name: Path, seconds: float, language: str | None) -> None:
        super().__init__(name, seconds, windows=1)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.is_whisper = config.model_type == "whisper"
        reads_waveforms = isinstance(self.extractor, Wav2Vec2FeatureExtractor)
        if not self.is_whisper and not (reads_waveforms and (name / "vocab.json").exists()):
            raise UserError(
                "model.name must be Whisper, or a model like wav2vec2 that has a CTC vocabulary."
            )
        if self.is_whisper and seconds > 30:
            raise UserError("Whisper hears 30 seconds at most. Lower preprocessor.seconds.")
        is_multilingual = self.is_whisper and config.vocab_size != 51864  # That is English alone.
        if language and not is_multilingual:
            raise UserError("Only a multilingual Whisper has a use for preprocessor.language.")
        self.language = (language or "en") if is_multilingual else None
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.most_tokens = getattr(config, "max_target_positions", 10_000)
        self.prefix_length = 0
        if self.is_whisper:
            try:
                self.tokenizer.set_prefix_tokens(self.language, self.language and "transcribe")
            except ValueError as error:
                raise UserError(f"preprocessor.language: {error}") from error
            self.prefix_length = len(self.tokenizer.prefix_tokens)

    def survey(self, rows: pa.Table) -> Stats:
        return super().survey(rows) | {"language": self.language, "is_whisper": self.is_whisper}

    def tokenize(self, transcript: str) -> tuple[list[int], str | None]:
        """Returns the tokens, and a reason if they cannot be learnt."""
        if self.is_whisper:  # It writes a space before the first word.
            tokens = self.tokenizer(" " + transcript)["input_ids"]
            return tokens, "its transcript is too long" if len(tokens) > self.most_tokens else None
        # A CTC vocabulary often has one case, and no punctuation.
        known = self.tokenizer.get_vocab()
        spelt = ""
        for character in unicodedata.normalize("NFC", transcript).replace("\u2019", "'"):
            found = [c for c in (character, character.upper(), character.lower()) if c in known]
            if not found and character.isalnum():
                return [0], f"the model cannot write a character: {character!r}"
            spelt += found[0] if found else " "
        tokens = self.tokenizer(" ".join(spelt.split()))["input_ids"]
        return tokens or [0], None if tokens else "its transcript has no words"

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        return super().encode(rows)

    def encode(self, rows: pa.Table) -> Columns:
        columns = super().encode(rows)
        transcripts = rows["text"].fill_null("").to_pylist()
        tokens, faults = zip(*map(self.tokenize, transcripts), strict=True)
        for row, length in enumerate(columns["samples"].value_lengths().to_pylist()):
            too_long = "longer than preprocessor.seconds" if length > self.clip_length else None
            columns["reason"][row] = columns["reason"][row] or faults[row] or too_long
        if self.is_whisper:
            columns["loss_terms"] = np.array([len(own) - self.prefix_length for own in tokens])
        return columns | {"tokens": audio.list_column(tokens), "transcript": transcripts}

    def collate(self, rows: Rows) -> Columns:
        clips = [audio.pieces_at_pauses(own, self.clip_length) for own in rows.lists("samples")]
        if rows.predicting:
            batches = []
            flat = [(row, clip) for row, own in enumerate(clips) for clip in own]
            for start in range(0, len(flat), MOST_PIECES):
                chosen = flat[start : start + MOST_PIECES]
                by_row = [[clip for owner, clip in chosen if owner == n] for n in range(len(rows))]
                batches.append(self.batch_of_pieces(rows, by_row))
            return {"batches": batches, "rows": len(rows)}
        batch = self.batch_of_pieces(rows, clips)
        tokens = [torch.tensor(own, dtype=torch.long) for own in rows.lists("tokens")]
        batch["tokens"] = nn.utils.rnn.pad_sequence(tokens, batch_first=True)
        batch["token_counts"] = list(map(len, tokens))
        places = torch.arange(1, batch["tokens"].shape[1])
        is_learnt = (places >= self.prefix_length) & (
            places < torch.tensor([batch["token_counts"]]).T
        )
        batch["label_positions"] = is_learnt.flatten().nonzero()[:, 0]
        return batch if rows.training else batch | {"transcripts": rows.values("transcript")}

    def batch_of_pieces(self, rows: Rows, clips: list[list[np.ndarray]]) -> Columns:
        seconds = [len(clip) / self.rate for own in clips for clip in own]
        return self.batch_of_clips(rows, clips) | {"seconds": seconds}

    def count_truncated(self, rows: Rows) -> int:
        return 0

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        options = {"skip_special_tokens": True} if self.is_whisper else {"group_tokens": False}
        texts = [self.tokenizer.decode(own.tolist(), **options) for own in rows.lists("tokens")]
        return [{"text": text.strip()} for text in texts]

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.tokenizer.save_pretrained(folder)


class SpeechRecognition(Task):
    """With `normalise`, the scores ignore case and punctuation."""

    has_onnx = False
    scores_before_training = True
    score_titles = (("wer", "WER"), ("cer", "CER"))

    def __init__(self, normalise: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.normalises = normalise

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        recognizer: Any = model()
        if self.stats["is_whisper"]:
            recognizer.set_language(self.stats["language"])
        return recognizer

    def transcribe(self, batch: Columns) -> list[str]:
        return [text.strip() for text in self.model.transcribe(audio.model_inputs(batch), batch)]

    def step(self, batch: Columns) -> Outputs:
        losses = self.model(audio.model_inputs(batch), batch)
        if self.training:
            return {"loss": losses.mean()}
        pairs = zip(batch["transcripts"], self.transcribe(batch), strict=True)
        counts = [count_errors(*pair, self.normalises) for pair in pairs]
        return {"loss": losses.mean(), "losses": losses, "errors": torch.tensor(counts)}

    def score(self, outputs: Outputs) -> dict[str, float]:
        """The errors of all rows are added up before they are divided, as jiwer does."""
        wrong_words, words, wrong_characters, characters = outputs["errors"].sum(0).tolist()
        return {"wer": wrong_words / max(1, words), "cer": wrong_characters / max(1, characters)}

    def predict(self, batch: Columns) -> Outputs:
        pieces: list[list[str]] = [[] for _ in range(batch["rows"])]
        for part in batch.get("batches", [batch]):
            for row, text in zip(part["clip_rows"].tolist(), self.transcribe(part), strict=True):
                pieces[row].append(text)
        return {"prediction": [" ".join(filter(None, own)) for own in pieces]}

    def example(
        self, preprocessor: SpeechPreprocessor, rows: int, length: int
    ) -> dict[str, Tensor]:
        """Makes up inputs, on which export.py checks the model."""
        waves = list(torch.randn(rows, preprocessor.rate * length // 20).numpy())
        inputs = preprocessor.extractor(waves, sampling_rate=preprocessor.rate, return_tensors="pt")
        if preprocessor.is_whisper:
            inputs["decoder_input_ids"] = torch.randint(20, (rows, 3))
        return {name: values for name, values in inputs.items() if name != "attention_mask"}


def count_errors(reference: str, transcript: str, normalise: bool) -> list[int]:
    """Returns the wrong words, the reference's words, and the same two for characters."""
    texts = (
        (plain_words(reference), plain_words(transcript)) if normalise else (reference, transcript)
    )
    counts = []
    for found in (jiwer.process_words(*texts), jiwer.process_characters(*texts)):
        missed = found.substitutions + found.deletions
        counts += [missed + found.insertions, missed + found.hits]
    return counts


def plain_words(text: str) -> str:
    """Lowers the case, removes apostrophes, and turns other punctuation into spaces."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFC", text).lower())
    spaced = (" " if unicodedata.category(c).startswith("P") else c for c in text)
    return " ".join("".join(spaced).split())
