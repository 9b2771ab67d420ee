# Any transformers audio classifier, or a model that can become one: wav2vec2, HuBERT, AST, Whisper.
_target_: kindling_project.models.audio.AudioClassifier
name: facebook/wav2vec2-base-960h
pretrained: true
