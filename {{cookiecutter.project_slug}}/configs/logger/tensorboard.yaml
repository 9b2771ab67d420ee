_target_: kindling_project.runs.loggers.tensorboard
