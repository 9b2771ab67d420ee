import numpy as np
import pytest
import soundfile
import torch
import transformers

from kindling_project.engine.audio import model_inputs, waveforms
from kindling_project.models.audio import AudioClassifier
from kindling_project.tasks.audio_classification import AudioPreprocessor

from . import tiny
from .harness import read_csv, train


def decode(file, rate):
    return waveforms.decode(file["path"], rate)


def tone(path, hertz, seconds=0.5, rate=16000, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(wave[:, None], channels), rate)
    return {"path": str(path), "bytes": None}


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2), (48000, 6)])
def test_any_rate_and_channel_count_give_the_same_samples(tmp_path, rate, channels):
    expected = decode(tone(tmp_path / "a.wav", 440), 16000)
    found = decode(tone(tmp_path / "b.flac", 440, 0.5, rate, channels), 16000)
    np.testing.assert_allclose(found[200:-200], expected[200:-200], atol=1e-3)


@pytest.mark.parametrize("norm", ["group", "layer"])
def test_a_clip_in_a_padded_batch_gets_the_stock_models_answer_alone(tmp_path, norm):
    folder = tiny.listener(tmp_path / "model", feat_extract_norm=norm)
    files = [tone(tmp_path / f"{n}.wav", 300 * n, 0.3 * n) for n in (1, 3, 2)]
    preprocessor, model = AudioPreprocessor(folder, 1, 4), AudioClassifier(3, folder).eval()
    batch = tiny.rows(preprocessor, audio=files)[1]
    assert batch["waves"].shape == (3, max(batch["lengths"])) < (3, 16000)
    options = {"sampling_rate": 16000, "return_tensors": "pt"}
    alone = [model(preprocessor.extractor(decode(file, 16000), **options)) for file in files]
    together = model(model_inputs(batch), batch["lengths"])
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-5, rtol=1e-3)


def test_a_long_recording_gives_one_window_in_training_and_several_after(tmp_path):
    preprocessor = AudioPreprocessor(tiny.listener(tmp_path / "model"), 1, 4)
    files = [tone(tmp_path / f"{seconds}.wav", 440, seconds) for seconds in (0.01, 2.5, 9)]
    assert tiny.rows(preprocessor, audio=files)[1]["clip_rows"].tolist() == [0, 1, 1, 1, 2, 2, 2, 2]
    assert tiny.rows(preprocessor, True, audio=files)[1]["clip_rows"].tolist() == [0, 1, 2]


def test_tones_are_learnt_and_a_broken_file_is_listed(tmp_path):
    for name, hertz in (("low", 200), ("high", 2000)):
        for n in range(20):
            rate = (8000, 22050, 44100)[n % 3]
            tone(tmp_path / f"set/{name}/{n}.wav", hertz + 5 * n, 0.3 + n / 50, rate, 1 + n % 2)
    (tmp_path / "set/low/broken.wav").write_text("no sound")
    options = (f"model.name={tiny.listener(tmp_path / 'model')}", "optimizer.lr=5e-3")
    scores = train(tmp_path, "audio_classification", "run", *options, "data.path=set")
    assert scores["test/accuracy"] == 1
    [dropped] = [row for row in read_csv(tmp_path / "run/splits.csv") if row["reason"]]
    assert (dropped["row"], dropped["reason"][:16]) == ("low/broken.wav", "unreadable audio")


@pytest.mark.parametrize("kind", ["AST", "Whisper"])
def test_models_that_read_spectrograms(tmp_path, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"encoder_attention_heads": 2, "encoder_layers": 1, "encoder_ffn_dim": 16}
    getattr(transformers, f"{kind}Config")(**sizes).save_pretrained(tmp_path)
    getattr(transformers, f"{kind}FeatureExtractor")().save_pretrained(tmp_path)
    batch = tiny.rows(AudioPreprocessor(tmp_path, 1, 4), audio=[tone(tmp_path / "a.wav", 440)])[1]
    assert AudioClassifier(3, tmp_path, pretrained=False)(model_inputs(batch)).shape == (1, 3)


def test_training_hides_no_part_of_a_short_clip(tmp_path):
    model = AudioClassifier(3, tiny.listener(tmp_path))
    inputs = {"input_values": torch.randn(2, 6000)}
    torch.testing.assert_close(model.train()(inputs), model.eval()(inputs))
