"""The search for near-duplicates among similar hashes: python benchmarks/near_duplicates.py

Each search runs in a process of its own, on one core and under a memory cap. Linux only.
"""

import json
import sys
import time

import numpy as np
from capped import run_capped
from common import HERE, header, row

PLANTED = 1000
#: Each kind of hash has a chance for each of its 64 bits to be set.
KINDS = {
    "each bit set in 15% of them": [0.15] * 64,
    "20 bits the same in all": [0.0] * 20 + [0.5] * 44,
    "each bit set in 5% of them": [0.05] * 64,
}


def search(kind: str, count: int) -> dict[str, float]:
    """Adds copies of the first hashes, each as far from its original as a near-duplicate may be."""
    from kindling_project.engine.vision.similar import NEAR_BITS, near_clusters

    generator = np.random.default_rng(0)
    hashes = np.zeros(count, np.uint64)
    for bit, chance in enumerate(KINDS[kind]):
        hashes[generator.random(count) < chance] |= np.uint64(1 << bit)
    copies = hashes[:PLANTED].copy()
    for number in range(PLANTED):
        for bit in generator.choice(64, NEAR_BITS, replace=False).tolist():
            copies[number] ^= np.uint64(1 << bit)
    distinct, places = np.unique(np.concatenate([hashes, copies]), return_inverse=True)
    start, cpu_start = time.perf_counter(), time.process_time()
    clusters, complete = near_clusters(distinct)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    missed = int((clusters[places[:PLANTED]] != clusters[places[count:]]).sum())
    return {"missed": missed, "complete": complete, "seconds": seconds, "cpu": cpu_seconds}


def main() -> None:
    header("Hashes", "Pairs missed", "Search", "Seconds", "CPU seconds", "Peak, GB")
    failures = []
    for kind in KINDS:
        for count in (10_000, 100_000):
            name = f"{count:,}, {kind}"
            done = run_capped(HERE, HERE / "near_duplicates.py", kind, count)
            if done.excess or done.exit_code:
                reason = done.excess or f"exit code {done.exit_code}"
                row(name, "", f"failed: {reason}", "", "", f"{done.gigabytes:.2f}")
                failures.append(f"\n{name}: {reason}\n{done.output[-1500:]}")
                continue
            found = json.loads(done.output.splitlines()[-1])
            claim = "complete" if found["complete"] else "cut short"
            figures = f"{found['seconds']:.2f}", f"{found['cpu']:.2f}", f"{done.gigabytes:.2f}"
            row(name, found["missed"], claim, *figures)
            if found["missed"] and found["complete"]:
                failures.append(f"\n{name}: the search missed pairs, and did not say so")
    if failures:
        sys.exit("".join(failures))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(search(sys.argv[1], int(sys.argv[2]))))
    else:
        main()
