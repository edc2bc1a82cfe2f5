"""Finds known rounding faults that together explain what none explains alone. Real casts often have two."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from conformance.core.sizes import ceil_div
from conformance.engine.comparison import differ
from conformance.ops.shared.rounding_faults import Change
from conformance.reference.compiled import Array

Fault = tuple[str, Change]
# With more than this, a fit would say more about the length of the list than about the kernel.
_MOST_FAULTS = 3
_SCREENED = 256


def combined_faults(faults: Sequence[Fault], cast: Change, x: Array, got: Array) -> list[str]:
    """The phrases of faults that, applied in order ahead of `cast`, give exactly `got`. Empty if none are found.

    Each step adds the fault that leaves the fewest outputs unexplained.
    """

    def unexplained(chain: Sequence[Fault], part: Array | slice = slice(None)) -> Array:
        changed = reduce(lambda values, fault: fault[1](values), chain, x[part])
        return np.flatnonzero(differ(cast(changed), got[part]))

    chain: list[Fault] = []
    left = unexplained(chain)
    while left.size and len(chain) < _MOST_FAULTS:
        screen = left[:: ceil_div(left.size, _SCREENED)]
        longer = ([*chain[:i], fault, *chain[i:]] for fault in faults for i in range(len(chain), -1, -1))
        tried = [(each, unexplained(each)) for each in longer if unexplained(each, screen).size < screen.size]
        if not (better := [pair for pair in tried if pair[1].size < left.size]):
            return []
        chain, left = min(better, key=lambda pair: pair[1].size)
    if left.size:
        return []
    for fault in list(chain):
        if not unexplained(shorter := [each for each in chain if each is not fault]).size:
            chain = shorter
    return list(dict.fromkeys(phrase for phrase, _ in chain))
