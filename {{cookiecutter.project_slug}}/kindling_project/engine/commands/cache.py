"""Implements cache.py, which lists or clears the entries of the data cache."""

import datetime

from filelock import Timeout

from ..cache import Cache
from ..runs.raw_config import RawConfig


def cache(config: RawConfig) -> None:
    store = Cache(config["data"]["cache_dir"])
    total = 0.0
    for entry in store.entries():
        megabytes = sum(file.stat().st_size for file in entry.rglob("*") if file.is_file()) / 1e6
        made = datetime.datetime.fromtimestamp(entry.stat().st_mtime)
        print(f"{megabytes:12,.1f} MB  {made:%Y-%m-%d %H:%M}  {entry.name}")
        total += megabytes
        if config["clear"]:
            try:
                store.remove(entry)
            except Timeout:
                print("  It is kept, since a job is building it.")
                total -= megabytes
    print(f"{total:12,.1f} MB  {'removed from' if config['clear'] else 'in'} {store.folder}")
