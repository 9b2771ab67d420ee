# @package _global_
# Tunes a language model on pairs of a chosen and a rejected answer, with DPO.
defaults:
  - override /model: causal_lm

task:
  _target_: kindling_project.tasks.preference.Preference
  beta: 0.1 # a larger one keeps the model closer to where it started
  max_new_tokens: 256 # the most tokens that predict.py generates for a row
  temperature: 0.0 # above 0, answers are sampled
  top_p: 1.0
  top_k: null
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.preference.PreferencePreprocessor
  name: ${model.name}
  max_length: 1024 # the most tokens of a prompt and one answer

data:
  path: ${project:samples/preferences.jsonl}
  columns: # null looks for a column named after the role
    prompt: null
    chosen: null
    rejected: null
  batch_size: 8

auto_epochs:
  steps: 100
  least: 1
  most: 3

optimizer:
  lr: auto # auto is a tenth of the rate that causal_lm would choose

trainer:
  gradient_clip_val: 1.0
