_target_: torch.nn.CrossEntropyLoss
label_smoothing: 0.0
weight: null # a list with a weight for each class, in the order of the data report's labels
