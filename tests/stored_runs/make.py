"""Stores a tiny run of every task: python tests/stored_runs/make.py PROJECT_FOLDER ARCHIVE

PROJECT_FOLDER is the template's project folder, at the commit whose format is to be kept. The
archive holds the runs, the data and base models that they need, and what each run answered.
"""

import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

PROJECT = Path(sys.argv[1]).absolute()
sys.path.insert(0, str(PROJECT))

import timm  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

from tests import tiny  # noqa: E402
from tests.harness import Command, read_json, start  # noqa: E402

#: Each run's name, with its experiment and its own overrides.
RUNS = {
    "image_classification": ["image_classification", "model.name=bases/image"],
    "text_classification": ["text_classification", "model.name=bases/encoder"],
    "tabular": ["tabular", "model.width=16"],
    "custom": ["custom", "model.width=16"],
    "causal_lm": ["causal_lm", "model.name=bases/decoder", "task.max_new_tokens=4"],
    "masked_lm": ["masked_lm", "model.name=bases/encoder"],
    "token_classification": ["token_classification", "model.name=bases/encoder"],
    "seq2seq": ["seq2seq", "model.name=bases/translator", "task.max_new_tokens=4"],
    "object_detection": [
        "object_detection",
        "model.name=bases/image",
        "model.width=8",
        "preprocessor.size=64",
        "task.min_score=0.02",
    ],
    "image_text": [
        "image_text",
        "model.name=bases/encoder",
        "model.image_name=bases/image",
        "model.width=8",
    ],
    "audio_classification": ["audio_classification", "model.name=bases/listener"],
    "forecasting": ["forecasting"],
    "preference": ["preference", "model.name=bases/decoder", "task.max_new_tokens=4"],
    "segmentation": ["segmentation", "model.name=bases/image", "model.width=16"],
    "text_embedding": ["text_embedding", "model.name=bases/encoder"],
    "speech_recognition": ["speech_recognition", "model.name=bases/recognizer"],
}
RUNS["lora"] = [*RUNS["causal_lm"], "model.lora_rank=2"]
RUNS["stopped"] = RUNS["tabular"]

STOP = """
import os, signal, lightning
class MidEpoch(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index) == (1, 2):
            os.kill(os.getpid(), signal.SIGTERM)
"""


def write_base_models(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 16}
    tiny.encoder(folder / "encoder", **sizes)
    tiny.decoder(folder / "decoder", **sizes)
    tokens = {"eos_token_id": 3, "decoder_start_token_id": 0}
    t5 = {"d_kv": 4, "d_ff": 16, "num_layers": 2, "dropout_rate": 0.0}
    tiny.encoder(folder / "translator", "t5", "ForSeq2SeqLM", **sizes, **tokens, **t5)
    tiny.listener(folder / "listener")
    tiny.recognizer(folder / "recognizer")

    image = tiny.image_model(folder / "image")
    narrow = {"dims": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}
    config = read_json(image / "config.json") | {"model_args": narrow}
    (image / "config.json").write_text(json.dumps(config))
    weights = timm.create_model("test_convnext", **narrow).state_dict()
    save_file(weights, image / "model.safetensors")


def store_run(folder, name):
    experiment, *overrides = RUNS[name]
    text = (PROJECT / f"configs/experiment/{experiment}.yaml").read_text()
    sample = re.search(r"project:(.*)}", text)[1]
    overrides += [f"data.path={sample}", "data.batch_size=32", "optimizer.lr=0.01"]
    overrides += ["trainer.max_epochs=2"]
    run, expected = f"runs/{name}", folder / "expected" / name
    expected.mkdir(parents=True)
    case = {"experiment": experiment, "overrides": overrides, "input": sample}

    if name == "stopped":
        stop = "trainer.callbacks=[{_target_:stop.MidEpoch}]"
        assert start(folder, experiment, run, *overrides, stop).wait() == 143
        start(folder, experiment, "unbroken", *overrides).succeeds()
        case["unbroken"] = read_json(folder / "unbroken/metrics.json")
    else:
        start(folder, experiment, run, *overrides).succeeds()

    if experiment == "masked_lm":
        case["input"] = "samples/masks.txt"
        (folder / case["input"]).write_text("My [MASK] is [MASK].\n[MASK] fee\n")
    files = (f"input={case['input']}", f"output={expected}/predictions.parquet")
    Command(folder, "predict", f"run_dir={run}", *files).succeeds()
    Command(folder, "evaluate", f"run_dir={run}").succeeds()
    (folder / run / "evaluation.json").rename(expected / "evaluation.json")
    (expected / "case.json").write_text(json.dumps(case, indent=2))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(PROJECT / "samples", folder / "samples")
        (folder / "stop.py").write_text(STOP)
        (folder / "bases").mkdir()
        write_base_models(folder / "bases")
        for run in RUNS:
            store_run(folder, run)
        for report in folder.glob("runs/*/*"):  # which may name the temporary folder
            if report.suffix in (".json", ".html"):
                report.write_text(report.read_text("utf-8").replace(name + os.sep, ""), "utf-8")
        with tarfile.open(archive, "w:xz") as packed:
            for part in ("samples", "bases", "runs", "expected"):
                packed.add(folder / part, part, filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[2])
