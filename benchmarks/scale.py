"""How time and memory grow with the data: python benchmarks/scale.py [PART ...]

The parts `text` and `images` time prepare.py on synthetic data with a cold and a warm cache, and
read a loader worker's private memory from /proc after 1,000 batches. The parts `bounds` and
`near_duplicates` run the scripts of those names, which work under a memory cap. Linux only.
"""

import itertools
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from common import HERE, header, python, row, script

WORDS = "card transfer refund pending cash app limit fee account why is my not the was how".split()  # noqa: SIM905
PREPARED, CAPPED = ("text", "images"), ("bounds", "near_duplicates")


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
    from kindling_project import engine

    datamodule = engine.build_datamodule(engine.compose(task, *overrides, "data.num_workers=1"))
    datamodule.setup("fit")
    loader = datamodule.train_dataloader()
    for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 1000):
        pass
    [worker] = multiprocessing.active_children()
    # The cache's mapped pages are clean and shared by all processes, so they do not count.
    dirty = re.findall(
        r"Private_Dirty: +(\d+)", Path(f"/proc/{worker.pid}/smaps_rollup").read_text()
    )
    loader.close()
    return int(dirty[0]) / 1024


def preparing(kinds: list[str]) -> None:
    header("Data", "Cold, s", "Warm, s", "Peak, GB", "Loader, rows/s", "Worker, private MB")
    for kind, write, least in (("text", write_text, 1_000_000), ("images", write_images, 10_000)):
        for rows in (least, 10 * least) if kind in kinds else ():
            with tempfile.TemporaryDirectory() as name:
                task, *options = write(folder := Path(name), rows)
                command = ("prepare", f"+experiment={task}", *options, "run_dir=run")
                cold, warm = script(folder, *command), script(folder, *command)
                report = json.loads((folder / "run/data_report.json").read_bytes())
                os.sync()  # pages that are not yet written would count as dirty
                worker = python(folder, HERE / "scale.py", "--worker", task, *options)
            times = f"{cold.seconds:.0f}", f"{warm.seconds:.0f}", f"{cold.gigabytes:.1f}"
            speed, private = report["loader_rows_per_second"], float(worker.output.split()[-1])
            row(f"{rows:,} {kind}", *times, f"{speed:,.0f}", f"{private:.0f}")


def main(*parts: str) -> None:
    known = PREPARED + CAPPED
    if unknown := set(parts) - set(known):
        sys.exit(f"There is no part {min(unknown)}. Choose from: {', '.join(known)}.")
    parts = parts or known
    if kinds := [part for part in parts if part in PREPARED]:
        preparing(kinds)
    # Each script gets a fresh process, as this one's memory would count in its commands' peaks.
    failed = [
        part
        for part in parts
        if part in CAPPED and subprocess.run([sys.executable, HERE / f"{part}.py"]).returncode
    ]
    if failed:
        sys.exit(f"Some rows failed in: {', '.join(failed)}.")


if __name__ == "__main__":
    print(worker_megabytes(*sys.argv[2:])) if "--worker" in sys.argv else main(*sys.argv[1:])
