"""Runs an ordinary LightningDataModule, whose loaders know nothing of the batch plan."""
