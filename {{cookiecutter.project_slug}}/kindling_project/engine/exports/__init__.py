"""Saves a run's model in a form that loads without this project."""
