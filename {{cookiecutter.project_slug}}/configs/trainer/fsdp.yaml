# Shards the weights, gradients and optimizer state over the devices.
defaults:
  - default

strategy: fsdp
