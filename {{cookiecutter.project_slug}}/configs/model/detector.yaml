# A convolutional timm model, which gets a light detection head, or any transformers detector.
_target_: kindling_project.models.detection.detector
name: timm/resnet18.a1_in1k
pretrained: true
dense: true # the light head scores each box by its IoU. A transformers detector has its own head.
