defaults:
  - common
  - _self_

run_dir: ???
output: ??? # a new or empty folder
format: auto # native (for transformers or timm) or onnx. auto prefers native.
