_target_: torch.nn.HuberLoss
delta: 1.0 # in standard deviations of the target
