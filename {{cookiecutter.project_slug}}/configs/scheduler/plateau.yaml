# Multiplies the learning rate by factor when checkpoint.monitor has not improved for more than
# `patience` validations.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5
patience: 2
