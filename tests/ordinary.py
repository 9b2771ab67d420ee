"""Lightning code as people write it, with nothing of this project in it, and a few Tasks."""

import os
import random
import signal

import lightning
import numpy as np
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from kindling_project.tasks.base import Task
from kindling_project.tasks.custom import Custom


def blobs(rows, seed):
    points = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points[:, 0] + points[:, 1] > 0).long())


def splits(**_):
    return {"train": blobs(41, 0), "validation": blobs(13, 1), "test": blobs(11, 2)}


def two_validation_sets(**_):
    return splits() | {"validation_far": blobs(11, 2)}


class Noisy(TensorDataset):
    def __getitem__(self, row):
        point, label = super().__getitem__(row)
        return point + 0.1 * (torch.randn(4) + random.random() + np.random.random()), label  # noqa: NPY002


class OwnGenerator(TensorDataset):
    def __getitem__(self, row):
        point, label = super().__getitem__(row)
        return point + np.random.default_rng().random(), label


class Stream(IterableDataset):
    def __init__(self, rows, shards=False, shuffles=False):
        self.rows, self.shards, self.shuffles = rows, shards, shuffles

    def __iter__(self):
        order = torch.randperm(len(self.rows)) if self.shuffles else range(len(self.rows))
        if self.shards and torch.distributed.is_initialized():
            order = order[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
        return (self.rows[row] for row in order)


def mixing_collate(items):
    points, labels = torch.utils.data.default_collate(items)
    return points + torch.rand(()) * points.roll(1, 0), labels


class Data(lightning.LightningDataModule):
    """41 training rows in batches of 8, so that the last batch has one row."""

    def __init__(self, kind="ordered", path=None, test_seed=2):
        super().__init__()
        self.save_hyperparameters()
        self.kind, self.classes = kind, 2

    def setup(self, stage):
        self.train, self.validation = random_split(blobs(54, 0), [41, 13])

    def train_dataloader(self):
        rows, size = self.train, 8 // (self.trainer.world_size if self.trainer else 1)
        tensors = rows.dataset[rows.indices]
        loaders = {
            "noisy": lambda: DataLoader(Noisy(*tensors), size, shuffle=True),
            "own generator": lambda: DataLoader(OwnGenerator(*tensors), size),
            "weighted": lambda: DataLoader(
                rows, size, sampler=WeightedRandomSampler(range(41), 41)
            ),
            "distributed": lambda: DataLoader(rows, size, sampler=DistributedSampler(rows, 2, 1)),
            "mixing": lambda: DataLoader(rows, size, shuffle=True, collate_fn=mixing_collate),
            "stream": lambda: DataLoader(Stream(Noisy(*tensors), shuffles=True), size),
            "sharded stream": lambda: DataLoader(Stream(rows, shards=True), size),
            "two": lambda: [DataLoader(rows, size, shuffle=True), DataLoader(self.validation, 3)],
        }
        return loaders.get(self.kind, lambda: DataLoader(rows, size))()

    def val_dataloader(self):
        if "stream" in self.kind:
            return DataLoader(Stream(self.validation, shards="sharded" in self.kind), 4)
        loader = DataLoader(self.validation, 4)
        both = [loader, DataLoader(blobs(11, 2), 4)]
        kinds = {"two sets": both, "combined": CombinedLoader(both, "sequential")}
        return kinds.get(self.kind, loader)

    def test_dataloader(self):
        rows = 11 if self.hparams.path is None else int(self.hparams.path)
        return DataLoader(blobs(rows, self.hparams.test_seed), 4)


class Plain(lightning.LightningModule):
    def __init__(self, schedule=None, lr=0.1):
        super().__init__()
        self.backbone, self.head = nn.Linear(4, 3), nn.Linear(3, 2)
        self.schedule, self.lr = schedule, lr

    def forward(self, points):
        return self.head(self.backbone(points))

    def training_step(self, batch, batch_idx):
        pairs = batch if isinstance(batch[0], list) else [batch]
        loss = sum(functional.cross_entropy(self(points), labels) for points, labels in pairs)
        self.log("batch_loss", loss, logger=False)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", functional.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", functional.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).argmax(1)

    def configure_optimizers(self):
        trainable = [value for value in self.parameters() if value.requires_grad]
        optimizer = torch.optim.SGD(trainable, self.lr, momentum=0.5)
        if not self.schedule:
            return optimizer
        # In "max" mode, a falling loss halves the rate after every epoch but the first.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class Counting(Plain):
    """Counts the evaluated rows in each way that Lightning code does."""

    def __init__(self):
        super().__init__()
        self.seen, self.kept = torchmetrics.SumMetric(), []

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.seen(len(batch[1]))
        self.kept.append(batch[1])
        self.log("val/metric", self.seen)
        self.log("synced", float(len(batch[1])), reduce_fx="sum", sync_dist=True)

    def on_validation_epoch_end(self):
        labels, self.kept = torch.cat(self.kept), []
        self.log("listed/val", float(len(labels)))
        self.log("val_gathered", float(self.all_gather(labels).numel()))


class Adversarial(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.backbone, self.head)]


class Saving(Plain):
    def __init__(self, optimizer, net=None, login=None, width=3):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.counts = np.arange(3)

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.parameters())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["counts"] = Plain if os.environ.get("OBJECT") else self.counts

    def on_load_checkpoint(self, checkpoint):
        assert isinstance(checkpoint["counts"], np.ndarray)


class WithLoaders(Plain):
    def train_dataloader(self):
        self.has_loaded = True
        return DataLoader(blobs(41, 0), 8)

    def val_dataloader(self):
        return DataLoader(blobs(13, 1), 4)

    def on_train_start(self):
        assert self.has_loaded


class Tutorial(Plain):
    """Does what Lightning's tutorials do, in hooks that a run must call at the right time."""

    def setup(self, stage):
        self.head = nn.Linear(3, self.trainer.datamodule.classes)
        self.losses = []

    def on_train_epoch_start(self):
        assert len(self.trainer.train_dataloader.dataset) == 41
        self.head.eval()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.draw = torch.rand(())
            return [batch[0] + self.draw, batch[1]]
        return batch

    def training_step(self, batch, batch_idx):
        self.log("draw", self.draw)
        self.losses.append(super().training_step(batch, batch_idx) * (1 + self.head.training))
        return self.losses[-1][None]

    def on_train_epoch_end(self):
        assert torch.stack(self.losses).isfinite().all()
        self.losses.clear()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["threshold"] = self.global_step

    def on_load_checkpoint(self, checkpoint):
        self.threshold = checkpoint["threshold"]

    def test_step(self, batch, batch_idx):
        super().test_step(batch, batch_idx)
        self.log("test_threshold", float(self.threshold))


class Stop(lightning.Callback):
    """Sends SIGTERM once, after the batch that STOP counts to, or in the validation after it."""

    def on_train_batch_end(self, trainer, *_):
        self.stop(trainer, "")

    def on_validation_start(self, trainer, module):
        self.stop(trainer, " validating")

    def stop(self, trainer, when):
        if os.environ.get("STOP") == f"{trainer.fit_loop.total_batch_idx + 1}{when}":
            os.kill(os.getpid(), signal.SIGTERM)


class Images(lightning.Callback):
    def on_validation_epoch_end(self, trainer, module):
        trainer.logger.experiment.add_image("validated", torch.rand(3, 8, 8), trainer.global_step)

    def on_test_end(self, trainer, module):
        trainer.logger.experiment.add_image("tested", torch.rand(3, 8, 8))


def pairs(**_):
    """Gives 25 training rows, so that a batch of 8 leaves one row and some empty shards."""
    first = torch.randn(39, 4, generator=torch.Generator().manual_seed(0))
    rows = TensorDataset(first, first + torch.randn(39, 4, generator=torch.Generator()))
    return dict(zip(("train", "validation", "test"), random_split(rows, [25, 7, 7]), strict=True))


class Contrastive(Task):
    def build_model(self, model):
        self.scale = nn.Parameter(torch.ones(()))
        return nn.Linear(4, 4)

    def step(self, batch):
        first, second = (self.gather_batch(self.model(view)) for view in batch)
        logits = self.scale * first @ second.T
        losses = functional.cross_entropy(logits, torch.arange(len(logits)), reduction="none")
        size = self.model(batch[0]).square().mean()
        return {"loss": losses.mean() + size, "losses": self.own_rows(losses), "size": size}


class Gathering(Contrastive):
    def gather_batch(self, tensor):
        return self.all_gather(tensor, sync_grads=True).flatten(0, 1)


class Tokens(TensorDataset):
    """Each row has from 1 to 6 labels, and the rest are ignored."""

    def __init__(self, **_):
        points, labels = torch.randn(40, 6, 2), torch.randint(2, (40, 6))
        self.loss_terms = torch.arange(40) % 6 + 1
        labels[torch.arange(6) >= self.loss_terms[:, None]] = -100
        super().__init__(points, labels)


class Tagger(Task):
    def build_model(self, model):
        return nn.Linear(2, 2)

    def step(self, batch):
        return {"loss": functional.cross_entropy(self.model(batch[0]).transpose(1, 2), batch[1])}


class Classifier(Tagger):
    def build_model(self, model):
        return nn.Linear(4, 2)

    def step(self, batch):
        return {"loss": functional.cross_entropy(self.model(batch[0]), batch[1])}


class Thawing(Custom):
    def build_model(self, model):
        network = model()
        network.layers[0].requires_grad_(False)
        return network

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.model.requires_grad_(True)

    def step(self, batch):
        self.log("is_training", float(self.training))
        return super().step(batch) | {"ones": batch[1].float().mean()}


class Breaking(Custom):
    def step(self, batch):
        if self.global_rank == 0 and self.training and self.global_step == 1:
            breakpoint()
        return super().step(batch)
