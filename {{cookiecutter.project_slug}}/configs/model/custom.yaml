_target_: kindling_project.tasks.custom.Perceptron
width: 64
dropout: 0.0
