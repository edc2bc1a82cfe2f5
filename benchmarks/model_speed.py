"""The tensor-core model beside torch's float64 matmul and mmaemu 0.1.0, at 256x256x1024 on two threads."""

import os

os.environ["NUMBA_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "2"

import mmaemu
import torch
from timing import median_seconds

import conformance as cf

M, N, K = 256, 256, 1024


def main() -> None:
    torch.manual_seed(0)
    a, b, c = torch.randn(M, K), torch.randn(N, K), torch.zeros(M, N)
    a8, b8, a16, b16, a64, b64 = (
        each.to(dtype) for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.float64) for each in (a, b)
    )
    a4, b4 = (torch.randint(0, 256, (rows, K // 2), dtype=torch.uint8) for rows in (M, N))
    scale_a, scale_b = (torch.rand(rows, K // 16).to(torch.float8_e4m3fn) for rows in (M, N))
    subjects = {
        "torch float64": lambda: a64 @ b64.t(),
        "ours, e4m3": lambda: cf.emulate.mma(a8, b8.t(), c, sku="h100"),
        "ours, bf16": lambda: cf.emulate.mma(a16, b16.t(), c, sku="h100"),
        "ours, NVFP4 on B200": lambda: cf.emulate.mma(a4, b4.t(), c, sku="b200", scale_a=scale_a, scale_b=scale_b.t()),
        "mmaemu, e4m3": lambda: mmaemu.accumulate(a8, b8, use_fast_accum=True, profile="hopper", splitk=1),
    }
    if not torch.equal(subjects["ours, e4m3"](), subjects["mmaemu, e4m3"]()):
        raise SystemExit("the two models disagree")
    seconds = median_seconds(subjects, 15)
    print("| H100 model | GMAC/s | of float64 matmul | times mmaemu |\n|---|---|---|---|")
    for name, time in seconds.items():
        peer = f"{seconds['mmaemu, e4m3'] / time:.0f}x" if name == "ours, e4m3" else ""
        print(f"| {name} | {M * N * K / time / 1e9:.2f} | 1/{time / seconds['torch float64']:.1f} | {peer} |")


if __name__ == "__main__":
    main()
