_target_: kindling_project.models.image.SmallConvNet
width: 32
dropout: 0.2
