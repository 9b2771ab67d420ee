# @package _global_
# Stops at the operation that first makes a NaN. Slow.
trainer:
  detect_anomaly: true
