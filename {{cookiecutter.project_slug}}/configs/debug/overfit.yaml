# @package _global_
# 100 steps on one batch, without augmentation, scored on that batch. The loss should fall far.
data:
  overfit: true
trainer:
  max_epochs: 4
