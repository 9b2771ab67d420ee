"""Does all that comes before training, with no GPU: python prepare.py +experiment=NAME

It downloads the model, checks and splits the data, fills the cache and writes the data report.
"""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("prepare")
