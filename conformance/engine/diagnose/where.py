"""Says where the failures lie, for when no known fault explains them. Every statement holds for all of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Observation, Outputs
from conformance.engine.diagnose.index_names import places_in
from conformance.engine.guards import JUNK_BYTE, NAN_BYTE
from conformance.engine.samples import Sample
from conformance.reference.compiled import Array

# Fewer failures than this can share a sign by chance, and fewer inputs than that a place.
_ENOUGH, _ENOUGH_INPUTS = 24, 3
_GAP_IN_BINADES = 8


def first_wrong_row(check: Check, observation: Observation) -> str:
    sample, large = observation.sample, check.parts.large
    assert large
    period = sample[large.tiled[0]].shape
    within = min(miss.position(tuple(np.argwhere(miss.wrong)[0]))[0] for miss in observation.misses)
    return f"wrong only from {'row' if len(period) > 1 else 'element'} {(sample.repeats - 1) * period[0] + within:,} on"


def describe(observations: Sequence[Observation]) -> str:
    """Sentences on where the wrong values are, and on one of them."""
    failing = [each for each in observations if each.misses]
    misses = [miss for each in failing for miss in each.misses]
    miss, sentences = min(failing, key=lambda each: each.sample.size).misses[0], []
    if len(observations) > 1:
        sentences.append(f"They come from {len(failing):,} of the inputs.")
    if places := places_of(misses):
        sentences.append(f"They all lie in {places}.")
    sentences += _values(observations, misses)
    if len(observations) > 1 and miss.inputs is None and all(_holds_inf_or_nan(each.sample) for each in failing):
        sentences.append("Each of those has Inf or NaN among its operands.")
    if miss.note and not miss.counted:
        return " ".join([*sentences, f"In the smallest failing input, {miss.note}."])
    return " ".join([*sentences, f"For example, {miss.in_words(miss.plainest_miss(miss.wrong))}."])


def _holds_inf_or_nan(sample: Sample) -> bool:
    floats = [operand for operand in sample.operands.values() if operand.fmt]
    return any(not np.isfinite(slab.values).all() for operand in floats for slab in operand.slabs())


def places_of(misses: list[Comparison]) -> str:
    if not all(miss.counted and miss.wrong.ndim and not (miss.part and miss.part.more_wrong) for miss in misses):
        return ""
    # A cast's inputs are arranged by value, so a place means something only if several of them share it.
    if len({miss.layer for miss in misses}) > 1 or (misses[0].inputs is not None and len(misses) < _ENOUGH_INPUTS):
        return ""
    return places_in(*(miss.wrong_in_whole for miss in misses))


def _values(observations: Sequence[Observation], misses: list[Comparison]) -> Iterator[str]:
    """By layer, since a wrong scale and a wrong element seldom have one cause."""
    if any(miss.inputs is None or not miss.inputs.fmt for miss in misses):
        return
    for layer in dict.fromkeys(miss.layer for miss in misses):
        values = np.concatenate(
            [miss.inputs.values[miss.wrong] for miss in misses if miss.inputs and miss.layer == layer]
        )
        finite = np.unique(np.abs(values[np.isfinite(values)]))
        if finite.size and not _has_right_ones_outside(observations, layer, finite[0], finite[-1]):
            continue
        kinds = [f"of magnitude {' or '.join(_ranges(finite))}"] if finite.size else []
        kinds += [name for name, found in (("Inf", np.isinf(values)), ("NaN", np.isnan(values))) if found.any()]
        sign = "negative " if np.signbit(values).all() and len(values) >= _ENOUGH else ""
        yield f"The wrong {layer} all have {sign}inputs {' or '.join(kinds)}."


def _has_right_ones_outside(observations: Sequence[Observation], layer: str, low: float, high: float) -> bool:
    """A range says something only if inputs well outside it were tried."""
    judged = (each for one in observations for each in one.comparisons if each.layer == layer and each.inputs)
    sizes = (each.magnitudes for each in judged)
    return any(((size > 0) & np.isfinite(size) & ((size < low / 2) | (size > high * 2))).any() for size in sizes)


def never_written(names: Sequence[str], calls: Sequence[tuple[Outputs, Outputs]]) -> str:
    """A phrase on the outputs that hold what fresh memory held. Each pair of calls had the two fillings of it."""
    found = []
    for number, name in enumerate(names):
        masks = [_holds(finite[number], JUNK_BYTE) & _holds(nan[number], NAN_BYTE) for finite, nan in calls]
        if any(mask.any() for mask in masks):
            places = places_in(*masks) or places_in(max(masks, key=np.size))
            share = "any" if all(mask.all() for mask in masks) else "part"
            found.append(f"{share} of {name}" + (f" ({places})" if places else ""))
    return f"never writes {' or '.join(found)}, which still holds what the memory held before" if found else ""


def _holds(codes: Array, byte: int) -> Array:
    """A 4-bit code holds half of the byte."""
    word = np.full(codes.itemsize, byte, np.uint8).view(codes.dtype)[0]
    return np.asarray((codes == word) | ((codes == byte & 15) & (codes.max(initial=0) <= 15)))


def _ranges(magnitudes: Array) -> Iterator[str]:
    """Sorted magnitudes, parted at the two widest gaps. Faults at both ends would otherwise span everything."""
    gaps = np.diff(np.log2(magnitudes))
    cuts = sorted(i + 1 for i in np.argsort(gaps)[-2:] if gaps[i] > _GAP_IN_BINADES)
    for part in np.split(magnitudes, cuts):
        yield " to ".join(dict.fromkeys(f"{end:.6g}" for end in (part[0], part[-1])))
