"""A plain product, with an optional bias. Its inputs are those of addmm, less what needs alpha or beta."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import GEMM_FLOATS, OCP_FP8, Format, format_of, stored_format
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.check import Options
from conformance.engine.samples import PLAIN, TRANSPOSED, Data, Operand, Sample, picks
from conformance.engine.shapes import Space
from conformance.ops.gemm.addmm_inputs import AddmmInputs
from conformance.ops.gemm.check import GemmCheck, pooled, turned
from conformance.ops.gemm.flags import Flags
from conformance.ops.gemm.inputs import distributions, sweep
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.skus.registry import Sku
from conformance.tensorcore.allowance import Allowance


@dataclass(kw_only=True)
class MatmulCheck(GemmCheck):
    kind = "matmul"
    keyword_operands = ("bias",)
    takes_plain_copies = False

    dtype: Format
    flags: Flags = field(default_factory=Flags)
    weights: str = "kn"
    bias: bool = False

    def __post_init__(self) -> None:
        self.accepts = self.accepts.needing(1, 1, 1)

    @staticmethod
    def of(dtype: object, out_dtype: object, sku: Sku, flags: Flags, accepts: Accepts) -> "MatmulCheck":
        operand = format_of(dtype, GEMM_FLOATS)
        out = format_of(out_dtype or operand, GEMM_FLOATS + OCP_FP8, "out_dtype")
        return MatmulCheck(
            dtype=operand, out=out, allowance=flags.allowance(sku, operand, out), flags=flags, accepts=accepts
        )

    def options(self) -> dict[str, Any]:
        own = {"dtype": self.dtype.name, "out": self.out.name, "weights": self.weights, "bias": self.bias}
        return {**own, "allowance": self.allowance.options(), "flags": self.flags.options(), **self.accepts.options()}

    @classmethod
    def from_options(cls, options: Options) -> "MatmulCheck":
        return cls(
            dtype=stored_format(options["dtype"]),
            out=stored_format(options["out"]),
            weights=options["weights"],
            bias=options["bias"],
            allowance=Allowance.from_options(options["allowance"]),
            flags=Flags.from_options(options["flags"]),
            accepts=Accepts.from_options(options),
        )

    @property
    def _inputs(self) -> AddmmInputs:
        return AddmmInputs(self.dtype, self.accepts, (1,), False, self.dense_probe_is_exact, fp16_scalars=True)

    @property
    def free_layouts(self) -> tuple[str, ...]:
        return "a", "b"

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        for name, layout in (("a", PLAIN), ("b", TRANSPOSED if self.weights == "nk" else PLAIN)):
            if sample[name].layout != layout:
                yield sample.with_operands(**{name: sample[name].laid_out(layout)})
        yield from super().smaller(sample, position)

    def _plain(self, sample: Sample) -> Sample:
        """A layout that was meant for the tensor [N, K] is the other one for b."""
        b = sample["b"]
        if self.weights == "nk":
            b = b.laid_out(replace(b.layout, transposed=not b.layout.transposed))
        operands = {"a": sample["a"], "b": b}
        if self.bias:
            bias = sample["c"] if sample.scalars["beta"] else distributions.zeros_like(sample["c"])
            operands["bias"] = Operand(bias.bits, bias.fmt)
        return Sample(sample.name, operands, data=sample.data)

    def sample(self, fill: str, shape: Shape, seed: int = 0) -> Sample:
        return self._plain(self._inputs.sample(fill, shape, (1.0, 1.0), layouts=self._inputs.aligned(seed), seed=seed))

    def directed(self, depth: str) -> Iterable[Sample]:
        return map(self._plain, self._inputs.directed(depth))

    def supplement(self, depth: str) -> Iterable[Sample]:
        yield from map(self._plain, self._inputs.aligned_tails())
        if self.bias:
            sample = self.sample("normal", (32, 48, 16))
            yield replace(
                sample.with_operands(a=distributions.zeros_like(sample["a"])),
                name="the bias alone",
                data=Data.ROUNDED_ONCE,
            )

    def generated(self) -> st.SearchStrategy[Sample]:
        return self._inputs.generated().map(self._plain)

    def space(self, depth: str) -> Space:
        return sweep.space(depth)

    def pool(self, fill: str, k: int, variant: int) -> Sample:
        return self._plain(self._inputs.pool(fill, k, variant))

    def repeated(self, pool: Sample, m: int, n: int, salt: int = 0) -> Sample:
        rows, cols = picks(m, pool["a"].shape[0], salt=salt), picks(n, pool["b"].shape[1], salt=salt)
        operands = {"a": sweep.taken(pool["a"], rows), "b": sweep.taken(pool["b"], cols=cols)}
        if self.bias:
            operands["bias"] = pool["bias"].with_bits(pool["bias"].bits[cols])
        return pooled(pool, rows, cols, **operands)

    def period(self, cols: int) -> Sample:
        return self._plain(self._inputs.period(cols))

    def accumulator_probes(self) -> Iterable[Sample]:
        return [self.sample("dense", (16, 16, k)) for k in (512, 2048)]

    def settings(self) -> AbstractContextManager[object]:
        return self.flags.applied(self.dtype)

    def settings_source(self) -> list[str]:
        return self.flags.source(self.dtype)

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        return sample.with_operands(b=turned(sample["b"])).operands if self.weights == "nk" else sample.operands

    def may_refuse(self, sample: Sample) -> str:
        plain = all(each.layout.is_contiguous(each.shape) for each in self.arguments(sample).values())
        return "" if plain else "views that are not contiguous"

    def coded(self, sample: Sample) -> CodedGemm:
        gemm = Gemm(sample["a"].bits, sample["b"].bits, self.dtype, self.dtype, self.out)
        return CodedGemm(
            replace(gemm, addend=np.broadcast_to(sample["bias"].bits, gemm.shape) if self.bias else None), self.dtype
        )

    def cropped(self, sample: Sample, rows: slice, cols: slice, terms: slice) -> Sample:
        parts = {"a": (rows, terms), "b": (terms, cols), "bias": (cols,)}
        return sample.with_operands(
            **{name: each.with_bits(each.bits[parts[name]]) for name, each in sample.operands.items()}
        )
