defaults:
  - evaluate
  - _self_

host: 127.0.0.1 # only this machine can connect. 0.0.0.0 lets others in, with no password.
port: 8000
max_rows: 1000 # a request with more rows is refused
max_megabytes: 32 # and so is a larger one
top_k: null # also lists this many of the likeliest classes. null is 5, above 20 classes.
bfloat16: auto # as for predict.py
trainer:
  devices: 1
