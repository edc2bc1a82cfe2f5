"""Right Triton kernels of the usual kinds, with their launchers."""

import torch
import triton
import triton.language as tl

E4M3 = torch.float8_e4m3fn


@triton.jit
def _add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def add(x, y):
    x, y = x.contiguous(), y.contiguous()
    out = torch.empty_like(x)
    _add[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), 1024)
    return out


@triton.jit
def _quantize(x, codes, scales, GROUP: tl.constexpr):
    group = tl.program_id(0)
    at = group * GROUP + tl.arange(0, GROUP)
    values = tl.load(x + at).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-10) / 448
    tl.store(codes + at, (values / scale).to(codes.dtype.element_ty))
    tl.store(scales + group, scale)


def quantize_groups(x):
    x = x.contiguous()
    codes, scales = torch.empty_like(x, dtype=E4M3), x.new_empty(len(x), x.shape[1] // 128, dtype=torch.float32)
    _quantize[(scales.numel(),)](x, codes, scales, 128)
    return codes, scales


@triton.jit
def _rms_norm(x, weight, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, columns < width, 0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / width + 1e-6)
    tl.store(out + at, row * tl.load(weight + columns, columns < width).to(tl.float32), columns < width)


def rms_norm(x, weight):
    x, weight = x.contiguous(), weight.contiguous()
    out = torch.empty_like(x)
    _rms_norm[(len(x),)](x, weight, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


@triton.jit
def _attention(q, k, v, out, queries, keys, scale, WIDTH: tl.constexpr, TILE: tl.constexpr):
    head, rows, columns = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    at = (head * queries + rows[:, None]) * WIDTH + columns
    asked = tl.load(q + at, rows[:, None] < queries, 0)
    largest, total = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    sums = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, keys, TILE):
        seen = start + tl.arange(0, TILE)
        places = (head * keys + seen[:, None]) * WIDTH + columns
        scores = tl.dot(asked, tl.load(k + places, seen[:, None] < keys, 0).T) * scale
        scores = tl.where(seen[None, :] < keys, scores, -float("inf"))
        now = tl.maximum(largest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - now[:, None]), tl.exp(largest - now)
        values = tl.load(v + places, seen[:, None] < keys, 0)
        sums = tl.dot(weights.to(values.dtype), values, sums * fading[:, None])
        largest, total = now, total * fading + tl.sum(weights, 1)
    tl.store(out + at, sums / total[:, None], rows[:, None] < queries)


def attention(q, k, v):
    """Each is [heads, tokens, width]."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (heads, queries, width), out = q.shape, torch.empty_like(q)
    _attention[triton.cdiv(queries, 64), heads](q, k, v, out, queries, k.shape[1], width**-0.5, width, 64)
    return out


@triton.jit
def _paged(q, keys, values, table, lengths, out, pages, heads, WIDTH: tl.constexpr, PAGE: tl.constexpr):
    sequence, head, columns, slots = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH), tl.arange(0, PAGE)
    at = (sequence * heads + head) * WIDTH + columns
    asked, length = tl.load(q + at).to(tl.float32) * WIDTH**-0.5, tl.load(lengths + sequence)
    largest, total, sums = -float("inf"), 0.0, tl.zeros((WIDTH,), tl.float32)
    for number in range(tl.cdiv(length, PAGE)):
        page = tl.load(table + sequence * pages + number).to(tl.int64)
        places, inside = (
            ((page * PAGE + slots[:, None]) * heads + head) * WIDTH + columns,
            number * PAGE + slots < length,
        )
        scores = tl.sum(tl.load(keys + places, inside[:, None], 0).to(tl.float32) * asked, 1)
        scores = tl.where(inside, scores, -float("inf"))
        now = tl.maximum(largest, tl.max(scores, 0))
        weights, fading = tl.exp(scores - now), tl.exp(largest - now)
        sums = sums * fading + tl.sum(weights[:, None] * tl.load(values + places, inside[:, None], 0).to(tl.float32), 0)
        largest, total = now, total * fading + tl.sum(weights, 0)
    tl.store(out + at, sums / total)


def paged_attention(q, keys, values, table, lengths):
    """q is [sequences, heads, width], and the keys and values are [pages, page, heads, width]."""
    (sequences, heads, width), out = q.shape, torch.empty_like(q)
    _paged[sequences, heads](q, keys, values, table, lengths, out, table.shape[1], heads, width, keys.shape[1])
    return out


@triton.jit
def _scaled_mm(a, b, scale_a, scale_b, out, m, n, k, ROWS: tl.constexpr, PROMOTE: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * 128 + tl.arange(0, 128)
    terms, sums = tl.arange(0, 128), tl.zeros((ROWS, 128), tl.float32)
    a += rows[:, None].to(tl.int64) * k + terms[None, :]
    b += columns[None, :].to(tl.int64) * k + terms[:, None]
    for start in range(0, k, 128):
        left = tl.load(a + start, (rows[:, None] < m) & (terms[None, :] < k - start), 0.0)
        right = tl.load(b + start, (columns[None, :] < n) & (terms[:, None] < k - start), 0.0)
        sums = tl.dot(left, right, sums, max_num_imprecise_acc=PROMOTE)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None].to(tl.int64) * n + columns, sums * tl.load(scale_a) * tl.load(scale_b), inside)


def scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=False, promote=128):
    """With `promote=None`, an H100 keeps the whole sum in its tensor cores."""
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n, dtype=out_dtype)
    grid = triton.cdiv(m, 64), triton.cdiv(n, 128)
    _scaled_mm[grid](
        a.contiguous(), b.T.contiguous(), scale_a, scale_b, out, m, n, k, 64, None if use_fast_accum else promote
    )
    return out
