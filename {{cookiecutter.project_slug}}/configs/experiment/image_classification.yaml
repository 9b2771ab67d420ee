# @package _global_
# Class folders, or a table of image paths, on a pretrained timm or transformers model.
defaults:
  - override /model: image_backbone
  - override /scheduler: cosine

task:
  _target_: kindling_project.tasks.image_classification.ImageClassification
  new_lr_factor: 50 # multiplies the learning rate of the new head
  calibrated: true # fits the probabilities and thresholds on the validation split
  threshold: auto # for two classes or several labels: see docs/decisions.md
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.image_classification.ImagePreprocessor
  name: ${oc.select:model.name,null}
  size: null # the input size in pixels. null uses the model's own.
  decoded_cache_gb: 16 # a data set that would need more is cached as JPEG
  # Augmentation, in training only
  crop_area: 0.4 # a random crop keeps at least this fraction of the image
  stretch: 1.33 # a random crop's sides differ by at most this factor
  flip: 0.5 # the probability of a horizontal flip
  transforms: [] # such as [{_target_: torchvision.transforms.v2.RandAugment}]
  mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns it off.
  cutmix: 0.0 # CutMix's alpha, such as 1.0. With both, each batch gets one of them.

data:
  path: ${project:samples/shapes}
  columns: # null looks for a column named after the role
    image: null
    label: null

auto_epochs:
  steps: 125
  least: 4
  most: 10

optimizer:
  lr: auto # auto is 2e-5 for the default model, and 5e-4 for one with BatchNorm
  weight_decay: 0.05

trainer:
  gradient_clip_val: 1.0
