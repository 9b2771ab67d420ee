defaults:
  - common
  - _self_

clear: false # true removes the prepared data
data:
  cache_dir: .cache/data
