# @package _global_
# Recordings with transcripts, on Whisper or a CTC model.
defaults:
  - override /model: recognizer

task:
  _target_: kindling_project.tasks.speech_recognition.SpeechRecognition
  normalise: true # WER and CER ignore case and punctuation
  compile: false
  activation_checkpointing: false

preprocessor:
  _target_: kindling_project.tasks.speech_recognition.SpeechPreprocessor
  name: ${model.name}
  seconds: 30 # a longer recording is left out of training, and predicted in pieces
  language: null # a multilingual Whisper's language, such as de. null is English.

data:
  path: ${project:samples/commands}
  columns: # null looks for a column named after the role
    audio: null
    text: null
  batch_size: 8

auto_epochs:
  steps: 36
  least: 2
  most: 3

optimizer:
  lr: auto # auto chooses it from the model's size

trainer:
  gradient_clip_val: 1.0
