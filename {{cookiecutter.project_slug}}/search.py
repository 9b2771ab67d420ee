"""Searches for settings with Optuna. It takes trials=N, and train.py's keys with ranges:

python search.py +experiment=NAME trials=20 'optimizer.lr=tag(log,interval(1e-5,1e-3))' \\
    data.batch_size=16,32 'scheduler.warmup=interval(0,0.2)' run_dir=outputs/search
"""

import importlib.util
import sys

from kindling_project.engine.commands import cli

if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv) or len(sys.argv) == 1:
        print(__doc__)
        sys.exit()
    if not importlib.util.find_spec("optuna"):
        sys.exit("Error: a search needs Optuna: pip install -e '.[search]'")
    from kindling_project.engine.commands.search import search

    with cli.exit_at_mistakes():
        search(sys.argv[1:])
