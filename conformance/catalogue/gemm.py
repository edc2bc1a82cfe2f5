"""Matrix products. The regions' facts are an `ops.gemm.judge.regions.Facts`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from conformance.catalogue.terms import RECENT_TORCHAO, Case, Region, case_id
from conformance.core.formats import BF16, E2M1, E4M3, E5M2, FP16, FP32, GEMM_FLOATS, OCP_FP8, Format

_CUBLAS_K_TILE = 64
# The lost tail was measured from K = 8,648 on, and only in kernels that need rows of whole 16-byte vectors.
_LOST_FROM_K, _VECTOR_TERMS = 8192, 8
# Each part of a split K takes an SM, and a B200 has this many.
_MOST_SPLITS = 148
# A shorter K has no two tiles to split.
_SPLIT_FROM_K = 2 * _CUBLAS_K_TILE
_WITH_SCALE_RESULT = ("scaled-mm/*/scale-result*",)


def _ignores_scale_result(it: Any) -> Any:
    return it.gemm.scale_result not in (0, 1) and it.right_for(scale_result=1.0)


def _divides_by_scale_result(it: Any) -> Any:
    return it.gemm.scale_result not in (0, 1) and it.right_for(scale_result=1 / it.gemm.scale_result)


def _loses_the_tail(it: Any) -> Any:
    tiles, tail = divmod(it.gemm.k, _CUBLAS_K_TILE)
    # The terms are lost only if the tiles are shared out evenly, among more parts than the tail has terms.
    splits_so = any(tiles % parts == 0 for parts in range(tail + 1, min(tiles, _MOST_SPLITS + 1)))
    can_lose = it.gemm.k >= _LOST_FROM_K and tail > 0 and tail % _VECTOR_TERMS == 0 and splits_so
    return can_lose and it.right_without_the_last(tail)


# The regions that hold a product which was rounded before its addend was added, with the addend's rank and least K.
ROUNDED_FIRST = {"fused-bias": (1, 0), "split-k-bias": (1, _SPLIT_FROM_K), "late-addend": (2, 0)}


def _rounded_first(name: str, description: str, cases: tuple[str, ...]) -> Region:
    rank, least_k = ROUNDED_FIRST[name]

    def holds(it: Any) -> Any:
        applies = it.addend_rank == rank and it.gemm.beta == 1 and it.gemm.k >= least_k
        return applies and it.right_with_a_rounded_product

    return Region(name, description, cases, holds)


BFLOAT16_CODES = Region(
    "bfloat16-codes",
    "a float16 output whose bits are the right result in bfloat16",
    ("addmm/float16/*", "scaled-mm/*/float16/*"),
    lambda it: it.gemm.out == FP16 and it.right_for(out=BF16),
)
LOST_TAIL = Region(
    "lost-tail",
    "an output that is right without the last K mod 64 terms, at a K where cuBLAS can lose them: from 8,192 on, "
    "a multiple of 8, and with a divisor of K // 64 above that remainder",
    ("addmm/*", "bmm/*", "grouped-mm/*"),
    _loses_the_tail,
)
OF_PRODUCTS = (
    Region(
        "ignored-scale-result",
        "an output that is right without scale_result",
        _WITH_SCALE_RESULT,
        _ignores_scale_result,
    ),
    Region(
        "inverted-scale-result",
        "an output that is right if scale_result divides instead of multiplying",
        _WITH_SCALE_RESULT,
        _divides_by_scale_result,
    ),
    Region(
        "scale-result",
        "either of the last two",
        _WITH_SCALE_RESULT,
        lambda it: _ignores_scale_result(it) | _divides_by_scale_result(it),
    ),
    _rounded_first(
        "fused-bias",
        "an output that is right if the product is rounded to the output type before a 1-D addend is added",
        ("addmm/*", "scaled-mm/*/bias*"),
    ),
    _rounded_first("split-k-bias", "the same, where K is at least 128", ("addmm/*", "scaled-mm/*/bias*")),
    _rounded_first(
        "late-addend",
        "an output that is right if the product is rounded to the output type before a 2-D addend is added",
        ("addmm/*",),
    ),
    LOST_TAIL,
    Region(
        "ignored-nan-addend",
        "a NaN output of a GEMM with beta = 0 whose addend there is not finite",
        ("addmm/*",),
        lambda it: it.gemm.beta == 0 and it.has_nonfinite_addend & it.is_nan,
    ),
    Region(
        "strided-rows",
        "an output that is right if operands with gaps between their rows, or a stride of 0, are read as contiguous",
        ("scaled-mm/*", "functional-scaled-mm/*"),
        lambda it: it.right_if_strides_are_ignored(),
    ),
    BFLOAT16_CODES,
)
FIXED_TOLERANCE = Region(
    "fixed-tolerance",
    "a miss of PyTorch's own fixed tolerance, as opposed to the derived one",
    ("addmm-upstream/*",),
    lambda it: True,
)
EMPTY_GROUP = Region(
    "empty-group",
    "the result of a group with no terms, which should be zeros",
    ("grouped-mm/*/k", "scaled-grouped-mm/*/k"),
    lambda it: True,
)
REGIONS = (*OF_PRODUCTS, FIXED_TOLERANCE, EMPTY_GROUP)

_BACKENDS: dict[str, tuple[str, ...]] = {"blas": (), "cublaslt": ("cublaslt",)}
_OF_SPLIT = {"m": (), "k": ("empty_k_groups",)}
_SCALING_FEATURES = {
    "tensor": "fp8_gemm",
    "row": "fp8_rowwise_gemm",
    "1x128": "fp8_block_gemm",
    "128x128": "fp8_block_gemm",
    "mx": "mxfp8_gemm",
}


def cases() -> Iterator[Case]:
    for group in (_addmm, _upstream, _scaled_mm, _functional_scaled_mm, _stacked, _float8_linear):
        yield from group()


def _flag_settings() -> Iterator[tuple[Format, str, dict[str, Any], tuple[str, ...]]]:
    """Each dtype with the name of a setting, its flags, and the features that it needs."""
    yield FP32, "ieee", {"tf32": False}, ()
    yield FP32, "tf32", {"tf32": True}, ("tf32",)
    reductions = (("reduced", True, ()), ("full", False, ()), ("no-split-k", (False, False), ("split_k_flag",)))
    for dtype, (name, reduction, needs) in product((BF16, FP16), reductions):
        yield dtype, name, {"reduced_reduction": reduction, "fp16_accumulation": False}, needs
        if dtype == FP16:
            flags = {"reduced_reduction": reduction, "fp16_accumulation": True}
            yield dtype, f"{name}-fp16-accumulation", flags, (*needs, "fp16_accumulation")


def _addmm() -> Iterator[Case]:
    for backend, (dtype, name, flags, needs) in product(_BACKENDS, _flag_settings()):
        if backend == "blas" and "split_k_flag" in needs:
            continue  # torch refuses it
        params = {"backend": backend, "dtype": dtype, **flags}
        case = Case(case_id("addmm", dtype, backend, name), params, _BACKENDS[backend] + needs, sweeps_deep=True)
        yield case
        if backend == "blas" and name in ("full", "ieee"):
            yield case.as_compiled()
        if (backend, dtype, name) == ("blas", BF16, "full"):
            yield from case.as_large(index_requires=("cuda",))


def _upstream() -> Iterator[Case]:
    for (backend, needs), dtype in product(_BACKENDS.items(), (BF16, FP16)):
        name, params = case_id("addmm-upstream", dtype, backend), {"backend": backend, "dtype": dtype}
        yield Case(f"{name}/100", params | {"size": 100}, needs)
        yield Case(f"{name}/1000", params | {"size": 1000}, needs, "full")
        yield Case(f"{name}/10000", params | {"size": 10_000}, (*needs, "cuda"), "full")
        if backend == "blas":
            depth = "quick" if dtype == BF16 else "full"
            yield Case(f"{name}/slab-of-10000", params | {"size": 10_000, "slab": 128}, needs, depth)
    for (backend, needs), side in product(_BACKENDS.items(), (4, 8)):
        yield Case(case_id("split-k-detector", backend, side), {"backend": backend, "side": side}, needs)


@dataclass(frozen=True)
class _ScaledMm:
    """`extra` is "bias", "scale-result" or nothing."""

    scaling: str
    a: Format
    b: Format
    out: Format
    fast: bool
    extra: str

    @property
    def both_e4m3(self) -> bool:
        return self.a == self.b == E4M3

    def is_callable(self) -> bool:
        """Whether torch takes this combination on any GPU."""
        if self.out.narrow and (self.scaling != "tensor" or (self.both_e4m3 and self.out == E5M2)):
            return False
        if self.a == self.b == E5M2 and self.scaling not in ("tensor", "row"):
            return False
        if self.extra == "bias":
            return self.both_e4m3 and self.out in (BF16, FP16)
        return self.extra != "scale-result" or self.out.narrow

    def requires(self) -> tuple[str, ...]:
        feature = _SCALING_FEATURES[self.scaling]
        if self.a == self.b == E5M2:
            return feature, "fp8_gemm_e5m2_pair"
        if self.scaling == "row" and self.b == E5M2:
            return feature, "fp8_rowwise_gemm_e5m2"
        return (feature,)

    def is_documented(self) -> bool:
        if self.scaling == "tensor":
            return True
        if self.scaling == "row":
            return self.out == BF16
        return self.both_e4m3 and self.out != FP16 and not self.fast and not self.extra

    def is_quick(self) -> bool:
        """The quick depth changes one thing at a time from e4m3 x e4m3 -> bf16."""
        if (self.a, self.b, self.out, self.fast) == (E5M2, E4M3, E5M2, False):
            return True  # an e5m2 output needs an e5m2 operand
        # Fast accumulation shows best in float32, and scale_result exists only for fp8, so those pairs count once.
        changes = [not self.both_e4m3, self.out != BF16, self.fast and self.out != FP32, self.extra == "bias"]
        return sum(changes) <= 1

    def case(self) -> Case:
        params = {"scaling": self.scaling, "a_dtype": self.a, "b_dtype": self.b, "out_dtype": self.out}
        params["fast_accum"] = self.fast
        if self.extra:
            params[self.extra.replace("-", "_")] = True
        operands, speed = f"{self.a.short}-{self.b.short}", "fast" if self.fast else "slow"
        name = case_id("scaled-mm", self.scaling, operands, self.out, speed, self.extra)
        depth = "quick" if self.is_quick() else "full"
        plain = self.both_e4m3 and self.out == BF16 and not self.extra
        return Case(name, params, self.requires(), depth, trial=not self.is_documented(), sweeps_deep=plain)


def _scaled_mm() -> Iterator[Case]:
    extras = ("", "bias", "scale-result")
    for choice in product(_SCALING_FEATURES, OCP_FP8, OCP_FP8, GEMM_FLOATS + OCP_FP8, (False, True), extras):
        variant = _ScaledMm(*choice)
        if not variant.is_callable():
            continue
        case = variant.case()
        yield case
        if variant.both_e4m3 and not variant.fast and variant.scaling in ("tensor", "row"):
            if (variant.out, variant.extra) in ((BF16, ""), (BF16, "bias"), (E4M3, "scale-result")):
                yield case.as_compiled("compile_fp8")
            if (variant.out, variant.extra) == (BF16, ""):
                yield from case.as_large(index_requires=("cuda",))


_FP4 = {"a_dtype": E2M1, "b_dtype": E2M1}


def _functional_scaled_mm() -> Iterator[Case]:
    """Whether a build takes each recipe through this newer entry point is left to a trial call."""
    recipes: dict[str, tuple[dict[str, Any], str]] = {
        **{name: ({"scaling": name}, feature) for name, feature in _SCALING_FEATURES.items()},
        "mxfp4": ({"scaling": "mx", **_FP4}, "mxfp4_gemm"),
        "nvfp4": ({"scaling": "nvfp4", **_FP4}, "nvfp4_gemm"),
        "nvfp4-two-level": ({"scaling": "nvfp4", "global_scale": True, **_FP4}, "nvfp4_gemm"),
    }
    for (name, (params, feature)), out in product(recipes.items(), (BF16, FP32)):
        if (name, out) == ("mxfp4", FP32):
            continue  # that kernel writes only bf16
        depth, requires = "quick" if out == BF16 else "full", (feature, "functional_gemms")
        params = params | {"out_dtype": out}
        yield Case(
            case_id("functional-scaled-mm", name, out), params, requires, depth, trial=True, sweeps_deep=out == BF16
        )


def _stacked() -> Iterator[Case]:
    for dtype in GEMM_FLOATS:
        depth = "quick" if dtype == BF16 else "full"
        yield Case(case_id("bmm", dtype), {"dtype": dtype}, depth=depth)
        for split in "mk":
            params = {"dtype": dtype, "split": split}
            yield Case(case_id("grouped-mm", dtype, split), params, ("grouped_gemm", *_OF_SPLIT[split]), depth)
    recipes: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
        "row": ({"scaling": "row", "dtype": E4M3}, ("fp8_grouped_gemm",)),
        "mx": ({"scaling": "mx", "dtype": E4M3}, ("mx_grouped_gemm",)),
        "mxfp4": ({"scaling": "mx", "dtype": E2M1}, ("mx_grouped_gemm", "functional_gemms")),
        "nvfp4": ({"scaling": "nvfp4", "dtype": E2M1, "global_scale": True}, ("mx_grouped_gemm", "functional_gemms")),
    }
    for (name, (options, requires)), split in product(recipes.items(), "mk"):
        depth = "quick" if split == "m" else "full"
        params, features = options | {"split": split}, (*requires, *_OF_SPLIT[split])
        yield Case(case_id("scaled-grouped-mm", name, split), params, features, depth, trial=True)


def _float8_linear() -> Iterator[Case]:
    assignments = {"-".join(fmt.short for fmt in dtypes): dtypes for dtypes in product(OCP_FP8, repeat=3)}
    recipes = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
    for name, dtype, emulate in product([*assignments, *recipes], (BF16, FP32), (True, False)):
        dtypes = assignments.get(name)
        recipe = "tensorwise" if dtypes else name
        requires = list(RECENT_TORCHAO)
        if not emulate:
            requires.append("fp8_gemm" if recipe == "tensorwise" else "fp8_rowwise_gemm")
        if not emulate and dtypes and dtypes.count(E5M2) > 1:
            requires.append("fp8_gemm_e5m2_pair")
        params = {"recipe": recipe, "dtypes": dtypes, "dtype": dtype, "emulate": emulate}
        depth = "full" if dtypes and dtype == FP32 else "quick"
        yield Case(
            case_id("float8-linear", name, dtype, "decoded" if emulate else "native"), params, tuple(requires), depth
        )
