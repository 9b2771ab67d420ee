# Any transformers masked language model.
_target_: kindling_project.models.text.MaskFiller
name: FacebookAI/roberta-base
pretrained: true
