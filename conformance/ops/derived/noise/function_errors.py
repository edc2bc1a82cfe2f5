"""The errors of the usual implementations of functions such as `tanh`, and of Python numbers."""

import math
from typing import Any

import torch

from conformance.core.formats import BF16, FP16, FP32, FP64, Format
from conformance.ops.derived.noise.precision import KernelPrecision
from conformance.ops.derived.noise.rounding import Noise, rounding_error
from conformance.ops.derived.rules import Rule
from conformance.reference.rounding import rounded

# Libraries compute these from a scaled argument, or from a series whose error acts as an error of the argument does.
_INEXACT_ARGUMENT = ("exp", "sigmoid", "erfc", "sinc", "lgamma", "digamma", "polygamma", "igamma", "igammac", "i0")
# A kernel takes these as a difference from 1, as in exp(x) - 1, or as the logarithm of a number near 1.
_BUILT_FROM_EXP = ("tanh", "expm1", "log1p", "erf", "sinh", "asinh", "atanh", "log", "log2", "log10")
# The absolute errors of the GPU's approximate instructions. tanh.approx was measured at 16.5 bits, and a fast sigmoid
# is (1 + tanh(x / 2)) / 2. The CUDA guide gives 2^-21.2 for __sinf and __cosf between -pi and pi.
_FAST_ERRORS = {"tanh": 2.0**-17, "sigmoid": 2.0**-18, "sin": 2.0**-21, "cos": 2.0**-21}
# With fast_math these scale their arguments first: by 1 / (2 pi), or by log2(e) before a maximum is subtracted.
_FAST_ARGUMENT = ("sin", "cos", "sub")
HAVE_FAST_FORMS = (*_FAST_ERRORS, "exp", "exp2", "_softmax")
_WIDER = {BF16: FP32, FP16: FP32, FP32: FP64}
# A chunked scan takes its decays from the differences of a running total over about this many tokens.
_CHUNK = 64


def with_argument_error(name: str, value: torch.Tensor, noise: Noise, precision: KernelPrecision) -> torch.Tensor:
    """The argument itself, if the function has no such error or it would be lost in a 16-bit result."""
    if name == "exp" and precision.freedoms.reordered and value.numel():
        typical = value.nan_to_num(0, 0, 0).abs_().nanmedian()
        value = value + noise.normal(value.shape, value.device) * (typical * _CHUNK * rounding_error(noise.finest))
    is_fast = precision.freedoms.fast_math and name in _FAST_ARGUMENT
    is_inexact = precision.stored.bits >= FP32.bits and (name in _INEXACT_ARGUMENT or name.startswith("special_"))
    if not (is_fast or is_inexact):
        return value
    # The factor keeps an exact argument from staying so.
    return noise.round_(value * math.e, noise.finest, times=Rule.FUNCTIONS.limit).div_(math.e)


def add_absolute_error(name: str, result: torch.Tensor, noise: Noise, precision: KernelPrecision) -> None:
    if result.is_complex():
        return
    if name in _BUILT_FROM_EXP:
        result.add_(noise.like_a_formula(result), alpha=Rule.FUNCTIONS.limit * rounding_error(noise.finest))
    if precision.freedoms.fast_math and name in _FAST_ERRORS:
        result.add_(noise.like_a_formula(result), alpha=_FAST_ERRORS[name])


def as_number(number: Any, fmt: Format) -> Any:
    """Rounded to `fmt`. Anything but a number in the normal range of a 16- or 32-bit type stays as it is."""
    if type(number) not in (int, float) or fmt not in (BF16, FP16, FP32) or not fmt.min_normal < abs(number) < fmt.max:
        return number
    return float(rounded(float(number), fmt))


def noisy_number(number: Any, exact: Any, fmt: Format, noise: Noise) -> Any:
    """A kernel keeps a number in a wider type, or rounds it to that of its tensor. `exact` is the exact run's."""
    own = as_number(number, _WIDER.get(fmt, fmt) if noise.keeps_numbers_wide else fmt)
    return exact if own is exact or own == exact else exact + Rule.NUMBERS.limit * (own - exact)
