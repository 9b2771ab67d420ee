# Any transformers encoder. Arguments of its config can be added, such as hidden_dropout_prob.
_target_: kindling_project.models.text.TextClassifier
name: sentence-transformers/all-MiniLM-L6-v2
pretrained: true
