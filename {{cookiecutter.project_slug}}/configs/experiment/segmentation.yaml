# @package _global_
# A class for each pixel, from images with masks or COCO polygons.
defaults:
  - override /model: segmenter
  - override /scheduler: cosine

task:
  _target_: kindling_project.tasks.segmentation.Segmentation
  new_lr_factor: 10 # multiplies the learning rate of the decoder
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.segmentation.MaskPreprocessor
  name: ${model.name}
  short_side: 512 # larger images are shrunk to this. Raise it if fine detail matters.
  tile: 384 # the model sees squares of this side, or smaller ones if the images are smaller
  ignore: auto # the masks' value to leave out. auto is 255 if the others are class indices.
  label_names: ${data.label_names}
  decoded_cache_gb: 16 # a data set that would need more is cached as JPEG
  # Augmentation, in training only
  zoom: 0.25 # images grow or shrink by up to this fraction
  flip: 0.5 # the probability of a horizontal flip
  rotation: 10 # in degrees, each way

data:
  path: ${project:samples/regions}
  columns: # null looks for a column named after the role
    image: null
    mask: null
  batch_size: 8

auto_epochs:
  steps: 150
  least: 8
  most: 40

optimizer:
  lr: auto # auto is 3e-4 for an encoder with BatchNorm, and 3e-5 for any other

trainer:
  gradient_clip_val: 1.0
