"""Slow scalar twins of the fast routines, in exact rational arithmetic. The tests hold the two together."""

import math
from collections.abc import Sequence
from fractions import Fraction

from conformance.core.formats import E8M0, Format


def binade(value: Fraction | float) -> int:
    """floor(log2 |value|), exactly."""
    magnitude = abs(Fraction(value))
    guess = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    return guess if magnitude >= Fraction(2) ** guess else guess - 1


def encode(value: float, fmt: Format, overflow: str) -> int:
    if math.isnan(value):
        keeps_sign = not fmt.has_nan and math.copysign(1, value) < 0
        return fmt.code_for_nan | (fmt.sign_bit if keeps_sign else 0)
    code = fmt.max_code + 1 if math.isinf(value) else 0
    if value and math.isfinite(value):
        exponent = max(binade(value), fmt.emin)
        steps = round(abs(Fraction(value)) / Fraction(2) ** (exponent - fmt.mantissa_bits))
        code = steps + ((exponent - fmt.emin) << fmt.mantissa_bits)
        if fmt == E8M0:
            code = max(code - 1, 0)
    code = min(code, fmt.max_code if overflow == "saturate" or not fmt.has_nan else fmt.max_code + 1)
    negative = math.copysign(1, value) < 0 and (code != 0 or fmt.specials != "fnuz")
    return code | (fmt.sign_bit if negative else 0)


def mx_block(values: Sequence[float], element: Format, scale_mode: str) -> tuple[list[int], int]:
    if not all(map(math.isfinite, values)):
        return [element.nan_code] * len(values), E8M0.nan_code
    scale = 0
    if amax := max(map(abs, values)):
        significand = Fraction(amax) / Fraction(2) ** binade(amax)
        rounds_up = {
            "floor": False,
            "rceil": significand > element.max / 2**element.emax,
            "ceil": significand > 1,
            "even": significand >= 2 - element.unit_roundoff,
        }[scale_mode]
        scale = min(max(binade(amax) - element.emax + rounds_up, -127), 127) + 127
    return [encode(math.ldexp(value, 127 - scale), element, "saturate") for value in values], scale
