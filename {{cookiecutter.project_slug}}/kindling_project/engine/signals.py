"""The signals that ask a run to save and stop: Ctrl-C, and what schedulers send."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = [
    signal.Signals[name]
    for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


class Stopped(Exception):
    """Raised once a stop signal has arrived and the checkpoint is saved."""

    def __init__(self, number: signal.Signals, step: int) -> None:
        super().__init__(f"Stopped by {number.name}, and saved at step {step:,}.")
        self.signal = number


@contextmanager
def blocked() -> Iterator[None]:
    """Blocks the stop signals. A worker that starts in the `with` block never receives them."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows has no signal masks.
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Installs `handler` for all stop signals, for the length of a `with` block."""
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)
