"""A float8 training `Linear`: the forward product and both gradients, each from its own dynamic casts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from conformance import context
from conformance.cases.samples import Operand, Sample, seeded
from conformance.checks.base import Check, Comparison, Outputs, Returned
from conformance.checks.flags import Flags
from conformance.checks.gemm_layers import judge_gemm
from conformance.formats import BF16, E4M3, E5M2, FP32, Format
from conformance.reference.compiled import Array
from conformance.reference.dynamic import dynamic_scale, scaled_codes
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import encode, f32, values_of
from conformance.tensorcore.allowance import Allowance

_FULL_PRECISION = Flags(reduced_reduction=False, fp16_accumulation=False, tf32=False)


@dataclass(kw_only=True)
class LinearCheck(Check):
    """fn(x, weight, grad_output) returns (y, grad_input, grad_weight).

    `dtypes` are those of input, weight and grad_output; None takes the recipe's. With `emulate` torchao
    decodes both operands and multiplies in float32.
    """

    kind = "float8-linear"

    sku: str
    dtype: Format
    recipe: str
    emulate: bool
    dtypes: tuple[Format, Format, Format] | None = None

    @contextmanager
    def settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            for dtype in (self.dtype, FP32):
                stack.enter_context(_FULL_PRECISION.applied(dtype))
            yield

    def _sample(self, m: int, k: int, n: int, seed: int = 0, one_signed: bool = False) -> Sample:
        rng = seeded("linear", m, k, n, seed)
        operands = {}
        for name, shape, size in (("x", (m, k), 1), ("weight", (n, k), 0.05), ("grad_output", (m, n), 0.003)):
            values = rng.random(shape) if one_signed else rng.standard_normal(shape)
            # Uneven rows and columns, so that a scale taken along the wrong axis shows.
            spread = np.exp2(rng.uniform(-1, 1, (shape[0], 1)) + rng.uniform(-1, 1, shape[1]))
            operands[name] = Operand.of(values * spread * size, self.dtype)
        return Sample(f"M={m}, K={k}, N={n}", operands, kind="given")

    def directed(self, depth: str) -> Iterator[Sample]:
        yield from (self._sample(16, 32, 48), self._sample(80, 64, 96), self._sample(48, 272, 32, one_signed=True))

    def generated(self) -> st.SearchStrategy[Sample]:
        size = st.integers(1, 3).map(lambda count: 16 * count)
        return st.builds(self._sample, size, size, size, st.integers(0, 2**16)).map(
            lambda each: replace(each, kind="directed")
        )

    def returns(self, sample: Sample) -> list[Returned]:
        like = {"y": "grad_output", "grad_input": "x", "grad_weight": "weight"}
        return [Returned(name, self.dtype, sample[other].shape) for name, other in like.items()]

    def compare(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        x, weight, grad = (operand.values for operand in sample.operands.values())
        rowwise, high_precision = self.recipe != "tensorwise", self.recipe == "rowwise_with_gw_hp"
        for_x, for_weight, for_grad = self.dtypes or (E4M3, E4M3, E4M3 if rowwise else E5M2)
        products = {
            "y": self._quantized(x, weight.T, for_x, for_weight, rowwise),
            "grad_input": self._quantized(grad, weight, for_grad, for_weight, rowwise and not high_precision),
            "grad_weight": Gemm(grad.T, x, self.dtype, self.dtype, self.dtype)
            if high_precision
            else self._quantized(grad.T, x, for_grad, for_x, rowwise),
        }
        now = context.current()
        for (name, gemm), output in zip(products.items(), outputs, strict=True):
            quantized, fast = gemm.scale_a is not None, name == "y"
            operand = FP32 if quantized and self.emulate else gemm.a_format
            allowance = Allowance.of(now.sku(self.sku), operand, gemm.out, fast_accum=fast)
            if quantized and rowwise and not self.emulate:
                # torchao takes these through bf16, and without fast accumulation scales them afterwards.
                gemm, allowance = replace(gemm, out=BF16), replace(allowance, rounds_twice=not fast)
                output = encode(values_of(output, self.dtype), BF16)
            yield from judge_gemm(gemm, allowance, output, sample.kind, now.claims.override, prefix=f"{name} ")

    def _quantized(self, a: Array, b: Array, a_format: Format, b_format: Format, b_by_column: bool) -> Gemm:
        rowwise = self.recipe != "tensorwise"
        scale_a = dynamic_scale(a, a_format, -1 if rowwise else None, rowwise)
        scale_b = dynamic_scale(b, b_format, 0 if b_by_column else None, rowwise)
        return Gemm(
            values_of(scaled_codes(a, scale_a, a_format), a_format),
            values_of(scaled_codes(b, scale_b, b_format), b_format),
            a_format,
            b_format,
            self.dtype,
            scale_a=np.broadcast_to(f32(1 / scale_a), (len(a), 1)),
            scale_b=np.broadcast_to(f32(1 / scale_b), (1, b.shape[1])),
        )
