"""Finds out which rows the run of `init_from`, and the runs before it, have seen."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from ..errors import UserError
from ..ordinary.datamodule import LoaderData
from ..pipeline import PreparedData
from ..preparation.earlier import Ancestors, OwnSplits, read_listing, split_numbers
from ..preparation.identities import hash_texts
from ..preparation.lineage import BY_ID, Lineage, entries
from ..remote.bucket import is_address
from .config import Config
from .folder import RunFolder, open_run
from .saved import open_config, open_data, own_splits

FILE = "lineage.parquet"
UNKNOWN = "An earlier run's folder is gone, or does not list its rows."
OWN_LOADERS = "An earlier run had loaders of its own, whose rows are not known."
#: How many runs of format 1 are followed back. Without a limit, a cycle of init_from would not end.
MOST_ANCESTORS = 20


def earlier_splits(config: Config, run: RunFolder) -> OwnSplits | Ancestors | None:
    """Returns the splits that a job must respect: its run's own, or those of its ancestors."""
    if run.has_begun() and (splits := own_splits(run)):
        return splits
    if not config.init_from:
        return None
    if not weights_file(config.init_from).is_file():
        missing = (
            config.init_from if is_address(config.init_from) else weights_file(config.init_from)
        )
        raise UserError(f"init_from: {missing} does not exist.")
    parent = _folder_of(config.init_from)
    if parent.path.resolve() == run.path.resolve() or config.init_from.rstrip("/") == run.address:
        raise UserError("init_from names this run's own folder. Choose another run_dir.")
    fold = {f"data.split.{key}": getattr(config.data.split, key) for key in ("folds", "fold")}
    same_fold = parent.exists() and fold.items() <= parent.settings.items()
    return Ancestors(_lineage(parent, config.data.cache_dir), same_fold)


def record_lineage(config: Config, run: RunFolder, data: PreparedData | LoaderData) -> None:
    """Writes which rows this run and its ancestors have seen, unless that is written already."""
    if (run.path / FILE).exists():
        return
    before = Lineage()
    if isinstance(data, PreparedData) and isinstance(data.pipeline.earlier_splits, Ancestors):
        before = data.pipeline.earlier_splits.lineage
    elif config.init_from:  # A run of format 1 is being continued, or the loaders are the user's.
        before = _lineage(_folder_of(config.init_from), config.data.cache_dir)
    if isinstance(data, PreparedData):
        own = data.prepared.lineage(data.settings)
    else:
        own = Lineage(caveats=[OWN_LOADERS])
    before.followed_by(own).write(run.path / FILE)


def weights_file(init_from: str) -> Path:
    if is_address(init_from):
        return open_run(init_from).weights
    path = Path(init_from).expanduser()
    return RunFolder(path).best if path.is_dir() else path


def _folder_of(init_from: str) -> RunFolder:
    file = weights_file(init_from).absolute()
    # A checkpoint that was copied elsewhere has no folder, and so no known rows.
    return RunFolder(file.parents[1] if file.parent.name == "checkpoints" else file)


def _lineage(run: RunFolder, cache_dir: str, depth: int = 0) -> Lineage:
    with suppress(OSError, KeyError, pa.ArrowException):
        return Lineage.read(run.path / FILE)
    if not run.exists() or depth > MOST_ANCESTORS:
        return Lineage(caveats=[UNKNOWN])
    before = Lineage()
    if init_from := run.config["init_from"]:
        before = _lineage(_folder_of(init_from), cache_dir, depth + 1)
    return before.followed_by(_rebuild_lineage(run, cache_dir))


def _rebuild_lineage(run: RunFolder, cache_dir: str) -> Lineage:
    """Returns the lineage of a run of format 1, which stored no hashes of its rows.

    The hashes are computed from its data if that is unchanged, or else from the ids in splits.csv.
    """
    with suppress(UserError):
        config = open_config(run, {"data": {"cache_dir": cache_dir}, "trainer": {}})
        data = open_data(config, run).data
        return data.prepared.lineage(data.settings)
    try:
        listing = read_listing(run.path / "splits.csv", ["row", "split"])
    except (OSError, pa.ArrowException):
        return Lineage(caveats=[UNKNOWN])
    return Lineage(entries(BY_ID, split_numbers(listing), id=hash_texts(listing["row"])))
