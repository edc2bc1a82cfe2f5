"""The block step, chained along K.

Everything is float64, which holds each product, cut term and block sum exactly and carries Inf and NaN by
the hardware's own rules. So one kernel serves every format and every parameter set.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.core.formats import FP16, FP32, Format
from conformance.core.sizes import ceil_div, round_up
from conformance.reference.compiled import Array, bitcast, in_parallel, inlined, kernel
from conformance.reference.rounding import rounded
from conformance.skus.schema import Arithmetic

_ZERO_EXPONENT = -8000  # so low that a zero never sets a block's exponent; two of them still fit int16
_EXPONENT_MASK = 0x7FF << 52
_PANEL = 256
_UNROLL = 4


@dataclass(frozen=True)
class Factor:
    """One operand as the adder sees it: values, and the exponents by which they are aligned."""

    values: Array
    exponents: Array

    @staticmethod
    def of(values: Array, fmt: Format, scales: Array | None = None) -> "Factor":
        """MX scales join after the clamp to the format's smallest exponent, not before."""
        values = np.ascontiguousarray(values, np.float64)
        exponents = np.empty(values.shape, np.int16)
        _exponents(values.reshape(-1), fmt.emin, exponents.reshape(-1))
        if scales is None:
            return Factor(values, exponents)
        with np.errstate(invalid="ignore"):
            return Factor(values * scales, (exponents + np.frexp(scales)[1] - 1).astype(np.int16))

    def take(self, k: Array | slice, axis: int) -> "Factor":
        index = (slice(None), k) if axis else (k,)
        return Factor(self.values[index], self.exponents[index])

    def in_blocks(self, length: int, axis: int) -> "Factor":
        """Pads K to whole blocks, and each block to the kernel's unrolling, with zeros."""
        k, width = self.values.shape[axis], _padded(length)
        if k % length == 0 and width == length:
            return Factor(np.ascontiguousarray(self.values), np.ascontiguousarray(self.exponents))
        shape = list(self.values.shape)
        shape[axis] = ceil_div(k, length) * width
        place = np.arange(k) // length * width + np.arange(k) % length
        index: Any = (*[slice(None)] * axis, place)
        padded = Factor(np.zeros(shape), np.full(shape, _ZERO_EXPONENT, np.int16))
        padded.values[index], padded.exponents[index] = self.values, self.exponents
        return padded


def _padded(length: int) -> int:
    return round_up(length, _UNROLL)


def _spec(arithmetic: Arithmetic, accumulator: Format) -> tuple[Any, ...]:
    narrow = accumulator != FP32
    return (
        _padded(arithmetic.block_length),
        arithmetic.alignment_bits,
        accumulator.mantissa_bits if narrow else arithmetic.result_bits,
        arithmetic.exponent_floor_fp16 if accumulator == FP16 else arithmetic.exponent_floor,
        accumulator.min_normal,
        2.0 ** (accumulator.emax + 1),
        narrow or arithmetic.rounding == "nearest-even",
    )


def chain(a: Factor, b: Factor, c: Array, arithmetic: Arithmetic, accumulator: Format = FP32) -> Array:
    """c + a @ b, block after block in increasing k, each result becoming the next c."""
    length, spec = arithmetic.block_length, _spec(arithmetic, accumulator)
    a, b = a.in_blocks(length, 1), b.in_blocks(length, 0)
    d = np.array(c, np.float64, order="C")
    in_parallel(
        lambda rows: _chain(a.values[rows], a.exponents[rows], b.values, b.exponents, d[rows], d.shape[1], spec),
        len(d),
        d.size * len(b.values) // 4,
    )
    return d


def chain_each(a: Factor, b: Factor, c: Array, arithmetic: Arithmetic, accumulator: Format = FP32) -> Array:
    """`chain` for a stack of tiles, which may be padded with zeros. The stack of a or of b may have just one."""
    length = arithmetic.block_length
    a, b = a.in_blocks(length, 2), b.in_blocks(length, 1)
    d = np.array(c, np.float64, order="C")
    _chain_each(a.values, a.exponents, b.values, b.exponents, d, _spec(arithmetic, accumulator))
    return d


def lowered_chain(a: Array, b: Array, c: Array, fp16: Arithmetic, accumulator: Format) -> Array:
    """fp8 `mma.sync` on sm_90 and sm_100: two fp16 steps over interleaved halves, then c in IEEE."""
    wide_a, wide_b = Factor.of(a, FP16).in_blocks(32, 1), Factor.of(b, FP16).in_blocks(32, 0)
    halves = np.argsort(np.arange(32) % 4 >= 2, kind="stable")
    for start in range(0, len(wide_b.values), 32):
        k = start + halves
        products = chain(wide_a.take(k, 1), wide_b.take(k, 0), np.zeros(c.shape), fp16, accumulator)
        with np.errstate(invalid="ignore"):
            c = rounded(c + products, accumulator)
    return c


def ieee_loop(a: Array, b: Array) -> Array:
    """A sequential float32 loop that rounds every product and every sum: the least accurate IEEE order."""
    with np.errstate(over="ignore", invalid="ignore"):
        a, b = np.ascontiguousarray(a, np.float32), np.ascontiguousarray(b, np.float32)
    d = np.zeros((len(a), b.shape[1]), np.float32)
    in_parallel(lambda rows: _ieee_loop(a[rows], b, d[rows]), len(d), d.size * len(b) // 16)
    return d.astype(np.float64)


@kernel
def _ieee_loop(a: Array, b: Array, d: Array) -> None:
    for start in range(0, len(b), 64):
        for i in range(len(a)):
            row = d[i]
            for k in range(start, min(start + 64, len(b))):
                factor, b_row = a[i, k], b[k]
                for j in range(len(row)):
                    row[j] += factor * b_row[j]


@kernel
def _exponents(values: Array, emin: int, exponents: Array) -> None:
    for i in range(values.size):
        exponent = ((bitcast(values[i]) >> 52) & 0x7FF) - 1023
        # The exponent of Inf and NaN is irrelevant, but must not push the cut out of float64's range.
        exponents[i] = min(max(exponent, emin), 128) if values[i] != 0 else _ZERO_EXPONENT


@inlined
def binade_of(value: Any, min_normal: Any) -> Any:
    """The power of two at or below |value|, as a float, clamped to the accumulator's normal range."""
    power = bitcast(bitcast(value) & _EXPONENT_MASK)
    power = power if power > min_normal else min_normal
    return power if power < 2.0**600 else 2.0**600


@inlined
def reciprocal_of(power: Any) -> Any:
    return bitcast((2046 << 52) - bitcast(power))


@kernel
def _chain(a: Array, a_exp: Array, b: Array, b_exp: Array, d: Array, columns: int, spec: Any) -> None:  # noqa: C901
    """One function, so that Numba vectorises its loops. `plain.block_step` is the readable twin."""
    length, alignment_bits, result_bits, floor, min_normal, overflow, nearest = spec
    alignment, last_place = 2.0**alignment_bits, 0.5**result_bits
    largest, cut, total = np.empty(_PANEL, np.int16), np.empty(_PANEL), np.empty(_PANEL)
    for left in range(0, columns, _PANEL):
        width = min(_PANEL, columns - left)
        for start in range(0, len(b), length):
            for i in range(len(d)):
                c = d[i, left:]
                # The block's exponent: the largest among the products, c and the floor.
                for j in range(width):
                    largest[j] = floor
                for k in range(start, start + length, _UNROLL):
                    e0, e1, e2, e3 = a_exp[i, k], a_exp[i, k + 1], a_exp[i, k + 2], a_exp[i, k + 3]
                    f0, f1 = b_exp[k, left:], b_exp[k + 1, left:]
                    f2, f3 = b_exp[k + 2, left:], b_exp[k + 3, left:]
                    for j in range(width):
                        first = max(np.int16(e0 + f0[j]), np.int16(e1 + f1[j]))
                        second = max(np.int16(e2 + f2[j]), np.int16(e3 + f3[j]))
                        largest[j] = max(largest[j], max(first, second))
                for j in range(width):
                    top = bitcast((np.int64(largest[j]) + 1023) << 52)
                    own = binade_of(c[j], min_normal) if c[j] != 0 else 0.0
                    cut[j] = alignment * reciprocal_of(top if top > own else own)
                    total[j] = np.trunc(c[j] * cut[j])
                # Each term is cut toward zero on its own; the sum of the cut terms is exact.
                for k in range(start, start + length, _UNROLL):
                    a0, a1, a2, a3 = a[i, k], a[i, k + 1], a[i, k + 2], a[i, k + 3]
                    b0, b1, b2, b3 = b[k, left:], b[k + 1, left:], b[k + 2, left:], b[k + 3, left:]
                    for j in range(width):
                        scale = cut[j]
                        first = np.trunc(a0 * b0[j] * scale) + np.trunc(a1 * b1[j] * scale)
                        second = np.trunc(a2 * b2[j] * scale) + np.trunc(a3 * b3[j] * scale)
                        total[j] += first + second
                # One rounding to the result's precision. Overflow gives Inf even under truncation.
                for j in range(width):
                    exact = total[j] * reciprocal_of(cut[j])
                    step = binade_of(exact, min_normal) * last_place
                    steps = exact * reciprocal_of(step)
                    result = (np.rint(steps) if nearest else np.trunc(steps)) * step + 0.0
                    c[j] = result * np.inf if abs(result) >= overflow else result


@inlined
def _is_zero(values: Array) -> bool:
    """A negative zero does not count, since a step would make it positive."""
    bits = 0
    for value in values:
        bits |= bitcast(value)
    return bits == 0


@kernel
def _chain_each(a: Array, a_exp: Array, b: Array, b_exp: Array, d: Array, spec: Any) -> None:
    for at in range(len(d)):
        left, right, sums = at % len(a), at % len(b), d[at]
        rows, columns = sums.shape
        # The last rows and columns are often padding, whose sums stay 0 unless the other operand is Inf or NaN.
        while rows and _is_zero(a[left, rows - 1]) and _is_zero(sums[rows - 1]):
            rows -= 1
        while columns and _is_zero(b[right, :, columns - 1]) and _is_zero(sums[:, columns - 1]):
            columns -= 1
        if rows * columns < sums.size and not (np.isfinite(a[left]).all() and np.isfinite(b[right]).all()):
            rows, columns = sums.shape
        _chain(a[left], a_exp[left], b[right], b_exp[right], sums[:rows], columns, spec)
