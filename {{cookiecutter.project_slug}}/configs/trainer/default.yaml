# You can add any other argument of Lightning's Trainer.
# The limit_* keys and val_check_interval count whole batches, not micro-batches.
_target_: lightning.Trainer
accelerator: auto
devices: auto # auto uses all visible GPUs, or the processes that torchrun or srun started
num_nodes: auto
strategy: auto # auto is DDP on several devices
precision: auto # auto is mixed precision where that is quicker.
sync_batchnorm: auto # auto turns it on for several GPUs
max_epochs: auto # see auto_epochs in train.yaml
min_epochs: null
max_steps: -1
accumulate_grad_batches: 1 # cuts a batch into micro-batches. auto finds how many memory needs.
gradient_clip_val: null
limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
val_check_interval: null
check_val_every_n_epoch: 1
num_sanity_val_steps: 0
log_every_n_steps: 20
enable_progress_bar: auto # auto shows it only in a terminal
enable_model_summary: true
