# Every key that train.py and prepare.py take, with its default. An experiment overrides some.
defaults:
  - common
  - _self_
  - trainer: default
  - model: null
  - loss: null # null: the loss that suits the target
  - optimizer: adamw
  - scheduler: linear
  - logger: tensorboard
  - experiment: null
  - debug: null

run_dir: null # null: a new folder under outputs/. The same command with the same run_dir resumes.
seed: 0 # never moves a row between splits
init_from: null # a run's folder whose best weights this run starts from
extend: false # lets a run in run_dir go on with more epochs or steps
stuck_minutes: auto # ends a job of several processes after this long without progress. auto: 30
export_splits: null # also writes the splits' rows, as parquet, csv or jsonl

datamodule:
  _target_: kindling_project.datamodule.DataModule # or a class that derives from it
task: null
preprocessor: null
model: null
loss: null
optimizer: null
scheduler: null
logger: null

# With trainer.max_epochs=auto: the epochs that make this many steps, within these bounds.
auto_epochs:
  steps: 1500
  least: 3
  most: 20

checkpoint:
  monitor: auto # the validation score that chooses best.ckpt. auto: the task's own
  mode: auto # min or max. auto: by the score's name, which must then be a usual one
  every_n_steps: null # last.ckpt is written this often, and after each epoch
  every_n_minutes: 5 # used if every_n_steps is null

early_stopping:
  patience: null # stops after this many validations without a better score

data:
  # Where the rows are
  path: null # a file, folder, glob, archive or Hub set; or a list of these, or of {path, map}
  validation_path: null
  test_path: null
  dataset: null # or code that makes them: a _target_ that returns a Dataset or a generator
  hub_config: null
  hub_revision: null
  files_in: null # where a table's file names start. null: its folder, or the subfolder that has them
  pair: { path: null, time: null, tolerance: 0.5 } # a second recording: see docs/pairing.md

  # How to read them
  columns: # an experiment adds its own roles. null: the role's own name
    id: null # names the rows in splits.csv and in predictions
    group: null # rows that share a value stay in one split. Used only if it is set.
    split: null # a column that says train, val or test. Used only if it is set.
    time: null # a date or a number, as for data.split.by=time
  column_names: null # for a file with no header
  sheet: null
  encoding: null # null: detected
  decimal: null # point or comma. null: detected
  day_first: null # for dates such as 01/02/2024. null: detected

  # Which to use
  map: null # module.function: gets a row, and returns changed cells or None to leave it out
  filter: null # such as "age >= 18 and language == en|de"
  subset: null # a random sample of this many rows
  max_dropped: 0.05 # a larger share of faulty rows stops the run

  # The label
  target: auto # classes, multi_label or regression
  label_separator: null # between a cell's labels. null: detected among | ; ,
  label_names: null # a list, or a file with a name on each line. Labels may be indices into it.
  merge_labels: true # "Scratch", "scratch" and "scratch." are one class
  corrections: null # a file of corrected labels, or a list of them: see docs/labels.md

  split: # makes the splits that the data lacks
    validation: 0.1
    test: 0.1
    seed: 0
    folds: null # k-fold: the fold is the test split, or the validation split if test is given
    fold: 0
    by: random # or time: the latest rows are held out
    duplicates_together: true

  # Batches
  batch_size: 32 # rows per optimizer step, over all devices and accumulation rounds
  sampler: shuffle # or balanced: every class is drawn equally often
  visit_all: false # lengthens a balanced epoch until it holds every row
  overfit: false # trains and scores on one batch's rows
  num_workers: auto
  pin_memory: auto
  num_proc: auto # processes for encoding
  cache_dir: .cache/data

  streaming: false
  stream_head: 10000 # rows that give a stream's statistics and held-out splits; also its shuffle
  replayable: true # false for a live feed: a resumed run then skips no rows
