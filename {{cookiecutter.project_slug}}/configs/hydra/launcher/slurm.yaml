# python train.py --multirun hydra/launcher=slurm +experiment=... optimizer.lr=1e-4,3e-4
# Submits a job for each trial. Needs: pip install -e '.[slurm]'
defaults:
  - submitit_slurm

nodes: 1
tasks_per_node: 1 # one for each GPU
gpus_per_node: ${.tasks_per_node}
cpus_per_task: 8
timeout_min: 240
signal_delay_s: 120 # this many seconds before the time limit, the job saves and is requeued
max_num_timeout: 100
