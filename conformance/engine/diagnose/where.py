"""Says where the failures lie, for when no known fault explains them. Every statement holds for all of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Observation
from conformance.reference.compiled import Array

# Fewer failures than this can share a lane or a tile by chance.
_ENOUGH = 24
_GAP_IN_BINADES = 8


def first_wrong_row(check: Check, observation: Observation) -> str:
    sample, large = observation.sample, check.parts.large
    assert large
    period = sample[large.tiled[0]].shape
    within = min(miss.position(tuple(np.argwhere(miss.wrong)[0]))[0] for miss in observation.misses)
    return f"wrong only from {'row' if len(period) > 1 else 'element'} {(sample.repeats - 1) * period[0] + within:,} on"


def describe(check: Check, observations: Sequence[Observation]) -> str:
    failing = [each for each in observations if each.misses]
    misses = [miss for each in failing for miss in each.misses]
    layers = ", ".join(dict.fromkeys(miss.layer for miss in misses))
    facts = [f"in {len(failing)} of {len(observations)} inputs ({layers})", *_values(misses)]
    facts += check.parts.diagnoser.whereabouts([each.sample for each in failing])
    return f"The failures lie {', '.join([*facts, *places_of(misses)])}."


def places_of(misses: list[Comparison]) -> list[str]:
    if not all(miss.counted and miss.wrong.ndim and not (miss.part and miss.part.more_wrong) for miss in misses):
        return []
    return list(_tail(misses))[:1] or [*_lanes(misses), *_tiles(misses)]


def _values(misses: list[Comparison]) -> Iterator[str]:
    """By layer, since a wrong scale and a wrong element seldom have one cause."""
    inputs: dict[str, list[Array]] = {}
    for miss in misses:
        if miss.inputs is None or not miss.inputs.fmt:
            return
        inputs.setdefault(miss.layer, []).append(miss.inputs.values[miss.wrong])
    for layer, parts in inputs.items():
        values = np.concatenate(parts)
        finite = np.unique(np.abs(values[np.isfinite(values)]))
        kinds = [f"of magnitude {' or '.join(_ranges(finite))}"] if finite.size else []
        kinds += [name for name, found in (("Inf", np.isinf(values)), ("NaN", np.isnan(values))) if found.any()]
        sign = "negative " if np.signbit(values).all() and len(values) >= _ENOUGH else ""
        of_layer = f"for {layer} " if len(inputs) > 1 else ""
        yield f"{of_layer}at {sign}inputs {' or '.join(kinds)}"


def _ranges(magnitudes: Array) -> Iterator[str]:
    """Sorted magnitudes, parted at the two widest gaps. Faults at both ends would otherwise span everything."""
    gaps = np.diff(np.log2(magnitudes))
    cuts = sorted(i + 1 for i in np.argsort(gaps)[-2:] if gaps[i] > _GAP_IN_BINADES)
    for part in np.split(magnitudes, cuts):
        yield " to ".join(dict.fromkeys(f"{end:.6g}" for end in (part[0], part[-1])))


def _flat(miss: Comparison) -> Array:
    return np.asarray(np.ravel_multi_index(miss.in_whole(np.nonzero(miss.wrong)), miss.whole.shape))


def _along(miss: Comparison, axis: int) -> Array:
    return np.asarray(miss.in_whole(np.nonzero(miss.wrong))[axis])


def _needed(misses: list[Comparison]) -> int:
    """A cast's corpus is arranged by value, so a place means something only if several samples share it."""
    return 1 if misses[0].inputs is None else 3


def _tail(misses: list[Comparison]) -> Iterator[str]:
    views = {
        "(columns mod {}) columns": [
            (_along(miss, -1), miss.whole.shape[-1]) for miss in misses if miss.wrong.ndim > 1
        ],
        "(rows mod {}) rows": [(_along(miss, 0), miss.whole.shape[0]) for miss in misses if miss.wrong.ndim > 1],
        "(size mod {}) elements": [(_flat(miss), miss.whole.bits.size) for miss in misses],
    }
    for width in (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024):
        for name, spans in views.items():
            # In a short array everything is tail.
            telling = len(spans) == len(misses) and sum(size > 4 * width for _, size in spans) >= _needed(misses)
            if telling and all(places.min() >= size // width * width for places, size in spans):
                yield f"only in the last {name.format(width)}"


def _lanes(misses: list[Comparison]) -> Iterator[str]:
    for name, index in (("lanes", _flat), ("columns", lambda miss: _along(miss, -1))):
        places = np.concatenate([index(miss) for miss in misses])
        widths = [width for width in (2, 4, 8, 16, 32, 64) if places.max() >= 2 * width]
        if len(np.unique(places)) < 4 or len(places) < _ENOUGH or len(misses) < _needed(misses):
            continue
        for width in widths:
            if len(lanes := np.unique(places % width)) <= min(width // 2, 8):
                yield f"only in {name} {', '.join(map(str, lanes))} of every {width}"
                return


def _tiles(misses: list[Comparison]) -> Iterator[str]:
    if len(misses) < _needed(misses) or any(miss.wrong.ndim != 2 for miss in misses):
        return
    for axis, name in ((0, "row"), (1, "column")):
        places = np.concatenate([_along(miss, axis) for miss in misses])
        if len(places) >= _ENOUGH and places.min() >= 16:
            yield f"only from {name} {places.min():,} on"
