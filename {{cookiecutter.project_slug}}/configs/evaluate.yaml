defaults:
  - common
  - _self_

run_dir: ???
data: {} # Takes train.yaml's keys for reading files. With data.path, all its rows are scored.
task: {} # the task's inference settings, such as max_new_tokens
trainer:
  accelerator: auto
  devices: auto
  num_nodes: auto
  enable_progress_bar: auto
