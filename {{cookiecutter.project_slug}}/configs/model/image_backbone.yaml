# Any timm or transformers image model. Its own arguments can be added, such as drop_path_rate.
_target_: kindling_project.models.image.ImageClassifier
name: timm/convnext_atto.d2_in1k
pretrained: true
