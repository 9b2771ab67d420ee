# @package _global_
# Boxes around objects, from Pascal VOC, YOLO or COCO annotations.
defaults:
  - override /model: detector
  - override /scheduler: cosine

task:
  _target_: kindling_project.tasks.object_detection.ObjectDetection
  min_score: 0.05 # less likely boxes are neither written nor scored
  new_lr_factor: 10 # for the new head
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.object_detection.BoxPreprocessor
  name: ${model.name}
  size: 416 # an image's long side. Objects should stay over about 12 pixels.
  decoded_cache_gb: 16 # a larger set is cached as JPEG
  frame: auto # whether boxes were drawn on the upright image or, ignoring EXIF, the stored one
  merge_labels: ${data.merge_labels}
  # Augmentation, in training only
  zoom: 0.3 # images grow or shrink by up to this share, and move on the canvas
  flip: 0.5 # the chance of a mirror image

data:
  path: ${project:samples/boxes}
  columns: # null: the role's own name
    image: null
    objects: null
  batch_size: 8

auto_epochs:
  steps: 400
  least: 12
  most: 50

optimizer:
  lr: auto # 2e-4 for a timm backbone, 2e-5 for a transformers detector
  weight_decay: 0.05

trainer:
  gradient_clip_val: 1.0
