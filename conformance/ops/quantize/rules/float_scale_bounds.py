"""What one call of a quantiser may return, under the policies that it was found to follow."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.core.formats import E8M0, FP32, Format, format_of
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules import limits
from conformance.ops.quantize.rules.e8m0_scales import per_scale
from conformance.ops.quantize.rules.limits import BAND
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes, scale_values
from conformance.reference.rounding import rounded

# As the policy `scale_mode`: the scale is amax / top itself, or the caller gave it.
EXACT, GIVEN = "exact", "given"
# A block's maximum is divided by the largest element and then by the global scale.
_NARROW_ROUNDINGS = 2


def is_power_of_two(values: Array | float) -> Array:
    return np.asarray(np.frexp(values)[0] == 0.5)


def _narrowed(divisors: Array, fmt: Format) -> list[Array]:
    """The divisors after a rounding of themselves, of their reciprocals, and of both in either order."""
    direct, through_multiplier = rounded(divisors, fmt), 1 / rounded(1 / divisors, fmt)
    return [direct, through_multiplier, rounded(through_multiplier, fmt), 1 / rounded(1 / direct, fmt)]


@dataclass(frozen=True)
class Rule:
    """A scale here is a divisor, in units of the global scale. `stored` turns it into what the kernel returns."""

    call: Quantized

    @property
    def top(self) -> float:
        """The element to which a block's maximum is scaled."""
        return self.call.number("top") or self.call.element.max

    @property
    def band(self) -> float:
        return BAND + self.call.slack

    @property
    def narrow(self) -> Format | None:
        """The type to which the caller lets the kernel round its scale, its multiplier and its quotients."""
        name = self.call.policies.get("computes_in")
        return format_of(name) if name else None

    @property
    def _narrow_band(self) -> float:
        """For a scale that is rounded again afterwards, which hides how the kernel got it."""
        return _NARROW_ROUNDINGS * self.narrow.unit_roundoff if self.narrow else 0.0

    def _is_narrowed(self, scale: Array, right: Array, band: Array | float) -> Array:
        """Whether a scale is the right one after a rounding of itself, of its reciprocal, or of both."""
        assert self.narrow
        ends = [_narrowed(right * (1 + side * band), self.narrow) for side in (-1, 1)]
        ranges = zip(*ends, strict=True)
        return np.asarray(
            np.logical_or.reduce([(low * (1 - BAND) <= scale) & (scale <= high * (1 + BAND)) for low, high in ranges])
        )

    @property
    def outer(self) -> float:
        if (outer := self.call.outer) is None:
            return 1.0
        return float(1 / np.float64(outer)) if self.call.policies.get("global_scale") == "multiplier" else outer

    @property
    def right_outer(self) -> float:
        return self.call.tensor_maximum / (self.top * self.call.scaling.scale_format.max)

    @property
    def outer_is_right(self) -> bool:
        if not np.isfinite(self.call.amax).all() or not np.isfinite(self.right_outer):
            return True
        if self.right_outer < limits.SMALLEST_MAXIMUM:
            return bool(0 <= self.outer < np.inf)
        band = self.band + self.call.amax_margin
        if self.narrow and self._is_narrowed(np.array(self.outer), np.array(self.right_outer), band):
            return True
        return abs(self.outer - self.right_outer) <= band * self.right_outer

    @property
    def is_coarse(self) -> bool:
        """Whether the scales that can be returned are far apart, beside the band."""
        return self.call.scaling.scale_format != FP32 or self.call.mode not in (EXACT, GIVEN)

    @property
    def per_scale(self) -> float:
        return self.top if self.call.mode in (EXACT, GIVEN, "rceil") else per_scale(self.call.element, self.call.mode)

    def stored(self, scales: Array) -> Array:
        """Turns divisors into the form in which the kernel returns its scales, or back again."""
        return 1 / scales if self.call.policies.get("scale") == "multiplier" else scales

    @cached_property
    def scale(self) -> Array:
        return self.stored(self.call.scales.values)

    @cached_property
    def divisor(self) -> Array:
        return self.scale * self.outer

    @cached_property
    def scaled(self) -> Array:
        x = self.call.x
        scaled = x / self.call.per_element(self.divisor)
        return np.asarray(scaled if self.divisor.all() else np.where(x == 0, x, scaled))

    def unlimited(self, amax: Array) -> Array:
        """The scale for maxima in units of the global scale, with no floor or cap."""
        call, fmt = self.call, self.call.scaling.scale_format
        if call.mode == "rceil":
            amax = amax * (call.element.max / self.top)
        if call.mode not in (EXACT, GIVEN):
            return scale_values(scale_codes(amax, call.element, call.mode))
        return amax / self.top if fmt == FP32 else self.stored(rounded(self.stored(amax / self.top), fmt, "saturate"))

    def scale_for(self, amax: Array, nudge: Array | float = 0) -> Array:
        """`nudge` is the relative error of the kernel's own arithmetic."""
        call = self.call
        relative = np.where(amax > 0, amax / self.outer, 0)
        scales = self.unlimited(limits.effective(call, relative, self.per_scale) * (1 + nudge))
        zero = call.number("zero_scale")
        return scales if zero is None else np.where(amax == 0, zero * (1 + nudge), scales)

    @cached_property
    def ends(self) -> tuple[Array, Array]:
        """The lowest and the highest right scale. A mode that reads the bits of the maximum has nothing to round."""
        band = self.call.scale_slack + (BAND if self.call.mode in (EXACT, "rceil") else 0)
        if self.call.scaling.scale_format.narrow or self.call.mode != EXACT:
            band = band + self._narrow_band
        return self.scale_for(self.call.finite_amax, -band), self.scale_for(self.call.finite_amax, band)

    @cached_property
    def may_vanish(self) -> Array:
        """Where the scale's format cannot hold the right scale, so that any stand-in will do."""
        call, fmt = self.call, self.call.scaling.scale_format
        if fmt in (FP32, E8M0):
            return self._is_tiny
        rounds_to_zero = ~(
            call.finite_amax / self.outer / self.top * (1 - BAND - call.scale_slack) > fmt.min_positive / 2
        )
        return np.asarray(rounds_to_zero | self._is_tiny)

    @property
    def _is_tiny(self) -> Array:
        # Division by an MX scale is exact at any size, so `computes_in` gives it no such freedom.
        smallest = 0 if self.narrow and self.call.scaling.is_mx else limits.SMALLEST_MAXIMUM
        return np.asarray((self._magnitude > 0) & (self._magnitude < smallest))

    @property
    def _magnitude(self) -> Array:
        """Each block's maximum. Under a tiny global scale it is the tensor's, since no block is exact there."""
        call = self.call
        if call.outer is not None and call.tensor_maximum < limits.SMALLEST_MAXIMUM:
            return np.full_like(call.finite_amax, call.tensor_maximum)
        return call.finite_amax

    @property
    def vanishing(self) -> Array:
        """The blocks whose scale is zero, or so small that float32 arithmetic on it is no longer exact."""
        return np.asarray((self.divisor == 0) | self._is_tiny)

    @property
    def vanishes_harmlessly(self) -> Array:
        """The elements of such blocks that decode to a number no further from the input than twice its maximum."""
        call = self.call
        if not self.vanishing.any():
            return np.asarray(False)
        error = np.abs(call.codes.values * call.per_element(self.divisor) - call.x)
        return np.asarray(call.per_element(self.vanishing) & (error <= 2 * call.per_element(self._magnitude)))

    @cached_property
    def scale_is_right(self) -> Array:
        call, (low, high) = self.call, self.ends
        usable = np.isfinite(self.scale) & (self.scale >= 0)
        if call.mode == GIVEN:
            has_data = np.isfinite(call.amax) & (call.amax > 0)
            return np.asarray((usable & (self.scale > 0)) | ~has_data)
        right = np.where(self.may_vanish, usable, (low <= self.scale) & (self.scale <= high))
        if self.narrow and call.mode == EXACT and not call.scaling.scale_format.narrow:
            unrounded = limits.effective(call, call.finite_amax, self.per_scale) / self.top
            right |= self._is_narrowed(self.scale, unrounded, BAND + call.scale_slack) & (unrounded > 0)
        if call.mode != EXACT:
            right &= is_power_of_two(self.scale) | (call.finite_amax == 0) | self.may_vanish
        if np.isfinite(call.amax).all() and np.isfinite(call.tensor_maximum):
            return np.asarray(right)
        # One Inf or NaN spoils the global scale, and with it every block.
        right |= not 0 < self.outer < np.inf
        has_nan, shows = call.per_block(np.isnan(call.x)), ~np.isfinite(self.divisor)
        must_show = (has_nan & (call.policies.get("nan") == "block")) | (
            call.in_inf_block & (call.policies.get("inf") == "block")
        )
        if self.narrow and call.scaling.is_mx and call.policies.get("nan") != "dropped":
            # As under the exact MX rule, a scale that is too small for the block's other elements loses them.
            must_show = must_show | (has_nan & (self.scale < low))
        return np.where(np.isfinite(call.amax), right, shows | ~must_show)

    @cached_property
    def element_band(self) -> Array:
        """For each block, the relative distance from a tie within which an element may round either way."""
        call = self.call
        # A quotient that happens to be a power of two is not safe: x / amax * top rounds all the same.
        always_exact = self.is_coarse or call.mode == GIVEN
        exact_outer = call.outer is None or call.mode == GIVEN or self.outer == self.right_outer
        exact = is_power_of_two(self.scale) & is_power_of_two(self.outer) & always_exact & exact_outer
        return np.where(exact, call.slack, self.band)

    def element_ranges(self, where: Array) -> list[tuple[Array, Array]]:
        """For the elements in a mask, the ranges in any of which the kernel's scaled value may lie."""
        call, scaled, divisor = self.call, self.scaled[where], self.call.per_element(self.divisor)[where]
        reach = np.nan_to_num(np.abs(scaled), posinf=0) * call.per_element(self.element_band)[where]
        if call.margin is not None:
            reach = reach + call.margin[where] / np.abs(divisor)
        ranges = [(scaled - reach, scaled + reach)]
        if self.narrow is None:
            return ranges
        divisors = _narrowed(divisor, self.narrow)
        if call.mode == EXACT and not call.scaling.scale_format.narrow:
            # A kernel may return the rounded scale, and use the multiplier that it came from.
            unrounded = limits.effective(call, call.finite_amax, self.per_scale) / self.top
            divisors.append(1 / rounded(1 / call.per_element(unrounded)[where], self.narrow))
        reach = reach + np.abs(scaled) * BAND
        ranges += [((scaled - reach) * divisor / other, (scaled + reach) * divisor / other) for other in divisors]
        return ranges + [(rounded(low, self.narrow), rounded(high, self.narrow)) for low, high in ranges]

    @cached_property
    def shows_nonfinite(self) -> Array:
        """Where an element decodes to NaN or to something that float32 cannot hold."""
        decoded = self.call.codes.values * self.call.per_element(self.divisor)
        return np.asarray(~(np.abs(decoded) <= FP32.max))

    @property
    def nonfinite_is_right(self) -> Array:
        call = self.call
        if np.isfinite(call.amax).all():
            return np.asarray(False)
        may_drop = np.where(np.isnan(call.x), *(call.policies.get(key) == "dropped" for key in ("nan", "inf")))
        if call.policies.get("inf") == "saturated":
            may_drop |= self.saturates_inf
        return np.asarray(~np.isfinite(call.x) & (self.shows_nonfinite | may_drop))

    @property
    def saturates_inf(self) -> Array:
        """Where an Inf has become the largest element of its sign, as any value that is too large would."""
        return np.asarray(np.isinf(self.call.x) & (self.call.codes.values * np.sign(self.call.x) >= self.top))
