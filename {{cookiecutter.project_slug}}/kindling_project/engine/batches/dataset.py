"""The torch Dataset that a DataLoader reads. Each of its items is a whole batch."""

from torch.utils.data import Dataset

from ..preprocessing.encoding import Encoder
from ..preprocessing.rows import Examples, Rows
from .batch import Batch, Shard


class BatchDataset(Dataset):
    def __init__(self, examples: Examples, encoder: Encoder, training: bool) -> None:
        self.examples = examples
        self.encoder = encoder
        self.training = training

    def __getitem__(self, shard: Shard) -> Batch:
        rows = Rows(self.examples, shard.index, self.training, shard.seed, shard.place)
        return Batch(self.encoder.collate(rows), shard)
