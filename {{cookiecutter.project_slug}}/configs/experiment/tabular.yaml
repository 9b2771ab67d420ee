# @package _global_
# A table of numbers, categories and dates to classes or a number.
defaults:
  - override /model: tabular_ensemble
  - override /scheduler: cosine

task:
  _target_: kindling_project.tasks.tabular.Tabular
  calibrated: true # fits the probabilities and thresholds on the validation split
  threshold: auto # for two classes or several labels: see docs/decisions.md
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.tabular.TablePreprocessor
  categorical: [] # columns of numbers that are really names, such as postcodes
  bins: 256 # the most bins for each numeric column
  rows_per_bin: 48 # a small table gets fewer bins, down to 8. 0 turns this off.
  min_count: 3 # categories with fewer training rows share one embedding

data:
  path: ${project:samples/subscribers.csv}
  columns: # null looks for a column named after the role
    label: null
    ignore: [] # columns that the model must not use
  batch_size: 256

auto_epochs:
  steps: 1500
  least: 5
  most: 100

early_stopping:
  patience: 16

checkpoint:
  monitor: loss # the loss is less noisy than accuracy

optimizer:
  lr: 1.0e-2
