# @package _global_
# Embeddings for search, from queries with passages, or from texts with labels.
defaults:
  - override /model: text_embedder

task:
  _target_: kindling_project.tasks.text_embedding.TextEmbedding
  scale: 20.0 # multiplies the cosine similarities in the loss
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.text_embedding.EmbeddingPreprocessor
  name: ${model.name}
  # null takes each of these from the model's sentence-transformers settings.
  max_length: null
  query_prompt: null
  passage_prompt: null

data:
  path: ${project:samples/help_pages.csv}
  columns: # null looks for a column named after the role
    query: null
    passage: null
    negative: null
    text: null
    label: null
  batch_size: 32 # the other rows of a batch are each query's negatives

auto_epochs:
  steps: 25
  least: 1
  most: 3

optimizer:
  lr: auto # auto chooses it from the model's size

trainer:
  gradient_clip_val: 1.0
