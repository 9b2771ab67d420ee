defaults:
  - evaluate
  - _self_

input: ??? # anything that data.path takes. It needs no labels.
output: ??? # .csv, .jsonl or .parquet
