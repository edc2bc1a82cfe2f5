"""Floors, caps and the scale of a zero block: how they are measured, and what they do to a block's maximum."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from conformance.core.formats import Format
from conformance.ops.quantize.result import Quantized
from conformance.reference.compiled import Array

# Twice the worst that two approximate reciprocals and four float32 roundings can do.
BAND = 2.0**-20
# float32 reciprocals overflow not far beyond these, so no library promises anything there.
SMALLEST_MAXIMUM, LARGEST_MAXIMUM = 2.0**-100, 2.0**100
# Weights and gradients have block maxima of this size, so a higher floor costs them precision. vLLM's is 2^-9.
HIGHEST_FLOOR = 2.0**-7
# Activations have outliers of this size, so a lower cap clips them.
LOWEST_CAP = 64.0
FLOORS = ("amax_floor", "scale_floor")
NAMES = (*FLOORS, "amax_cap", "zero_scale")
# Significands on which every rule for a power of two differs from every other, whatever the element.
_TELLING = (1.0, 1.125, 1.375, 1.625, 1.75, 1.8125, 1.90625, 1.96875)


def ladder(source: Format, lowest: float = 0, highest: float = np.inf) -> Array:
    """Block maxima from which every policy can be read: zero, both ends of the range, and ordinary ones."""
    low, high = max(source.min_positive * 16, lowest), min(source.max, highest)
    ends = np.ldexp(1.375, np.linspace(np.log2(low), np.log2(high) - 1, 12).astype(int))
    return np.concatenate([[0], ends, [ends[0] * 4, ends[-1] / 4], _TELLING, np.multiply(_TELLING, 8)])


def effective(call: Quantized, amax: Array, per_scale: float) -> Array:
    """The maximum between its floor and its cap. A scale of 1 stands for a maximum of `per_scale`."""
    floor = max(call.number("amax_floor") or 0, (call.number("scale_floor") or 0) * per_scale)
    return np.asarray(np.clip(amax, floor, call.number("amax_cap") or np.inf))


def spelled(number: float) -> str:
    return repr(float(number)).removesuffix(".0")


def shortest(value: float) -> str:
    """The decimal with the fewest digits that float32 arithmetic could have turned into `value`."""
    if np.frexp(value)[0] == 0.5:
        return spelled(value)  # a rule for powers of two would take a rounded one for the next
    texts = (f"{value:.{digits}g}" for digits in range(1, 10))
    text = next(text for text in texts if abs(float(text) - value) <= value * BAND / 4)
    return spelled(float(text))


@dataclass(frozen=True)
class Blocks:
    """Finite blocks, with the scale that each got as a divisor. `rule` gives the right scale with no floor or cap."""

    amax: Array
    scale: Array
    rule: Callable[[Array], Array]
    per_scale: float
    # Whether a scale gives its maximum back, as a quotient in float32 does.
    invertible: bool

    def limits(self, named: Mapping[str, str], any_size: bool) -> dict[str, str]:
        found = {key: named[key] for key in NAMES if key in named}
        usable = (self.amax > 0) & (self.scale > 0) & np.isfinite(self.scale)
        amax, scale = self.amax[usable], self.scale[usable]
        if scale.size and not found.keys() & set(FLOORS):
            found |= self._floor(amax, scale, any_size)
        if scale.size and "amax_cap" not in found:
            found |= self._cap(amax, scale, any_size)
        return found

    def zero_scale(self, usual: float) -> dict[str, str]:
        """Only where it is not what the rule and the floor give."""
        zero = self.scale[(self.amax == 0) & np.isfinite(self.scale) & (self.scale >= 0)]
        return {"zero_scale": shortest(zero[0])} if zero.size and abs(zero[0] - usual) > usual * BAND else {}

    def _floor(self, amax: Array, scale: Array, any_size: bool) -> dict[str, str]:
        least = scale[amax.argmin()]
        if least <= self.rule(amax.min(keepdims=True))[0] * (1 + BAND) or least > scale.min():
            return {}
        if least * self.per_scale > HIGHEST_FLOOR * (1 + BAND) and not any_size:
            return {}
        as_scale, as_amax = shortest(least), shortest(least * self.per_scale)
        # The two cannot be told apart, so take the one that somebody would have typed.
        if self.invertible and _digits(as_amax) <= _digits(as_scale):
            return {"amax_floor": as_amax}
        return {"scale_floor": as_scale}

    def _cap(self, amax: Array, scale: Array, any_size: bool) -> dict[str, str]:
        most = scale.max()
        capped = amax[scale == most]
        # One scale that is too small is a fault. A cap gives it to maxima that are far apart.
        if capped.max() < 2 * capped.min() or most >= self.rule(capped.max(keepdims=True))[0] * (1 - BAND):
            return {}
        return {"amax_cap": shortest(most * self.per_scale)} if most * self.per_scale >= LOWEST_CAP or any_size else {}


def _digits(text: str) -> int:
    return len(text.partition("e")[0].replace(".", "").strip("0"))


def losses(found: Mapping[str, str]) -> list[str]:
    if (cap := found.get("amax_cap")) is None:
        return []
    return [f"it caps a block's maximum at {cap}, and clips larger values; amax_cap={cap} accepts that"]


def departure(key: str, found: str | None, held: str | None, required: bool) -> str:
    if key in FLOORS and found and not required and held is None:
        return f"puts a floor of {found} under the {key.removesuffix('_floor')}, which wipes out ordinary data"
    if key == "amax_cap" and found and not required and held is None:
        return f"caps a block's maximum at {found}, which clips ordinary data"
    return f"follows the {key} policy {found!r}, not {held!r}"
