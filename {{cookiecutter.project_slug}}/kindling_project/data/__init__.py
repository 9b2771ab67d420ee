"""From a path to batches: read, encode, split, fit, plan, fetch. Knows no task by name."""
