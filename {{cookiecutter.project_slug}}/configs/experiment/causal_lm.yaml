# @package _global_
# Fine-tunes a language model on plain text, prompts and responses, or chats.
defaults:
  - override /model: causal_lm

task:
  _target_: kindling_project.tasks.causal_lm.CausalLM
  max_new_tokens: 256 # in predict.py
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.causal_lm.CausalPreprocessor
  name: ${model.name}
  max_length: 1024 # tokens

data:
  path: ${project:samples/replies.jsonl}
  columns: # null: the role's own name
    text: null
    prompt: null
    response: null
    messages: null
  batch_size: 8

auto_epochs:
  steps: 300
  least: 1
  most: 3

optimizer:
  lr: auto # by the model's size; 3e-4 for LoRA, and 1e-3 from scratch

trainer:
  gradient_clip_val: 1.0
