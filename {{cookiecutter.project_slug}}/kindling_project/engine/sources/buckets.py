"""Finds data in object storage. It is downloaded into the cache, or by a stream shard by shard."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from ..errors import UserError
from ..files import writing
from ..remote.bucket import Bucket, Listed
from ..remote.mirror import is_hidden
from ..remote.uploads import patiently
from . import archives, split_names
from .base import Part
from .files import Finder, name_splits, suffix


def bucket_parts(finder: Finder, address: str) -> list[Part]:
    """Returns the parts of an object, of a folder or of a glob pattern."""
    bucket, listing, is_file = _look_up(address)
    if finder.settings.streaming and not is_file and (shards := _shards(finder, listing)):
        splits = name_splits(shards, finder.settings.splits)
        finder.doubts += split_names.file_doubts(splits, finder.settings.splits, address)
        finder.note_unused(address, list(listing), splits)
        return [
            Part(
                f"{bucket.address}/{name}",
                partial(_read_shard, finder, bucket, name),
                [bucket.address, name, *listing[name]],
                split or "train",
                size=listing[name].size,
            )
            for name, split in splits.items()
        ]
    folder = _download(finder, bucket, listing)
    return finder.file(folder / next(iter(listing))) if is_file else finder.folder(folder)


def download_folder(finder: Finder, address: str) -> Path:
    bucket, listing, _is_file = _look_up(address)
    return _download(finder, bucket, listing)


def _look_up(address: str) -> tuple[Bucket, dict[str, Listed], bool]:
    """Returns a folder, the files in it that the address means, and whether it means just one."""
    bucket, name = Bucket.holding(address)
    if address.rstrip("/").count("/") > 2 and (listed := bucket.look_up(name)):
        return bucket, {name: listed}, True
    bucket = Bucket(address)
    listing = {} if "*" in address else bucket.listing()
    if not listing and (pattern := re.fullmatch(r"([^*?[]*)/([^/]*[*?[].*)", address)):
        bucket = Bucket(pattern[1])
        listing = bucket.listing(pattern[2])
    listing = {name: listed for name, listed in listing.items() if not is_hidden(name)}
    if not listing:
        raise UserError(f"{address} does not exist, or has no files. Check the address.")
    return bucket, listing, False


def _download(finder: Finder, bucket: Bucket, listing: dict[str, Listed]) -> Path:
    return finder.cache.entry(
        "downloaded", [bucket.address, listing], partial(bucket.download, listing)
    )


def _shards(finder: Finder, listing: dict[str, Listed]) -> list[str]:
    """Returns the files that can be read one at a time. There are none if rows name other files."""
    named = {end for ends in finder.request.file_roles.values() for end in ends}
    if any(suffix(name) in named for name in listing) or finder.request.predicting:
        return []
    packed = [name for name in listing if name.lower().endswith(archives.SUFFIXES)]
    tables = [name for name in listing if suffix(name) in finder.readers]
    # A few small files, such as a description, may lie beside the shards.
    sizes: Counter[str] = Counter()
    for name in packed + tables:
        sizes[suffix(name)] += listing[name].size
    return [name for name in packed + tables if suffix(name) == sizes.most_common(1)[0][0]]


def _read_shard(finder: Finder, bucket: Bucket, name: str) -> Iterator[pa.Table]:
    with writing(finder.cache.folder):
        finder.cache.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", "shard-", finder.cache.folder) as folder:
        patiently(partial(bucket.download, [name], Path(folder)))
        for part in finder.file(Path(folder, name)):
            yield from part.read()
