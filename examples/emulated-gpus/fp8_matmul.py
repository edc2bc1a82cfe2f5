"""An fp8 matmul in Triton, as it is usually first written. Run this file to see its error on two GPUs."""

import torch
import triton
import triton.language as tl

import conformance as cf

TILE = 64


@triton.jit
def _matmul(a, b, out, m, n, k, TILE: tl.constexpr, PROMOTE_AFTER: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        terms = start + tl.arange(0, TILE)
        left = tl.load(a + rows * k + terms[None, :], (rows < m) & (terms[None, :] < k), 0.0)
        right = tl.load(b + terms[:, None] * n + columns, (terms[:, None] < k) & (columns < n), 0.0)
        sums = tl.dot(left, right, sums, max_num_imprecise_acc=PROMOTE_AFTER)
    tl.store(out + rows * n + columns, sums, (rows < m) & (columns < n))


def matmul(a, b, promote_after=None):
    """By default, Triton never moves the sum out of an H100's tensor cores, which keep only 13 bits of it."""
    (m, k), n = a.shape, b.shape[1]
    out = torch.empty(m, n, device="cuda")
    _matmul[triton.cdiv(m, TILE), triton.cdiv(n, TILE)](
        a.contiguous(), b.contiguous(), out, m, n, k, TILE, promote_after
    )
    return out


def make(m, n, k):
    return [torch.randn(shape, device="cuda").to(torch.float8_e4m3fn) for shape in ((m, k), (k, n))]


if __name__ == "__main__":
    for gpu in ("h100", "b200"):
        with cf.emulate.gpu(gpu):
            torch.manual_seed(0)
            a, b = make(128, 128, 4096)
            error = (matmul(a, b) - a.double() @ b.double()).abs().max()
        print(f"{gpu} (emulated): the largest error is {error:.2g}")
