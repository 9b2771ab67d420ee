"""A run whose folder is in object storage. The job works in a local copy, which rank 0 uploads."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from .. import ranks
from ..errors import UserError
from ..files import write_text
from ..remote.lease import Lease
from ..remote.mirror import Mirror
from ..remote.uploads import Uploads, in_upload_order, patiently
from .folder import RunFolder, needed_with


class RemoteRun(RunFolder):
    def __init__(self, mirror: Mirror, uploads: Uploads | None, shares_disk: bool) -> None:
        super().__init__(mirror.folder, address=mirror.bucket.address)
        self.mirror = mirror
        #: Only rank 0 has these.
        self.uploads = uploads
        #: Whether this rank sees the copy that rank 0 writes.
        self.shares_disk = shares_disk

    def back_up(self, wait: bool = False) -> None:
        if self.uploads:
            self.uploads.start()
        if self.uploads and wait:
            self.uploads.wait()

    def share(self, checkpoint: Path) -> None:
        if all(ranks.all_gather(self.shares_disk)):
            return
        wanted = partial(needed_with, checkpoint.name)

        def complete() -> None:
            self.back_up(wait=True)
            patiently(lambda: self.mirror.add_missing(lambda n: ".shards/" in n and wanted(n)))

        ranks.on_rank_zero(complete)
        if not self.shares_disk:
            patiently(lambda: self.mirror.fetch(wanted))

    def send_shards(self, files: list[Path], folder: Path) -> None:
        if self.shares_disk:
            return
        for file in files:
            name = (folder / file.name).relative_to(self.path).as_posix()
            patiently(partial(self.mirror.bucket.upload, file, name))
            file.unlink()


@contextmanager
def open_remote(address: str) -> Iterator[RemoteRun]:
    """Takes the run's lease, and gives each node a copy. At the end it waits for the uploads."""
    with ExitStack() as stack:
        mirror = Mirror(address, "training")
        uploads: list[Uploads] = []

        def begin() -> str:
            uploads.append(stack.enter_context(_holding(mirror)))
            write_text(mirror.folder / ".holder", mirror.holder)
            return mirror.holder

        holder = ranks.on_rank_zero(begin)
        marker = mirror.folder / ".holder"
        shares_disk = marker.exists() and marker.read_text() == holder
        if not shares_disk:
            mirror = Mirror(address, "node")
            mirror.fetch(partial(needed_with, "last.ckpt"))
        run = RemoteRun(mirror, uploads[0] if uploads else None, shares_disk)
        try:
            yield run
        except BaseException:
            with suppress(UserError):  # The first error says more.
                run.back_up(wait=True)
            raise
        run.back_up(wait=True)


@contextmanager
def _holding(mirror: Mirror) -> Iterator[Uploads]:
    lease = Lease(mirror.bucket)
    if not lease.acquire():
        raise UserError(
            f"Another job is running in {mirror.bucket.address}. Choose another run_dir."
        )
    uploads = Uploads(mirror, lease)
    try:
        for folder in mirror.leftovers():
            shutil.rmtree(folder, ignore_errors=True)
        # If no other job has had the run since this copy's, the copy may be ahead of the bucket.
        is_newest = bool(mirror.holder) and mirror.holder == lease.predecessor
        if not is_newest:
            mirror.fetch()
        mirror.holder = lease.holder
        mirror.save()
        if is_newest:
            for name in in_upload_order(list(filter(mirror.is_changed, mirror.local_names()))):
                mirror.upload(name)
            mirror.fetch()
        yield uploads
    finally:
        uploads.close()
        lease.release()
