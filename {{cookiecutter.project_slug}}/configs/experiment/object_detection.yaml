# @package _global_
# Boxes around objects, from Pascal VOC, YOLO or COCO annotations.
defaults:
  - override /model: detector
  - override /scheduler: cosine

task:
  _target_: kindling_project.tasks.object_detection.ObjectDetection
  min_score: 0.05 # boxes with a lower score are left out of predictions and metrics
  new_lr_factor: 50 # multiplies the learning rate of the new head, up to 2e-3
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.object_detection.BoxPreprocessor
  name: ${model.name}
  size: 416 # images are scaled to this long side. Objects should stay over about 12 pixels.
  decoded_cache_gb: 16 # a data set that would need more is cached as JPEG
  # Set upright if the boxes were drawn after EXIF rotation, or stored if they were drawn before it.
  frame: auto
  # What a table's boxes are: xywh, xyxy or cxcywh, with relative_ before it if they are fractions.
  box_format: auto # auto means xywh, unless the boxes plainly are not
  merge_labels: ${data.merge_labels}
  # Augmentation, in training only
  zoom: 0.3 # images grow or shrink by up to this fraction, and shift on the canvas
  flip: 0.5 # the probability of a horizontal flip

data:
  path: ${project:samples/boxes}
  columns: # null looks for a column named after the role
    image: null
    objects: null
  batch_size: 8

auto_epochs:
  steps: 400
  least: 12
  most: 50

optimizer:
  lr: auto # auto is 2e-4 for a timm backbone, and 4e-5 for a transformers detector
  weight_decay: 0.05

trainer:
  gradient_clip_val: 1.0
