"""Each task has one file, with its Preprocessor and its Task."""
