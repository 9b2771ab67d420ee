"""From a command line to processes that each call a script's function with its config."""
