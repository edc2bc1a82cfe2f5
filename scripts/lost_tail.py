"""cuBLAS leaves the last K mod 64 terms out of some 16-bit products. This needs only torch.

a is 1 in its last K mod 64 columns and 0 elsewhere, and b is all ones. So every output is that small count, exactly,
in any order of summing and in any type. Where the terms are lost, the output is 0.

On an H200 with torch 2.11 and CUDA 13.0, torch.addmm lost them at M = 1, N = 8, K = 11,528. The same fault was
reported for direct calls of cuBLASLt: https://github.com/facebookexperimental/triton/pull/2767

Usage: python lost_tail.py [LARGEST_K]. It exits 1 if any terms were lost.
"""

import sys

import torch

TILE = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def loses_terms(m: int, n: int, k: int, dtype: torch.dtype) -> bool:
    a, b = torch.zeros(m, k, dtype=dtype, device=DEVICE), torch.ones(k, n, dtype=dtype, device=DEVICE)
    a[:, k // TILE * TILE :] = 1
    return bool((torch.mm(a, b) != k % TILE).any())


def main(largest_k: int = 65_536) -> bool:
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, on {name}")
    ones = torch.ones(1, 11_528, dtype=torch.float16, device=DEVICE)
    print("ones at 1 x 11528 x 8 should give 11528:", torch.mm(ones, ones.T.repeat(1, 8))[0, 0].item())
    # A tail that is no multiple of 8 tests whether only the kernels for aligned rows have the fault.
    depths = [k for k in range(1024, largest_k) if k % TILE in (3, 8, 16, 32)]
    lost = False
    for dtype in (torch.float16, torch.bfloat16):
        for m, n in ((1, 8), (128, 128)):
            found = [k for k in depths if loses_terms(m, n, k, dtype)]
            print(f"{dtype}, M = {m}, N = {n}: terms lost at {len(found)} of {len(depths)} K: {found}", flush=True)
            lost |= bool(found)
    return lost


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
