"""Scaled fp8 GEMMs, with the arguments laid out as `torch._scaled_mm` takes them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.cases.samples import Operand, Sample
from conformance.cases.scaled_mm import SCALINGS, ScaledMmCases, expanded_scales, scale_strides
from conformance.checks.gemm import GemmCheck
from conformance.formats import E8M0, Format
from conformance.reference.gemm import Gemm
from conformance.reference.mx import swizzle_scales
from conformance.tensors import torch_dtype


@dataclass(kw_only=True)
class ScaledMmCheck(GemmCheck):
    kind = "scaled-mm"
    keyword_operands = ("bias", "scale_result")

    a: Format
    b: Format
    scaling: str
    fast_accum: bool
    scale_layout: str = "swizzled"
    bias: bool = False
    scale_result: bool = False

    def __post_init__(self) -> None:
        self.accepts = self.accepts.also(*SCALINGS[self.scaling][1])

    @property
    def _cases(self) -> ScaledMmCases:
        extras = self.bias, self.scale_result, self.dense_probe_is_exact
        return ScaledMmCases(self.a, self.b, self.out, self.scaling, self.accepts, *extras)

    def directed(self, depth: str) -> Iterable[Sample]:
        return self._cases.directed(depth)

    def generated(self) -> st.SearchStrategy[Sample]:
        return self._cases.generated()

    def period(self, cols: int) -> Sample:
        return self._cases.period(cols)

    def accumulator_probes(self) -> Iterable[Sample]:
        return [self._cases.sample("dense", (16, 16, k)) for k in (512, 2048)]

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        a, b = sample["scale_a"], sample["scale_b"]
        if self.scaling == "mx" and self.scale_layout == "swizzled":
            a, b = Operand(swizzle_scales(a.bits), E8M0), Operand(swizzle_scales(b.bits.T), E8M0)
        else:
            a, b = map(Operand.laid_out, (a, b), scale_strides(self.scaling, self.scale_layout))
        return sample.with_operands(scale_a=a, scale_b=b).operands

    def keywords(self, sample: Sample) -> dict[str, Any]:
        return {"out_dtype": torch_dtype(self.out.name), "use_fast_accum": self.fast_accum}

    def gemm(self, sample: Sample) -> Gemm:
        scale_a, scale_b = expanded_scales(sample, self.scaling)
        gemm = Gemm(sample["a"].values, sample["b"].values, self.a, self.b, self.out)
        return replace(
            gemm,
            addend=np.broadcast_to(sample["bias"].values, gemm.shape) if self.bias else None,
            scale_a=scale_a,
            scale_b=scale_b,
            scale_block=SCALINGS[self.scaling][0],
            scale_result=float(sample["scale_result"].values) if self.scale_result else 1.0,
        )

    def cropped(self, sample: Sample, rows: slice, cols: slice, terms: slice) -> Sample:
        def coarse(part: slice, size: int) -> slice:
            return slice(part.start // size, part.stop // size) if size and part.stop else slice(None)

        blocks = coarse(terms, SCALINGS[self.scaling][0])
        parts = {"a": (rows, terms), "b": (terms, cols), "bias": (cols,)}
        if self.scaling != "tensor":
            parts |= {
                "scale_a": (rows, blocks),
                "scale_b": (blocks, coarse(cols, 128 if self.scaling == "128x128" else 1)),
            }
        return sample.with_operands(
            **{name: each.with_bits(each.bits[parts[name]]) for name, each in sample.operands.items() if name in parts}
        )
