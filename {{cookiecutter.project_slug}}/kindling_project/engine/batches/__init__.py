"""From prepared rows to the batches of each process."""
