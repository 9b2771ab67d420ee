_target_: kindling_project.training.loggers.tensorboard
