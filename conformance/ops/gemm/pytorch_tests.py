"""Two addmm tests from PyTorch's own suite, with their original inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.catalogue.gemm import FIXED_TOLERANCE
from conformance.core.formats import BF16, FP16, Format
from conformance.core.records import Tolerance
from conformance.core.sizes import Shape
from conformance.engine.check import Options, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs
from conformance.engine.samples import Data, Operand, Sample, seeded
from conformance.ops.gemm.addmm import AddmmCheck
from conformance.ops.gemm.judge.compare import judge, override_allowance, with_override
from conformance.ops.gemm.judge.result import Result
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import encode, rounded

FIXED_ATOL, FIXED_RTOL = {BF16: 10.0, FP16: 0.7}, 0.2
_ROWS_AT_ONCE = 1024


def upstream_sample(dtype: Format, size: int, slab: int | None = None, seed: int = 0) -> Sample:
    """Uniform on [-9, 9). A slab has the same values as the corner of the whole product."""
    m, n = min(size + 1, slab or size + 1), min(size + 2, slab or size + 2)

    def uniform(name: str, *shape: int) -> Array:
        return encode(seeded("upstream", name, size, seed).random(shape, np.float32) * 18 - 9, dtype)

    operands = {"c": uniform("c", m, size + 2)[:, :n], "a": uniform("a", m, size), "b": uniform("b", n, size).T}
    scalars = {"beta": float(Operand(uniform("beta", 1), dtype).values[0]), "alpha": 1.0}
    return Sample(f"size {size}", {name: Operand(bits, dtype) for name, bits in operands.items()}, scalars, Data.GIVEN)


def fixed_tolerance_errors(gemm: Gemm, got: Array) -> tuple[Array, Array]:
    """Upstream's reference is a CPU float32 addmm, rounded to the dtype. Returns it and the error from it."""
    product = gemm.a.astype(np.float32) @ gemm.b.astype(np.float32)
    reference = rounded(product + gemm.scaled_addend.astype(np.float32), gemm.out)
    return reference, np.abs(reference - got)


@dataclass(kw_only=True)
class _OneInput(AddmmCheck):
    """The input is upstream's and stays whole. The addmm cases are the ones that diagnose."""

    def supplement(self, depth: str) -> Iterator[Sample]:
        return iter(())

    def generated(self) -> st.SearchStrategy[Sample] | None:
        return None

    def space(self, depth: str) -> None:
        return None

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        return iter(())

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        return None


@dataclass(kw_only=True)
class UpstreamAddmmCheck(_OneInput):
    """The derived tolerance decides. A miss of the fixed one is a warning, and an override replaces that one."""

    kind = "addmm-upstream"

    size: int
    slab: int | None = None

    def options(self) -> dict[str, Any]:
        return {**super().options(), "size": self.size, "slab": self.slab}

    @classmethod
    def from_options(cls, options: Options, **more: Any) -> AddmmCheck:
        return super().from_options(options, size=options["size"], slab=options["slab"])

    def directed(self, depth: str) -> Iterator[Sample]:
        yield upstream_sample(self.out, self.size, self.slab)

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        whole, override = self.gemm(sample), terms.override
        for top in range(0, len(whole.a), _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            gemm, got = whole.select(rows, slice(None)), Operand(outputs[0][rows], self.out)
            yield from judge(Result(gemm, self.allowance, got.bits, sample.data))

            reference, error = fixed_tolerance_errors(gemm, got.values)
            allowed = FIXED_ATOL[self.out] + FIXED_RTOL * np.abs(got.values)
            name, tolerance = (f"PyTorch's fixed tolerance (atol {FIXED_ATOL[self.out]:g}, rtol {FIXED_RTOL})", None)
            if override:
                allowed, name = (override_allowance(override[1], got.values, allowed), f"the override {override[0]}")
                tolerance = with_override(
                    Tolerance(rule=self.allowance.describe()), override[0], allowed, error / allowed
                )
            wrong = ~(error <= allowed)
            yield Comparison(
                "fixed tolerance",
                wrong,
                got,
                Operand.of(reference, self.out),
                regions=[FIXED_TOLERANCE],
                note=f"from row {top:,} on miss {name}, by an error of up to {error.max(where=wrong, initial=0):g}",
                advisory=True,
                counted=False,
                tolerance=tolerance,
            )


@dataclass(kw_only=True)
class SplitKDetector(_OneInput):
    """Halves of K that cancel, each far beyond fp16's range: a partial kept in fp16 gives Inf or NaN."""

    kind = "split-k-detector"

    side: int

    def options(self) -> dict[str, Any]:
        return {**super().options(), "side": self.side}

    @classmethod
    def from_options(cls, options: Options, **more: Any) -> AddmmCheck:
        return super().from_options(options, side=options["side"])

    def directed(self, depth: str) -> Iterator[Sample]:
        k = 32_768
        signs = np.where(np.arange(k) < k // 2, 1.0, -1.0)[:, None]
        values = {"c": np.zeros(self.side), "a": np.full((self.side, k), FP16.max), "b": signs * np.ones(self.side)}
        operands = {name: Operand.of(each, FP16) for name, each in values.items()}
        yield Sample("halves that cancel", operands, {"beta": 1.0, "alpha": 1.0})

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        got, zero = Operand(outputs[0], FP16), Operand(np.zeros_like(outputs[0]), FP16)
        yield Comparison("overflow", ~np.isfinite(got.values), got, zero)
        note = "are not the 0 that PyTorch's test expects, as happens when float32 sums of uneven parts round"
        inexact = np.isfinite(got.values) & (got.values != 0)
        yield Comparison("zero", inexact, got, zero, note=note, advisory=True, counted=False)

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        overflowed = not np.isfinite(Operand(observations[0].outputs[0], FP16).values).any()
        return "holds a partial sum in fp16, where it overflows" if overflowed else None
