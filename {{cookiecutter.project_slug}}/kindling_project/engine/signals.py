"""The signals that ask a run to save and stop: Ctrl-C, and what schedulers send."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [
    signal.Signals[name]
    for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


class Stopped(Exception):
    def __init__(self, number: signal.Signals, step: int) -> None:
        super().__init__(f"Stopped by {number.name}, and saved at step {step:,}.")
        self.signal = number


@contextmanager
def handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)
