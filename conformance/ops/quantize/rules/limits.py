"""Floors, caps and the scale of a zero block: how they are measured, and what they do to a block's maximum."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from conformance.ops.quantize.result import Quantized
from conformance.reference.compiled import Array
from conformance.reference.rounding import f32

# Twice the worst that two approximate reciprocals and four float32 roundings can do.
BAND = 2.0**-20
# float32 reciprocals overflow not far below this maximum, so a smaller block need only decode to something near it.
SMALLEST_MAXIMUM = 2.0**-100
# Weights and gradients have block maxima of this size, so a higher floor costs them precision. vLLM's is 2^-9.
HIGHEST_FLOOR = 2.0**-7
# A block this much smaller than its tensor's maximum is below float32's resolution, so nothing is lost with it.
_NEGLIGIBLE = 2.0**-24
FLOORS = ("amax_floor", "scale_floor", "amax_epsilon")
NAMES = (*FLOORS, "amax_cap", "zero_scale")


def effective(call: Quantized, amax: Array, per_scale: float) -> Array:
    """The maximum between its floor and its cap. A scale of 1 stands for a maximum of `per_scale`."""
    floor = max(call.number("amax_floor") or 0, (call.number("scale_floor") or 0) * per_scale)
    return np.asarray(np.clip(amax + (call.number("amax_epsilon") or 0), floor, call.number("amax_cap") or np.inf))


def floor_wipes_out_data(call: Quantized) -> bool:
    """Whether the call's floor leaves a block that matters without a single normal element."""
    amax, element = call.finite_amax, call.element
    largest_element = amax / effective(call, amax, element.max) * element.max
    return bool(((largest_element < element.min_normal) & (amax > _NEGLIGIBLE * call.tensor_maximum)).any())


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

    def limits(self, named: Mapping[str, str], lossy: bool) -> dict[str, str]:
        found = {key: named[key] for key in NAMES if key in named}
        usable = (self.amax > 0) & (self.scale > 0) & np.isfinite(self.scale)
        amax, scale = self.amax[usable], self.scale[usable]
        if scale.size and not found.keys() & set(FLOORS):
            found |= self._epsilon(amax, scale, lossy) or self._floor(amax, scale, lossy)
        if scale.size and "amax_cap" not in found and lossy:
            found |= self._cap(amax, scale)
        return found

    def zero_scale(self, usual: float) -> dict[str, str]:
        """Only where it is not what the rule and the floor give."""
        zero = self.scale[(self.amax == 0) & np.isfinite(self.scale) & (self.scale >= 0)]
        return {"zero_scale": shortest(zero[0])} if zero.size and abs(zero[0] - usual) > usual * BAND else {}

    def _epsilon(self, amax: Array, scale: Array, lossy: bool) -> dict[str, str]:
        """A number that is added to every maximum, if that explains more of the scales than a floor does."""
        least = scale[amax.argmin()]
        excess = least * self.per_scale - amax.min()
        if not excess > amax.min() * BAND or (excess > HIGHEST_FLOOR * (1 + BAND) and not lossy):
            return {}

        def agreeing(scales: Array) -> int:
            return int(np.isclose(scales, scale, rtol=BAND, atol=0).sum())

        # A rounded scale only brackets the epsilon, so the powers of ten around it are tried too.
        power = np.floor(np.log10(excess))
        best = max((10**power, 10 ** (power + 1), excess), key=lambda epsilon: agreeing(self.rule(f32(amax + epsilon))))
        under_a_floor = agreeing(np.maximum(self.rule(amax), least))
        return {"amax_epsilon": shortest(best)} if agreeing(self.rule(f32(amax + best))) > under_a_floor else {}

    def _floor(self, amax: Array, scale: Array, lossy: bool) -> dict[str, str]:
        least = scale[amax.argmin()]
        if least <= self.rule(amax.min(keepdims=True))[0] * (1 + BAND) or least > scale.min():
            return {}
        if least * self.per_scale > HIGHEST_FLOOR * (1 + BAND) and not lossy:
            return {}
        as_scale, as_amax = shortest(least), shortest(least * self.per_scale)
        # The two cannot be told apart, so take the one that somebody would have typed.
        if self.invertible and _digits(as_amax) <= _digits(as_scale):
            return {"amax_floor": as_amax}
        return {"scale_floor": as_scale}

    def _cap(self, amax: Array, scale: Array) -> dict[str, str]:
        most = scale.max()
        capped = amax[scale == most]
        # One scale that is too small is a fault. A cap gives it to maxima that are far apart.
        if capped.max() < 2 * capped.min() or most >= self.rule(capped.max(keepdims=True))[0] * (1 - BAND):
            return {}
        return {"amax_cap": shortest(most * self.per_scale)}


def _digits(text: str) -> int:
    return len(text.partition("e")[0].replace(".", "").strip("0"))
