"""A small step, two processes, predicting, and the other scripts: benchmarks/commands.py DATA"""

import json
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from common import HERE, ROUNDS, header, python, ratios, row, script, spread
from training import printed


def perceptron(folder: Path, width: int, batch: int, devices: int) -> tuple[float, float]:
    """The seconds of one epoch's steps in Kindling, and in plain Lightning."""
    shutil.rmtree(folder / "small", ignore_errors=True)
    options = [f"model.width={width}", f"data.batch_size={batch}", f"trainer.devices={devices}"]
    options += ["data.split.validation=0", "data.split.test=0", "trainer.max_epochs=1"]
    options += ["model.dropout=0", "optimizer.lr=1e-3", "trainer.precision=32-true"]
    options += ["trainer.accelerator=cpu", "trainer.callbacks=[{_target_: clock.Clock}]"]
    ours = script(
        folder, "train", "+experiment=custom", "data.path=points.csv", "run_dir=small", *options
    )
    plain = python(folder, HERE / "plain.py", width, batch, 1, devices)
    return printed(ours.output)[0], printed(plain.output)[0]


def steps(folder: Path) -> None:
    points = np.random.default_rng(0).normal(size=(100_000, 3))
    points[:, 2] = points[:, 0] > 0
    np.savetxt(folder / "points.csv", points, delimiter=",", header="x,y,label")
    header("A perceptron's step", "Plain Lightning, ms", "Kindling, ms", "Times Lightning's")
    for width, batch, devices in ((64, 32, 1), (1024, 512, 1), (1024, 512, 2)):
        rounds = [perceptron(folder, width, batch, devices) for _ in range(ROUNDS)]
        ours, plain = np.transpose(rounds) * 1000 * batch / len(points)
        name = f"{width} wide, {batch} rows, {devices} process{'es' * (devices > 1)}"
        row(name, spread(plain), spread(ours), ratios(ours, plain))


def scripts(folder: Path, data: Path) -> None:
    texts = data / "banking77/train.csv"
    source = (
        "+experiment=text_classification",
        f"data.path={texts}",
        "data.columns.label=category",
    )
    header("Command", "Seconds", "Peak, GB")
    for name, command in {
        "prepare.py, cold": ("prepare", *source, "run_dir=run"),
        "prepare.py, warm": ("prepare", *source, "run_dir=run"),
        "train.py, 20 steps": ("train", *source, "run_dir=run", "trainer.max_steps=20"),
        "evaluate.py": ("evaluate", "run_dir=run"),
        "export.py": ("export", "run_dir=run", "output=model"),
        "export.py format=onnx": ("export", "run_dir=run", "output=onnx", "format=onnx"),
        "compare.py": ("compare", "run_dir=run"),
    }.items():
        done = script(folder, *command)
        row(name, f"{done.seconds:.1f}", f"{done.gigabytes:.1f}")
    for argument in ("--help", "data.bath_size=8"):
        start = time.perf_counter()
        with suppress(RuntimeError):
            script(folder, "train", source[0], argument)
        row(f"train.py {argument}", f"{time.perf_counter() - start:.2f}", "")

    def pipeline(tuned: bool) -> float:
        job = {"peer": "pipeline", "model": "model", "input": str(texts), "tuned": tuned}
        return python(folder, HERE / "peers.py", json.dumps(job)).seconds

    def predict() -> float:
        return script(folder, "predict", "run_dir=run", f"input={texts}", "output=out.csv").seconds

    runners = {"predict.py": predict, "pipeline, batched": partial(pipeline, False)}
    runners["pipeline, sorted by length, tuned"] = partial(pipeline, True)
    times = np.transpose([[run() for run in runners.values()] for _ in range(ROUNDS)])
    header("10,003 texts, whole command", "Seconds", "Times Kindling's")
    for name, own in zip(runners, times, strict=True):
        row(name, spread(own, ".1f"), ratios(own, times[0]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        steps(Path(name))
        scripts(Path(name), Path(sys.argv[1]).absolute())
