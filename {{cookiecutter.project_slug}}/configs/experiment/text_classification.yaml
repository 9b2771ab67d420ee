# @package _global_
# A text, or a pair of texts, to classes, several labels or a number.
defaults:
  - override /model: text_encoder

task:
  _target_: kindling_project.tasks.text_classification.TextClassification
  new_lr_factor: 10 # multiplies the learning rate of the new head
  label_smoothing: 0.1
  calibrated: true # fits the probabilities and thresholds on the validation split
  threshold: auto # for two classes or several labels: see docs/decisions.md
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.text_classification.TextPreprocessor
  name: ${model.name}
  max_length: 256 # longer rows are truncated to this many tokens

data:
  path: ${project:samples/tickets.csv}
  columns: # null looks for a column named after the role
    text: null
    text_pair: null
    label: null

optimizer:
  lr: auto # auto goes by the model's size. It is 2e-4 for the default, and 3e-5 for BERT-base.

trainer:
  gradient_clip_val: 1.0
