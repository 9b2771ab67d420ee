# @package _global_
# Runs one batch each of training, validation and testing.
trainer:
  max_steps: 1
  limit_val_batches: 1
  limit_test_batches: 1
