"""addmm in bf16, fp16, float32 and TF32."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import GEMM_FLOATS, format_of, stored_format
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.check import Options
from conformance.engine.diagnose.shrink import plain_layouts
from conformance.engine.samples import Sample, picks
from conformance.engine.shapes import Space
from conformance.ops.gemm.addmm_inputs import AddmmInputs
from conformance.ops.gemm.check import GemmCheck, pooled
from conformance.ops.gemm.flags import Flags
from conformance.ops.gemm.inputs import sweep
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.skus.registry import Sku
from conformance.tensorcore.allowance import Allowance


@dataclass(kw_only=True)
class AddmmCheck(GemmCheck):
    kind = "addmm"

    flags: Flags = field(default_factory=Flags)
    addend_ranks: tuple[int, ...] = (2, 1)
    allow_empty: bool = True

    def __post_init__(self) -> None:
        self.accepts = self.accepts.needing(1, 1, 1)

    @staticmethod
    def of(dtype: object, sku: Sku, flags: Flags, accepts: Accepts) -> "AddmmCheck":
        out = format_of(dtype, GEMM_FLOATS)
        return AddmmCheck(out=out, allowance=flags.allowance(sku, out, out), flags=flags, accepts=accepts)

    def options(self) -> dict[str, Any]:
        return {
            "out": self.out.name,
            "allowance": self.allowance.options(),
            "flags": self.flags.options(),
            "addend_ranks": list(self.addend_ranks),
            "allow_empty": self.allow_empty,
            **self.accepts.options(),
        }

    @classmethod
    def from_options(cls, options: Options, **more: Any) -> "AddmmCheck":
        return cls(
            out=stored_format(options["out"]),
            allowance=Allowance.from_options(options["allowance"]),
            flags=Flags.from_options(options["flags"]),
            addend_ranks=tuple(options["addend_ranks"]),
            allow_empty=options["allow_empty"],
            accepts=Accepts.from_options(options),
            **more,
        )

    @property
    def inputs(self) -> AddmmInputs:
        limits = self.allow_empty, self.dense_probe_is_exact, self.allowance.fp16_accumulation
        return AddmmInputs(self.out, self.accepts, self.addend_ranks, *limits)

    @property
    def tiled_operands(self) -> tuple[str, ...]:
        return ("a",) if 1 in self.addend_ranks else ("a", "c")

    @property
    def free_layouts(self) -> tuple[str, ...]:
        return "a", "b", "c"

    def directed(self, depth: str) -> Iterable[Sample]:
        return self.inputs.directed(depth)

    def supplement(self, depth: str) -> Iterable[Sample]:
        yield from self.inputs.aligned_tails()
        yield from self.inputs.dominant_arguments()

    def space(self, depth: str) -> Space | None:
        return sweep.space(depth)

    def pool(self, fill: str, k: int, variant: int) -> Sample:
        return self.inputs.pool(fill, k, variant)

    def repeated(self, pool: Sample, m: int, n: int, salt: int = 0) -> Sample:
        a, b, c = (pool[name] for name in "abc")
        rows, cols = picks(m, a.shape[0], salt=salt), picks(n, b.shape[1], salt=salt)
        addend = sweep.taken(c, rows, cols) if c.bits.ndim == 2 else c.with_bits(c.bits[cols])
        return pooled(pool, rows, cols, a=sweep.taken(a, rows), b=sweep.taken(b, cols=cols), c=addend)

    def generated(self) -> st.SearchStrategy[Sample] | None:
        return self.inputs.generated()

    def period(self, cols: int) -> Sample:
        return self.inputs.period(cols)

    def accumulator_probes(self) -> Iterable[Sample]:
        return [self.inputs.sample("dense", (16, 16, k)) for k in (512, 2048)]

    def settings(self) -> AbstractContextManager[object]:
        return self.flags.applied(self.out)

    def settings_source(self) -> list[str]:
        return self.flags.source(self.out)

    def coded(self, sample: Sample) -> CodedGemm:
        a, b, scalars = sample["a"].bits, sample["b"].bits, sample.scalars
        addend = np.broadcast_to(sample["c"].bits, (len(a), b.shape[1]))
        return CodedGemm(Gemm(a, b, self.out, self.out, self.out, scalars["alpha"], scalars["beta"], addend), self.out)

    def cropped(self, sample: Sample, rows: slice, cols: slice, terms: slice) -> Sample:
        a, b, c = (sample[name] for name in "abc")
        addend = c.with_bits(c.bits[(rows, cols)[-c.bits.ndim :]])
        return sample.with_operands(a=a.with_bits(a.bits[rows, terms]), b=b.with_bits(b.bits[terms, cols]), c=addend)

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        yield from plain_layouts(sample)
        yield from super().smaller(sample, position)
