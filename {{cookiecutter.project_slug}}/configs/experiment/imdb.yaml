# @package _global_
# Film reviews from the Hugging Face Hub, with the test split that they come with.
defaults:
  - text_classification
  - _self_

data:
  path: stanfordnlp/imdb
