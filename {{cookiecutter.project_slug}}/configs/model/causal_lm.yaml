# Any transformers causal language model. With pretrained: false it is trained from scratch, and
# you can add arguments of its config, such as num_hidden_layers.
_target_: kindling_project.models.generative.CausalLanguageModel
name: HuggingFaceTB/SmolLM2-135M-Instruct
pretrained: true
lora_rank: 0 # above 0, only LoRA adapters of this rank are trained: see docs/lora.md
lora_alpha: null # null is twice the rank
lora_dropout: 0.0
lora_targets: null # names such as [q_proj,v_proj]. null adapts every linear layer before the head.
base_bits: null # 4 holds the frozen weights in four bits
