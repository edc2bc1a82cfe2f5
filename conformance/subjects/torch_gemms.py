"""torch's newer GEMMs: the functional scaled one, batches and groups. In an emulated run the model stands in."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from conformance import emulate
from conformance.arguments import grouped
from conformance.engine.diagnose.snippet import with_source
from conformance.engine.harness import Kernel
from conformance.subjects.torch_ops import emulated_addmm, emulated_sku

_functional: Any = torch.nn.functional
# The members of `ScalingType` for a and for b.
_RECIPES = {
    "tensor": ("TensorWise", "TensorWise"),
    "row": ("RowWise", "RowWise"),
    "1x128": ("BlockWise1x128", "BlockWise1x128"),
    "128x128": ("BlockWise1x128", "BlockWise128x128"),
    "mx": ("BlockWise1x32", "BlockWise1x32"),
    "nvfp4": ("BlockWise1x16", "BlockWise1x16"),
}


def recipe_keywords(scaling: str, scales: Mapping[str, Any]) -> dict[str, Any]:
    """The scales, recipes and swizzles that both functional entry points take."""
    keywords = {}
    for side, name in zip("ab", _RECIPES[scaling], strict=True):
        swizzle = "SWIZZLE_32_4_4" if scaling in ("mx", "nvfp4") else "NO_SWIZZLE"
        levels = [(scales[f"scale_{side}"], name, swizzle)]
        if (outer := scales.get(f"global_scale_{side}")) is not None:
            levels.append((outer, "TensorWise", "NO_SWIZZLE"))
        keywords[f"scale_{side}"] = [level[0] for level in levels]
        keywords[f"scale_recipe_{side}"] = [getattr(_functional.ScalingType, level[1]) for level in levels]
        keywords[f"swizzle_{side}"] = [getattr(_functional.SwizzleType, level[2]) for level in levels]
    return keywords


def call_scaled_mm(
    scaling: str, a: Any, b: Any, scale_a: Any, scale_b: Any, *, out_dtype: Any, use_fast_accum: bool, **outer: Any
) -> Any:
    if scaling == "1x128":
        scale_b = scale_b.t()  # this entry point takes them as [N, K/128], column-major
    keywords = recipe_keywords(scaling, {"scale_a": scale_a, "scale_b": scale_b, **outer})
    return _functional.scaled_mm(a, b, **keywords, output_dtype=out_dtype, use_fast_accum=use_fast_accum)


def call_scaled_grouped_mm(scaling: str, a: Any, b: Any, scale_a: Any, scale_b: Any, offs: Any, **outer: Any) -> Any:
    if a.dtype == torch.float8_e4m3fn:
        return torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype=torch.bfloat16)
    keywords = recipe_keywords(scaling, {"scale_a": scale_a, "scale_b": scale_b, **outer})
    return _functional.scaled_grouped_mm(a, b, **keywords, offs=offs)


def _bound(function: Any, scaling: str) -> Kernel:
    source = f"from functools import partial\nfrom {__name__} import {function.__name__}"
    return with_source(partial(function, scaling), f"{source}\nfn = partial({function.__name__}, {scaling!r})")


def functional_scaled_mm(scaling: str) -> Kernel:
    sku = emulated_sku()
    return partial(emulate.scaled_mm, sku=sku) if sku else _bound(call_scaled_mm, scaling)


def bmm() -> Kernel:
    sku = emulated_sku()
    return partial(_emulated, sku) if sku else with_source(lambda a, b: torch.bmm(a, b), "fn = torch.bmm")


def grouped_mm() -> Kernel:
    if sku := emulated_sku():
        return partial(_emulated, sku)
    return with_source(lambda a, b, offs: torch._grouped_mm(a, b, offs), "fn = torch._grouped_mm")


def scaled_grouped_mm(scaling: str) -> Kernel:
    if not (sku := emulated_sku()):
        return _bound(call_scaled_grouped_mm, scaling)
    layout = None if scaling == "row" else "swizzled"
    return lambda a, b, scale_a, scale_b, offs, **outer: _emulated(
        sku, a, b, offs, scale_a=scale_a, scale_b=scale_b, scale_layout=layout, **outer
    )


def _emulated(sku: str, a: torch.Tensor, b: torch.Tensor, offs: Any = None, **scales: Any) -> torch.Tensor:
    shape, products = grouped.members(a, b, offs, scales)
    out = torch.zeros(shape, dtype=torch.bfloat16 if scales else a.dtype)
    for each in products:
        if not each.a.shape[1]:
            continue
        if scales:
            keywords = {key: value for key, value in each.keywords.items() if key != "addend"}
            out[each.place] = emulate.scaled_mm(each.a, each.b, **keywords, out_dtype=out.dtype, sku=sku)
        else:
            out[each.place] = emulated_addmm(sku, False, {}, out.new_zeros(()), each.a, each.b, beta=0)
    return out
