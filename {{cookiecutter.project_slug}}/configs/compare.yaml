defaults:
  - common
  - _self_

run_dir: ??? # a sweep, a search, or any folder with runs under it
