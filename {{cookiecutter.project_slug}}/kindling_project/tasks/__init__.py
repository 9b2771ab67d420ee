"""One file per task: its Preprocessor and its Task."""
