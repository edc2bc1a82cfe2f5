"""Times peers in turn within one run, so that a busy machine slows them alike."""

import statistics
import time
from collections.abc import Callable


def median_seconds(subjects: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in subjects}
    for _ in range(rounds):
        for name, subject in subjects.items():
            time.sleep(0.05)  # lets the last peer's threads stop spinning
            subject()  # and wakes this one's
            start = time.perf_counter()
            subject()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}
