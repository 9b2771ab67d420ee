defaults:
  - common
  - _self_

run_dir: ???
checkpoint: null # a checkpoint's name, such as last or step-120. null uses the best.
threshold: null # such as 0.3, precision:0.9 or recall:0.8. null uses the run's own.
output: ??? # a new or empty folder
format: auto # native (for transformers or timm), onnx, or adapter (for peft). auto prefers native.
