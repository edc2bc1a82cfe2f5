"""Known wrong ways to round. Each is a change made to the input ahead of a correct cast."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from conformance.core.formats import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0, FP16, FP32, Format
from conformance.reference.compiled import Array
from conformance.reference.rounding import nearest, rounded, spacing, truncated, values_of

Change = Callable[[Array], Array]
SIBLINGS = {E4M3: E4M3_FNUZ, E4M3_FNUZ: E4M3, E5M2: E5M2_FNUZ, E5M2_FNUZ: E5M2}

# Whether to step away from zero, given the fraction that is cut off, the parity of what is left, and the sign.
_RULES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "rounds ties away from zero": lambda cut, odd, negative: cut >= 0.5,
    "rounds ties toward zero": lambda cut, odd, negative: cut > 0.5,
    "rounds ties to odd": lambda cut, odd, negative: (cut > 0.5) | ((cut == 0.5) & ~odd),
    "rounds ties toward +Inf": lambda cut, odd, negative: (cut > 0.5) | ((cut == 0.5) & ~negative),
    "rounds ties toward -Inf": lambda cut, odd, negative: (cut > 0.5) | ((cut == 0.5) & negative),
    "truncates toward zero": lambda cut, odd, negative: cut >= 1,
    "rounds away from zero": lambda cut, odd, negative: cut > 0,
    "rounds toward +Inf": lambda cut, odd, negative: (cut > 0) & ~negative,
    "rounds toward -Inf": lambda cut, odd, negative: (cut > 0) & negative,
}


def _by_rule(rule: str, fmt: Format, x: Array) -> Array:
    step = spacing(x, fmt)
    cut, whole = np.modf(np.abs(x) / step)
    return np.asarray(np.copysign((whole + _RULES[rule](cut, whole % 2 == 1, np.signbit(x))) * step, x))


def _parity_ties(odd: bool, x: Array) -> Array:
    """e8m0 has no mantissa, so a tie to even can only follow the exponent."""
    step = spacing(x, E8M0)
    return np.where((np.abs(x) == 1.5 * step) & (np.frexp(step)[1] % 2 == odd), np.copysign(step, x), x)


def _without_carry(fmt: Format, odd_only: bool, x: Array) -> Array:
    """A carry that is ORed into the exponent, not added, is lost only where that is odd."""
    result, exponent = nearest(x, fmt), np.frexp(x)[1]
    lost = (np.frexp(result)[1] > exponent) & (np.abs(x) >= fmt.min_normal)
    return np.where(lost & (((exponent - 1 + fmt.bias) % 2 == 1) | (not odd_only)), result / 2, x)


def cut_to_fp16(x: Array) -> Array:
    """As `cvt.rz.f16.f32`, which takes finite overflow to the largest finite value."""
    return np.where(np.isfinite(x), np.clip(truncated(x, FP16), -FP16.max, FP16.max), x)


def software_e5m2(x: Array) -> Array:
    """Triton adds half a step to the fp16 bits and keeps the top byte. From a NaN the carry reaches the sign."""
    half_away = rounded(_by_rule("rounds ties away from zero", E5M2, cut_to_fp16(x)), E5M2)
    return np.select([np.isnan(x), np.isinf(x)], [-0.0, x], half_away)


def _lowest_binade_up(x: Array) -> Array:
    """These are float32 subnormals, whose bits a cast written for normal numbers misreads."""
    return np.where((np.abs(x) > E8M0.min_normal) & (np.abs(x) < FP32.min_normal), np.copysign(FP32.min_normal, x), x)


def _zeroed(where: Callable[[Array], Array], keep_sign: bool, x: Array) -> Array:
    return np.where(where(x), np.copysign(0.0, x) if keep_sign else 0.0, x)


def rounding_faults(source: Format, target: Format) -> Iterator[tuple[str, Change]]:
    yield from _wrong_roundings(target)
    yield from _wrong_underflows(source, target)
    yield from _wrong_specials(target)


def _wrong_roundings(target: Format) -> Iterator[tuple[str, Change]]:
    for rule in _RULES:
        yield rule, partial(_by_rule, rule, target)
    for odd in (False, True):
        if target == E8M0:
            yield "breaks ties by the parity of the exponent", partial(_parity_ties, odd)
        else:
            yield "loses the carry into the exponent when it rounds up", partial(_without_carry, target, odd)
    for name, middle in (("fp16", FP16), ("bf16", BF16), ("float32", FP32)):
        if middle != target:
            yield f"rounds twice, through {name}", partial(rounded, fmt=middle)
            yield f"rounds twice, truncating to {name} first", partial(truncated, fmt=middle)
    for guard in (1, 2, 3):
        wider = replace(target, mantissa_bits=target.mantissa_bits + guard)
        yield f"rounds on {guard} of the dropped bits and ignores the rest", partial(truncated, fmt=wider)


def _wrong_underflows(source: Format, target: Format) -> Iterator[tuple[str, Change]]:
    flushed_inputs = "flushes subnormals among its inputs to zero", lambda x: np.abs(x) < source.min_normal
    flushes: list[tuple[str, Callable[[Array], Array]]] = [
        ("flushes subnormals to zero", lambda x: np.abs(rounded(x, target)) < target.min_normal),
        ("flushes subnormals to zero", lambda x: np.abs(x) < target.min_normal),
        flushed_inputs,
        ("flushes values below the smallest subnormal to zero", lambda x: np.abs(x) < target.min_positive),
    ]
    if target == E8M0:
        yield "turns underflow into NaN", lambda x: np.where((np.abs(x) < E8M0.min_normal) & (x != 0), np.nan, x)
        yield "rounds everything between 2^-127 and 2^-126 up", _lowest_binade_up
        flushes = [flushed_inputs]  # e8m0 has no subnormals of its own
    for phrase, where in flushes:
        yield phrase, partial(_zeroed, where, True)
        yield phrase, partial(_zeroed, where, False)
    yield "loses the sign of zero", partial(_zeroed, lambda x: rounded(x, target) == 0, False)
    yield "loses the sign of zero", partial(_zeroed, lambda x: x == 0, False)


def _wrong_specials(target: Format) -> Iterator[tuple[str, Change]]:
    yield "turns NaN into zero", partial(_zeroed, np.isnan, False)
    yield "turns NaN into zero", lambda x: np.where(np.isnan(x), -0.0, x)
    yield "turns Inf into NaN", lambda x: np.where(np.isinf(x), np.nan, x)
    yield (
        "saturates finite overflow but not Inf",
        lambda x: np.where(np.isinf(x), x, np.clip(x, -target.max, target.max)),
    )
    yield ("turns NaN into the largest finite value", lambda x: np.where(np.isnan(x), np.copysign(target.max, x), x))
    for limit in (target.max, -target.max):
        yield f"turns NaN into {limit:g}", partial(np.nan_to_num, nan=limit, posinf=np.inf, neginf=-np.inf)
    for limit in {240.0, 448.0, 2.0**target.emax} - {target.max}:
        yield f"clamps at {limit:g}, not {target.max:g}", partial(np.clip, a_min=-limit, a_max=limit)


def decoding_faults(source: Format) -> Iterator[tuple[str, Change]]:
    """These take codes, and give values."""
    if source in SIBLINGS:
        sibling = SIBLINGS[source]
        yield f"decodes the bytes as {sibling.name}", partial(values_of, fmt=sibling)
    if source == E8M0:
        yield (
            "decodes e8m0 with a bare shift, so code 0 is 0 and code 255 is Inf",
            (lambda codes: values_of(codes.astype(np.uint32) << 23, FP32)),
        )
    elif source.specials == "fnuz":
        yield ("reads the NaN code 0x80 as negative zero", partial(values_of, fmt=replace(source, specials="none")))
    elif source.narrow and source.has_nan:
        yield ("decodes Inf and NaN codes as finite numbers", partial(values_of, fmt=replace(source, specials="none")))
