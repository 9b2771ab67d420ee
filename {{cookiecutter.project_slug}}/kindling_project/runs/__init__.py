"""All around a task: the command line, processes, the run folder and checkpoints."""
