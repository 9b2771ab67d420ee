# @package _global_
# Handwritten digits on a small network. Downloads nothing, and takes seconds.
defaults:
  - override /model: small_convnet
  - override /scheduler: cosine

task:
  _target_: kindling_project.tasks.image_classification.ImageClassification
  calibrated: true # fits the probabilities and thresholds on the validation split
  threshold: auto # for two classes or several labels: see docs/decisions.md
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.image_classification.ImagePreprocessor
  size: 8

data:
  dataset:
    _target_: kindling_project.tasks.digits.digits

optimizer:
  lr: 3.0e-3

trainer:
  max_epochs: 15
