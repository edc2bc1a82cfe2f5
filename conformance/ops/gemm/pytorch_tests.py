"""Two addmm tests from PyTorch's own suite, with their original inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from conformance.catalogue.gemm import FIXED_TOLERANCE
from conformance.core.formats import BF16, FP16, Format
from conformance.core.records import Tolerance
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Outputs, Terms
from conformance.engine.overrides import overridden
from conformance.engine.parts import Inputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Data, Operand, Sample
from conformance.ops.gemm.flags import flags_in_force
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.result import Result
from conformance.ops.gemm.spec import SIZES, GemmSpec
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import encode, rounded

FIXED_ATOL, FIXED_RTOL = {BF16: 10.0, FP16: 0.7}, 0.2
_SEED, _DRAWS_AT_ONCE, _ROWS_AT_ONCE = 1234, 1 << 22, 1024


def _draws(start: int, count: int, dtype: Format) -> Array:
    """Codes of upstream's random values, from this place in its stream. They are uniform on [-9, 9).

    torch's CPU generator is MT19937, and each element took the low bits of one 32-bit draw as a fraction.
    """
    generator = np.random.MT19937()
    generator.state = np.random.RandomState(_SEED).get_state(legacy=False)  # type: ignore[assignment]
    generator.random_raw(start, output=False)
    steps = 1 << (dtype.mantissa_bits + 1)
    codes = encode(np.arange(steps) / steps * 18 - 9, dtype)
    parts = (generator.random_raw(min(_DRAWS_AT_ONCE, count - done)) for done in range(0, count, _DRAWS_AT_ONCE))
    return np.concatenate([codes[(part % steps).astype(np.intp)] for part in parts])


def upstream_sample(dtype: Format, size: int, slab: int | None = None) -> Sample:
    """The inputs of PyTorch's `cublas_addmm` test when it failed on B200. A slab is the corner of the whole product."""
    m, n = size + 1, size + 2
    rows, cols = min(m, slab or m), min(n, slab or n)
    # They are drawn in the order beta, c, a, b.
    c = _draws(1, rows * n, dtype).reshape(rows, n)[:, :cols]
    a = _draws(1 + m * n, rows * size, dtype).reshape(rows, size)
    b = _draws(1 + m * n + m * size, size * n, dtype).reshape(size, n)[:, :cols].copy()
    scalars = {"beta": float(Operand(_draws(0, 1, dtype), dtype).values[0]), "alpha": 1.0}
    operands = {"c": Operand(c, dtype), "a": Operand(a, dtype), "b": Operand(b, dtype)}
    return Sample(f"size {size}", operands, scalars, Data.GIVEN, axes=SIZES)


def fixed_tolerance_errors(gemm: Gemm, got: Array) -> tuple[Array, Array]:
    """Upstream's reference is a CPU float32 addmm, rounded to the dtype. Returns it and the error from it."""
    product = gemm.a.astype(np.float32) @ gemm.b.astype(np.float32)
    reference = rounded(product + gemm.scaled_addend.astype(np.float32), gemm.out)
    return reference, np.abs(reference - got)


@dataclass(frozen=True)
class _OneInput(Inputs):
    make: Callable[[], Sample]

    def fixed(self, depth: str) -> Iterator[Sample]:
        yield self.make()


@dataclass(kw_only=True)
class _PyTorchTest(Check):
    """A check with one input, which is upstream's and stays whole. The addmm cases are the ones that diagnose."""

    spec: GemmSpec

    @property
    def parts(self) -> Parts:
        settings = partial(flags_in_force, self.spec.flags, (self.spec.a,))
        return Parts(settings=settings)

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.spec.out, sample.shape[:2])]


@dataclass(kw_only=True)
class UpstreamAddmmCheck(_PyTorchTest):
    """The derived tolerance decides. A miss of the fixed one is a warning, and an override replaces that one."""

    kind = "addmm-upstream"

    size: int
    slab: int | None = None

    @property
    def inputs(self) -> Inputs:
        return _OneInput(partial(upstream_sample, self.spec.out, self.size, self.slab))

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        whole, override = self.spec.gemm(sample), terms.override
        for top in range(0, len(whole.a), _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            gemm, got = whole.select(rows, slice(None)), Operand(outputs[0][rows], self.spec.out)
            yield from judge(Result(gemm, self.spec.allowance, got.bits, sample.data))

            reference, error = fixed_tolerance_errors(gemm, got.values)
            allowed = FIXED_ATOL[self.spec.out] + FIXED_RTOL * np.abs(got.values)
            name = f"PyTorch's fixed tolerance (atol {FIXED_ATOL[self.spec.out]:g}, rtol {FIXED_RTOL})"
            tolerance = None
            if override:
                name, own = f"the override {override[0]}", Tolerance(rule=self.spec.allowance.describe())
                allowed, tolerance = overridden(override, own, error, got.values, allowed, np.isfinite(allowed))
            wrong = ~(error <= allowed)
            yield Comparison(
                "fixed tolerance",
                wrong,
                got,
                Operand.of(reference, self.spec.out),
                regions=[FIXED_TOLERANCE],
                note=f"from row {top:,} on miss {name}, by an error of up to {error.max(where=wrong, initial=0):g}",
                advisory=True,
                counted=False,
                tolerance=tolerance,
            )


@dataclass(kw_only=True)
class SplitKDetector(_PyTorchTest):
    """Halves of K that cancel, each far beyond fp16's range: a partial kept in fp16 gives Inf or NaN."""

    kind = "split-k-detector"

    side: int

    @property
    def inputs(self) -> Inputs:
        return _OneInput(self._cancelling_halves)

    def _cancelling_halves(self) -> Sample:
        k = 32_768
        signs = np.where(np.arange(k) < k // 2, 1.0, -1.0)[:, None]
        values = {"c": np.zeros(self.side), "a": np.full((self.side, k), FP16.max), "b": signs * np.ones(self.side)}
        operands = {name: Operand.of(each, FP16) for name, each in values.items()}
        return Sample("halves that cancel", operands, {"beta": 1.0, "alpha": 1.0}, axes=SIZES)

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        got, zero = Operand(outputs[0], FP16), Operand(np.zeros_like(outputs[0]), FP16)
        overflowed = ~np.isfinite(got.values)
        problem = "The kernel holds a partial sum in fp16, where it overflows." if overflowed.all() else ""
        yield Comparison("overflow", overflowed, got, zero, problem=problem)
        note = "are not the 0 that PyTorch's test expects, as happens when float32 sums of uneven parts round"
        inexact = np.isfinite(got.values) & (got.values != 0)
        yield Comparison("zero", inexact, got, zero, note=note, advisory=True, counted=False)
