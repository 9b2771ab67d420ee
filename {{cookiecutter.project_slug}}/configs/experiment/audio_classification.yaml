# @package _global_
# Recordings in class folders, or a table of their paths, on a transformers audio model.
defaults:
  - override /model: audio_encoder

task:
  _target_: kindling_project.tasks.audio_classification.AudioClassification
  new_lr_factor: 30 # multiplies the learning rate of the new head
  calibrated: true # fits the probabilities and thresholds on the validation split
  threshold: auto # for two classes or several labels: see docs/decisions.md
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.audio_classification.AudioPreprocessor
  name: ${model.name}
  seconds: 10 # the length of the longest window that the model is given
  windows: 4 # evaluation averages up to this many windows of each recording

data:
  path: ${project:samples/sounds}
  columns: # null looks for a column named after the role
    audio: null
    label: null
  batch_size: 16

auto_epochs:
  steps: 500
  least: 4
  most: 10

optimizer:
  lr: auto # auto chooses it from the model's size

trainer:
  gradient_clip_val: 1.0
