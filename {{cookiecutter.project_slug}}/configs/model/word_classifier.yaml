# Any transformers encoder.
_target_: kindling_project.models.text.WordClassifier
name: FacebookAI/roberta-base
pretrained: true
