"""A plain and a grouped matmul in Triton. The last argument of each plants a fault."""

import torch
import triton
import triton.language as tl

TILE = 64


@triton.jit
def _tile(a, b, out, first_row, end_row, first_col, n, k, TILE: tl.constexpr, MASK_K: tl.constexpr):
    rows, cols = first_row + tl.arange(0, TILE)[:, None], first_col + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        terms = start + tl.arange(0, TILE)
        # Without the mask, the last tile wraps round and counts some terms twice.
        inside = (terms < k) | (not MASK_K)
        left = tl.load(a + rows * k + (terms % k)[None, :], (rows < end_row) & inside[None, :], 0)
        right = tl.load(b + (terms % k)[:, None] * n + cols, (cols < n) & inside[:, None], 0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + cols, total.to(out.dtype.element_ty), (rows < end_row) & (cols < n))


@triton.jit
def _matmul(a, b, out, m, n, k, TILE: tl.constexpr, MASK_K: tl.constexpr):
    _tile(a, b, out, tl.program_id(0) * TILE, m, tl.program_id(1) * TILE, n, k, TILE, MASK_K)


@triton.jit
def _grouped(a, b, out, offs, n, k, TILE: tl.constexpr, FROM_LAST_END: tl.constexpr):
    group = tl.program_id(0)
    start, end = tl.load(offs + group - 1, group > 0, 0), tl.load(offs + group)
    if not FROM_LAST_END:
        start = tl.cdiv(start, 16) * 16  # as if every group were aligned
    for row in range(start, end, TILE):
        _tile(a, b + group.to(tl.int64) * k * n, out, row, end, tl.program_id(1) * TILE, n, k, TILE, True)


def matmul(a, b, mask_k=True):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    _matmul[triton.cdiv(m, TILE), triton.cdiv(n, TILE)](a, b, out, m, n, k, TILE, mask_k)
    return out


def grouped_mm(a, b, offs, from_last_end=True):
    groups, k, n = b.shape
    out = torch.empty(len(a), n, dtype=a.dtype, device=a.device)
    _grouped[groups, triton.cdiv(n, TILE)](a, b, out, offs, n, k, TILE, from_last_end)
    return out
