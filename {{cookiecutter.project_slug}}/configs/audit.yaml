defaults:
  - evaluate
  - _self_

output: null # null writes disputed_labels.csv in run_dir
