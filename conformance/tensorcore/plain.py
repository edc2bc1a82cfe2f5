"""The block step for one output, in exact rational arithmetic: the slow twin of `step.chain`."""

import math
from collections.abc import Sequence
from fractions import Fraction

from conformance.core.formats import FP16, FP32, Format
from conformance.reference.plain import binade
from conformance.skus.schema import Arithmetic


def block_step(
    a: Sequence[float], b: Sequence[float], c: float, fmt: Format, arithmetic: Arithmetic, accumulator: Format
) -> float:
    products = [x * y for x, y in zip(a, b, strict=True)]
    if not all(map(math.isfinite, [*products, c])):
        return sum(products, c)

    # Products are not normalised: their exponent is the sum of the operands' exponents.
    exponents = [max(binade(x), fmt.emin) + max(binade(y), fmt.emin) for x, y in zip(a, b, strict=True) if x * y]
    if c:
        exponents.append(max(binade(c), accumulator.emin))
    half = accumulator == FP16
    top = max([*exponents, arithmetic.exponent_floor_fp16 if half else arithmetic.exponent_floor])
    return _cut_and_added([*products, c], top, arithmetic, accumulator)


def wide_step(
    a: Sequence[float],
    b: Sequence[float],
    c: float,
    scales: Sequence[tuple[float, float]],
    scale_format: Format,
    arithmetic: Arithmetic,
) -> float:
    """The twin of `wide.wide_chain`. `scales` holds the two of each group."""
    if any(math.isnan(x * y) for x, y in scales) or not math.isfinite(c):
        return c + sum(x * y for x, y in scales)
    terms, exponents, length = [c], [arithmetic.exponent_floor], len(a) // len(scales)
    if c:
        exponents.append(max(binade(c), FP32.emin))
    for group, (scale_a, scale_b) in enumerate(scales):
        products = [a[k] * b[k] for k in range(group * length, (group + 1) * length)]
        # A group whose products merely cancel still takes part.
        if any(products) and scale_a and scale_b:
            terms.append(sum(products) * scale_a * scale_b)
            exponents.append(sum(max(binade(scale), scale_format.emin) for scale in (scale_a, scale_b)))
    return _cut_and_added(terms, max(exponents), arithmetic, FP32)


def _cut_and_added(terms: Sequence[float], top: int, arithmetic: Arithmetic, accumulator: Format) -> float:
    half, quantum = accumulator == FP16, Fraction(2) ** (top - arithmetic.alignment_bits)
    total = sum(math.trunc(Fraction(term) / quantum) for term in terms) * quantum
    if not total:
        return 0.0

    result_bits = FP16.mantissa_bits if half else arithmetic.result_bits
    step = Fraction(2) ** (max(binade(total), accumulator.emin) - result_bits)
    nearest = half or arithmetic.rounding == "nearest-even"
    result = (round(total / step) if nearest else math.trunc(total / step)) * step
    return math.copysign(math.inf, result) if abs(result) >= 2 ** (accumulator.emax + 1) else float(result)
