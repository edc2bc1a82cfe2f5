"""The reference casts beside gfloat, ml_dtypes and torchao, and the exhaustive sweep beside a bare cast."""

import time

import gfloat
import ml_dtypes
import numpy as np
import torch
from gfloat.formats import format_info_ocp_e4m3 as E4M3
from timing import median_seconds
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

import conformance as cf
from conformance.engine import large_shapes
from conformance.ops.cast import exhaustive


def references(side: int) -> None:
    x = np.random.default_rng(0).standard_normal((side, side), np.float32)
    tensor = torch.from_numpy(x)
    seconds = median_seconds(
        {
            "cast": lambda: cf.reference.cast(x, "float8_e4m3fn"),
            "gfloat": lambda: gfloat.encode_ndarray(E4M3, gfloat.round_ndarray(E4M3, x, sat=True)),
            "ml_dtypes": lambda: x.astype(ml_dtypes.float8_e4m3fn),
            "mx_cast": lambda: cf.reference.mx_cast(x, "float8_e4m3fn"),
            "mx_cast, fp4": lambda: cf.reference.mx_cast(x, "float4_e2m1fn"),
            "torchao fp4": lambda: to_mx(tensor, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL),
            "mx_cast, fp6": lambda: cf.reference.mx_cast(x, "float6_e2m3fn"),
            "torchao fp6": lambda: to_mx(tensor, "fp6_e2m3", 32, ScaleCalculationMode.RCEIL),
            "torchao to_mx": lambda: to_mx(tensor, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL),
        },
        5,
    )
    pairs = (
        ("cast", "gfloat"),
        ("cast", "ml_dtypes"),
        ("mx_cast", "torchao to_mx"),
        ("mx_cast, fp4", "torchao fp4"),
        ("mx_cast, fp6", "torchao fp6"),
    )
    print(f"| {side} x {side} | {' | '.join(f'{seconds[peer] / seconds[ours]:.1f}x' for ours, peer in pairs)} |")


def sweep(dtype: torch.dtype) -> None:
    offsets, bare = torch.arange(exhaustive.CHUNK, dtype=torch.int32), 0.0
    for start in range(-(2**31), 2**31, exhaustive.CHUNK):
        chunk = (offsets + start).view(torch.float32)
        began = time.perf_counter()
        chunk.to(dtype)
        bare += time.perf_counter() - began
    began = time.perf_counter()
    options = {"target": dtype, "depth": "exhaustive", "device": "cpu"}
    peak = large_shapes.peak_bytes("cpu", lambda: cf.check_cast(lambda x: x.to(dtype), **options))
    whole = time.perf_counter() - began
    print(f"| {dtype} | {whole:.1f} s | {bare:.1f} s | {whole / bare:.1f} | {peak / 2**20:.0f} MiB |")


if __name__ == "__main__":
    print("| float32 input | cast over gfloat | cast over ml_dtypes | mx_cast over to_mx | in fp4 | in fp6 |")
    print("|---" * 6 + "|")
    references(1024)
    references(4096)
    print("\n| all 2^32 inputs to | check | bare cast | ratio | extra memory |\n|---|---|---|---|---|")
    for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"):
        sweep(getattr(torch, f"float8_{name}"))
