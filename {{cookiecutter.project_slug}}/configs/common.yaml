# A run keeps its own folder and log, so Hydra writes neither.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
  help:
    template: |
      Usage: python SCRIPT.py KEY=VALUE ... [--multirun] [--cfg job]

      Groups, chosen with GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Keys (the files in configs/ explain them):

      $CONFIG
