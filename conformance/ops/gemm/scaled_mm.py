"""Scaled fp8 GEMMs, with the arguments laid out as `torch._scaled_mm` takes them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.arguments.tensors import torch_dtype
from conformance.core.errors import InputError, one_of
from conformance.core.formats import (
    BF16,
    E2M1,
    E4M3,
    FP16,
    GEMM_FLOATS,
    MX_ELEMENTS,
    OCP_FP8,
    Format,
    format_of,
    stored_format,
)
from conformance.core.scaling import GEMM_SCALINGS, TENSOR
from conformance.core.sizes import Shape, ceil_div
from conformance.engine.accepts import Accepts
from conformance.engine.check import Options
from conformance.engine.samples import PLAIN, TRANSPOSED, Operand, Sample, picks
from conformance.engine.shapes import Space
from conformance.ops.gemm.check import GemmCheck, pooled, turned
from conformance.ops.gemm.inputs import sweep
from conformance.ops.gemm.scaled_inputs import (
    GLOBAL_SCALES,
    MULTIPLES,
    ScaledMmInputs,
    bias_format,
    expanded_scales,
    global_factor,
    scale_strides,
)
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.reference.mx import swizzle_scales
from conformance.skus.registry import Sku
from conformance.tensorcore.allowance import Allowance


@dataclass(kw_only=True)
class ScaledMmCheck(GemmCheck):
    kind = "scaled-mm"
    keyword_operands = ("bias", "scale_result", *GLOBAL_SCALES)
    takes_plain_copies = False

    a: Format
    b: Format
    scaling: str
    fast_accum: bool
    scale_layout: str = "swizzled"
    bias: bool = False
    scale_result: bool = False
    weights: str = "kn"
    power_of_two: bool = False
    global_scale: bool = False

    def __post_init__(self) -> None:
        self.accepts = self.accepts.needing(*MULTIPLES[self.scaling])
        if self.a.packed or self.b.packed:
            self.accepts = self.accepts.also(1, 1, 2)
        if self.global_scale and self.scaling != "nvfp4":
            raise InputError('global_scale goes with scaling="nvfp4"')

    @staticmethod
    def of(
        a_dtype: object, b_dtype: object, out_dtype: object, scaling: str, fast_accum: bool, sku: Sku, accepts: Accepts
    ) -> "ScaledMmCheck":
        a, b = format_of(a_dtype, (*MX_ELEMENTS, BF16, FP16), "a_dtype"), format_of(b_dtype, MX_ELEMENTS, "b_dtype")
        if scaling == "nvfp4" and a == b == E4M3:
            a = b = E2M1  # the default dtype means nothing here
        out = format_of(out_dtype, GEMM_FLOATS + OCP_FP8, "out_dtype")
        blocks = GEMM_SCALINGS[one_of("scaling", scaling, GEMM_SCALINGS)][0]
        allowance = Allowance.of(sku, a, out, other=b, scaling=blocks, fast_accum=fast_accum)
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
            "weights": self.weights,
            "power_of_two": self.power_of_two,
            "global_scale": self.global_scale,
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
            weights=options.get("weights", "kn"),
            power_of_two=options.get("power_of_two", False),
            global_scale=options.get("global_scale", False),
            accepts=Accepts.from_options(options),
        )

    @property
    def inputs(self) -> ScaledMmInputs:
        # The dense probe needs a 64 in both operands, and exact scaled weights.
        dense = self.dense_probe_is_exact and self.a.bits == self.b.bits == 8
        extras = self.bias, self.scale_result, dense, self.power_of_two, self.global_scale
        return ScaledMmInputs(self.a, self.b, self.out, self.scaling, self.accepts, *extras)

    def sample(self, fill: str, shape: Shape, seed: int = 0) -> Sample:
        return self.inputs.sample(fill, shape, seed)

    def directed(self, depth: str) -> Iterable[Sample]:
        return self.inputs.directed(depth)

    def supplement(self, depth: str) -> Iterable[Sample]:
        return self.inputs.dominant_arguments()

    def space(self, depth: str) -> Space:
        return sweep.space(depth)

    def coverage_hint(self) -> str:
        return "" if self.accepts.ragged else " ragged=True adds the sizes that cuBLAS does not take."

    def pool(self, fill: str, k: int, variant: int) -> Sample:
        return self.inputs.pool(fill, k, variant)

    def repeated(self, pool: Sample, m: int, n: int, salt: int = 0) -> Sample:
        of_a, of_b = GEMM_SCALINGS[self.scaling]
        group = of_b.block[0] or 1
        rows, cols = picks(m, pool["a"].shape[0], salt=salt), picks(n, pool["b"].shape[1], group, salt)
        operands = {"a": sweep.taken(pool["a"], rows), "b": sweep.taken(pool["b"], cols=cols)}
        if of_a != TENSOR and self.a.narrow:
            operands["scale_a"] = sweep.taken(pool["scale_a"], rows)
        if of_b != TENSOR:
            operands["scale_b"] = sweep.taken(pool["scale_b"], cols=cols[::group] // group)
        if self.bias:
            operands["bias"] = pool["bias"].with_bits(pool["bias"].bits[cols])
        return pooled(pool, rows, cols, **operands)

    def generated(self) -> st.SearchStrategy[Sample]:
        return self.inputs.generated()

    def period(self, cols: int) -> Sample:
        return self.inputs.period(cols)

    def accumulator_probes(self) -> Iterable[Sample]:
        return [self.inputs.sample("dense", (16, 16, k)) for k in (512, 2048)]

    @property
    def swizzles(self) -> bool:
        return GEMM_SCALINGS[self.scaling][0].scale_format.narrow and self.scale_layout == "swizzled"

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        operands = dict(sample.operands)
        layouts = scale_strides(self.scaling, self.scale_layout) if self.weights == "kn" else (PLAIN, TRANSPOSED)
        for name, layout in zip(("scale_a", "scale_b"), layouts, strict=True):
            if (scale := operands.get(name)) is None or not scale.shape:
                continue
            if self.swizzles:
                operands[name] = Operand(swizzle_scales(scale.bits if name == "scale_a" else scale.bits.T), scale.fmt)
            else:
                scale = scale.laid_out(layout)
                operands[name] = turned(scale) if name == "scale_b" and self.weights == "nk" else scale
        return operands | {"b": turned(sample["b"])} if self.weights == "nk" else operands

    def positional(self, operands: list[Any]) -> list[Any]:
        return operands if self.a.narrow else [*operands[:2], None, *operands[2:]]

    def keywords(self, sample: Sample) -> dict[str, Any]:
        return {"out_dtype": torch_dtype(self.out.name), "use_fast_accum": self.fast_accum}

    def coded(self, sample: Sample) -> CodedGemm:
        scale_a, scale_b = expanded_scales(sample, self.scaling)
        gemm = Gemm(sample["a"].bits, sample["b"].bits, self.a, self.b, self.out)
        codes = replace(
            gemm,
            addend=np.broadcast_to(sample["bias"].bits, gemm.shape) if self.bias else None,
            alpha=global_factor(sample),
            scale_a=scale_a,
            scale_b=scale_b,
            scaling=replace(GEMM_SCALINGS[self.scaling][0], outer=None),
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
            parts["scale_a"] = rows, blocks
        if of_b != TENSOR:
            parts["scale_b"] = blocks, coarse(cols, of_b.block[0] or 1)
        return sample.with_operands(
            **{name: each.with_bits(each.bits[parts[name]]) for name, each in sample.operands.items() if name in parts}
        )
