# @package _global_
# A text, or a pair of texts, to classes, several labels or a number.
defaults:
  - override /model: text_encoder

task:
  _target_: kindling_project.tasks.text_classification.TextClassification
  new_lr_factor: 10 # for the new head
  label_smoothing: 0.1
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.text_classification.TextPreprocessor
  name: ${model.name}
  max_length: 256 # tokens

data:
  path: ${project:samples/tickets.csv}
  columns: # null: the role's own name
    text: null
    text_pair: null
    label: null

optimizer:
  lr: auto # by the model's size: 2e-4 for the default, 3e-5 for BERT-base

trainer:
  gradient_clip_val: 1.0
