"""The errors of a matmul or a convolution in a reference: its operands' types, the SKU's adder and the keywords."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from conformance.core.formats import BF16, E4M3, FP16, FP32, FP64, TF32, Format
from conformance.ops.derived.noise.precision import KernelPrecision
from conformance.ops.derived.noise.rounding import Noise, is_whole, rounding_error
from conformance.ops.derived.tracing.wide import Origin, is_within, least_precise
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import rounded
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import unrounded

# Partial sums in the output type add about this many times one rounding's error.
_SPLIT_ROUNDINGS = 2
# An fp16 accumulator is rounded once for each instruction, which adds this many terms.
_TERMS_IN_A_STEP = 16
# A tensor-core model runs on this many rows and columns of a matmul.
_MODELLED_SIDE = 16
# The largest of that many normal errors is this many times their average. A short adder's errors have longer tails.
_USUAL_PEAK = 3


@dataclass(frozen=True)
class ProductOp:
    """One matmul or convolution on float64 values. `apply` computes it from any such pair of operands.

    `summed` has, for each operand, the axes along which it is summed, and `terms` counts the terms of one output.
    """

    apply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    operands: tuple[torch.Tensor, torch.Tensor]
    origins: tuple[Origin, Origin]
    summed: tuple[tuple[int, ...], tuple[int, ...]]
    terms: int
    is_matmul: bool
    precision: KernelPrecision
    # Whether it sums over the rows of its operands, as the gradient of a weight does.
    is_over_rows: bool = False

    def exact(self) -> torch.Tensor:
        return self.apply(*self.operands)

    @property
    def natural_format(self) -> Format:
        """The least precise type among the tensors that reach it. fp8 ones may be widened to the result's type."""
        formats = [origin.working for origin in self.origins]
        if any(origin.from_fp8 for origin in self.origins):
            formats.append(self.precision.stored)
        return least_precise(*formats)

    @property
    def operand_format(self) -> Format:
        return self.precision.freedoms.matmul_operands or self.natural_format

    @property
    def result_format(self) -> Format:
        """The type in which a kernel may store it. What comes only from float32 tensors stays float32."""
        return max(self.natural_format, self.precision.stored, key=lambda fmt: fmt.mantissa_bits)

    @property
    def adder_format(self) -> Format:
        """The type of operand that selects the tensor core's adder."""
        is_fp8 = all(origin.is_fp8 for origin in self.origins) or self.operand_format.narrow
        return E4M3 if is_fp8 else self.operand_format

    @property
    def partials_format(self) -> Format | None:
        """The 16-bit type in which a kernel could keep partial sums, if it has one."""
        fmt = least_precise(self.natural_format, self.precision.stored)
        return fmt if fmt in (BF16, FP16) else None

    @property
    def error_of_narrow_sums(self) -> float:
        freedoms, fmt, error = self.precision.freedoms, self.partials_format, 0.0
        if freedoms.reduced_reduction and fmt:
            error = _SPLIT_ROUNDINGS * rounding_error(fmt)
        if freedoms.fp16_accumulation and fmt == FP16:
            # On average the running sum has half the squared size of the last.
            error = max(error, rounding_error(FP16) * math.sqrt(max(self.terms / _TERMS_IN_A_STEP / 2, 1)))
        if freedoms.sums and self.is_over_rows:
            error = max(error, rounding_error(freedoms.sums) * math.sqrt(max(self.terms / _TERMS_IN_A_STEP / 2, 1)))
        return error


@dataclass
class Adders:
    """For each type of operand and each K, how the SKU's adder errs on the reference's own data.

    The first figure is the share by which truncation shrinks the results, and the second is the scatter around that.
    """

    errors: dict[tuple[Format, int], tuple[float, float]] = field(default_factory=dict)

    @property
    def truncate(self) -> bool:
        return any(shrinkage for shrinkage, _ in self.errors.values())

    def of(self, product: ProductOp) -> tuple[float, float]:
        return self.errors.get((product.adder_format, product.terms), (0.0, 0.0))

    def measure(self, product: ProductOp) -> None:
        """Runs the model of the tensor core on a few rows and columns."""
        (a, b), fmt, precision = product.operands, product.adder_format, product.precision
        if not (precision.sku.arithmetic and a.numel() and b.numel()) or fmt in (FP32, FP64):
            return
        if precision.freedoms.is_exact:
            return
        # The tensor core itself truncates float32 operands to TF32.
        given = FP32 if fmt == TF32 else fmt
        left, right = (a, b.mT) if product.is_matmul else (_in_rows_of(each, product.terms) for each in (a, b))
        gemm = Gemm(_some_rows(left, given), _some_rows(right, given).T, given, given, FP32)
        allowance = Allowance.of(precision.sku, given, FP32, fast_accum=precision.freedoms.fast_accum, tf32=True)
        usable = gemm.size > 0
        errors = (unrounded(gemm, allowance.native_plan) - gemm.exact)[usable] / gemm.size[usable]
        exact = gemm.exact[usable] / gemm.size[usable]
        if exact.any():
            gain = float(errors @ exact / (exact @ exact))
            rest = np.abs(errors - gain * exact)
            scatter = float(max(np.sqrt(np.mean(rest**2)), rest.max() / _USUAL_PEAK))
            before = self.of(product)
            self.errors[fmt, product.terms] = max(-gain, before[0]), max(scatter, before[1])

    def truncated(self, product: ProductOp) -> torch.Tensor:
        """The product, as small as the adder's truncation makes it."""
        return product.exact().mul_(1 - self.of(product)[0])

    def noisy(self, product: ProductOp, noise: Noise) -> tuple[torch.Tensor, float]:
        """The result, and any relative error that it has beyond one rounding."""
        fmt, operands = product.operand_format, list(product.operands)
        for index, origin in enumerate(product.origins):
            if not is_within(origin.format, fmt) and not (origin.is_fp8 and fmt.narrow):
                operands[index] = noise.operand(operands[index], fmt)
        scatter = max(self.of(product)[1], product.error_of_narrow_sums)
        if not scatter and all(map(is_whole, operands)):
            return product.apply(*operands), 0.0
        error = max(noise.error_of_a_sum(product.terms), scatter)
        if fmt.bits >= 32:
            # No rounding of the operands hides this error. If it were the same along a row, a softmax would cancel it.
            return product.apply(*(noise.jittered(each.contiguous(), error / math.sqrt(2)) for each in operands)), error
        smaller = int(operands[0].numel() > operands[1].numel())
        operands[smaller] = noise.terms(operands[smaller], product.summed[smaller], error)
        return product.apply(*operands), error


def _in_rows_of(operand: torch.Tensor, terms: int) -> torch.Tensor:
    """For a convolution, any of an operand's values stand for those that one output sums."""
    flat = operand.flatten()
    starts = torch.linspace(0, max(len(flat) // terms - 1, 0), _MODELLED_SIDE).long() * terms
    return flat[((starts[:, None] + torch.arange(terms)) % len(flat)).to(flat.device)]


def _some_rows(matrices: torch.Tensor, fmt: Format) -> Array:
    """Rows spread over a batch of matrices, each scaled into the range of `fmt` and rounded to it."""
    count = math.prod(matrices.shape[:-1])
    places = np.unravel_index(np.unique(np.linspace(0, count - 1, _MODELLED_SIDE).astype(int)), matrices.shape[:-1])
    rows = matrices[tuple(map(torch.from_numpy, places))].nan_to_num(0, 0, 0).cpu().numpy()
    largest = np.abs(rows).max(axis=1, keepdims=True)
    largest[largest == 0] = 1
    # A power of two keeps the low bits, whose loss is what is measured.
    scaled = rows * np.exp2(np.floor(np.log2(min(fmt.max, 2**15) / largest)))
    if fmt.narrow:
        # Codes that were multiplied by a scale come back when the largest becomes the largest code again.
        are_codes = (rounded(scaled, fmt) == scaled).all(axis=1, keepdims=True)
        scaled = np.where(are_codes, scaled, rows / largest * fmt.max)
    return rounded(scaled, fmt)
