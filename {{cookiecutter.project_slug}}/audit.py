"""Lists the labels that a run, or a sweep of folds, disputes: python audit.py run_dir=DIR"""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("audit")
