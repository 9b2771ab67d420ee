defaults:
  - evaluate
  - _self_

input: ??? # anything that data.path takes. It needs no labels.
output: ??? # .csv, .jsonl or .parquet
bfloat16: false # quicker where the hardware has it. A score then depends a little on its batch.
