"""Lets one job at a time work on something in a store that has no locks.

The holder rewrites its object every few seconds. Another job watches that object, and takes over if
it stays the same for a while, so no two machines' clocks are compared. Each holder creates the
object with the next number. The store lets only one job do that, and the highest number holds.
"""

import itertools
import threading
import time
import uuid
from contextlib import suppress
from typing import Protocol

from ..errors import UserError

FOLDER = ".lease"
RENEWAL_SECONDS = 2.0
EXPIRY_SECONDS = 20.0
RELEASED = "released"


class Store(Protocol):
    """Named bytes. Each method raises a UserError if the store fails."""

    def names(self, folder: str) -> list[str]: ...
    def read(self, name: str) -> bytes | None: ...
    def write(self, name: str, content: bytes) -> None: ...
    def create(self, name: str, content: bytes) -> bool: ...
    def remove(self, name: str) -> None: ...


class Lease:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.holder = uuid.uuid4().hex
        #: The `holder` of the lease before this one.
        self.predecessor = ""
        self._ending = threading.Event()

    def acquire(self) -> bool:
        """Returns False if a running job has the lease. It waits for that of a dead one."""
        earlier = sorted(self.store.names(FOLDER))
        if earlier and not self._has_ended(earlier[-1]):
            return False
        number = int(earlier[-1].rpartition("/")[2]) + 1 if earlier else 0
        self._name = f"{FOLDER}/{number:09d}"
        self.store.create(self._name, self._content(0))
        # The content decides, since a request that is repeated may find its own object.
        if self.store.read(self._name) != self._content(0) or not self.is_held():
            return False
        for name in earlier:
            self.store.remove(name)
        self._renewing = threading.Thread(target=self._renew, daemon=True)
        self._renewing.start()
        return True

    def is_held(self) -> bool:
        if not (names := self.store.names(FOLDER)):
            raise UserError("The store does not list the lease that this job has written to it.")
        return max(names) == self._name

    def release(self) -> None:
        """If the store cannot be reached, the lease expires by itself."""
        self._ending.set()
        self._renewing.join(EXPIRY_SECONDS)

    def _content(self, state: object) -> bytes:
        return f"{self.holder} {state}".encode()

    def _has_ended(self, name: str) -> bool:
        first = content = self.store.read(name)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while content is not None and not content.endswith(RELEASED.encode()):
            if content != first:
                return False
            if time.monotonic() > deadline:
                break
            time.sleep(RENEWAL_SECONDS / 4)
            content = self.store.read(name)
        self.predecessor = (content or b"").decode(errors="replace").partition(" ")[0]
        return content is not None

    def _renew(self) -> None:
        for count in itertools.count(1):
            is_ending = self._ending.wait(RENEWAL_SECONDS)
            with suppress(UserError):
                self.store.write(self._name, self._content(RELEASED if is_ending else count))
            if is_ending:
                return
