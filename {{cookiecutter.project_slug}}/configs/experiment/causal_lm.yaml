# @package _global_
# Fine-tunes a language model on plain text, prompts and responses, or chats.
defaults:
  - override /model: causal_lm

task:
  _target_: kindling_project.tasks.causal_lm.CausalLM
  max_new_tokens: 256 # the most tokens that predict.py generates for a row
  temperature: 0.0 # above 0, answers are sampled
  top_p: 1.0
  top_k: null
  answer_pattern: null # a regular expression. The test then generates answers, and compares them.
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.causal_lm.CausalPreprocessor
  name: ${model.name}
  max_length: 1024 # the most tokens of a row
  keep_whole: true # cuts a long chat after an answer, and continues a long text in further rows

data:
  path: ${project:samples/replies.jsonl}
  columns: # null looks for a column named after the role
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
  lr: auto # auto chooses it from the model's size. It is 3e-4 for LoRA, and 1e-3 from scratch.

trainer:
  gradient_clip_val: 1.0
