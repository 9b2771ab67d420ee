# Any transformers encoder-decoder model.
_target_: kindling_project.models.generative.Translator
name: google/flan-t5-small
pretrained: true
lora_rank: 0 # above 0, only LoRA adapters of this rank are trained
