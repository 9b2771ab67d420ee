# Muon for the hidden linear layers, and AdamW for embeddings, norms, convolutions and the head.
_target_: kindling_project.engine.Muon
lr: 1.0e-3
weight_decay: 0.01
momentum: 0.95
