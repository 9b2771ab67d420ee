_target_: torch.nn.BCEWithLogitsLoss
pos_weight: null # a list with a weight for each label
