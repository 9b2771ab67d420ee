# Any transformers causal language model. With pretrained: false it is trained from scratch, and
# you can add arguments of its config, such as num_hidden_layers.
_target_: kindling_project.models.generative.CausalLanguageModel
name: HuggingFaceTB/SmolLM2-135M-Instruct
pretrained: true
lora_rank: 0 # above 0, only LoRA adapters of this rank are trained
