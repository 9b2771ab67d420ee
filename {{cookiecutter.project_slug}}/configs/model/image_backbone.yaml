# Any timm or transformers image model. Its own arguments can be added, such as drop_path_rate.
_target_: kindling_project.models.image.ImageClassifier
name: facebook/dinov2-small # timm/mobilenetv3_large_100.ra_in1k is five times quicker on a CPU
pretrained: true
