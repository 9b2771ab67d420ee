# A convolutional timm model, which gets a light detection head, or any transformers detector.
_target_: kindling_project.models.detection.detector
name: timm/resnet18.a1_in1k
pretrained: true
any_size: true # learns large objects as well as small ones. Only a timm backbone can do without.
