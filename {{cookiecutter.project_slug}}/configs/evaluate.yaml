defaults:
  - common
  - _self_

run_dir: ???
data: {} # train.yaml's keys for reading files. With data.path, all rows there are scored.
task: {} # the task's settings for answering, such as max_new_tokens
trainer:
  accelerator: auto
  devices: auto
  num_nodes: auto
  enable_progress_bar: auto
