defaults:
  - common
  - _self_

run_dir: ???
checkpoint: null # a checkpoint's name, such as last or step-120. null uses the best.
threshold: null # such as 0.3, precision:0.9 or recall:0.8. null uses the run's own.
data: {} # Takes train.yaml's keys for reading files. With data.path, all its rows are scored.
datamodule: {} # the arguments of a data module of your own, such as its path
task: {} # the task's inference settings, such as max_new_tokens
trainer:
  accelerator: auto
  devices: auto
  num_nodes: auto
  strategy: auto # fsdp spreads a model that is too large for one device over all of them
  enable_progress_bar: auto
