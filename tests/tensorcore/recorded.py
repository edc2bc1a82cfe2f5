"""Readers for the hardware recordings."""

import json

import numpy as np

from conformance.arguments.tensors import from_bits

DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "bf16": "bfloat16", "fp16": "float16"}
DTYPES |= {"tf32": "float32", "fp32": "float32"}


def tensor(bits, name):
    return from_bits(np.asarray(bits), DTYPES[name])


def whole_gemms(recordings, gpu):
    """Yields (entry, a, b, scale keywords, recorded result)."""
    arrays = np.load(recordings / "gemm" / f"{gpu}_scaled_mm.npz")
    for entry in json.loads((recordings / "gemm" / f"{gpu}_scaled_mm.json").read_text()):
        names = [name for name in ("scale_a", "scale_b", "scale_result") if entry[f"{name}_bits"] is not None]
        scales = {name: tensor(np.uint32(entry[f"{name}_bits"]), "fp32") for name in names}
        a, b = tensor(arrays[entry["a"]], entry["fmt_a"]), tensor(arrays[entry["b"]], entry["fmt_b"]).t()
        yield entry, a, b, scales, tensor(arrays[entry["d"]], entry["out"])
