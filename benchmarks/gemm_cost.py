"""What `assert_gemm_close` costs beside a float64 matmul of the same operands, when it passes and when it fails."""

from functools import partial

import torch
from timing import median_seconds

import conformance as cf
from conformance.engine.large_shapes import peak_bytes

SHAPES = ((4096, 4096, 4096), (8192, 8192, 512), (256, 4096, 4096), (1, 4096, 14_336))

if __name__ == "__main__":
    print("| M x N x K | passing, in matmuls | failing, in passing verdicts | MiB beyond the arguments |")
    print("|---|---|---|---|")
    for m, n, k in SHAPES:
        a, b = torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16().T
        right = (a.float() @ b.float()).bfloat16()
        wrong = right.clone()
        wrong[m // 2, : n // 8] = 0
        judge = partial(cf.assert_gemm_close, a=a, b=b, sku="h100", raises=False)
        assert judge(right) and not judge(wrong)
        peers = {
            "matmul": partial(lambda a, b: a.double().numpy() @ b.double().numpy(), a, b),
            "right": partial(judge, right),
            "wrong": partial(judge, wrong),
        }
        seconds = median_seconds(peers, rounds=2)
        memory = max(peak_bytes("cpu", peers[name]) for name in ("right", "wrong")) / 2**20
        passing, failing = seconds["right"] / seconds["matmul"], seconds["wrong"] / seconds["right"]
        print(f"| {m} x {n} x {k} | {passing:.2f} ({seconds['right']:.2f} s) | {failing:.2f} | {memory:.0f} |")
