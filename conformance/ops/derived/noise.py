"""The errors that a right kernel may make, drawn afresh for each run of the reference. docs/method.md explains them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from conformance.core.formats import FP32, FP64, TF32, Format
from conformance.core.sizes import ceil_div
from conformance.ops.gemm.flags import Flags
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import rounded
from conformance.skus.registry import Sku
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import unrounded

# float32 counts as this many bits less precise, since kernels use approximate exp, rsqrt and division.
_APPROXIMATE_BITS = 2
# Rounding to m mantissa bits gives a relative error whose root mean square is this times 2^-m.
RMS_OF_ROUNDING = 0.21
# This many values are rounded at once. On a CPU they stay in the cache.
_CHUNK, _CHUNK_OF_A_GPU = 1 << 15, 1 << 23
# A run's factors repeat after this many values. It is a prime, so that no row's length lines up with it.
_FACTORS = 32_749
# cuBLAS splits a K of this length or more. Its partial sums then add about this many times one rounding's error.
_SPLIT_FROM, _SPLIT_ROUNDINGS = 1024, 2
# A tensor-core model runs on this many rows and columns of a matmul.
_MODELLED_SIDE = 16


@dataclass(frozen=True)
class Precision:
    """What is known of the kernel. It rounds a matmul's `operands`, and may round those of a sum to `stored`.

    `finest` is the type in which it computes, and `sizes` are the numbers of elements in its results.
    """

    sku: Sku
    operands: Format
    stored: Format
    finest: Format
    sizes: frozenset[int]
    # For each operand format and K, the bias and the scatter of the SKU's adder on the reference's own data.
    adders: dict[tuple[Format, int], tuple[float, float]] = field(default_factory=dict)

    def error_of_split_k(self, fmt: Format, terms: int) -> float:
        """Unless its flag is off, torch's own 16-bit matmul on a GPU may round partial sums to that type."""
        if fmt.bits != 16 or self.sku.id == "cpu" or terms < _SPLIT_FROM:
            return 0.0
        is_allowed = Flags().allowance(self.sku, fmt, fmt).output_partials
        return _SPLIT_ROUNDINGS * RMS_OF_ROUNDING * 2.0**-fmt.mantissa_bits if is_allowed else 0.0

    def measure_adder(self, a: torch.Tensor, b: torch.Tensor, fmt: Format) -> None:
        """Runs the model of the tensor core on a few rows and columns, with no promotion to float32."""
        if not self.sku.arithmetic or fmt in (FP32, FP64) or not (a.numel() and b.numel()):
            return
        # The tensor core itself truncates float32 operands to TF32.
        given = FP32 if fmt == TF32 else fmt
        left, right = _some_rows(a, given), _some_rows(b.mT, given).T
        gemm = Gemm(left, right, given, given, FP32)
        allowance = Allowance.of(self.sku, given, FP32, fast_accum=True, tf32=True)
        usable = gemm.size > 0
        errors = (unrounded(gemm, allowance.native_plan) - gemm.exact)[usable] / gemm.size[usable]
        exact = gemm.exact[usable] / gemm.size[usable]
        if exact.any():
            bias = float(errors @ exact / (exact @ exact))
            found = abs(bias), float(np.sqrt(np.mean((errors - bias * exact) ** 2)))
            before = self.adders.get((fmt, len(right)), (0.0, 0.0))
            self.adders[fmt, len(right)] = max(found[0], before[0]), max(found[1], before[1])


def _some_rows(matrices: torch.Tensor, fmt: Format) -> np.ndarray:
    """Rows spread over a batch of matrices, each scaled into the range of `fmt` and rounded to it."""
    count = math.prod(matrices.shape[:-1])
    places = np.unravel_index(np.unique(np.linspace(0, count - 1, _MODELLED_SIDE).astype(int)), matrices.shape[:-1])
    rows = matrices[tuple(map(torch.from_numpy, places))].nan_to_num(0, 0, 0).cpu().numpy()
    largest = np.abs(rows).max(axis=1, keepdims=True)
    return rounded(rows / np.where(largest > 0, largest, 1) * min(fmt.max, 256), fmt)


def _chunks(x: torch.Tensor) -> Sequence[torch.Tensor]:
    """Flat views of all of `x`, or where its elements have gaps between them, `x` itself."""
    in_memory_order = x.permute(sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]))
    if not in_memory_order.is_contiguous():
        return [x]
    return torch.split(in_memory_order.view(-1), _CHUNK if x.is_cpu else _CHUNK_OF_A_GPU)


def is_whole(x: torch.Tensor) -> bool:
    """Whether all the values are integers, as counts are. Their sums are exact."""
    return not any(chunk.frac().any() for chunk in _chunks(x))


class Noise:
    """One noisy run. It rounds for real, but on a grid of its own: the format's values, times a random factor.

    So each value gets a fresh error in each run, while a second rounding to the same format changes nothing. In
    every other run all values share one factor, so that equal values err alike. In the rest they err independently.
    """

    def __init__(self, precision: Precision, seed: int) -> None:
        self.precision, self._random = precision, np.random.default_rng(seed)
        self._factors = torch.from_numpy(self._random.uniform(0.5, 1, _FACTORS if seed % 2 else 1))

    def _factor_for(self, chunk: torch.Tensor) -> torch.Tensor | float:
        if len(self._factors) == 1 or chunk.ndim != 1:
            return float(self._factors[0])
        self._factors = self._factors.to(chunk.device)
        if len(self._factors) < len(chunk):
            self._factors = self._factors.repeat(ceil_div(len(chunk), len(self._factors)))
        return self._factors[: len(chunk)]

    def normal(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32)).to(device, torch.float64)

    def round_(self, x: torch.Tensor, fmt: Format, error: float = 0.0) -> torch.Tensor:
        """Rounds in place, to `fmt` or more coarsely if that is needed for a relative `error`. Nothing overflows."""
        fmt = self.precision.finest if fmt == FP64 else fmt
        bits = fmt.mantissa_bits - (_APPROXIMATE_BITS if fmt in (FP32, FP64) else 0)
        if error:
            bits = min(bits, max(math.floor(math.log2(RMS_OF_ROUNDING / error)), 1))
        # Values that are all exact, as positions and masks are, must stay so for the floor or the index that follows.
        unused_bits = (1 << FP64.mantissa_bits - fmt.mantissa_bits) - 1
        is_exact = not error and not any((chunk.view(torch.int64) & unused_bits).any() for chunk in _chunks(x))
        step = 1 << FP64.mantissa_bits - bits
        # Adding this and taking it away rounds to a multiple of the smallest subnormal.
        shifter = 1.5 * 2.0**FP64.mantissa_bits * fmt.min_positive if fmt.exponent_bits < FP32.exponent_bits else 0
        for chunk in _chunks(x):
            factor = self._factor_for(chunk)
            if not is_exact:
                chunk.mul_(factor).view(torch.int64).add_(step // 2).bitwise_and_(-step)
            if shifter:
                chunk.add_(shifter).sub_(shifter)
            if not is_exact:
                chunk.div_(factor)
        return x

    def operand(self, x: torch.Tensor, fmt: Format) -> torch.Tensor:
        """A rounded copy. A kernel scales a tensor into the range of an fp8 type before it rounds."""
        largest = float(x.nan_to_num(0, 0, 0).abs_().max()) if fmt.narrow and x.numel() else 0.0
        if not largest:
            return self.round_(x.clone(), fmt)
        scale = 2.0 ** math.floor(math.log2(fmt.max / largest))
        return self.round_(x * scale, fmt).div_(scale)

    def error_of_a_sum(self, terms: int) -> float:
        """As a share of the root of the summed squares of the terms and of the result."""
        return self.precision.finest.unit_roundoff / 2 * math.sqrt(terms)

    def terms(self, x: torch.Tensor, axes: Sequence[int], error: float) -> torch.Tensor:
        """Each term of a sum along `axes` with an error of its own, which adds up as the sum's roundings do."""
        summed = {axis % max(x.ndim, 1) for axis in axes}
        shape = [size if axis in summed else 1 for axis, size in enumerate(x.shape)]
        return x * (1 + error * self.normal(shape, x.device))

    def shrink_(self, x: torch.Tensor, bias: float) -> torch.Tensor:
        """A tensor core truncates, which makes all its results a little small. Promotion removes part of that."""
        return x.mul_(1 - bias * self._random.uniform(0, 1)) if bias else x
