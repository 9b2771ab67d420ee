defaults:
  - common
  - _self_

clear: false
data:
  cache_dir: .cache/data
