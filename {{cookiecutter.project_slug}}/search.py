"""Searches for settings with Optuna. python search.py --help shows an example."""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("search")
