"""Training beside its peers: python benchmarks/training.py DATA [TASK ...]

All get the same rows, model, batch size, learning rate and epochs, and start with a cold cache.
Kindling is run by train.py, with its defaults for all else.
"""

import json
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from common import HERE, ROUNDS, header, python, ratios, row, script, spread


class Work(NamedTuple):
    source: str
    model: str
    batch: int
    lr: float
    epochs: int = 1
    peers: tuple[str, ...] = ("trainer",)
    #: Whether the whole command is timed, and not the epoch's steps alone.
    whole: bool = False


WORK = {
    "text_classification": Work(
        "banking77 data.columns.label=category",
        "sentence-transformers/all-MiniLM-L6-v2",
        batch=32,
        lr=3e-4,
        epochs=2,
        whole=True,
    ),
    "token_classification": Work(
        "wnut17/wnut17train.conll data.subset=480", "FacebookAI/roberta-base", 16, 3e-5
    ),
    "masked_lm": Work("banking77/train.csv data.subset=640", "FacebookAI/roberta-base", 32, 3e-5),
    "seq2seq": Work(
        "e2e_nlg/devset.csv data.subset=480 data.columns.prompt=mr data.columns.response=ref",
        "google-t5/t5-small",
        batch=16,
        lr=3e-4,
    ),
    "causal_lm": Work(
        "gsm8k/train.jsonl data.subset=80 data.columns.prompt=question "
        "data.columns.response=answer",
        "HuggingFaceTB/SmolLM2-135M",
        batch=8,
        lr=5e-5,
        peers=("trainer", "trl"),
    ),
    "image_classification": Work(
        "trashnet",
        "timm/mobilenetv3_small_100.lamb_in1k",
        batch=32,
        lr=1e-3,
        epochs=5,
        peers=("trainer", "timm_loop"),
        whole=True,
    ),
}
NAMES = {"trainer": "Trainer", "trl": "SFTTrainer", "timm_loop": "A timm loop"}


def printed(output: str) -> list[float]:
    return list(map(float, re.findall("RESULT (.*)", output)[-1].split()))


def kindling(folder: Path, task: str, seed: int) -> tuple[float, float, float]:
    """The seconds, the peak in GB and the score."""
    work = WORK[task]
    options = [f"model.name={work.model}", f"data.batch_size={work.batch}", f"seed={seed}"]
    options += [f"optimizer.lr={work.lr}", f"trainer.max_epochs={work.epochs}", "run_dir=run"]
    options += ["data.path=splits", "trainer.callbacks=[{_target_: clock.Clock}]"]
    options += ["task.max_new_tokens=1"] * (task in ("seq2seq", "causal_lm"))
    for name in ("run", ".cache"):
        shutil.rmtree(folder / name, ignore_errors=True)
    done = script(folder, "train", f"+experiment={task}", *options)
    scores = json.loads((folder / "run/metrics.json").read_bytes())
    seconds = done.seconds if work.whole else printed(done.output)[0]
    return seconds, done.gigabytes, scores["test/accuracy" if work.whole else "test/loss"]


def peer(folder: Path, task: str, seed: int, name: str, tuned: bool) -> tuple[float, float, float]:
    job = WORK[task]._asdict() | {"task": task, "peer": name, "tuned": tuned, "seed": seed}
    shutil.rmtree(folder / "peer_cache", ignore_errors=True)
    done = python(folder, HERE / "peers.py", json.dumps(job))
    seconds, score = printed(done.output)
    return done.seconds if WORK[task].whole else seconds, done.gigabytes, score


def write_splits(folder: Path, task: str, data: Path) -> None:
    path, *options = WORK[task].source.split()
    options += [f"model.name={WORK[task].model}", "export_splits=jsonl", "run_dir=."]
    script(folder, "prepare", f"+experiment={task}", f"data.path={data / path}", *options)


def main(data: str, *tasks: str) -> None:
    header("Work", "Run by", "Seconds", "Times Kindling's", "Peak, GB", "Test score")
    for task in tasks or WORK:
        found = defaultdict(list)
        with tempfile.TemporaryDirectory() as name:
            write_splits(folder := Path(name), task, Path(data).absolute())
            for seed in range(ROUNDS):
                found["Kindling"].append(kindling(folder, task, seed))
                for name in WORK[task].peers:
                    found[f"{NAMES[name]}, tuned"].append(peer(folder, task, seed, name, True))
                    if not seed:  # the defaults take far longer, and are far from a tie
                        found[NAMES[name]].append(peer(folder, task, seed, name, False))
        ours = [seconds for seconds, _, _ in found["Kindling"]]
        for name, rounds in found.items():
            seconds, peaks, scores = zip(*rounds, strict=True)
            work, ratio = (task, "") if name == "Kindling" else ("", ratios(seconds, ours))
            row(
                work,
                name,
                spread(seconds, ".1f"),
                ratio,
                f"{max(peaks):.1f}",
                spread(scores, ".3f"),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
