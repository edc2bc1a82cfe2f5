"""addmm in bf16, fp16, float32 and TF32."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

from conformance.cases.addmm import AddmmCases
from conformance.cases.samples import Sample, Shape
from conformance.checks.flags import Flags
from conformance.checks.gemm import GemmCheck
from conformance.checks.shrinking import plain_layouts
from conformance.reference.gemm import Gemm


@dataclass(kw_only=True)
class AddmmCheck(GemmCheck):
    kind = "addmm"

    flags: Flags = field(default_factory=Flags)
    addend_ranks: tuple[int, ...] = (2, 1)
    allow_empty: bool = True

    def __post_init__(self) -> None:
        self.accepts = self.accepts.also(1, 1, 1)

    @property
    def _cases(self) -> AddmmCases:
        limits = self.allow_empty, self.dense_probe_is_exact, self.allowance.fp16_accumulation
        return AddmmCases(self.out, self.accepts, self.addend_ranks, *limits)

    @property
    def tiled_operands(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("a",) if 1 in self.addend_ranks else ("a", "c")

    def directed(self, depth: str) -> Iterable[Sample]:
        return self._cases.directed(depth)

    def supplement(self, depth: str) -> Iterable[Sample]:
        return self._cases.aligned_tails()

    def generated(self) -> st.SearchStrategy[Sample] | None:
        return self._cases.generated()

    def period(self, cols: int) -> Sample:
        return self._cases.period(cols)

    def accumulator_probes(self) -> Iterable[Sample]:
        return [self._cases.sample("dense", (16, 16, k)) for k in (512, 2048)]

    def settings(self) -> AbstractContextManager[object]:
        return self.flags.applied(self.out)

    def settings_source(self) -> list[str]:
        return self.flags.source(self.out)

    def gemm(self, sample: Sample) -> Gemm:
        a, b = sample["a"].values, sample["b"].values
        addend = np.broadcast_to(sample["c"].values, (len(a), b.shape[1]))
        return Gemm(a, b, self.out, self.out, self.out, sample.scalars["alpha"], sample.scalars["beta"], addend)

    def cropped(self, sample: Sample, rows: slice, cols: slice, terms: slice) -> Sample:
        a, b, c = (sample[name] for name in "abc")
        addend = c.with_bits(c.bits[(rows, cols)[-c.bits.ndim :]])
        return sample.with_operands(a=a.with_bits(a.bits[rows, terms]), b=b.with_bits(b.bits[terms, cols]), c=addend)

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        yield from plain_layouts(sample)
        yield from super().smaller(sample, position)
