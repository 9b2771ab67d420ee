# @package _global_
# Recordings in class folders, or a table of their paths, on a transformers audio model.
defaults:
  - override /model: audio_encoder

task:
  _target_: kindling_project.tasks.audio_classification.AudioClassification
  new_lr_factor: 30 # for the new head
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.audio_classification.AudioPreprocessor
  name: ${model.name}
  seconds: 10 # the longest clip that the model is given
  windows: 4 # the most clips of one recording that evaluation averages

data:
  path: ${project:samples/sounds}
  columns: # null: the role's own name
    audio: null
    label: null
  batch_size: 16

auto_epochs:
  steps: 500
  least: 4
  most: 10

optimizer:
  lr: auto # by the model's size

trainer:
  gradient_clip_val: 1.0
