"""Counts the random faults that each public check catches, and the corrected twins that it flags.

Usage: python -m benchmarks.triggered_faults [any-kernel] [FIRST_SEED] [FAULTS] [TWINS]

With `any-kernel`, the faults are in norms, RoPE and attention, and it also counts the triggers that are named.
Half as many again then need two large sizes at once.
"""

import sys
import warnings
from collections import Counter
from multiprocessing import get_context
from unittest import mock

from conformance.engine.diagnose.explainer import Explainer
from tests.kernels import swept_faults
from tests.kernels.triggered_faults import judged


def outcome(seed: int, active: bool) -> tuple[str, str, bool]:
    """The check, the trigger, and whether the verdict is right. It skips the slow diagnosis."""
    warnings.simplefilter("ignore")
    with (
        mock.patch.object(Explainer, "_shrunk", lambda self, failing: failing),
        mock.patch.object(Explainer, "_diagnosis", lambda *_: ("Wrong.", {})),
    ):
        name, trigger, description, verdict = judged(seed, active)
    if verdict.passed == active:
        print(f"seed {seed}, {'missed' if active else 'flagged'}: {name}, {description}", flush=True)
    return name, trigger, verdict.passed != active


def main(first: int = 1_000_000, faults: int = 300, twins: int = 300) -> None:
    with get_context("spawn").Pool() as pool:
        results = pool.starmap(outcome, [(first + number, True) for number in range(faults)], 1)
        corrected = pool.starmap(outcome, [(first + number, False) for number in range(twins)], 1)
    print("| Faults | Caught |\n|---|---|")
    for column in (0, 1):
        totals = Counter(result[column] for result in results)
        caught = Counter(result[column] for result in results if result[2])
        for name in sorted(totals):
            print(f"| {name} | {caught[name]} of {totals[name]} |")
    print(f"| All | {sum(result[2] for result in results)} of {faults} |")
    print(f"{sum(not result[2] for result in corrected)} of {twins} corrected twins were flagged.")


def _seeds(first: int, count: int) -> list[tuple[int, bool]]:
    """Each with whether its fault needs two large sizes."""
    return [(first + number, number >= count) for number in range(count + count // 2)]


def any_kernel(first: int = 1_000_000, faults: int = 60, twins: int = 20) -> None:
    with get_context("spawn").Pool() as pool:
        results = pool.starmap(swept_faults.outcome, _seeds(first, faults), 1)
        corrected = pool.starmap(swept_faults.twin_passes, _seeds(first, twins), 1)
    print("| Trigger | Faults | Caught | Trigger named |\n|---|---|---|---|")
    for kind in [*sorted({result[0] for result in results}), "All"]:
        chosen = [result for result in results if kind in (result[0], "All")]
        print(f"| {kind} | {len(chosen)} | {sum(each[1] for each in chosen)} | {sum(each[2] for each in chosen)} |")
    print(f"{corrected.count(False)} of {len(corrected)} corrected twins were flagged.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["any-kernel"]:
        any_kernel(*map(int, sys.argv[2:]))
    else:
        main(*map(int, sys.argv[1:]))
