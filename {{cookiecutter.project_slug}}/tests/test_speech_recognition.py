import json

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from kindling_project.engine import Rows, audio
from kindling_project.tasks.speech_recognition import count_errors

from . import tiny
from .harness import Command, prepare, read_csv, train

TEXTS = {f"clip{n}": f"GO TO {'ABCDEFGHIJKL'[n]}" for n in range(12)}
FORMS = {
    "text": "{name} {text}",
    "etc/all.transcription": "<s> {text} </s> ({name})",
    "metadata.csv": "{name}|raw words|{text}",
}


def record(folder):
    (folder / "etc").mkdir(parents=True)
    for seed, name in enumerate(TEXTS):
        wave = np.random.default_rng(seed).normal(0, 0.1, 8000)
        soundfile.write(folder / f"{name}.wav", wave, 16000)
    return folder


@pytest.mark.parametrize("form", [*FORMS, "beside"])
def test_every_form_of_transcripts_gives_the_same_rows(tmp_path, form):
    folder = record(tmp_path / "data")
    if form == "beside":
        for name, text in TEXTS.items():
            (folder / f"{name}.txt").write_text(text + "\n")
    else:
        lines = [FORMS[form].format(name=name, text=text) for name, text in TEXTS.items()]
        (folder / form).write_text("\n".join(lines))
    options = (f"data.path={folder}", f"model.name={tiny.recognizer(tmp_path / 'model')}")
    data = prepare(tmp_path, "speech_recognition", *options)
    rows = Rows(data.examples, np.arange(12))
    assert dict(zip(data.ids(rows.index), rows.values("transcript"), strict=True)) == {
        f"{name}.wav": text for name, text in TEXTS.items()
    }


@pytest.mark.parametrize("seed", range(3))
def test_the_rates_of_a_split_are_jiwers(seed):
    generator = np.random.default_rng(seed)
    references, transcripts = (
        [
            " ".join(generator.choice(["a", "bb", "ab"], generator.integers(least, 6)))
            for _ in range(20)
        ]
        for least in (1, 0)
    )
    pairs = zip(references, transcripts, strict=True)
    counts = np.sum([count_errors(*pair, False) for pair in pairs], 0)
    assert counts[0] / counts[1] == jiwer.wer(references, transcripts)
    assert counts[2] / counts[3] == jiwer.cer(references, transcripts)
    assert count_errors("Don't go, Ana.", "DONT GO ANA", True)[0] == 0


@pytest.mark.parametrize("count", [3000, 3001, 7400, 20_000])
def test_a_long_recording_is_cut_at_its_pauses_and_loses_nothing(count):
    samples = np.where(np.arange(count) % 800 < 60, 0, 1)
    pieces = audio.pieces_at_pauses(samples, 3000)
    assert np.array_equal(np.concatenate(pieces), samples)
    assert all(250 < len(piece) <= 3000 for piece in pieces)
    assert all(piece[-1] == 0 for piece in pieces[:-1])


def whisper(folder):
    special = ["endoftext", "startoftranscript", "en", "transcribe", "notimestamps"]
    special = [f"<|{name}|>" for name in special]
    vocabulary = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], additional_special_tokens=special[1:])
    ids = {"pad_token_id": 256, "eos_token_id": 256, "decoder_start_token_id": 257}
    sizes = {"d_model": 16, "max_source_positions": 50, "max_target_positions": 24}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    options = {"vocab_size": 261, "bos_token_id": 256, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(**options, **ids, **sizes)
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    ids |= {"lang_to_id": {"<|en|>": 258}, "task_to_id": {"transcribe": 259}}
    ids |= {"no_timestamps_token_id": 260, "is_multilingual": True}
    (folder / "generation_config.json").write_text(json.dumps(ids))
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return folder


def test_whisper_learns_and_transcribes_a_long_recording_in_pieces(tmp_path):
    (record(tmp_path / "data") / "text").write_text("".join(f"{name} go\n" for name in TEXTS))
    options = (f"model.name={whisper(tmp_path / 'model')}", "preprocessor.seconds=1")
    options += ("data.path=data", "optimizer.lr=0.03", "trainer.max_epochs=10", "data.batch_size=4")
    scores = train(tmp_path, "speech_recognition", "run", *options)
    assert scores["test/wer"] == 0 < scores["initial/wer"]
    (tmp_path / "new").mkdir()
    soundfile.write(tmp_path / "new/a.wav", np.random.default_rng(0).normal(0, 0.1, 24000), 16000)
    Command(tmp_path, "predict", "run_dir=run", "input=new", "output=out.csv").succeeds()
    assert read_csv(tmp_path / "out.csv")[0]["prediction"] == "go go"
    Command(tmp_path, "export", "run_dir=run", "output=exported").succeeds()
