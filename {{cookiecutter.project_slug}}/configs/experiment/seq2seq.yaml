# @package _global_
# A text to another text, as in translation or summaries.
defaults:
  - override /model: translator

task:
  _target_: kindling_project.tasks.seq2seq.Seq2Seq
  max_new_tokens: 128
  beams: 1
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.seq2seq.PairPreprocessor
  name: ${model.name}
  max_length: 512 # the prompt and the response are each truncated to this many tokens
  prefix: "" # goes before each prompt

data:
  path: ${project:samples/replies.jsonl}
  columns: # null looks for a column named after the role
    prompt: null
    response: null
  batch_size: 16

auto_epochs:
  steps: 1000
  least: 3
  most: 10

optimizer:
  lr: 3.0e-4 # suits T5. For BART, try 3e-5.

trainer:
  gradient_clip_val: 1.0
