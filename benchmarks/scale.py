"""How preparing grows with the data: python benchmarks/scale.py [text|images]

Times prepare.py on synthetic data with a cold and a warm cache, and reads a loader worker's private
memory from /proc after 1,000 batches. Linux only.
"""

import itertools
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from common import PROJECT, compose

WORDS = "card transfer refund pending cash app limit fee account why is my not the was how".split()  # noqa: SIM905


def write_text(folder: Path, rows: int) -> list[str]:
    generator = np.random.default_rng(0)
    phrases = [" ".join(generator.choice(WORDS, generator.integers(3, 16))) for _ in range(9973)]
    with (folder / "rows.csv").open("w") as file:
        file.write("text,label\n")
        file.writelines(f"{phrases[n % 9973]} {n},class {n % 50}\n" for n in range(rows))
    return ["text_classification", f"data.path={folder}/rows.csv"]


def write_images(folder: Path, rows: int) -> list[str]:
    generator = np.random.default_rng(0)
    for number in range(rows):
        (path := folder / f"images/{number % 50}").mkdir(parents=True, exist_ok=True)
        noise = generator.integers(0, 255, (6, 8, 3), np.uint8)
        cv2.imwrite(str(path / f"{number}.jpg"), cv2.resize(noise, (128, 96)))
    return ["image_classification", f"data.path={folder}/images", "preprocessor.size=64"]


def worker_megabytes(task: str, *overrides: str) -> float:
    from kindling_project.runs import build

    data = build.datamodule(compose(task, *overrides))
    loader = data.loader("train", workers=1)
    for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 1000):
        pass
    [worker] = multiprocessing.active_children()
    # The cache's mapped pages are clean and shared by all processes, so they do not count.
    dirty = re.findall(
        r"Private_Dirty: +(\d+)", Path(f"/proc/{worker.pid}/smaps_rollup").read_text()
    )
    data.close()
    return int(dirty[0]) / 1024


def prepare(folder: Path, task: str, *overrides: str) -> tuple[float, float]:
    """The seconds, and the peak of resident memory in GB, mapped files included."""
    start = time.perf_counter()
    command = [sys.executable, str(PROJECT / "prepare.py"), f"experiment={task}", *overrides]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("prepare.py failed")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def main(*kinds: str) -> None:
    print(
        "| Data | Cold, s | Warm, s | Peak, GB | Loader, rows/s | Worker, private MB |\n"
        + "| --- " * 6
        + "|"
    )
    for kind, write, least in (("text", write_text, 1_000_000), ("images", write_images, 10_000)):
        for rows in (least, 10 * least) if kind in (kinds or [kind]) else ():
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                arguments = [*write(folder, rows), f"data.cache_dir={folder}/cache", "run_dir=run"]
                (cold, peak), (warm, _) = prepare(folder, *arguments), prepare(folder, *arguments)
                speed = json.loads((folder / "run/data_report.json").read_bytes())[
                    "loader_rows_per_second"
                ]
                os.sync()  # pages that are not yet written would count as dirty
                command = [sys.executable, __file__, "--worker", *arguments]
                private = float(subprocess.check_output(command).split()[-1])
            print(
                f"| {rows:,} {kind} | {cold:.0f} | {warm:.0f} | {peak:.1f} |",
                f"{speed:,.0f} | {private:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    print(worker_megabytes(*sys.argv[2:])) if "--worker" in sys.argv else main(*sys.argv[1:])
