# @package _global_
# The next steps of one or many series of numbers.
defaults:
  - override /model: forecaster
  - override /scheduler: cosine

task:
  _target_: kindling_project.tasks.forecasting.Forecasting
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.forecasting.SeriesPreprocessor
  horizon: 24 # the number of steps to forecast
  lookback: null # the number of past steps that the model sees. null covers two seasons.
  step: null # the time step, such as 15min or a number. null is the usual time between rows.
  known_future: [] # columns whose future values are known, such as promotions and holidays
  all_inputs: true # also uses the calendar, seasons, columns of words and each series' attributes

data:
  path: ${project:samples/demand.csv}
  columns:
    label: null # the one column to forecast. null forecasts all, unless one is named label.
    ignore: [] # columns that the model must not use
    series: null # the column that tells several series apart
  split:
    by: time
  batch_size: 64

auto_epochs:
  steps: 1500
  least: 3
  most: 100

optimizer:
  lr: 2.0e-3
