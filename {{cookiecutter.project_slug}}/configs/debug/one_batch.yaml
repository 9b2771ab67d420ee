# @package _global_
# One batch of training, validation and test.
trainer:
  max_steps: 1
  limit_val_batches: 1
  limit_test_batches: 1
