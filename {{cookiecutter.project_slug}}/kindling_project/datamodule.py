"""Wires a Hugging Face dataset into Lightning. Every task uses this one data module.

What differs between tasks, such as tokenizing and augmentation, is in their Preprocessor.
"""

from datasets import DatasetDict
from lightning import LightningDataModule

from .engine import BaseTask, DataLoader, DataPipeline, PreparedData


class DataModule(LightningDataModule):
    """`pipeline` is built from the config's `data` and `preprocessor` sections."""

    data: PreparedData
    #: The encoded train, validation and test splits. They exist after `setup`.
    splits: DatasetDict

    def __init__(self, pipeline: DataPipeline) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.start = (0, 0)  # Training begins at this epoch, and at this step within it.

    def prepare_data(self) -> None:
        """Fills the cache. If several processes call this, one works and the others wait."""
        if hasattr(self, "data"):
            return
        rows = self.pipeline.read()  # Files, folders or a Hub data set become one Dataset.
        examples = self.pipeline.encode(rows)  # This is map(preprocessor.encode, batched=True).
        self.data = self.pipeline.split(examples)  # It also runs preprocessor.fit on train.

    def setup(self, stage: str) -> None:
        self.prepare_data()  # Lightning calls that in one process only, and all need the result.
        # You may `filter`, `select` or `shuffle` a split here. The loaders then use those rows.
        self.splits = self.data.dataset_dict()

    def train_dataloader(self) -> DataLoader:
        return self.dataloader("train")

    def val_dataloader(self) -> DataLoader | dict[str, DataLoader]:
        """Any further split whose name starts with `validation_` is scored too."""
        loaders = {name: self.dataloader(name) for name in self.splits if name.startswith("val")}
        return loaders if len(loaders) > 1 else loaders["validation"]

    def test_dataloader(self) -> DataLoader:
        return self.dataloader("test")

    def predict_dataloader(self) -> DataLoader:
        return self.dataloader("test")

    def dataloader(self, split: str) -> DataLoader:
        data, training = self.data.of(split), split == "train"
        # A Task gathers its outputs from all processes. An ordinary LightningModule does not, so
        # it gets plain batches, and each of its processes evaluates every row.
        for_task = self.trainer is None or isinstance(self.trainer.lightning_module, BaseTask)

        # This DistributedSampler draws each global batch from the seed and the epoch, and yields
        # this process's shard of it. Any number of devices therefore sees the same batches.
        sampler = data.sampler(split, self.splits[split], self.start, sharded=for_task)
        batches = data.batches(training)  # It calls preprocessor.collate on a shard's rows.
        num_workers = data.num_workers(batches, sampler)
        return DataLoader(
            batches,
            sampler=sampler,
            batch_size=None,  # Each item of `batches` is a whole batch already.
            num_workers=num_workers,
            persistent_workers=num_workers > 0,
            pin_memory=data.pin_memory,
            plain_batches=not for_task,
        )

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Lightning calls this on resuming. The sampler then skips the batches that are done."""
        self.start = (state_dict["epoch"], state_dict["step"])
