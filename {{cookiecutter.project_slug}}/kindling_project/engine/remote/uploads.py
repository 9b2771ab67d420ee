"""Uploads a run's folder from a thread, so that training waits for no server.

A run survives a kill between any two of its writes. The uploads keep that order of writes, so the
bucket always holds a folder that a killed job could have left.
"""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..files import writing
from ..terminal import warn
from .bucket import Bucket
from .lease import Lease
from .mirror import Mirror, local_state

#: A job that must wait for its uploads gives up when the server has failed for this long.
PATIENCE_SECONDS = 600.0
LONGEST_PAUSE_SECONDS = 10.0
#: These are uploaded after all other files, and in this order. Each relies on those before it.
COMMITS = ("checkpoints/best.ckpt", "checkpoints/last.ckpt", "run.json")


class _Snapshot(NamedTuple):
    """The changed files at one moment, since training replaces them while they are uploaded."""

    copies: tempfile.TemporaryDirectory[str]
    changed: list[str]
    present: set[str]


def in_upload_order(names: list[str]) -> list[str]:
    """A sharded checkpoint's tensors come before the .ckpt file that names them."""

    def rank(name: str) -> int:
        return 2 + COMMITS.index(name) if name in COMMITS else name.endswith(".ckpt")

    return sorted(names, key=rank)


def patiently(action: Callable[[], object]) -> None:
    """Repeats an action that uses the server until it succeeds, or the patience ends."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    pause = 0.5
    while True:
        try:
            action()
            return
        except UserError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


class Uploads:
    """If the server is slower than the saves, only the newest of the waiting snapshots is sent."""

    def __init__(self, mirror: Mirror, lease: Lease) -> None:
        self.mirror = mirror
        self.lease = lease
        self._changed = threading.Condition()
        self._waiting: _Snapshot | None = None
        self._is_busy = self._is_closed = self._is_replaced = False
        #: The latest error, and when the present run of errors began.
        self._failure: tuple[UserError, float] | None = None
        threading.Thread(target=self._work, daemon=True).start()

    def start(self) -> None:
        """Notes the folder as it is now, and returns at once."""
        self._check_lease()
        with writing(self.mirror.folder):
            snapshot = self._snapshot()
        with self._changed:
            if self._waiting:
                self._waiting.copies.cleanup()
            self._waiting = snapshot
            self._changed.notify_all()

    def wait(self) -> None:
        began = time.monotonic()
        with self._changed:
            while self._waiting or self._is_busy:
                failure = self._failure
                if failure and time.monotonic() - max(began, failure[1]) > PATIENCE_SECONDS:
                    self.close()
                if self._is_closed:
                    raise UserError(
                        f"The latest progress is only in {self.mirror.folder}. Repeat the command "
                        f"on this machine to upload it. {failure[0] if failure else ''}"
                    )
                self._changed.wait(0.5)
        self._check_lease()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _check_lease(self) -> None:
        if self._is_replaced:
            raise UserError(
                f"Another job has taken over {self.mirror.bucket.address}, since this one could "
                "not reach it for a while. This job has stopped uploading."
            )

    def _snapshot(self) -> _Snapshot:
        mirror = self.mirror
        present = mirror.local_names()
        snapshot = _Snapshot(mirror.scratch(), list(filter(mirror.is_changed, present)), {*present})
        for name in snapshot.changed:
            copy = Path(snapshot.copies.name, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            # A checkpoint is replaced, and never changed in place, so a link is as good as a copy.
            (os.link if name.startswith("checkpoints/") else shutil.copy2)(
                mirror.folder / name, copy
            )
        return snapshot

    def _work(self) -> None:
        snapshot, pause = None, 0.0
        while True:
            with self._changed:
                self._is_busy = snapshot is not None
                self._changed.notify_all()
                if snapshot:
                    self._changed.wait(pause)
                else:
                    self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if self._is_closed:
                    return
                if self._waiting and snapshot:
                    snapshot.copies.cleanup()
                snapshot, self._waiting = self._waiting or snapshot, None
                self._is_busy = True
            assert snapshot is not None
            try:
                self._send(snapshot)
            except UserError as error:
                if not self._failure:
                    warn(f"An upload failed, and will be repeated while training goes on. {error}")
                self._failure = error, self._failure[1] if self._failure else time.monotonic()
                pause = min(2 * pause + 0.5, LONGEST_PAUSE_SECONDS)
            else:
                snapshot.copies.cleanup()
                snapshot, pause = None, 0.0

    def _send(self, snapshot: _Snapshot) -> None:
        mirror = self.mirror
        gone = sorted(mirror.synced.keys() - snapshot.present)
        # Scores go before the weights that they describe are replaced. An old checkpoint stays
        # until the new one has arrived.
        steps = [partial(self._remove, name) for name in gone if "checkpoints/" not in name]
        if "run.json" in snapshot.changed and "run.json" not in mirror.synced:
            steps.append(
                partial(self._upload, snapshot, "run.json")
            )  # It marks the folder as a run.
        steps += [partial(self._upload, snapshot, n) for n in in_upload_order(snapshot.changed)]
        steps += [partial(self._remove, name) for name in gone if "checkpoints/" in name]
        for step in steps:
            self._is_replaced = self._is_replaced or not self.lease.is_held()
            if self._is_replaced:
                return
            step()
            self._failure = None

    def _upload(self, snapshot: _Snapshot, name: str) -> None:
        copy = Path(snapshot.copies.name, name)
        synced = self.mirror.synced.get(name)
        if not synced or synced["local"] != local_state(copy):
            self.mirror.upload(name, copy)

    def _remove(self, name: str) -> None:
        bucket: Bucket = self.mirror.bucket
        folder = name.rpartition("/")[0]
        # Other nodes have uploaded their shards into the same folder.
        for each in bucket.names(folder) if folder.endswith(".shards") else [name]:
            bucket.remove(each)
        del self.mirror.synced[name]
        self.mirror.save()
