# @package _global_
# Uses no logger. The run still writes history.csv.
logger: null
