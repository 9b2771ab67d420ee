"""Writes a model that loads without this project: python export.py run_dir=DIR output=DIR"""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("export")
