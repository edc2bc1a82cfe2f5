"""Round-once casts and decoding."""

import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conformance.core.errors import InputError, one_of
from conformance.core.formats import BF16, E8M0, FP8, FP16, FP32, FP64, OVERFLOW_POLICIES, SUB_BYTE, Format, format_of
from conformance.reference.compiled import Array, bitcast, in_parallel, inlined, kernel

NARROW = (*FP8, *SUB_BYTE, BF16, FP16)


def cast(x: ArrayLike, dtype: object, overflow: str = "saturate") -> Array:
    """Rounds floats once, to nearest with ties to even, and returns the codes as uint8 or uint16.

    "saturate" sends overflow and Inf to the largest finite value; "nonfinite" to Inf, or to NaN where the
    format has no Inf. NaN stays NaN. Zero keeps its sign where the format has one. e8m0 takes the
    magnitude, sends ties up and underflow to code 0. fp4 and fp6 always saturate, take NaN to their largest
    magnitude, and come as one code to a byte.
    """
    return encode(x, format_of(dtype, NARROW), one_of("overflow policy", overflow, OVERFLOW_POLICIES))


def decode(codes: ArrayLike, dtype: object) -> Array:
    """The float64 values of integer codes."""
    fmt, codes = format_of(dtype, NARROW), np.asarray(codes)
    if codes.dtype.kind not in "iu" or (codes.size and not 0 <= codes.min() <= codes.max() < 1 << fmt.bits):
        raise InputError(f"codes of {fmt.name} are integers from 0 to {(1 << fmt.bits) - 1}")
    return values_of(codes, fmt)


def code_dtype(fmt: Format) -> np.dtype[Any]:
    return np.dtype(f"uint{fmt.word_bits}")


def _require_subnormals() -> None:
    """Checked at every use, since a kernel can switch the CPU's mode and leave it so."""
    if sys.float_info.min / 2 == 0:
        raise InputError(
            "this process flushes subnormals to zero, which would make the reference wrong. That comes from "
            "torch.set_flush_denormal(True), or from a library built with -ffast-math. Call "
            "torch.set_flush_denormal(False); a kernel that needs the mode can set it and restore it itself"
        )


def as_floats(x: ArrayLike) -> Array:
    """A C-ordered float32 or float64 array that holds `x` exactly."""
    _require_subnormals()
    x = np.asarray(x)
    if x.dtype.kind in "cSUO":
        raise InputError(f"expected an array of real numbers, got dtype {x.dtype}")
    with np.errstate(invalid="ignore"):
        return np.asarray(x, np.float32 if x.dtype == np.float32 else np.float64, order="C")


@cache
def encoder(fmt: Format, overflow: str, carrier: np.dtype[Any]) -> tuple[Any, ...]:
    """A format as run-time arguments of `encode_one`, so that one compiled kernel serves them all.

    `carrier` is the inputs' own type. A float32 input rounds exactly as its float64 value does, and twice as
    many of them fit a vector.
    """
    wide, real, word = format_of(carrier), carrier.type, np.dtype(f"int{8 * carrier.itemsize}").type
    saturates = overflow == "saturate" or not fmt.has_nan
    clamp = fmt.max if saturates else fmt.max + 2.0 ** (fmt.emax - fmt.mantissa_bits)
    dropped, zero_sign = wide.mantissa_bits - fmt.mantissa_bits, 0 if fmt.specials == "fnuz" else fmt.sign_bit
    rebias = (fmt.emin + wide.bias) << fmt.mantissa_bits
    words = wide.max_code + 1, dropped << wide.mantissa_bits, dropped, rebias, fmt.code_for_nan, fmt.sign_bit, zero_sign
    return real(fmt.min_normal), real(clamp), *map(word, words)


@inlined
def encode_one(value: Any, spec: Any) -> Any:
    min_normal, clamp, exponent_mask, magic_offset, dropped, rebias, nan_code, sign_bit, zero_sign = spec
    word = type(dropped)  # Numba would widen every integer result to 64 bits
    magnitude = abs(value)
    # The step past the largest finite value has the code of Inf or NaN, so clamping is the overflow policy.
    magnitude = magnitude if magnitude < clamp else clamp
    binade = word(bitcast(magnitude if magnitude > min_normal else min_normal) & exponent_mask)
    # One unit in the last place of `magic` is the target's spacing, so the addition does the rounding.
    magic = word(binade + magic_offset)
    steps = word(bitcast(magnitude + bitcast(magic)) - magic)
    # The mask changes nothing, but lets the compiler shift in the narrow lanes.
    code = word(steps + word(binade >> (dropped & (np.iinfo(dropped).bits - 1))) - rebias)
    code = code if value == value else nan_code
    sign = sign_bit if code != 0 else zero_sign
    return word(code | sign) if bitcast(value) < 0 else code


@kernel
def _encode_all(values: Array, codes: Array, spec: Any) -> None:
    for i in range(values.size):
        codes[i] = encode_one(values[i], spec)


def encode(x: ArrayLike, fmt: Format, overflow: str = "nonfinite") -> Array:
    values = as_floats(x)
    if fmt == E8M0:
        return encode_e8m0(values, overflow)
    if fmt in (FP32, FP64):
        with np.errstate(over="ignore", invalid="ignore"):
            clamped = np.clip(values, -fmt.max, fmt.max) if overflow == "saturate" else values
            return np.asarray(clamped, fmt.name).view(code_dtype(fmt))
    # bf16 shares float32's range, which leaves no room above it for the rounding addition.
    with np.errstate(invalid="ignore"):
        flat = values.astype(np.float64 if fmt == BF16 else values.dtype, copy=False).reshape(-1)
    spec = encoder(fmt, overflow, flat.dtype)
    codes = np.empty(flat.size, code_dtype(fmt))
    in_parallel(lambda part: _encode_all(flat[part], codes[part], spec), flat.size, flat.size)
    return codes.reshape(values.shape)


def encode_e8m0(values: Array, overflow: str, rounding: str = "nearest") -> Array:
    """The power of two for each magnitude: "nearest" (ties up), "up" or "down"."""
    with np.errstate(invalid="ignore"):
        fraction, exponent = np.frexp(np.abs(values))
        carry = {"nearest": fraction >= 0.75, "up": fraction > 0.5, "down": False}[rounding]
    top = E8M0.max_code if overflow == "saturate" else E8M0.nan_code
    codes = np.clip(exponent - 1 + carry + E8M0.bias, 0, top)
    special = [np.isnan(values), np.isinf(values), values == 0]
    return np.select(special, [E8M0.nan_code, top, 0], codes).astype(np.uint8)


@cache
def value_table(fmt: Format) -> Array:
    """The value of every code of a format of at most 16 bits."""
    codes = np.arange(1 << fmt.bits)
    magnitude = codes & ~fmt.sign_bit
    field, mantissa = np.divmod(magnitude, 1 << fmt.mantissa_bits)
    normal = (field > 0) | (not fmt.signed)
    exponent = np.maximum(field - fmt.bias, fmt.emin) - fmt.mantissa_bits
    table: Array = np.ldexp((mantissa + normal * (1 << fmt.mantissa_bits)).astype(np.float64), exponent)
    table[magnitude > fmt.max_code] = np.nan
    if fmt.specials == "ieee":
        table[magnitude == fmt.max_code + 1] = np.inf
    if fmt.specials == "fnuz":
        table[fmt.nan_code] = np.nan
    table[codes != magnitude] *= -1
    table.flags.writeable = False
    return table


@kernel
def _look_up(table: Array, codes: Array, values: Array) -> None:
    for i in range(codes.size):
        values[i] = table[codes[i]]


@cache
def _table_in(fmt: Format, dtype: type) -> Array:
    return value_table(fmt).astype(dtype)


def looked_up(codes: Array, fmt: Format, dtype: type = np.float64) -> Array:
    """The values of codes of at most 16 bits."""
    values: Array = np.empty(codes.shape, dtype)
    _look_up(_table_in(fmt, dtype), np.require(codes, code_dtype(fmt), ["C", "W"]).reshape(-1), values.reshape(-1))
    return values


def values_of(codes: Array, fmt: Format) -> Array:
    if codes.ndim == 2 and 0 < codes.strides[0] < codes.strides[1]:
        return values_of(codes.T, fmt).T  # in memory order, which is several times faster
    if fmt.bits <= 16:
        return looked_up(codes, fmt)
    with np.errstate(invalid="ignore"):
        return codes.view(fmt.name).astype(np.float64)


def rounded(x: ArrayLike, fmt: Format, overflow: str = "nonfinite") -> Array:
    """`x` rounded once to `fmt`, as float64."""
    return values_of(encode(x, fmt, overflow), fmt)


def f32(x: ArrayLike) -> Array:
    """An explicit float32 step in a library's contract."""
    return rounded(x, FP32)


def spacing(x: Array, fmt: Format) -> Array:
    """The distance between neighbouring values of `fmt` in the binade of each `x`."""
    with np.errstate(invalid="ignore"):
        exponent = np.frexp(np.maximum(np.abs(x), fmt.min_normal))[1] - 1
    return np.asarray(np.ldexp(1.0, exponent - fmt.mantissa_bits))


def truncated(x: Array, fmt: Format) -> Array:
    """`x` cut toward zero to the precision of `fmt`, with no overflow."""
    step = spacing(x, fmt)
    return np.asarray(np.trunc(x / step) * step)


def nearest(x: Array, fmt: Format) -> Array:
    """`x` rounded to the precision of `fmt`, ties to even, with no overflow."""
    step = spacing(x, fmt)
    return np.asarray(np.rint(x / step) * step)


def fma32(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """a * b + c with one rounding to float32. The product of two float32 values is exact in float64."""
    with np.errstate(all="ignore"):
        product, addend = np.multiply(a, b, dtype=np.float64), np.asarray(c, np.float64)
        total = np.asarray(product + addend)
        addend_part = total - product
        lost = (product - (total - addend_part)) + (addend - addend_part)
        # Rounding the float64 sum to odd keeps a lost bit from turning into a false tie.
        nudge = np.isfinite(total) & (lost != 0) & (total.view(np.uint64) & 1 == 0)
        if nudge.any():
            total = np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return f32(total)
