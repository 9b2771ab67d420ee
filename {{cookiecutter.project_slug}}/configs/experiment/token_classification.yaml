# @package _global_
# Tags each word, as in named-entity recognition.
defaults:
  - override /model: word_classifier

task:
  _target_: kindling_project.tasks.token_classification.TokenClassification
  new_lr_factor: 10 # multiplies the learning rate of the new head
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.token_classification.WordPreprocessor
  name: ${model.name}
  max_length: 256 # the number of tokens in a window
  tag_names: ${data.label_names}

data:
  path: ${project:samples/visits.conll}
  columns: # null looks for a column named after the role
    text: null
    label: null
  batch_size: 16

auto_epochs:
  steps: 1000
  least: 3
  most: 10

optimizer:
  lr: auto # auto chooses it from the model's size

trainer:
  gradient_clip_val: 1.0
