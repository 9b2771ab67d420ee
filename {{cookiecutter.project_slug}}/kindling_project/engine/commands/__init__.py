"""Reads a command line, and starts the processes that call a script's function with the config."""
