"""The built-in cases, and the vocabulary that a registry may use about them.

Case ids are a promise: users key their expectations and their stored reports on them.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Any

from conformance.formats import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    FP8,
    FP16,
    FP32,
    FP64,
    GEMM_FLOATS,
    OCP_FP8,
    OVERFLOW_POLICIES,
    SCALE_MODES,
    WIDE,
    Format,
)

DEPTHS = ("quick", "full", "exhaustive")
USER_PREFIX = "user/"
EMULATED_OPERATIONS = ("addmm", "addmm-upstream", "split-k-detector", "scaled-mm")
_RECENT_TORCHAO = ("torchao", "torchao_recent")
LARGE_SIZES = {"grid": "past-grid-limit", "index": "past-int32-index"}

REGIONS = {
    "everywhere": "every value",
    "non-contiguous": "every value of an input that is a transposed or strided view",
    "float32-moves-the-result": "a result that is right for the float64 input once that is narrowed to float32",
    "truncated-to-fp16-first": "a result that is right for the input once that is cut toward zero to fp16",
    "software-e5m2": "what Triton's software e5m2 cast gives: ties go away from zero, and NaN becomes -0",
    "below-first-e8m0-tie": "a magnitude strictly between 2^-127 and 1.5 * 2^-127",
    "subnormal-result": "a magnitude, once scaled, below the target's smallest normal value",
    "signalling-nan": "a float32 NaN whose quiet bit is clear",
    "scale-code-0": "the elements of an MX block whose scale code is 0",
    "just-above-rceil-threshold": "the scale of a block whose maximum is at most 128 ulps above 1.75 * 2^e",
    "maximum-rounds-up-in-bf16": "the scale of a block whose maximum rounds to the next binade in bf16",
    "maximum-rounds-past-float32": "a NaN scale for a finite block whose maximum rounds up to 2^128",
    "nan-block": "the scale and elements of an MX block that holds NaN",
    "clipped-element": "an MX element beyond the element type's range once scaled",
    "scale-outside-output-range": "a dequantised element whose scale the output type cannot hold",
    "scale-just-below-power-of-two": "a dynamic scale at most 64 ulps below a power of two",
    "vanishing-row": "a row whose maximum, divided by the fp8 maximum, is 0 in the source type",
    "scale-result": "an output that is right if scale_result is ignored, or divides instead of multiplying",
    "fused-bias": "an output that is right if the product is rounded to the output type before a 1-D addend is added",
    "ignored-nan-addend": "a NaN output of a GEMM with beta = 0 whose addend there is not finite",
    "bfloat16-codes": "a float16 output whose bits are the right result in bfloat16",
    "fixed-tolerance": "a miss of PyTorch's own fixed tolerance, as opposed to the derived one",
}

POLICIES = {
    "overflow": OVERFLOW_POLICIES,
    "rounding": ("nearest", "up", "down"),
    "nonpositive": ("magnitude", "nan"),
    "nonfinite": ("nan", "max-scale", "exponent", "skip", "max-scale-skip-nan", "exponent-skip-nan"),
    "inf_element": OVERFLOW_POLICIES,
}


@dataclass(frozen=True)
class Case:
    """`trial` marks a GEMM whose support on CUDA is undocumented, so that a trial call decides."""

    id: str
    params: Mapping[str, Any] = field(default_factory=dict)
    requires: tuple[str, ...] = ()
    depth: str = "quick"
    compiled: bool = False
    size: str = "corpus"
    trial: bool = False

    @property
    def operation(self) -> str:
        return self.id.partition("/")[0]

    def runs_at(self, depth: str) -> bool:
        return DEPTHS.index(self.depth) <= DEPTHS.index(depth)

    def as_compiled(self, *requires: str) -> "Case":
        needs = (*self.requires, "compile", *requires)
        return Case(f"{self.id}/compiled", self.params, needs, "full", compiled=True, trial=self.trial)

    def as_large(self, index_requires: tuple[str, ...] = ()) -> Iterator["Case"]:
        for size, suffix in LARGE_SIZES.items():
            needs = self.requires + (index_requires if size == "index" else ())
            yield Case(f"{self.id}/{suffix}", self.params, needs, "full", size=size)


def _id(*parts: object) -> str:
    return "/".join(part.short if isinstance(part, Format) else str(part) for part in parts if part)


def _casts() -> Iterator[Case]:
    narrowing = [*product(WIDE, FP8), *product((FP32, FP64), (BF16, FP16))]
    for source, target in [*narrowing, *product(FP8, WIDE)]:
        yield (case := Case(_id("cast", source, target), {"source": source, "target": target}))
        if {source, target} & set(OCP_FP8) and {source, target} & {BF16, FP32}:
            yield case.as_compiled("compile_fp8")
        if (source, target) in ((BF16, E4M3), (FP32, E4M3), (FP16, E5M2), (E4M3, BF16), (BF16, E8M0)):
            yield from case.as_large()


def _mx() -> Iterator[Case]:
    for source, element, mode in product((BF16, FP32), OCP_FP8, SCALE_MODES):
        params = {"source": source, "element": element, "scale_mode": mode}
        yield (case := Case(_id("mx-cast", source, element, mode), params, ("torchao",)))
        if source == BF16 and mode in ("floor", "rceil"):
            yield case.as_compiled("compile_fp8")
        if (source, element, mode) == (BF16, E4M3, "rceil"):
            yield Case(f"{case.id}/swizzled", params | {"scale_layout": "swizzled"}, _RECENT_TORCHAO)
            yield from case.as_large()
    for element, target in product(OCP_FP8, GEMM_FLOATS):
        case = Case(_id("mx-dequantize", element, target), {"element": element, "target": target}, _RECENT_TORCHAO)
        yield case
        if (element, target) == (E4M3, BF16):
            yield from case.as_large()


def _mx_kernels() -> Iterator[Case]:
    """Never fp16: the CUDA operator accepts it and then exits the process."""
    triton, cuda = ("mxfp8_cast", "torchao", "torchao_triton"), ("mxfp8_cast", "torchao", "torchao_cuda_op")
    kernels = {
        "cuda-dim1": ((BF16, FP32), cuda),
        "triton-dim0": ((BF16,), triton),
        "triton-dim1": ((BF16, FP32), triton),
        "to-mx-transposed": ((BF16, FP32), ("torchao",)),
    }
    for kernel, (sources, requires) in kernels.items():
        for source, mode in product(sources, ("floor", "rceil")):
            params = {"kernel": kernel, "source": source, "scale_mode": mode}
            yield (case := Case(_id("mx-kernel", kernel, source, mode), params, requires))
            if (source, mode) == (BF16, "rceil"):
                yield from case.as_large(index_requires=("torchao_triton_int64",) if requires == triton else ())
            if kernel == "cuda-dim1":
                yield Case(_id("mx-opcheck", kernel, source, mode), params, requires)


def _addmm() -> Iterator[Case]:
    settings: list[tuple[Format, str, dict[str, Any], tuple[str, ...]]] = [
        (FP32, "ieee", {"tf32": False}, ()),
        (FP32, "tf32", {"tf32": True}, ("tf32",)),
    ]
    reductions = {"reduced": True, "full": False, "no-split-k": (False, False)}
    for dtype, (name, reduction) in product((BF16, FP16), reductions.items()):
        flags = {"reduced_reduction": reduction, "fp16_accumulation": False}
        needs = ("split_k_flag",) if name == "no-split-k" else ()
        settings.append((dtype, name, flags, needs))
        if dtype == FP16:
            flags = flags | {"fp16_accumulation": True}
            settings.append((dtype, f"{name}-fp16-accumulation", flags, (*needs, "fp16_accumulation")))
    for backend, (dtype, name, flags, needs) in product(_BACKENDS, settings):
        if backend == "blas" and "split_k_flag" in needs:
            continue  # torch refuses it
        params = {"backend": backend, "dtype": dtype, **flags}
        yield (case := Case(_id("addmm", dtype, backend, name), params, _BACKENDS[backend] + needs))
        if backend == "blas" and name in ("full", "ieee"):
            yield case.as_compiled()
        if (backend, dtype, name) == ("blas", BF16, "full"):
            yield from case.as_large(index_requires=("cuda",))


_BACKENDS: dict[str, tuple[str, ...]] = {"blas": (), "cublaslt": ("cublaslt",)}


def _upstream() -> Iterator[Case]:
    for (backend, needs), dtype in product(_BACKENDS.items(), (BF16, FP16)):
        name, params = _id("addmm-upstream", dtype, backend), {"backend": backend, "dtype": dtype}
        yield Case(f"{name}/100", params | {"size": 100}, needs)
        yield Case(f"{name}/1000", params | {"size": 1000}, needs, "full")
        yield Case(f"{name}/10000", params | {"size": 10_000}, (*needs, "cuda"), "full")
        if backend == "blas":
            depth = "quick" if dtype == BF16 else "full"
            yield Case(f"{name}/slab-of-10000", params | {"size": 10_000, "slab": 128}, needs, depth)
    for (backend, needs), side in product(_BACKENDS.items(), (4, 8)):
        yield Case(_id("split-k-detector", backend, side), {"backend": backend, "side": side}, needs)


def _scaled_mm_case(scaling: str, a: Format, b: Format, out: Format, fast: bool, extra: str = "") -> Case:
    requires = [{"tensor": "fp8_gemm", "row": "fp8_rowwise_gemm", "mx": "mxfp8_gemm"}.get(scaling, "fp8_block_gemm")]
    if a == b == E5M2:
        requires.append("fp8_gemm_e5m2_pair")
    elif scaling == "row" and b == E5M2:
        requires.append("fp8_rowwise_gemm_e5m2")
    plain = a == b == E4M3 and not fast and not extra
    trial = out != BF16 if scaling == "row" else scaling != "tensor" and not (plain and out != FP16)
    # The quick depth varies one thing at a time from e4m3 x e4m3 -> bf16, and fast accumulation into float32.
    changes = [(a, b) != (E4M3, E4M3), out != BF16, fast and out != FP32, bool(extra) and out.bits != 8]
    quick = sum(changes) <= 1 or ((a, b, out, fast) == (E5M2, E4M3, E5M2, False))
    params = {"scaling": scaling, "a_dtype": a, "b_dtype": b, "out_dtype": out, "fast_accum": fast}
    name = _id("scaled-mm", scaling, f"{a.short}-{b.short}", out, "fast" if fast else "slow", extra)
    params |= {extra.replace("-", "_"): True} if extra else {}
    return Case(name, params, tuple(requires), "quick" if quick else "full", trial=trial)


def _scaled_mm() -> Iterator[Case]:
    scalings = ("tensor", "row", "1x128", "128x128", "mx")
    for scaling, a, b, out, fast in product(scalings, OCP_FP8, OCP_FP8, GEMM_FLOATS + OCP_FP8, (False, True)):
        refused = (a, b, out) == (E4M3, E4M3, E5M2) or (out.bits == 8 and scaling != "tensor")
        if refused or (a == b == E5M2 and scaling not in ("tensor", "row")):
            continue
        extras = ["", "bias" if out.bits == 16 and a == b == E4M3 else "scale-result" if out.bits == 8 else ""]
        for extra in dict.fromkeys(extras):
            yield (case := _scaled_mm_case(scaling, a, b, out, fast, extra))
            if a == b == E4M3 and not fast and scaling in ("tensor", "row"):
                if (out, extra) in ((BF16, ""), (BF16, "bias"), (E4M3, "scale-result")):
                    yield case.as_compiled("compile_fp8")
                if (out, extra) == (BF16, ""):
                    yield from case.as_large(index_requires=("cuda",))


def _float8_training() -> Iterator[Case]:
    params: dict[str, Any]
    axes = {"tensorwise": None, "rowwise": -1, "columnwise": 0}
    for source, target, (name, axis), power_of_two in product(GEMM_FLOATS, OCP_FP8, axes.items(), (False, True)):
        params = {"source": source, "target": target, "axis": axis, "power_of_two": power_of_two}
        case_id = _id("float8-cast", source, target, name, "power-of-two" if power_of_two else "free")
        quick = source == FP32 or (source, target) == (BF16, E4M3)
        yield (case := Case(case_id, params, _RECENT_TORCHAO, "quick" if quick else "full"))
        if (source, target, power_of_two) == (BF16, E4M3, False):
            yield from case.as_large()
    for source in GEMM_FLOATS:
        yield Case(_id("float8-tensor", source), {"source": source}, _RECENT_TORCHAO)

    assignments = {"-".join(fmt.short for fmt in dtypes): dtypes for dtypes in product(OCP_FP8, repeat=3)}
    recipes = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
    for name, dtype, emulate in product([*assignments, *recipes], (BF16, FP32), (True, False)):
        dtypes = assignments.get(name)
        requires = [*_RECENT_TORCHAO] + ([] if emulate else ["fp8_rowwise_gemm" if "row" in name else "fp8_gemm"])
        if dtypes and dtypes.count(E5M2) > 1 and not emulate:
            requires.append("fp8_gemm_e5m2_pair")
        params = {"recipe": "tensorwise" if dtypes else name, "dtypes": dtypes, "dtype": dtype, "emulate": emulate}
        case_id = _id("float8-linear", name, dtype, "decoded" if emulate else "native")
        yield Case(case_id, params, tuple(requires), "full" if dtypes and dtype == FP32 else "quick")


def _fbgemm() -> Iterator[Case]:
    rowwise, on_cpu = ("cuda", "fbgemm", "fbgemm_cuda"), ("fbgemm", "cpu")
    for name, forward in (("forward", True), ("backward", False)):
        cases = [
            Case(_id("fp8-rowwise", source, name), {"source": source, "forward": forward}, rowwise)
            for source in GEMM_FLOATS
        ]
        cases.append(Case(_id("fp8-rowwise-dequantize", name), {"forward": forward}, rowwise))
        for case in cases:
            yield case
            if forward:
                yield from case.as_large()
    for bits, bias in ((4, 7), (4, 15), (5, 15), (5, 31), (3, 3), (2, 1), (6, 31), (1, 0), (7, 63)):
        for operation in ("hfp8-encode", "hfp8-decode"):
            case = Case(_id(operation, f"e{bits}-bias{bias}"), {"exponent_bits": bits, "bias": bias}, on_cpu)
            yield case
            if (bits, bias) == (4, 7):
                yield from case.as_large()
    for kernel, out in product(("reference", "autovec"), GEMM_FLOATS):
        yield Case(_id("embedding-bag", kernel, out), {"kernel": kernel, "out": out}, on_cpu)


@cache
def cases() -> dict[str, Case]:
    groups = (_casts, _mx, _mx_kernels, _addmm, _upstream, _scaled_mm, _float8_training, _fbgemm)
    return {case.id: case for group in groups for case in group()}


@cache
def _pattern(pattern: str) -> re.Pattern[str]:
    # Not fnmatch: brackets are part of users' case ids. Each inner `*` is atomic, so matching stays linear.
    first, *rest = map(re.escape, pattern.lower().split("*"))
    inner = "".join(f"(?=(?P<g{i}>.*?{piece}))(?P=g{i})" for i, piece in enumerate(rest[:-1]))
    return re.compile(first + inner + (f".*{rest[-1]}" if rest else ""), re.DOTALL | re.IGNORECASE)


def matches(patterns: Iterable[str], text: str) -> bool:
    """Whole-text match in any letter case, where `*` stands for any characters, slashes included."""
    return any(_pattern(pattern).fullmatch(text) for pattern in patterns)


def matching(patterns: Iterable[str]) -> list[str]:
    return [case_id for case_id in cases() if matches(patterns, case_id)]
