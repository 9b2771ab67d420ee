defaults:
  - evaluate
  - _self_

output: null # null: disputed_labels.csv in run_dir
