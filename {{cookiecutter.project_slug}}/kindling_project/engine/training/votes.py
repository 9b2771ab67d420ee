"""Spaces out the ranks' votes on stopping and saving, which get slower with each further rank."""

import time

from .. import ranks

#: Up to this many ranks vote before every step.
FEW_RANKS = 8
#: More ranks vote about this often, which delays the answer to a stop signal by as much.
SECONDS = 2.0
MOST_STEPS = 200


class Votes:
    def __init__(self) -> None:
        self.steps_to_skip = 0
        self.steps = 0
        self.counted_at = time.monotonic()

    def is_due(self) -> bool:
        """All ranks call this before each step, and get the same answer."""
        self.steps += 1
        return self.steps > self.steps_to_skip

    def count(self, *votes: bool) -> list[float]:
        """Sums each vote over the ranks. They also agree on how many steps take SECONDS."""
        *counts, total_seconds = ranks.all_sum(*votes, time.monotonic() - self.counted_at)
        if ranks.world_size() > FEW_RANKS:
            seconds = max(total_seconds / ranks.world_size(), 1e-6)
            self.steps_to_skip = min(MOST_STEPS, int(SECONDS * self.steps / seconds))
        self.steps, self.counted_at = 0, time.monotonic()
        return counts
