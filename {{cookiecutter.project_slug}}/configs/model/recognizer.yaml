# Any Whisper model, or a CTC model such as facebook/wav2vec2-base-960h.
_target_: kindling_project.models.speech.recognizer
name: openai/whisper-tiny
pretrained: true
