# A sentence-transformers model, or any transformers encoder, which then gets mean pooling.
_target_: kindling_project.models.text.TextEmbedder
name: sentence-transformers/all-MiniLM-L6-v2
pretrained: true
lora_rank: 0 # above 0, only LoRA adapters of this rank are trained: see docs/lora.md
lora_alpha: null # null is twice the rank
lora_dropout: 0.0
lora_targets: null # names such as [q_proj,v_proj]. null adapts every linear layer before the head.
base_bits: null # 4 holds the frozen weights in four bits
