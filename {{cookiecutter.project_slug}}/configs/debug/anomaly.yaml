# @package _global_
# Stops at the first operation that makes a NaN. This is slow.
trainer:
  detect_anomaly: true
