"""The block step for one output, in exact rational arithmetic: the slow twin of `step.chain`."""

import math
from collections.abc import Sequence
from fractions import Fraction

from conformance.formats import FP16, Format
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

    quantum = Fraction(2) ** (top - arithmetic.alignment_bits)
    total = sum(math.trunc(Fraction(term) / quantum) for term in [*products, c]) * quantum
    if not total:
        return 0.0

    result_bits = FP16.mantissa_bits if half else arithmetic.result_bits
    step = Fraction(2) ** (max(binade(total), accumulator.emin) - result_bits)
    nearest = half or arithmetic.rounding == "nearest-even"
    result = (round(total / step) if nearest else math.trunc(total / step)) * step
    return math.copysign(math.inf, result) if abs(result) >= 2 ** (accumulator.emax + 1) else float(result)
