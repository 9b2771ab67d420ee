"""Compares a rank's memory under FSDP with one process's, and times the ranks' vote.

The model is a Llama with random weights, stored in bfloat16. It needs about 12 GB of memory.
Memory is the proportional set size, in which a page that processes share is divided among them.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import transformers
from common import ENVIRONMENT, PROJECT, header, row
from lightning import Callback

PHASES = ("loading", "the first step", "saving", "testing")


class Phases(Callback):
    """Notes the job's phase in a file."""

    def note(self, phase: str) -> None:
        Path("phase").write_text(phase)

    def on_train_start(self, *_: object) -> None:
        self.note("the first step")

    def on_validation_end(self, *_: object) -> None:
        self.note("saving")

    def on_train_batch_end(self, *_: object) -> None:
        self.note("saving")

    def on_test_start(self, *_: object) -> None:
        self.note("testing")


def write_model(folder: Path) -> int:
    from tests import tiny

    tiny.decoder(folder)
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 128}
    config = transformers.AutoConfig.from_pretrained(folder, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def peaks(folder: Path, *settings: str) -> dict[str, float]:
    """Runs train.py, and returns the largest process's peak in each phase, in GB."""
    usual = ["+experiment=causal_lm", "model.name=model", "trainer.accelerator=cpu", "logger=none"]
    usual += [
        "data.batch_size=4",
        "trainer.limit_val_batches=1",
        "data.subset=20",
        "task.max_new_tokens=1",
        "extend=true",
    ]
    usual += ["+trainer.callbacks=[{_target_: sharding.Phases}]", "scheduler=constant"]
    (folder / "phase").write_text("loading")
    command = [sys.executable, PROJECT / "train.py", *usual, *settings]
    job = psutil.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    found: dict[str, float] = defaultdict(float)
    while job.poll() is None:
        with suppress(psutil.Error, OSError):
            for process in [job, *job.children()]:
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                size = int(rollup.partition("Pss:")[2].split()[0]) / 2**20 if rollup else 0
                phase = (folder / "phase").read_text()
                found[phase] = max(found[phase], size)
        time.sleep(0.2)
    if job.returncode:
        raise RuntimeError(f"{command} failed.")
    return found


def memory() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        count = write_model(folder / "model")
        sides = []
        for layout in (["run_dir=one"], ["run_dir=four", "trainer=fsdp", "trainer.devices=4"]):
            sides.append([peaks(folder, *layout, f"trainer.max_steps={steps}") for steps in (1, 2)])
        header(f"{count / 1e6:.0f}M parameters", "One process, GB", "A rank of four, GB", "Share")
        for job, title in enumerate(("A new run", "A resumed run")):
            for phase in PHASES:
                one, rank = (side[job][phase] for side in sides)
                row(f"{title}, {phase}", f"{one:.2f}", f"{rank:.2f}", f"{rank / one:.0%}")


def _vote(rank: int, count: int, file: str) -> None:
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=count)
    votes = torch.zeros(6, dtype=torch.float64)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(300):
        dist.all_reduce(votes)
    if rank == 0:
        row(count, f"{(time.perf_counter() - start) / 0.3:.2f}")


def votes() -> None:
    header("Ranks", "One vote, ms")
    for count in (2, 4, 8, 16):
        with tempfile.TemporaryDirectory() as folder:
            arguments = count, os.path.join(folder, "store")
            torch.multiprocessing.start_processes(_vote, arguments, count, start_method="fork")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("votes", "memory"):
        {"votes": votes, "memory": memory}[part]()
