# @package _global_
# Adapts an encoder to a domain's language by predicting masked tokens.
defaults:
  - override /model: mask_filler

task:
  _target_: kindling_project.tasks.masked_lm.MaskedLM
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.masked_lm.MaskingPreprocessor
  name: ${model.name}
  max_length: 256 # longer rows are truncated to this many tokens
  share: 0.15 # the fraction of each text's tokens that is masked

data:
  path: ${project:samples/tickets.csv}
  columns: # null looks for a column named after the role
    text: null
  batch_size: 32

auto_epochs:
  steps: 1000
  least: 2
  most: 5

optimizer:
  lr: auto # auto chooses it from the model's size

trainer:
  gradient_clip_val: 1.0
