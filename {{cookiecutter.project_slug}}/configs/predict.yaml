defaults:
  - evaluate
  - _self_

input: null # anything that data.path takes. It needs no labels. null predicts the run's test rows.
input_columns: [] # columns of the input to repeat in the output, or all
top_k: null # also lists this many of the likeliest classes. null is 5, above 20 classes.
seed: null # seeds sampling, as with task.temperature. null uses the run's seed.
output: ??? # .csv, .jsonl or .parquet
# auto predicts in the precision of training, if this machine has it. false uses float32, in which a
# row's score does not depend on the other rows of the input.
bfloat16: auto
