_target_: kindling_project.engine.training.loggers.tensorboard
