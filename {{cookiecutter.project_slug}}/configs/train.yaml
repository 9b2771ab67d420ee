# Every key that train.py and prepare.py take, with its default. An experiment overrides some.
defaults:
  - common
  - _self_
  - trainer: default
  - model: null
  - loss: null # null lets the task choose its loss
  - optimizer: adamw
  - scheduler: linear
  - logger: tensorboard
  - experiment: null
  - debug: null

# A folder, or an address such as s3://bucket/run.
run_dir: null # null makes a new folder under outputs/. Repeat a command with its run_dir to resume.
seed: 0 # seeds the training. The splits depend only on data.split.seed.
init_from: null # the folder of an earlier run, whose best weights this run starts from
extend: false # true lets the run in run_dir continue with more epochs or steps
stuck_minutes: auto # ends a multi-process job after this long without progress. auto means 30.
export_splits: null # parquet, csv or jsonl also writes each split's rows in that format

datamodule:
  _target_: kindling_project.datamodule.DataModule # or any other LightningDataModule
task: null
preprocessor: null
model: null
loss: null
optimizer: null
scheduler: null
logger: null

# With trainer.max_epochs=auto, a run trains for enough epochs to make `steps` optimizer steps,
# but for no fewer epochs than `least` and no more than `most`.
auto_epochs:
  steps: 1500
  least: 3
  most: 20

checkpoint:
  monitor: auto # the validation score that chooses best.ckpt. auto is the task's: mostly loss.
  mode: auto # min or max. auto knows the direction of the usual scores by their names.
  every_n_steps: null # last.ckpt is written this often, and after each epoch
  every_n_minutes: 5 # used if every_n_steps is null
  keep_best: 1 # above 1, this many of the best checkpoints are also kept as step-N.ckpt

early_stopping:
  patience: null # stops after this many validations without a better score

freeze:
  parameters: null # names or patterns such as [network.*.embeddings], or the word pretrained
  epochs: null # unfreezes them after this many epochs, such as 2 or 0.5. null never does.

averaging:
  decay: null # such as 0.99 validates, keeps and tests a moving average of the weights

gpu: # see docs/gpu.md
  varlen_attention: auto # FlashAttention on texts that lie end to end, with no padding or mask
  cuda_graphs: false # replays a small step's kernels. true also does so for a model of your own.

fsdp: # for trainer=fsdp: see docs/clusters.md
  across_nodes: false # false shards within each node, and makes the nodes replicas
  sharded_checkpoints: auto # each rank writes its shards. auto does from 250 million parameters.

data:
  # Where the rows are
  path: null # a file, folder, glob, archive, bucket or Hub data set, or a list of these
  validation_path: null
  test_path: null
  extra_validation: {} # further validation sets by name, such as {other_site: site_b.csv}
  dataset: null # makes the rows in code. Its _target_ returns a Dataset or a generator.
  # The source's own names for each split, or words of a split column. * matches any text.
  splits: { train: null, validation: null, test: null } # null goes by the usual names
  hub_config: null
  hub_revision: null
  # The folder that a table's file names are relative to. null uses the table's own folder, or the
  # subfolder that has those files.
  files_in: null
  pair: { path: null, time: null, tolerance: 0.5 } # a second recording: see docs/pairing.md

  # How to read them
  # Each role's column. null looks for a column named after the role. An experiment adds more roles.
  # A dotted name such as meta.label reaches into nested records.
  columns:
    id: null # names the rows in splits.csv and in predictions
    group: null # rows that share a value stay in one split. Used only if it is set.
    split: null # a column that says train, val or test. Used only if it is set.
    time: null # dates or numbers, for data.split.by=time. A list joins columns, as [date,hour].
  column_names: null # names the columns of a file with no header
  separator: null # a text table's separator, such as ; or tab. null detects it.
  name_pattern: null # makes columns of the parts of each file's name, as in {label}_{group}_*
  sheet: null # null uses the spreadsheet's sheet that has the wanted columns
  encoding: null # null detects the text encoding
  decimal: null # the decimal mark, point or comma. null detects it.
  day_first: null # whether 01/02/2024 is the 1st of February. null detects it.

  # Which rows to use
  map: null # a module.function that gets a row, and returns its changed cells or None to drop it
  filter: null # keeps the rows that match, such as "age >= 18 and language == en|de"
  subset: null # keeps a random sample of this many rows
  sanity_checks: true # stops if the data looks misread, as when one label is on every row
  max_dropped: 0.05 # the run stops if a larger fraction of the rows is faulty

  # The label
  target: auto # classes, multi_label or regression. auto infers it from the label column.
  label_separator: null # separates several labels in one cell. null detects | ; or a comma.
  label_names: null # a list, or a file with a name on each line. Labels may be indices into it.
  merge_labels: true # "Scratch", "scratch" and "scratch." are one class
  corrections: null # a file of corrected labels, or a list of them: see docs/labels.md

  split: # makes the splits that the data lacks
    validation: 0.1
    test: 0.1
    seed: 0
    folds: null # k-fold. The fold is the test split, or validation if the data has a test split.
    fold: 0
    by: random # or time, which holds out the latest rows
    duplicates_together: true # keeps rows with equal inputs in one split

  # Batches
  batch_size: 32 # rows per optimizer step, over all devices and micro-batches
  # Rows that one device scores at a time. auto batches texts by length, and limits the memory.
  eval_batch_size: auto
  sampler: shuffle # or balanced, which draws every class equally often
  visit_all: false # lengthens a balanced epoch until it holds every row
  overfit: false # trains and scores on one batch's rows
  num_workers: auto
  pin_memory: auto
  num_proc: auto # the number of processes that encode the rows
  cache_dir: .cache/data
  shared_cache: null # a folder, bucket or redis:// address. One node prepares, and the others fetch.

  streaming: false
  # A sample of this many rows gives a stream's statistics and held-out splits. It is also the size
  # of a shuffle buffer.
  stream_head: 10000
  stream_lanes: auto # files are read in this many lanes. 1 has rank 0 read them in order.
  replayable: true # set false for a live feed, so that a resumed run skips no rows
