"""Upgrades the witnesses that earlier releases stored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from conformance.core import scaling as scalings
from conformance.core.formats import stored_format
from conformance.core.scaling import GEMM_SCALINGS, Scaling
from conformance.engine.check import options_of
from conformance.engine.samples import Data
from conformance.engine.witness import UPGRADES
from conformance.ops.gemm.float8_linear import LinearCheck
from conformance.ops.gemm.spec import SIZES
from conformance.ops.quantize.check import FBGEMM_ROWWISE, FLOAT8_TENSOR
from conformance.reference.compiled import Array
from conformance.reference.hfp8 import Rowwise
from conformance.skus.loading import shipped_registry

Header = dict[str, Any]
Options = Mapping[str, Any]
_PRODUCTS = ("gemm", "grouped-gemm", "addmm-upstream", "split-k-detector")
_ACCEPTS = ("multiple_of", "contiguous_only", "finite_only", "shapes", "ragged")


def _from_version_1(header: Header, arrays: dict[str, Array]) -> Header:
    """Version 1 stored a check's fields, with each format in full and the policies among them."""

    def by_name(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(by_name, value))
        return value["name"] if isinstance(value, dict) and "mantissa_bits" in value else value

    old, kind = header["options"], header["check"]
    options = {key: by_name(value) for key, value in old.items()} | old["accepts"]
    if kind in ("mx-cast", "float8-cast", "float8-tensor", "fp8-rowwise"):
        kind, options = "quantize", options | _first_quantiser(kind, options)
    elif kind == "gemm":
        options["scaling"] = {0: scalings.ROW, 128: scalings.BLOCK_1X128, 32: scalings.MX}[options["scale_block"]]
    elif kind == "float8-linear":
        # It stored only the SKU's name. One from an overlay gets the loosest arithmetic known.
        registry, dtypes = shipped_registry(), tuple(map(stored_format, options["dtypes"] or ()))
        sku = registry.sku(options["sku"] if options["sku"] in registry.file.skus else "unknown")
        options = options_of(
            LinearCheck.of(sku, stored_format(options["dtype"]), options["recipe"], options["emulate"], dtypes)
        )
    data = Data(header["kind"] or "directed")
    return header | {
        "check": kind,
        "options": options,
        "policies": old["policies"],
        "required_policies": old.get("required_policies", ()),
        # It did not say which probes survive being cut.
        "data": (Data.EXACT_IF_WHOLE if data.is_exact else data).value,
    }


def _first_quantiser(kind: str, options: Options) -> Header:
    if kind == "mx-cast":
        return {"scaling": scalings.mx(options["scale_mode"], options["axis"], options["scale_layout"])}
    if kind == "float8-cast":
        return {"element": options["target"], "scaling": scalings.dynamic(options["axis"], options["power_of_two"])}
    if kind == "float8-tensor":
        return {"element": options["target"], "scaling": FLOAT8_TENSOR}
    return {"element": Rowwise.of(options["forward"]).element, "scaling": FBGEMM_ROWWISE}


def _from_version_2(header: Header, arrays: dict[str, Array]) -> Header:
    """Version 2 had a kind for each signature, and kept what the kernel accepts among the check's own options."""
    kind, old, policies = header["check"], header["options"], header["policies"]
    one_kind, one = old["one"] if kind == "stacked-mm" else (kind, old)
    options = {
        **old,
        "accepts": {key: one[key] for key in _ACCEPTS if key in one},
        "policies": old.get("conventions", {}),
    }
    if kind in ("quantize", "quantize-general", "quantized"):
        options |= {"scaling": _scaling(old["scaling"]), "given": kind == "quantized"}
        # Stale padding was then only a warning, unless the policy was named.
        kind, policies = "quantize", {"padding": "any"} | policies if _has_padding(options["scaling"]) else policies
    elif kind in ("dequantize", "mx-dequantize"):
        kind, options = "dequantize", options | {"scaling": _scaling(old.get("scaling", scalings.MX))}
    elif "allowance" in one:
        options["spec"] = _gemm_spec(one_kind, one, header["operands"])
        kind = {"stacked-mm": "grouped-gemm", "addmm": "gemm", "matmul": "gemm", "scaled-mm": "gemm"}.get(kind, kind)
    return header | {"check": kind, "options": options, "policies": policies, "conditions": {}}


def _has_padding(scaling: Scaling) -> bool:
    return scaling.is_tiled or scaling.layout == "packed-int32"


def _scaling(stored: Options | Scaling) -> Scaling:
    if isinstance(stored, Scaling):
        return stored
    fields = {**stored, "scale_format": stored["scale_dtype"], "outer": stored["outer"] and _scaling(stored["outer"])}
    return TypeAdapter(Scaling).validate_python(fields)


def _gemm_spec(kind: str, old: Options, operands: Options) -> Header:
    out = old["out"]
    spec = {
        "a": old.get("dtype", out),
        "b": old.get("dtype", out),
        "addend_ranks": [1] if old.get("bias") else [],
        "stale_padding": False,
        **old,
    }
    if kind == "gemm":
        blocks = _scaling(old["scaling"]) if "scale_b" in operands else None
        return spec | {"signature": "given", "scaling_a": blocks, "scaling_b": blocks}
    if kind != "scaled-mm":
        return spec | {"signature": "matmul" if kind == "matmul" else "addmm"}
    weights, outer = old.get("weights", "kn"), scalings.TENSOR if old.get("global_scale") else None
    for name, scaling in zip(("scaling_a", "scaling_b"), GEMM_SCALINGS[old["scaling"]], strict=True):
        layout = old["scale_layout"] if scaling.scale_format.narrow else scalings.torch_layout(scaling)
        spec[name] = replace(
            scaling, outer=outer, layout="linear" if weights == "nk" and layout != "swizzled" else layout
        )
    return spec | {"signature": "scaled", "scaling_a": spec["scaling_a"] if "scale_a" in operands else None}


def _from_version_3(header: Header, arrays: dict[str, Array]) -> Header:
    """Version 3 named no sizes. It kept one result of `assert_matches`, with no number and no list of dtypes."""
    header = header | {"axes": SIZES if header["check"] in _PRODUCTS else {}, "labels": {}, "about": {}}
    if header["check"] != "any-kernel":
        arrays |= {f"input {name}": arrays[name] for name in header["operands"]}
        return header
    operands, expected = {}, header["operands"]["expected"]
    for name in ("exact", "sigma", "statistics"):
        operands[f"{name} 0"], arrays[f"input {name} 0"] = header["operands"][name], arrays[name]
    arrays["output 1"] = np.frombuffer((expected["format"] or "int64").encode(), np.uint8)
    estimate = {"number": 0, "format": expected["format"], "rule": header["options"]["rule"]}
    about = {"results": [(header["name"], expected["shape"])], "estimates": [estimate]}
    return header | {"operands": operands, "about": about, "recording": header["recording"] | {"outputs": 2}}


def _from_version_4(header: Header, arrays: dict[str, Array]) -> Header:
    """Version 4 kept the dtypes of any kernel's outputs as one more output, and a missing gradient as one uint32."""
    if header["check"] != "any-kernel":
        return header
    about, recording = header["about"], header["recording"]
    if count := max(recording["outputs"] - 1, 0):
        names = arrays[f"output {count}"].tobytes().decode().split(",")
        is_missing = [name == "uint32" and arrays[f"output {i}"].shape == (1,) for i, name in enumerate(names)]
        dtypes = [None if missing else name for name, missing in zip(names, is_missing, strict=True)]
        recording = recording | {"outputs": count, "dtypes": dtypes}
    estimates = [entry | {"wrong_dtypes": entry.get("wrong dtypes", {})} for entry in about["estimates"]]
    results = [({"as_subject": name, "as_object": _as_an_object(name)}, shape) for name, shape in about["results"]]
    signature = about | {"results": results, "handed_back": about.get("handed back", [])}
    return header | {"about": {"signature": signature, "estimates": estimates}, "recording": recording}


def _as_an_object(name: str) -> str:
    """Version 4 stored the name of a result only as it starts a sentence."""
    name = name.replace("Your kernel's", "its").replace(" of your kernel", "")
    return name.removeprefix("What your kernel writes to ").replace("Result", "result").replace("The ", "the ")


UPGRADES.update({1: _from_version_1, 2: _from_version_2, 3: _from_version_3, 4: _from_version_4})
