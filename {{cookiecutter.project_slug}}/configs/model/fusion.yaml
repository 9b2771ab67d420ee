_target_: kindling_project.models.fusion.FusionClassifier
name: sentence-transformers/all-MiniLM-L6-v2 # any transformers text encoder
image_name: timm/convnext_atto.d2_in1k # any timm or transformers image model
pretrained: true
width: 256
dropout: 0.1
