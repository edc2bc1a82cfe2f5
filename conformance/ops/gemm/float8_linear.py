"""A float8 training `Linear`: the forward product and both gradients, each from its own dynamic casts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import BF16, E4M3, E5M2, FP32, Format
from conformance.core.scaling import dynamic
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Outputs, Terms
from conformance.engine.parts import Inputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Data, Operand, Sample, seeded
from conformance.ops.gemm.flags import Flags, flags_in_force
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.result import Result
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import encode, values_of
from conformance.reference.scales import quantize
from conformance.skus.registry import Sku
from conformance.tensorcore.allowance import Allowance

_FULL_PRECISION = Flags(reduced_reduction=False, fp16_accumulation=False, tf32=False)
# The recipe that leaves the weight's gradient in high precision, and scales the weight per tensor for the input's.
_HIGH_PRECISION = "rowwise_with_gw_hp"


@dataclass(frozen=True)
class LinearInputs(Inputs):
    dtype: Format

    def _sample(self, m: int, k: int, n: int, seed: int = 0, one_signed: bool = False) -> Sample:
        rng = seeded("linear", m, k, n, seed)
        operands = {}
        for name, shape, size in (("x", (m, k), 1), ("weight", (n, k), 0.05), ("grad_output", (m, n), 0.003)):
            values = rng.random(shape) if one_signed else rng.standard_normal(shape)
            # Uneven rows and columns, so that a scale taken along the wrong axis shows.
            spread = np.exp2(rng.uniform(-1, 1, (shape[0], 1)) + rng.uniform(-1, 1, shape[1]))
            operands[name] = Operand.of(values * spread * size, self.dtype)
        return Sample(f"M={m}, K={k}, N={n}", operands, data=Data.GIVEN)

    def fixed(self, depth: str) -> Iterator[Sample]:
        yield from (self._sample(16, 32, 48), self._sample(80, 64, 96), self._sample(48, 272, 32, one_signed=True))

    def generated(self) -> st.SearchStrategy[Sample]:
        size = st.integers(1, 3).map(lambda count: 16 * count)
        return st.builds(self._sample, size, size, size, st.integers(0, 2**16)).map(
            lambda each: replace(each, data=Data.DIRECTED)
        )


@dataclass(kw_only=True)
class LinearCheck(Check):
    """fn(x, weight, grad_output) returns (y, grad_input, grad_weight), and `allowances` has one for each.

    `dtypes` are those of input, weight and grad_output. With `emulate` torchao decodes both operands and
    multiplies in float32.
    """

    kind = "float8-linear"

    dtype: Format
    recipe: str
    emulate: bool
    dtypes: tuple[Format, ...]
    allowances: tuple[Allowance, ...]

    @staticmethod
    def of(sku: Sku, dtype: Format, recipe: str, emulate: bool, dtypes: tuple[Format, ...] | None) -> "LinearCheck":
        """Without `dtypes`, those of the recipe."""
        operand = FP32 if emulate else E4M3
        forward, backward = Allowance.of(sku, operand, dtype, fast_accum=True), Allowance.of(sku, operand, dtype)
        # Without fast accumulation, torchao applies row scales to a result that is already in bf16.
        backward = replace(backward, rounds_twice=recipe != "tensorwise" and not emulate)
        allowances = forward, backward, Allowance.of(sku, dtype, dtype) if recipe == _HIGH_PRECISION else backward
        dtypes = dtypes or (E4M3, E4M3, E5M2 if recipe == "tensorwise" else E4M3)
        return LinearCheck(dtype=dtype, recipe=recipe, emulate=emulate, dtypes=dtypes, allowances=allowances)

    @property
    def inputs(self) -> LinearInputs:
        return LinearInputs(self.dtype)

    @property
    def parts(self) -> Parts:
        settings = partial(flags_in_force, _FULL_PRECISION, (self.dtype, FP32))
        return Parts(settings=settings)

    def returns(self, sample: Sample) -> list[Returned]:
        like = {"y": "grad_output", "grad_input": "x", "grad_weight": "weight"}
        return [Returned(name, self.dtype, sample[other].shape) for name, other in like.items()]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        for (name, gemm), allowance, codes in zip(
            self._products(sample).items(), self.allowances, outputs, strict=True
        ):
            if gemm.scale_a is not None and self.recipe != "tensorwise" and not self.emulate:
                # torchao takes row-scaled products through bf16.
                gemm, codes = replace(gemm, out=BF16), encode(values_of(codes, self.dtype), BF16)
            for comparison in judge(Result(gemm, allowance, codes, sample.data, terms.override)):
                yield replace(comparison, layer=f"{name} {comparison.layer}")

    def _products(self, sample: Sample) -> dict[str, Gemm]:
        x, weight, grad = (operand.values for operand in sample.operands.values())
        for_x, for_weight, for_grad = self.dtypes
        products = {
            "y": self._quantized(x, weight.T, for_x, for_weight, self.recipe != "tensorwise"),
            "grad_input": self._quantized(grad, weight, for_grad, for_weight, self.recipe == "rowwise"),
        }
        if self.recipe == _HIGH_PRECISION:
            return products | {"grad_weight": Gemm(grad.T, x, self.dtype, self.dtype, self.dtype)}
        return products | {"grad_weight": self._quantized(grad.T, x, for_grad, for_x, self.recipe == "rowwise")}

    def _quantized(self, a: Array, b: Array, a_format: Format, b_format: Format, b_by_column: bool) -> Gemm:
        rowwise = self.recipe != "tensorwise"
        a, scale_a = quantize(a, a_format, dynamic(-1 if rowwise else None, power_of_two=rowwise))
        b, scale_b = quantize(b, b_format, dynamic(0 if b_by_column else None, power_of_two=rowwise))
        scale_a, scale_b = np.broadcast_to(scale_a, (len(a), 1)), np.broadcast_to(scale_b, (1, b.shape[1]))
        return Gemm(a, b, a_format, b_format, self.dtype, scale_a=scale_a, scale_b=scale_b)
