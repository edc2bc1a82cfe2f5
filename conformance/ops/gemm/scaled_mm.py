"""Scaled fp8 GEMMs, with the arguments laid out as `torch._scaled_mm` takes them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.engine.accepts import Accepts
from conformance.engine.check import Options
from conformance.engine.samples import Operand, Sample, picks
from conformance.engine.shapes import Space
from conformance.errors import one_of
from conformance.formats import E8M0, GEMM_FLOATS, OCP_FP8, Format, format_of, stored_format
from conformance.ops.gemm import pools
from conformance.ops.gemm.check import GemmCheck, pooled
from conformance.ops.gemm.scaled_inputs import MULTIPLES, ScaledMmInputs, bias_format, expanded_scales, scale_strides
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.reference.mx import swizzle_scales
from conformance.scaling import GEMM_SCALINGS, TENSOR
from conformance.sizes import ceil_div
from conformance.skus.registry import Sku
from conformance.tensorcore.allowance import Allowance
from conformance.tensors import torch_dtype


@dataclass(kw_only=True)
class ScaledMmCheck(GemmCheck):
    kind = "scaled-mm"
    keyword_operands = ("bias", "scale_result")
    takes_plain_copies = False

    a: Format
    b: Format
    scaling: str
    fast_accum: bool
    scale_layout: str = "swizzled"
    bias: bool = False
    scale_result: bool = False

    def __post_init__(self) -> None:
        self.accepts = self.accepts.needing(*MULTIPLES[self.scaling])

    @staticmethod
    def of(
        a_dtype: object, b_dtype: object, out_dtype: object, scaling: str, fast_accum: bool, sku: Sku, accepts: Accepts
    ) -> "ScaledMmCheck":
        a, b = format_of(a_dtype, OCP_FP8, "a_dtype"), format_of(b_dtype, OCP_FP8, "b_dtype")
        out = format_of(out_dtype, GEMM_FLOATS + OCP_FP8, "out_dtype")
        blocks = GEMM_SCALINGS[one_of("scaling", scaling, GEMM_SCALINGS)][0]
        allowance = Allowance.of(sku, a, out, scaling=blocks, fast_accum=fast_accum)
        return ScaledMmCheck(
            a=a, b=b, out=out, scaling=scaling, fast_accum=fast_accum, allowance=allowance, accepts=accepts
        )

    def options(self) -> dict[str, Any]:
        return {
            "a": self.a.name,
            "b": self.b.name,
            "out": self.out.name,
            "allowance": self.allowance.options(),
            "scaling": self.scaling,
            "fast_accum": self.fast_accum,
            "scale_layout": self.scale_layout,
            "bias": self.bias,
            "scale_result": self.scale_result,
            **self.accepts.options(),
        }

    @classmethod
    def from_options(cls, options: Options) -> "ScaledMmCheck":
        return cls(
            a=stored_format(options["a"]),
            b=stored_format(options["b"]),
            out=stored_format(options["out"]),
            allowance=Allowance.from_options(options["allowance"]),
            scaling=options["scaling"],
            fast_accum=options["fast_accum"],
            scale_layout=options["scale_layout"],
            bias=options["bias"],
            scale_result=options["scale_result"],
            accepts=Accepts.from_options(options),
        )

    @property
    def inputs(self) -> ScaledMmInputs:
        extras = self.bias, self.scale_result, self.dense_probe_is_exact
        return ScaledMmInputs(self.a, self.b, self.out, self.scaling, self.accepts, *extras)

    def directed(self, depth: str) -> Iterable[Sample]:
        return self.inputs.directed(depth)

    def supplement(self, depth: str) -> Iterable[Sample]:
        return self.inputs.dominant_arguments()

    def space(self, depth: str) -> Space:
        return pools.QUICK if depth in ("brief", "quick") else pools.FULL

    def coverage_hint(self) -> str:
        return "" if self.accepts.ragged else " ragged=True adds the sizes that cuBLAS does not take."

    def pool(self, fill: str, k: int, variant: int) -> Sample:
        return self.inputs.pool(fill, k, variant)

    def repeated(self, pool: Sample, m: int, n: int) -> Sample:
        of_a, of_b = GEMM_SCALINGS[self.scaling]
        group = of_b.block[0] or 1
        rows, cols = picks(m, pool["a"].shape[0]), picks(n, pool["b"].shape[1], group)
        operands = {"a": pools.taken(pool["a"], rows), "b": pools.taken(pool["b"], cols=cols)}
        if of_a != TENSOR:
            operands["scale_a"] = pools.taken(pool["scale_a"], rows)
        if of_b != TENSOR:
            operands["scale_b"] = pools.taken(pool["scale_b"], cols=cols[::group] // group)
        if self.bias:
            operands["bias"] = pool["bias"].with_bits(pool["bias"].bits[cols])
        return pooled(pool, rows, cols, **operands)

    def generated(self) -> st.SearchStrategy[Sample]:
        return self.inputs.generated()

    def period(self, cols: int) -> Sample:
        return self.inputs.period(cols)

    def accumulator_probes(self) -> Iterable[Sample]:
        return [self.inputs.sample("dense", (16, 16, k)) for k in (512, 2048)]

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        a, b = sample["scale_a"], sample["scale_b"]
        if GEMM_SCALINGS[self.scaling][0].is_mx and self.scale_layout == "swizzled":
            a, b = Operand(swizzle_scales(a.bits), E8M0), Operand(swizzle_scales(b.bits.T), E8M0)
        else:
            a, b = map(Operand.laid_out, (a, b), scale_strides(self.scaling, self.scale_layout))
        return sample.with_operands(scale_a=a, scale_b=b).operands

    def keywords(self, sample: Sample) -> dict[str, Any]:
        return {"out_dtype": torch_dtype(self.out.name), "use_fast_accum": self.fast_accum}

    def coded(self, sample: Sample) -> CodedGemm:
        scale_a, scale_b = expanded_scales(sample, self.scaling)
        gemm = Gemm(sample["a"].bits, sample["b"].bits, self.a, self.b, self.out)
        codes = replace(
            gemm,
            addend=np.broadcast_to(sample["bias"].bits, gemm.shape) if self.bias else None,
            scale_a=scale_a,
            scale_b=scale_b,
            scaling=GEMM_SCALINGS[self.scaling][0],
            scale_result=float(sample["scale_result"].values) if self.scale_result else 1.0,
        )
        return CodedGemm(codes, bias_format(self.out))

    def cropped(self, sample: Sample, rows: slice, cols: slice, terms: slice) -> Sample | None:
        def coarse(part: slice, size: int) -> slice:
            return slice(part.start // size, ceil_div(part.stop, size)) if size and part.stop else slice(None)

        of_a, of_b = GEMM_SCALINGS[self.scaling]
        if (terms.start or 0) % (of_a.length or 1) or (cols.start or 0) % (of_b.block[0] or 1):
            return None  # it would start inside a block
        blocks = coarse(terms, of_a.length)
        parts = {"a": (rows, terms), "b": (terms, cols), "bias": (cols,)}
        if of_a != TENSOR:
            parts |= {
                "scale_a": (rows, blocks),
                "scale_b": (blocks, coarse(cols, of_b.block[0] or 1)),
            }
        return sample.with_operands(
            **{name: each.with_bits(each.bits[parts[name]]) for name, each in sample.operands.items() if name in parts}
        )
