# Any other argument of Lightning's Trainer can be added. Limits count whole batches.
_target_: lightning.Trainer
accelerator: auto
devices: auto # all visible GPUs, or what torchrun or srun started
num_nodes: auto
strategy: auto # DDP on several devices
precision: auto # mixed where the hardware has it and the model gains. Scores always use float32.
sync_batchnorm: auto # on several GPUs
max_epochs: auto # see auto_epochs in train.yaml
min_epochs: null
max_steps: -1
accumulate_grad_batches: 1 # cuts each batch into this many rounds, to save memory
gradient_clip_val: null
limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
val_check_interval: null
check_val_every_n_epoch: 1
num_sanity_val_steps: 0
log_every_n_steps: 20
enable_progress_bar: auto # in a terminal
enable_model_summary: true
