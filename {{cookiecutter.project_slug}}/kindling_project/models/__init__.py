"""Plain `nn.Module`s. They know nothing of the data pipeline, Lightning or Hydra."""
