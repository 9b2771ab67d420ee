# @package _global_
# An image with a text, such as a question or a caption, to classes or a number.
defaults:
  - override /model: fusion

task:
  _target_: kindling_project.tasks.image_text.ImageText
  new_lr_factor: 10 # multiplies the learning rate of the new layers
  calibrated: true # fits the probabilities and thresholds on the validation split
  threshold: auto # for two classes or several labels: see docs/decisions.md
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.image_text.ImageTextPreprocessor
  name: ${model.name}
  image_name: ${model.image_name}
  max_length: 128 # longer rows are truncated to this many tokens
  size: null # the input size in pixels. null uses the image model's own.
  decoded_cache_gb: 16 # a data set that would need more is cached as JPEG
  # Augmentation, in training only. It is mild, since a text may refer to sides and edges.
  crop_area: 0.8
  stretch: 1.1
  flip: 0.0
  transforms: []

data:
  path: ${project:samples/questions.csv}
  columns: # null looks for a column named after the role
    image: null
    text: null
    label: null

auto_epochs:
  steps: 300
  least: 4
  most: 20

optimizer:
  lr: auto # auto is the lower of the two encoders' learning rates

trainer:
  gradient_clip_val: 1.0
