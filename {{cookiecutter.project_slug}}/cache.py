"""Lists the prepared data in the cache. With clear=true, removes it."""

import datetime

from filelock import Timeout

from kindling_project.engine.cache import Cache
from kindling_project.engine.commands import cli
from kindling_project.engine.runs.config import Config


def show(config: Config) -> None:
    cache, total = Cache(config["data"]["cache_dir"]), 0.0
    for entry in cache.entries():
        megabytes = sum(file.stat().st_size for file in entry.rglob("*") if file.is_file()) / 1e6
        made = datetime.datetime.fromtimestamp(entry.stat().st_mtime)
        print(f"{megabytes:12,.1f} MB  {made:%Y-%m-%d %H:%M}  {entry.name}")
        total += megabytes
        if config["clear"]:
            try:
                cache.remove(entry)
            except Timeout:
                print("  Kept: a job is building it.")
                total -= megabytes
    print(f"{total:12,.1f} MB  {'removed from' if config['clear'] else 'in'} {cache.folder}")


if __name__ == "__main__":
    cli.main(show, "cache", light=True)
