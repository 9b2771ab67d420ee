"""export.py copies the script that is named after a task beside its model, as `usage`."""
