"""The errors that a right kernel may make, drawn afresh for each run of the reference. docs/method.md explains them."""

import math
from collections.abc import Sequence
from functools import cache
from random import Random

import numpy as np
import torch

from conformance.core.formats import FP32, FP64, Format
from conformance.core.sizes import ceil_div
from conformance.ops.derived.rules import Rule
from conformance.reference.compiled import Array, bitcast, kernel

# float32 counts as this many bits less precise, since kernels use approximate exp, rsqrt and division.
_APPROXIMATE_BITS = 2
# Rounding to m mantissa bits gives a relative error whose root mean square is this times 2^-m.
RMS_OF_ROUNDING = 0.21
# A test of all the values looks at this many first, which nearly always settles it.
_GLANCE = 256
# A run's factors repeat after this many values. It is a prime, so that no row's length lines up with it.
_FACTORS = 8191
# A value that underflows would become 0 in every run, so a sum of such errors could cancel in all of them. A kernel
# that scales its values at another step loses others. So under a factor above this, the error has the other sign.
_MIDDLE_FACTOR = 0.75
# A nudge only breaks exact ties. It is this share of a value, or the second number for a zero.
_NUDGE, _NUDGE_OF_ZERO = 2.0**-28, 2.0**-120
_SEEDS_IN_ORDER = 8


@cache
def rounding_error(fmt: Format) -> float:
    """The root mean square relative error of one rounding."""
    return RMS_OF_ROUNDING * 2.0 ** -(fmt.mantissa_bits - (_APPROXIMATE_BITS if fmt in (FP32, FP64) else 0))


def flat_view(x: torch.Tensor) -> torch.Tensor | None:
    """All of `x` in the order of its memory, or None if its elements have gaps between them."""
    if not x.is_contiguous():
        x = x.permute(sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]))
    return x.view(-1) if x.is_contiguous() else None


def _glance(x: torch.Tensor) -> torch.Tensor:
    flat = flat_view(x)
    return x[(0,) * (x.ndim - 1)][:_GLANCE] if flat is None else flat[:: max(len(flat) // _GLANCE, 1) | 1]


def is_whole(x: torch.Tensor) -> bool:
    """Whether all the values are integers, as counts are. Their sums are exact."""
    return not (x.is_complex() or (x.numel() and (_glance(x).frac().any() or x.frac().any())))


@kernel
def _has_bits(words: Array, mask: int) -> bool:
    for word in words:  # noqa: SIM110 - Numba compiles no generator
        if word & mask:
            return True
    return False


@kernel
def _round_on_grid(source: Array, out: Array, factors: Array, inverses: Array, step: int, shifter: float) -> None:
    # `out` may be `source`, which would keep the compiler from vectorising a loop that wrote to it.
    results = np.empty(min(len(factors), len(source)))
    for start in range(0, len(source), len(factors)):
        values, target = source[start : start + len(factors)], out[start : start + len(factors)]
        for i in range(len(values)):
            value, factor, inverse = values[i], factors[i], inverses[i]
            rounded = (bitcast((bitcast(value * factor) + step // 2) & -step) + shifter - shifter) * inverse
            result = 2 * value if (rounded == 0) & (factor > _MIDDLE_FACTOR) else rounded
            results[i] = result if value == value else value
        for i in range(len(values)):
            target[i] = results[i]


def round_on_grid(flat: torch.Tensor, factors: torch.Tensor, step: int, shifter: float) -> torch.Tensor:
    """The plain twin of `_round_on_grid`, which runs on any device."""
    factors = factors.to(flat.device).repeat(ceil_div(len(flat), len(factors)))[: len(flat)]
    rounded = (flat * factors).view(torch.int64).add_(step // 2).bitwise_and_(-step).view(torch.float64)
    results = torch.where(flat.isnan(), flat, rounded.add_(shifter).sub_(shifter).mul_(factors.reciprocal()))
    return torch.where((results == 0) & (factors > _MIDDLE_FACTOR), 2 * flat, results) if shifter else results


@cache
def _factors(seed: int) -> tuple[Array, Array]:
    drawn = np.random.default_rng(seed).uniform(0.5, 1, _FACTORS if seed % 2 else 1)
    factors = np.resize(drawn, _FACTORS)
    return factors, 1 / factors


@cache
def _normals() -> Array:
    return np.random.default_rng(0).standard_normal(1 << 16)


class Noise:
    """One noisy run. It rounds for real, but on a grid of its own: the format's values, times a random factor.

    So each value gets a fresh error in each run, while a second rounding to the same format changes nothing. In
    every other run all values share one factor, so that equal values err alike. In the rest they err independently.
    `finest` is the type in which the kernel computes. If it `is_exact`, every type counts as that one. All
    errors are `scale` times their usual size.
    """

    def __init__(self, finest: Format, seed: int, scale: float = 1.0, is_exact: bool = False) -> None:
        self.finest, self.seed, self.scale = finest, seed, scale
        self._is_exact = is_exact
        self._random = Random(seed)

    @property
    def keeps_numbers_wide(self) -> bool:
        """A kernel keeps a Python number in a wider type, or rounds it to its tensor's. The runs take turns."""
        return self.seed % 4 >= 2

    @property
    def is_shared(self) -> bool:
        """Whether equal values err alike in this run."""
        return self.seed % 2 == 0

    def counted(self, fmt: Format) -> Format:
        """The type whose errors a value of this type has."""
        return self.finest if fmt == FP64 or self._is_exact else fmt

    def normal(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """A stretch of one fixed table, repeated if need be, since drawing is slow. It must not be written to."""
        count, table = math.prod(shape), _normals()
        start = self._random.randrange(len(table) - _FACTORS)
        stretch = torch.from_numpy(table[start : start + min(count, _FACTORS)]).to(device)
        if self.scale != 1:
            stretch = stretch * self.scale
        if count > _FACTORS:
            stretch = stretch.repeat(ceil_div(count, _FACTORS))[:count]
        return stretch.view(tuple(shape))

    def like_a_formula(self, x: torch.Tensor) -> torch.Tensor:
        """Errors of size 1 for these values. Those of a formula may be the same for all, or follow their signs."""
        if not self.is_shared:
            return self.normal(x.shape, x.device)
        for_all, by_sign = self.normal([2], x.device) * math.sqrt(0.5)
        return x.sign().mul_(by_sign).add_(for_all)

    def nudged(self, x: torch.Tensor) -> torch.Tensor:
        """A copy with no exact ties. In a few runs the first or the last of equal values wins, as in most kernels."""
        if self.is_shared and self.seed < _SEEDS_IN_ORDER:
            ends = (1, -1) if self.seed % 4 else (-1, 1)
            moves = torch.linspace(*ends, x.numel(), dtype=x.dtype, device=x.device).view(x.shape)
        else:
            moves = self.normal(x.shape, x.device)
        sizes = x.nan_to_num(0, 0, 0).abs_().mul_(_NUDGE).add_(_NUDGE_OF_ZERO)
        return torch.addcmul(x, sizes, moves, out=empty_as(x))

    def round_(self, x: torch.Tensor, fmt: Format, error: float = 0.0, times: float = 1.0) -> torch.Tensor:
        """Rounds in place, to `fmt` or more coarsely if that is needed for a relative `error`. Nothing overflows.

        The error is `times` its usual size.
        """
        if x.is_complex():
            # A complex product mixes the parts, so the error of each goes by the size of both.
            mixing = max(error, rounding_error(self.counted(fmt)))
            return x.mul_(1 + torch.view_as_complex(mixing * self.normal((*x.shape, 2), x.device)))
        if (flat := flat_view(x)) is None:
            return x.copy_(self.rounded(x, fmt, error, times))
        self._round(flat, flat, fmt, error, times)
        return x

    def rounded(self, x: torch.Tensor, fmt: Format, error: float = 0.0, times: float = 1.0) -> torch.Tensor:
        """As `round_`, on a copy."""
        if x.is_complex() or (flat := flat_view(x)) is None:
            return self.round_(x.clone(memory_format=torch.contiguous_format), fmt, error, times)
        out = empty_as(x)
        self._round(flat, out.as_strided(flat.shape, (1,)), fmt, error, times)
        return out

    def _round(self, source: torch.Tensor, out: torch.Tensor, fmt: Format, error: float, times: float) -> None:
        fmt, times = self.counted(fmt), times * self.scale
        has_subnormals = fmt.exponent_bits < FP32.exponent_bits
        smallest = Rule.UNDERFLOW.limit * (fmt.min_positive if has_subnormals else fmt.min_normal)
        # Adding this and taking it away rounds to a multiple of the smallest value.
        shifter = 1.5 * 2.0**FP64.mantissa_bits * smallest
        # Values that are all exact, as positions and masks are, must stay so for the floor or the index that follows.
        if not error and _fits(source, fmt):
            if has_subnormals or out is not source:
                out.copy_(source + shifter - shifter if has_subnormals else source)
            return
        bits = max(math.floor(math.log2(RMS_OF_ROUNDING / (times * max(error, rounding_error(fmt))))), 1)
        step, (factors, inverses) = 1 << max(FP64.mantissa_bits - bits, 0), _factors(self.seed)
        if source.is_cpu:
            # In one thread, since torch's own keep the other cores busy for a while after each operation.
            _round_on_grid(source.numpy(), out.numpy(), factors, inverses, step, shifter * times)
        else:
            out.copy_(round_on_grid(source, torch.from_numpy(factors), step, shifter * times))

    def with_subnormals_of(self, x: torch.Tensor, fmt: Format) -> torch.Tensor:
        """A copy in which only the values below the normal range of `fmt` are rounded to it."""
        return x if x.is_complex() else torch.where(x.abs() < fmt.min_normal, self.rounded(x, fmt), x)

    def operand(self, x: torch.Tensor, fmt: Format) -> torch.Tensor:
        """A rounded copy. A kernel scales a tensor into the range of an fp8 type before it rounds."""
        scale, times = scale_into(x, fmt), Rule.MATMULS.limit
        return self.rounded(x, fmt, times=times) if scale == 1 else self.round_(x * scale, fmt, times=times).div_(scale)

    def error_of_a_sum(self, terms: int) -> float:
        """As a share of the root of the summed squares of the terms and of the result."""
        return self.finest.unit_roundoff / 2 * (1 if self._is_exact else math.sqrt(terms))

    def terms(self, x: torch.Tensor, axes: Sequence[int], error: float) -> torch.Tensor:
        """Each term of a sum along `axes` with an error of its own, which adds up as the sum's roundings do."""
        summed = {axis % max(x.ndim, 1) for axis in axes}
        shape = [size if axis in summed else 1 for axis, size in enumerate(x.shape)]
        return torch.mul(x, 1 + error * self.normal(shape, x.device), out=empty_as(x))

    def jittered(self, x: torch.Tensor, error: float) -> torch.Tensor:
        """A copy in which each value has an independent relative error."""
        if x.numel() <= _FACTORS or x.is_complex() or not x.is_contiguous():
            return self.terms(x, range(x.ndim), error)
        factors, out = 1 + error * self.normal([_FACTORS], x.device), empty_as(x)
        # The same as `terms`, without factors as many as the values.
        flat, flat_out, whole = x.view(-1), out.view(-1), x.numel() // _FACTORS * _FACTORS
        torch.mul(flat[:whole].view(-1, _FACTORS), factors, out=flat_out[:whole].view(-1, _FACTORS))
        torch.mul(flat[whole:], factors[: len(flat) - whole], out=flat_out[whole:])
        return out


def empty(shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """Of float64. On the host NumPy allocates, since it asks for huge pages, which fill twice as fast."""
    if device.type == "cpu" and all(shape):
        return torch.from_numpy(np.empty(tuple(shape)))
    return torch.empty(tuple(shape), dtype=torch.float64, device=device)


def empty_as(x: torch.Tensor) -> torch.Tensor:
    """As `torch.empty_like`."""
    if x.dtype != torch.float64 or flat_view(x) is None:
        return torch.empty_like(x)
    return empty([x.numel()], x.device).as_strided(x.shape, x.stride())


def scale_into(x: torch.Tensor, fmt: Format) -> float:
    """The power of two that brings the largest magnitude near the top of an fp8 format. It is 1 for other formats."""
    largest = float(x.nan_to_num(0, 0, 0).abs_().max()) if fmt.narrow and x.numel() else 0.0
    return 2.0 ** math.floor(math.log2(fmt.max / largest)) if largest else 1.0


def _fits(flat: torch.Tensor, fmt: Format) -> bool:
    unused_bits = (1 << FP64.mantissa_bits - fmt.mantissa_bits) - 1
    if flat.is_cpu:
        return not _has_bits(flat.numpy().view(np.int64), unused_bits)
    return not (flat.view(torch.int64) & unused_bits).any()
