# @package _global_
# Shows where the time of 50 steps goes. trainer.profiler=pytorch shows single operations.
trainer:
  max_steps: 50
  profiler: simple
