defaults:
  - common
  - _self_

run_dir: ???
data: {} # any key of train.yaml's data section. With data.path, all rows there are scored.
trainer:
  accelerator: auto
  devices: auto
  num_nodes: auto
  enable_progress_bar: auto
