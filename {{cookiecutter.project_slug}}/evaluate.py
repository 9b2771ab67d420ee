"""Scores a run on its test split or other data: python evaluate.py run_dir=DIR [data.path=PATH]"""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("evaluate")
