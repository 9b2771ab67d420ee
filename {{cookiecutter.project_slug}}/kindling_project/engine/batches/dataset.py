"""The torch Dataset that a DataLoader reads. Each of its items is a whole batch."""

import numpy as np
from torch.utils.data import Dataset

from ..preprocessing.encoding import Encoder
from ..preprocessing.mapping import MapPreprocessor, count_loss_terms, take_rows
from ..preprocessing.rows import Examples, Rows
from .batch import Batch, Shard


class BatchDataset(Dataset):
    def __init__(
        self,
        examples: Examples,
        encoder: Encoder,
        training: bool,
        training_rows: np.ndarray | None = None,
    ) -> None:
        self.examples = examples
        self.encoder = encoder
        self.training = training
        self.training_rows = training_rows

    def __getitem__(self, shard: Shard) -> Batch:
        if isinstance(self.encoder.preprocessor, MapPreprocessor):
            return self._through_global_batch(shard)
        rows = Rows(
            self.examples, shard.index, self.training, shard.seed, shard.place, batch=shard.batch
        )
        rows.training_rows = self.training_rows
        return Batch(self.encoder.collate(rows), shard)

    def _through_global_batch(self, shard: Shard) -> Batch:
        """Collates the whole global batch, and then takes the shard's rows.

        A transformers collator draws its random masks for a batch as a whole, and only its output
        shows how many tokens carry loss. This way, neither depends on the number of devices.
        """
        batch = self.encoder.collate(Rows(self.examples, shard.batch, self.training, shard.seed))
        terms = count_loss_terms(batch)
        if terms is not None and len(terms) == len(shard.batch):
            shard.weigh(terms)
        if shard.parts > 1:
            batch = take_rows(batch, shard.place, len(shard.batch))
        return Batch(batch, shard)
