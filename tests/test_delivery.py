"""Each task from training to an export that gives the same answers without the project."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from tests import tiny
from tests.harness import ROOT, Command, read_csv, tiny_overrides, train

SAMPLES = ROOT / "samples"
TEXTS = ["Where is my card?", "The fee on my bill is wrong, and I cannot log in.", "Hello"]
#: Rows to predict, the formats to export, and further overrides.
CASES = {
    "image_classification": (
        [{"image": f"{SAMPLES}/shapes/{name}/00.png"} for name in ("circle", "square")],
        ("native", "onnx"),
    ),
    "text_classification": ([{"text": text} for text in TEXTS], ("native", "onnx")),
    "tabular": (read_csv(SAMPLES / "subscribers.csv")[:40], ("onnx",)),
    "causal_lm": ([{"prompt": text} for text in TEXTS], ("native",)),
    "preference": ([{"prompt": text} for text in TEXTS], ("native",)),
    "masked_lm": ([{"text": "My [MASK] is [MASK]."}, {"text": "[MASK] fee"}], ("native",)),
    "token_classification": ([{"text": "We reach Cape Town on Monday".split()}], ("native",)),  # noqa: SIM905
    "seq2seq": ([{"prompt": text} for text in TEXTS], ("native",)),
    "object_detection": ([{"image": f"{SAMPLES}/boxes/0{n}.png"} for n in (0, 1)], ("onnx",)),
    "image_text": (
        [{"image": f"{SAMPLES}/shapes/circle/00.png", "text": text} for text in TEXTS],
        ("onnx",),
    ),
    "audio_classification": (
        [{"audio": str(path)} for path in sorted(SAMPLES.glob("sounds/*/*"))[::9]],
        ("native",),
    ),
    "segmentation": ([{"image": f"{SAMPLES}/regions/images/0{n}.png"} for n in (1, 2)], ("onnx",)),
    "text_embedding": (
        [{"query": TEXTS[0]}, {"passage": TEXTS[1]}, {"query": TEXTS[0], "passage": TEXTS[2]}],
        ("native", "onnx"),
    ),
    "speech_recognition": (
        [{"audio": f"{SAMPLES}/commands/0{n}.ogg"} for n in (0, 7)],
        ("native",),
    ),
    "forecasting": (read_csv(SAMPLES / "demand.csv")[:120], ("onnx",)),
}
USE = """
import importlib.util, json, sys
assert not importlib.util.find_spec("kindling_project")
rows, options = json.load(sys.stdin)
for folder in sys.argv[1:]:
    sys.path[0] = folder
    for name in [name for name in sys.modules if name.partition(".")[0] == "usage"]:
        del sys.modules[name]
    print(json.dumps(importlib.import_module("usage").predict(rows, **options), default=bytes.hex))
"""
USE_GRAPH = """
import json, sys, numpy, onnxruntime
points = {"points": numpy.float32(json.load(sys.stdin))}
print(json.dumps(onnxruntime.InferenceSession("onnx/model.onnx").run(None, points)[0].tolist()))
"""


def delivered(folder, task, source, formats, *overrides):
    """predict.py's rows on two processes, once nothing is left but the moved run."""
    (home := folder / "home").mkdir()
    options = (*tiny_overrides(task, home), "optimizer.lr=2e-3", "trainer.max_steps=6", *overrides)
    train(home, task, "run", *options)
    shutil.move(home / "run", folder / "moved run")
    shutil.rmtree(home)
    devices = ("trainer.accelerator=cpu", "trainer.devices=2")
    files = (f"input={source}", "output=out.jsonl")
    Command(folder, "predict", "run_dir=moved run", *files, *devices).succeeds()
    for form in formats:
        Command(
            folder, "export", "run_dir=moved run", f"output={form}", f"format={form}"
        ).succeeds()
        assert yaml.safe_load((folder / form / "README.md").read_text().split("---")[1])
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def without_the_project(folder, code, given, *arguments):
    command = [sys.executable, "-E", "-c", code, *arguments]
    done = subprocess.run(
        command, cwd=folder, input=json.dumps(given), capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def assert_alike(found, expected):
    """`expected` may have more keys."""
    if isinstance(found, dict):
        for key, value in found.items():
            assert_alike(value, expected[key])
    elif isinstance(found, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(found, float):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-3)
    else:
        assert found == expected


@pytest.mark.parametrize("task", CASES)
def test_an_export_answers_as_the_moved_run_does(tmp_path, task):
    from kindling_project.engine.text import entities

    rows, formats, *overrides = CASES[task]
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = delivered(tmp_path, task, "new.jsonl", formats, *overrides)
    assert {row["error"] for row in expected} == {None}
    options = {"series": "north"} if task == "forecasting" else {}
    answers = without_the_project(tmp_path, USE, [rows, options], *formats)
    assert len(answers) == len(formats)
    for found in answers:
        if task == "token_classification":
            words, tags = rows[0]["text"], found[0]["prediction"]
            spans = [{"label": k, "text": " ".join(words[a : b + 1])} for k, a, b in entities(tags)]
            assert_alike(spans, expected[0]["prediction"])
        elif task == "segmentation":
            files = [(tmp_path / row["prediction"]).read_bytes().hex() for row in expected]
            assert [row["prediction"] for row in found] == files
        elif task == "object_detection":
            for own, row in zip(found, expected, strict=True):
                assert own["prediction"]
                assert_alike(own["prediction"][:3], row["prediction"][:3])
        else:
            assert_alike(found, expected)


def test_a_custom_models_graph_answers_as_the_moved_run_does(tmp_path):
    expected = delivered(tmp_path, "custom", SAMPLES / "spirals.csv", ["onnx"])
    points = [list(map(float, row.values()))[:2] for row in read_csv(SAMPLES / "spirals.csv")]
    [margins] = without_the_project(tmp_path, USE_GRAPH, points)
    assert_alike([{"prediction": int(m > 0), "score": abs(m)} for m in margins], expected)


def test_an_exported_regression_answers_in_the_labels_units(tmp_path):
    table = (SAMPLES / "subscribers.csv").read_text().replace("support_calls", "Fläche (m²)")
    (tmp_path / "old.csv").write_text(table, "utf-8")
    rows = read_csv(tmp_path / "old.csv")[:20]
    rows[0]["plan"] = f" {rows[0]['plan'].upper()}."
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ("data.columns.label=hours", "data.max_dropped=0.1", "data.path=../old.csv")
    expected = delivered(tmp_path, "tabular", "new.jsonl", ["onnx"], *options)
    assert_alike(without_the_project(tmp_path, USE, [rows, {}], "onnx")[0], expected)
    assert "Fläche (m²)" in (tmp_path / "onnx/README.md").read_text("utf-8")
    refusal = Command(tmp_path, "export", "run_dir=moved run", "output=onnx").is_refused()
    assert "not an empty folder" in refusal
    refusal = Command(tmp_path, "export", "run_dir=moved run", "output=x", "format=native")
    assert "no native form" in refusal.is_refused()


@pytest.mark.parametrize("pooling", ["mean", "cls", "lasttoken"])
def test_sentence_transformers_loads_an_embedder_with_its_pooling_and_prompts(tmp_path, pooling):
    from sentence_transformers import SentenceTransformer

    from kindling_project.engine import text

    settings = {"pooling": pooling, "query_prompt": "q : ", "passage_prompt": "p : "}
    base = tiny.encoder(tmp_path / "base", initializer_range=0.3)
    text.save_sentence_settings(base, settings, 12)
    SentenceTransformer(str(base)).save(str(tmp_path / "saved"))  # This is its own, newest form.
    options = ("model.name=saved", "trainer.max_steps=2")
    train(tmp_path, "text_embedding", "run", *options)
    shutil.rmtree(tmp_path / "saved")
    rows = [{role: each} for role in ("query", "passage") for each in TEXTS]
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Command(tmp_path, "predict", "run_dir=run", "input=new.jsonl", "output=out.jsonl").succeeds()
    Command(tmp_path, "export", "run_dir=run", "output=exported").succeeds()
    model = SentenceTransformer(str(tmp_path / "exported"))
    assert text.sentence_settings(tmp_path / "exported") == settings
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    found = model.encode_query(TEXTS).tolist() + model.encode_document(TEXTS).tolist()
    assert_alike(found, [json.loads(line)["prediction"] for line in lines])
