# Takes any argument of Lightning's WandbLogger.
_target_: kindling_project.engine.training.loggers.wandb
project: kindling_project
offline: false
