# A convolutional timm model, which gets a light detection head, or any transformers detector.
_target_: kindling_project.models.detection.detector
name: timm/resnet18.a1_in1k
pretrained: true
any_size: true # lets the light head learn large objects too. A transformers detector has its own.
