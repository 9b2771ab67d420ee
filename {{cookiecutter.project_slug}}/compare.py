"""Ranks the runs under a folder, over their folds and seeds: python compare.py run_dir=DIR"""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("compare")
