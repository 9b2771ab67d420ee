_target_: torch.nn.BCEWithLogitsLoss
pos_weight: null # a number for each label
