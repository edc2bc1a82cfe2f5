"""Known wrong ways to work out a float or e4m3 scale, and to apply it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from conformance.core.formats import BF16, E8M0, FP16, FP32, FP64, Format
from conformance.core.scaling import Scaling
from conformance.ops.quantize.diagnose.scale_faults import misplacements, wrong_maxima
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules import limits
from conformance.ops.quantize.rules.contract import Fault
from conformance.ops.quantize.rules.float_scale_bounds import Rule
from conformance.ops.shared.rounding_faults import Change
from conformance.reference.compiled import Array
from conformance.reference.rounding import nearest, rounded, spacing, truncated

_SIXTEEN_BITS = (("bf16", BF16), ("fp16", FP16))
_TO_A_POWER: list[tuple[str, Change]] = [("up to a", np.ceil), ("down to a", np.floor), ("to the nearest", np.round)]
# The largest values of int8 and of the fp8 formats, and the usual slips beside them.
_TOPS = (127, 224, 240, 256, 448, 480, 512, 57_344, 4, 6, 7, 8)


def _quotient(call: Quantized) -> Array:
    """The scale before any rounding."""
    rule = Rule(call)
    quotient = limits.effective(call, call.finite_amax / rule.outer, rule.per_scale) / rule.top
    return np.maximum(quotient, float(call.policies.get("scale_floor", 0)))


def _from_maxima(amax: Callable[[Quantized], Array], call: Quantized) -> Array:
    return Rule(call).stored(Rule(call).scale_for(amax(call)))


def _from_quotient(change: Change, call: Quantized) -> Array:
    return rounded(Rule(call).stored(change(_quotient(call))), call.scaling.scale_format, "saturate")


def of_scales(element: Format, scaling: Scaling) -> Iterator[Fault]:
    fmt = scaling.scale_format
    yield "gives an all-zero input a NaN scale", partial(_not_finite_where, lambda call: call.all_zero)
    yield "gives an all-zero block a scale that is not finite", partial(_not_finite_where, lambda call: call.amax == 0)
    for phrase, amax in wrong_maxima(scaling):
        yield phrase, partial(_from_maxima, amax)
    for name, narrow in _SIXTEEN_BITS:
        yield f"rounds the block maximum to {name}", partial(_from_maxima, partial(_rounded_maxima, narrow))
    if fmt != E8M0:
        yield from _wrong_quotients(element, fmt)
    for phrase, move in misplacements():
        yield phrase, partial(_moved, move)


def _not_finite_where(place: Callable[[Quantized], Array | bool], call: Quantized) -> Array:
    rule = Rule(call)
    explained = rule.scale_is_right | (place(call) & ~np.isfinite(rule.scale))
    return np.where(explained, call.scales.values, _from_maxima(lambda call: call.finite_amax, call))


def _rounded_maxima(fmt: Format, call: Quantized) -> Array:
    return rounded(call.finite_amax, fmt)


def _multiplied_maxima(factor: float, call: Quantized) -> Array:
    return call.finite_amax * factor


def _moved(move: Change, call: Quantized) -> Array:
    return call.along_rows(move(call.along_rows(_from_maxima(lambda call: call.finite_amax, call))))


def _via_narrow_multiplier(multiplier_format: Format, scale_format: Format, quotient: Array) -> Array:
    """The scale as the reciprocal of a multiplier, where each of the two is rounded."""
    scale = 1 / rounded(1 / quotient, multiplier_format)
    return scale if scale_format == FP64 else rounded(scale, scale_format)


def _power_of_two(to_integer: Change, values: Array) -> Array:
    fraction, exponent = np.frexp(values)
    return np.where(values > 0, np.ldexp(np.exp2(to_integer(np.log2(fraction))), exponent), values)


def _wrong_quotients(element: Format, fmt: Format) -> Iterator[Fault]:
    for name, narrow in _SIXTEEN_BITS:
        phrase = f"works out its scale in {name}"
        yield phrase, partial(_from_quotient, partial(rounded, fmt=narrow))
        yield phrase, partial(_from_quotient, partial(_via_narrow_multiplier, narrow, FP64))
        yield phrase, partial(_from_quotient, partial(_via_narrow_multiplier, narrow, narrow))
    for way, to_integer in _TO_A_POWER:
        yield f"rounds its scales {way} power of two", partial(_from_quotient, partial(_power_of_two, to_integer))
    for top in _TOPS:
        if top != element.max:
            phrase = f"scales a block's maximum to {top:,}, not {element.max:,g}"
            yield phrase, partial(_from_quotient, partial(np.multiply, element.max / top))
            # A floor that was measured from the kernel's own scales has the factor in it already.
            yield phrase, partial(_from_maxima, partial(_multiplied_maxima, element.max / top))
    if fmt != FP32:
        yield "truncates its scales", partial(_from_quotient, partial(truncated, fmt=fmt))
        yield "rounds its scales up", partial(_from_quotient, lambda r: np.ceil(r / spacing(r, fmt)) * spacing(r, fmt))
        for small in (partial(nearest, fmt=fmt), np.asarray):
            flushed = partial(lambda small, r: r * (small(r) >= fmt.min_normal), small)
            yield "flushes subnormal scales to zero", partial(_from_quotient, flushed)


def _multipliers_of_powers() -> Iterator[Fault]:
    def multiplier(to_integer: Change, call: Quantized) -> Array:
        return 1 / _power_of_two(to_integer, Rule(call).divisor)

    for way, to_integer in _TO_A_POWER:
        yield (
            f"divides by its scale rounded {way} power of two, but returns it unrounded",
            partial(multiplier, to_integer),
        )


def of_elements(cast: Change) -> Iterator[Fault]:
    def multiplied(multiplier: Callable[[Quantized], Array], product: Format, call: Quantized) -> Array:
        return cast(rounded(call.x * call.per_element(multiplier(call)), product))

    def narrow_multiplier(fmt: Format, call: Quantized) -> Array:
        return rounded(1 / Rule(call).divisor, fmt)

    def narrow_divisor(fmt: Format, call: Quantized) -> Array:
        return 1 / rounded(Rule(call).divisor, fmt)

    def nan_for_zero(call: Quantized) -> Array:
        return np.where(call.per_element(Rule(call).divisor == 0) & (call.x == 0), np.nan, cast(Rule(call).scaled))

    def nan_for_tiny(call: Quantized) -> Array:
        overflows = (Rule(call).divisor < 1 / FP32.max) & (call.finite_amax > 0)
        return np.where(
            call.per_element(overflows | (Rule(call).divisor == 0)), cast(call.x * np.inf), cast(Rule(call).scaled)
        )

    def nan_for_zero_block(call: Quantized) -> Array:
        return np.where(call.per_element(call.finite_amax == 0), nan_for_zero(call), cast(Rule(call).scaled))

    yield "divides an all-zero block by its scale of zero, which gives NaN", nan_for_zero_block
    yield "has no floor under a tiny maximum, so its multiplier overflows and zeros become NaN", nan_for_tiny
    yield "divides zeros by a scale of zero in zero and tiny blocks, which gives NaN", nan_for_zero
    yield (
        "divides by the scale as it was before it was rounded",
        partial(multiplied, lambda call: 1 / (_quotient(call) * Rule(call).outer), FP32),
    )
    yield from ((phrase, partial(multiplied, multiplier, FP32)) for phrase, multiplier in _multipliers_of_powers())
    yield "leaves the global scale out of its elements", lambda call: cast(Rule(replace(call, outer=None)).scaled)
    for name, fmt in _SIXTEEN_BITS:
        for product in (FP32, fmt):
            yield f"keeps its multiplier in {name}", partial(multiplied, partial(narrow_multiplier, fmt), product)
            if product == FP32:
                yield f"divides by its scale rounded to {name}", partial(multiplied, partial(narrow_divisor, fmt), FP32)
        yield (
            f"rounds x / scale to {name} before the cast",
            partial(multiplied, lambda call: 1 / Rule(call).divisor, fmt),
        )
        yield f"divides in {name}", partial(multiplied, partial(narrow_divisor, fmt), fmt)
