_target_: kindling_project.tasks.schedules.warmup_then_decay
decay: linear
warmup: 0.06 # a fraction of all steps, or a number of steps if it is 1 or more
