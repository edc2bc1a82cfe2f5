"""Values on and beside the points where a rounding changes its result."""

import numpy as np

from conformance.core.formats import Format
from conformance.reference.compiled import Array
from conformance.reference.rounding import code_dtype, encode, value_table


def ties_of(fmt: Format) -> Array:
    """The midpoints between neighbouring non-negative values, the overflow threshold included."""
    grid = np.append(value_table(fmt)[: fmt.max_code + 1], fmt.max + 2.0 ** (fmt.emax - fmt.mantissa_bits))
    return np.asarray((grid[:-1] + grid[1:]) / 2)


def beside(values: Array, fmt: Format, ulps: list[int]) -> Array:
    """Codes of non-negative `values` in `fmt`, each moved by each number of ulps: [values, ulps]."""
    codes = encode(values, fmt, "saturate").astype(np.int64)[:, None] + np.array(ulps)
    return np.asarray(np.clip(codes, 0, fmt.max_code).astype(code_dtype(fmt)))


def both_signs(codes: Array, fmt: Format) -> Array:
    return np.concatenate([codes.ravel(), codes.ravel() | code_dtype(fmt).type(fmt.sign_bit)])
