# @package _global_
# Class folders, or a table of image paths, on a pretrained timm or transformers model.
defaults:
  - override /model: image_backbone
  - override /scheduler: cosine

task:
  _target_: kindling_project.tasks.image_classification.ImageClassification
  new_lr_factor: 50 # for the new head
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.image_classification.ImagePreprocessor
  name: ${oc.select:model.name,null}
  size: null # null: the model's own
  decoded_cache_gb: 16 # a larger set is cached as JPEG
  # Augmentation, in training only
  crop_area: 0.4 # a random crop keeps at least this share of the image
  stretch: 1.33 # and its sides differ by at most this factor
  flip: 0.5 # the chance of a mirror image
  transforms: [] # such as [{_target_: torchvision.transforms.v2.RandAugment}]

data:
  path: ${project:samples/shapes}
  columns: # null: the role's own name
    image: null
    label: null

auto_epochs:
  steps: 125
  least: 4
  most: 10

optimizer:
  lr: auto # 2e-5 for the default model, 5e-4 for one with BatchNorm
  weight_decay: 0.05

trainer:
  gradient_clip_val: 1.0
