"""Lets a command write an output that is meant for object storage as it would write a local one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UserError
from ..files import local_path
from .bucket import Bucket, is_address
from .mirror import Mirror, local_state
from .uploads import patiently


@contextmanager
def output_file(output: str, writes: bool = True) -> Iterator[Path]:
    """Yields a local path. A file that the bucket has is put there, so that it can be checked.

    Of several ranks, only the one that `writes` uses the bucket.
    """
    if not is_address(output):
        yield local_path("output", output)
        return
    bucket, name = Bucket.holding(output)
    file = Mirror(output, "output").folder / name
    if not writes:
        yield file
        return
    file.unlink(missing_ok=True)
    if bucket.look_up(name):
        bucket.download([name], file.parent)
    before = local_state(file)
    yield file
    if local_state(file) != before:
        _upload(bucket, file.parent, [name])


@contextmanager
def output_folder(output: str) -> Iterator[Path]:
    """Yields a local path for a new folder."""
    if not is_address(output):
        yield local_path("output", output)
        return
    mirror = Mirror(output, "output")
    if mirror.bucket.listing():
        raise UserError(f"{output} exists, and is not an empty folder. Choose another output.")
    with mirror.scratch() as scratch:
        yield Path(scratch, "new")
        shutil.rmtree(mirror.folder)
        Path(scratch, "new").replace(mirror.folder)
    _upload(mirror.bucket, mirror.folder, mirror.local_names())


def _upload(bucket: Bucket, folder: Path, names: list[str]) -> None:
    try:
        for name in names:
            patiently(lambda: bucket.upload(folder / name, name))  # noqa: B023
    except UserError as error:
        raise UserError(f"The output is kept in {folder}. {error}") from error
    for name in names:
        (folder / name).unlink()
