# @package _global_
# Your own nn.Module, loss and torch Dataset. Made to be overwritten.
defaults:
  - override /model: custom

task:
  _target_: kindling_project.tasks.custom.Custom
  compile: false
  activation_checkpointing: false

data:
  path: ${project:samples/spirals.csv}
  dataset:
    _target_: kindling_project.tasks.custom.Points
    path: ${data.path}
    noise: 0.02

optimizer:
  lr: 1.0e-2

trainer:
  max_epochs: 30
