# @package _global_
# Trains for 100 steps on one batch, without augmentation, and scores that same batch.
# The loss should fall far.
data:
  overfit: true
trainer:
  max_epochs: 4
