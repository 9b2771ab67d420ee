# @package _global_
# history.csv only.
logger: null
