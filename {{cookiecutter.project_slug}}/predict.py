"""Writes a prediction for each input row: python predict.py run_dir=DIR input=PATH output=FILE"""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("predict")
