_target_: kindling_project.tasks.schedules.warmup_then_decay
decay: constant
warmup: 0.06 # a share of all steps, or from 1 up a number of steps
