defaults:
  - evaluate
  - _self_

input: null # anything that data.path takes. It needs no labels. null predicts the run's test rows.
output: ??? # .csv, .jsonl or .parquet
bfloat16: false # true is quicker on hardware that supports it, but scores vary a little by batch
