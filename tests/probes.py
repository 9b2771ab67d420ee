"""Tasks and datasets that record what reaches them, and misbehave when the environment says so.

AT="step:rank:action,..." acts at the start of an optimizer step; IN_VALIDATION likewise.
"""

import errno
import json
import os
import signal
import time
from pathlib import Path

import datasets
import lightning
import torch
from torch.utils.data import Dataset

from kindling_project.tasks.base import Task
from kindling_project.tasks.tabular import Tabular

OVERRIDES = (
    "task._target_=probes.Probe",
    "data.dataset._target_=probes.Numbers",
    "data.batch_size=8",
    "trainer.max_epochs=3",
    "trainer.log_every_n_steps=3",
)


class Numbers(Dataset):
    def __init__(self, path, noise, training=False, rows=61):
        self.points, self.noise = torch.randn(rows, 2), noise * training
        self.targets = (self.points[:, 0] + torch.randn(rows) > 0.5).long()

    def __len__(self):
        return len(self.points)

    def __getitem__(self, row):
        noise = self.noise * torch.randn(2)
        return self.points[row] + noise, self.targets[row], row, noise


def act(variable, trainer):
    for order in filter(None, os.environ.get(variable, "").split(",")):
        step, rank, action = order.split(":")
        if (int(step), int(rank)) != (trainer.global_step, trainer.global_rank):
            continue
        if action.startswith("group-"):
            os.killpg(0, signal.Signals[action.removeprefix("group-")])
        elif action.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[action])
        elif action == "die-once" and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        elif action == "parent":
            os.kill(os.getppid(), signal.SIGKILL)
        elif action == "raise":
            raise ZeroDivisionError("a bug")
        elif action == "wait":
            Path("waiting").touch()
            time.sleep(60)
        elif action in ("die-saving", "disk-full"):

            def save(checkpoint, file, action=action, original=torch.save, **options):
                if options:  # a tensor is being pickled
                    return original(checkpoint, file, **options)
                file.write(b"half a checkpoint")
                file.flush()
                if action == "disk-full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.killpg(0, signal.SIGKILL)

            torch.save = save


class Recording:
    def record(self, **values):
        values |= {"step": self.global_step, "rank": self.global_rank, "pid": os.getpid()}
        with open(f"{os.environ.get('LOG', 'seen')}.jsonl", "a") as file:
            file.write(json.dumps(values) + "\n")

    def on_train_batch_start(self, batch, index):
        self.shard = batch.shard
        act("AT", self.trainer)
        time.sleep(float(os.environ.get("SLOW", 0)))

    def on_validation_start(self):
        act("IN_VALIDATION", self.trainer)


class Probe(Recording, Task):
    def build_model(self, model):
        network = model()
        network.unused = torch.nn.Linear(1, 1)
        return network

    def step(self, batch):
        points, labels, rows, noise = batch
        margins = self.model(points)
        if self.training and not self.shard.is_filler:
            seen = dict(zip(map(str, rows.tolist()), noise[:, 0].tolist(), strict=True))
            self.record(
                rows=rows.tolist()[: len(set(self.shard.place))],
                noise=seen,
                draw=torch.rand(1).item(),
            )
        if self.training and int(os.environ.get("NAN_ROW", -1)) in rows:
            margins = margins * float("nan")
        loss = torch.nn.functional.binary_cross_entropy_with_logits(margins.float(), labels.float())
        return {"loss": loss, "margins": margins}

    def score(self, outputs):
        return {"median": outputs["margins"].median()}

    def predict(self, batch):
        return {"prediction": self.model(batch[0])}


class TableProbe(Recording, Tabular):
    def step(self, batch):
        if self.training and not self.shard.is_filler:
            self.record(rows=(batch["numbers"][:, 0] + self.stats["centres"][0]).round().tolist())
        return super().step(batch)


class Ordinary(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(width, 2))

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=len(batch[0]))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch), batch_size=len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def feed(**_):
    """Endless, and the same each time."""
    number = 0
    while True:
        yield {"x": number, "label": "ab"[number % 2]}
        number += 1


def sharded(**_):
    """Like a data set that is streamed from the Hub."""
    rows = [{"x": number, "label": "ab"[number % 2]} for number in range(900)]
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=9)


def seen(folder, name="seen"):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def batches(folder, name="seen"):
    """Each optimizer step's rows, over all ranks and rounds."""
    steps = {}
    for entry in seen(folder, name):
        steps.setdefault(entry["step"], []).extend(entry["rows"])
    return {step: sorted(rows) for step, rows in steps.items()}
