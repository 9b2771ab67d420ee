# Any timm or transformers image encoder, which gets a light U-Net decoder.
_target_: kindling_project.models.segmentation.Segmenter
name: timm/resnet18.a1_in1k
pretrained: true
width: 64 # the decoder's channels
