"""Constants, arithmetic, comparisons and casts. An approximate instruction gives the correctly rounded result."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from conformance.core.formats import E5M2, FP32
from conformance.reference import rounding
from conformance.reference.compiled import Array
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.ir import Operation
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import Unknown, decoded, encoded, saturated, unsigned, with_rank

Function = Callable[..., Any]
# Older GPUs have no instruction for fp8, and each release of Triton rounds to it in its own way.
_FIRST_WITH_FP8 = (8, 9)


def of_torch(function: Function) -> Function:
    """For the functions that NumPy lacks."""
    return lambda x: function(torch.from_numpy(np.array(x))).numpy()


def in_float64(function: Function) -> Function:
    return lambda *xs: function(*(x.astype(np.float64) for x in xs))


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    return a * b + c if a.dtype == np.float64 else rounding.fma32(a, b, c)


def _exp(x: Array) -> Array:
    """In float32, Triton multiplies by log2(e) first, and that rounding is most of the error."""
    return np.asarray(np.exp2(x * np.float32(math.log2(math.e))) if x.dtype == np.float32 else np.exp(x))


def _quotient(a: Array, b: Array) -> Array:
    """Toward zero, where NumPy rounds down."""
    return np.asarray(a // b if a.min() >= 0 and b.min() > 0 else (a - np.fmod(a, b)) // b)


def high_half(a: Array, b: Array) -> Array:
    """Of the product."""
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return np.asarray((a.astype(wide) * b.astype(wide)) >> 8 * a.itemsize).astype(a.dtype)


def _without_sign(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(np.result_type(a, b))


_OF_FLOATS: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.remf": np.fmod,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "math.exp": _exp,
    "math.erf": of_torch(torch.erf),
    "math.fma": fused_multiply_add,
    "math.rsqrt": in_float64(lambda x: 1 / np.sqrt(x)),
    "tt.precise_sqrt": np.sqrt,
    **dict.fromkeys(("arith.divf", "tt.precise_divf", "tt.approx_divf"), np.divide),
    **{f"math.{name}": getattr(np, name) for name in ("exp2", "log", "log2", "sin", "cos", "sqrt", "floor", "ceil")},
}
_OF_INTEGERS: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.divsi": _quotient,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.remsi": np.fmod,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.shrui": _without_sign(np.right_shift),
    "arith.divui": _without_sign(np.floor_divide),
    "arith.remui": _without_sign(np.fmod),
    "arith.maxui": _without_sign(np.maximum),
    "arith.minui": _without_sign(np.minimum),
    "tt.mulhiui": _without_sign(high_half),
    "math.absi": np.abs,
}
_OF_BITS: dict[str, Function] = {"arith.andi": operator.and_, "arith.ori": operator.or_, "arith.xori": operator.xor}
_MAY_WRAP = ("arith.addi", "arith.subi", "arith.muli", "arith.shli")


def _on_floats(function: Function, operation: Operation, target: Target) -> Step:
    """For 16-bit operands, float32 has bits enough that rounding twice changes no sum, product or quotient."""
    fmt = operation.result_type.fmt
    assert fmt
    if fmt.bits > 16:
        return lambda frame, *xs: function(*xs).astype(xs[0].dtype, copy=False)
    return lambda frame, *xs: encoded(function(*(decoded(x, fmt) for x in xs)), fmt)


def _on_the_sign(operation: Operation, target: Target) -> Step:
    kind = operation.result_type
    sign = kind.word.type(1 << 8 * kind.element_bytes - 1)
    if operation.name == "arith.negf":
        return lambda frame, x: (unsigned(x) ^ sign).view(x.dtype)
    return lambda frame, x: (unsigned(x) & ~sign).view(x.dtype)


def _clamp(operation: Operation, target: Target) -> Step:
    larger, smaller = (np.maximum, np.minimum) if operation.integer("propagateNan") else (np.fmax, np.fmin)
    return _on_floats(lambda x, low, high: smaller(larger(x, low), high), operation, target)


def _on_integers(operation: Operation, target: Target) -> Step:
    function, element = _OF_INTEGERS[operation.name], operation.result_type.element
    if element == "i1":
        return lambda frame, *xs: (function(*(-x.astype(np.int8) for x in xs)) & 1).astype(bool)
    if element != "i32" or operation.name not in _MAY_WRAP:
        return lambda frame, *xs: function(*xs)

    def may_wrap(frame: Frame, a: Array, b: Array) -> Array:
        result: Array = function(a, b)
        launch = frame.launch
        if not launch.memory.is_dry:
            return result
        exact: Array = function(a.astype(np.int64), b)
        if (exact == result).all():
            return result
        launch.wrapped = launch.wrapped or operation
        return exact if launch.never_wraps else result

    return may_wrap


def _on_bits(operation: Operation, target: Target) -> Step:
    function = _OF_BITS[operation.name]
    return lambda frame, a, b: function(a, b)


# In the order of MLIR's predicates.
_TESTS_OF_INTEGERS = ("eq", "ne", "lt", "le", "gt", "ge", "lt", "le", "gt", "ge")
_FIRST_UNSIGNED = 6
_ORDERED_TESTS: tuple[Function, ...] = (
    lambda a, b: (a < b) & (a > b),
    *(operator.eq, operator.gt, operator.ge, operator.lt, operator.le),
    lambda a, b: (a < b) | (a > b),
    lambda a, b: (a == a) & (b == b),
)


def _compare_integers(operation: Operation, target: Target) -> Step:
    predicate = operation.integer("predicate")
    test = getattr(operator, _TESTS_OF_INTEGERS[predicate])
    if predicate >= _FIRST_UNSIGNED:
        return lambda frame, a, b: test(unsigned(a), unsigned(b))
    if operation.operand_types[0].element == "i1":
        return lambda frame, a, b: test(b, a)  # with a sign, true is -1
    return lambda frame, a, b: test(a, b)


def _compare_floats(operation: Operation, target: Target) -> Step:
    predicate, fmt = operation.integer("predicate"), operation.operand_types[0].fmt
    if predicate < len(_ORDERED_TESTS):
        return lambda frame, a, b: _ORDERED_TESTS[predicate](decoded(a, fmt), decoded(b, fmt))
    # Each unordered test is the opposite of an ordered one.
    opposite = _ORDERED_TESTS[(6, 5, 4, 3, 2, 1, 7, 0)[predicate - len(_ORDERED_TESTS)]]
    return lambda frame, a, b: ~opposite(decoded(a, fmt), decoded(b, fmt))


def _select(operation: Operation, target: Target) -> Step:
    return lambda frame, condition, a, b: np.where(with_rank(condition, a.ndim - 1), a, b)


def _constant(operation: Operation, target: Target) -> Step:
    kind = operation.result_type
    text = operation.attribute("value").removeprefix("dense<").removesuffix(">") or "0"
    if operation.name == "ub.poison" or text == "false":
        value = np.zeros(1, kind.dtype)
    elif text[0] in '["':
        raise Unknown("a constant with several values")
    elif kind.fmt and not text.startswith("0x"):
        value = encoded(np.array([float(text)]), kind.fmt)
    else:
        bits = 1 if text == "true" else int(text, 0) % (1 << 8 * kind.word.itemsize)
        value = np.array([bits], kind.word).view(kind.dtype)
    value = with_rank(value, len(kind.shape))
    return lambda frame: value


def _float_to_float(operation: Operation, target: Target) -> Step:
    source, fmt = operation.operand_types[0].fmt, operation.result_type.fmt
    assert fmt
    mode = "rz" if operation.attribute("rounding") == "0" else "rn"
    if fmt == E5M2 and mode == "rn" and target.gpu.capability < _FIRST_WITH_FP8:
        raise Unknown("a cast to e5m2 on a GPU that has no instruction for it")
    return lambda frame, x: encoded(decoded(x, source), fmt, mode)


def _signed(x: Array) -> Array:
    return -x.astype(np.int8) if x.dtype == bool else x


def _integer_to_float(operation: Operation, target: Target) -> Step:
    fmt, read = operation.result_type.fmt or FP32, _signed if operation.name == "arith.sitofp" else unsigned
    return lambda frame, x: encoded(read(x), fmt)


def _float_to_integer(operation: Operation, target: Target) -> Step:
    source, kind = operation.operand_types[0].fmt, operation.result_type
    # The narrowest result of the instruction has 16 bits, of which a byte takes the lower half.
    made = np.dtype(f"{'i' if operation.name == 'arith.fptosi' else 'u'}{max(kind.element_bytes, 2)}")
    return lambda frame, x: saturated(decoded(x, source), made).astype(kind.dtype, copy=False)


def _integer_to_integer(operation: Operation, target: Target) -> Step:
    dtype, read = operation.result_type.dtype, unsigned if operation.name == "arith.extui" else _signed
    if operation.result_type.element == "i1":
        return lambda frame, x: (x & 1).astype(bool)
    return lambda frame, x: read(x).astype(dtype)


def _bitcast(operation: Operation, target: Target) -> Step:
    source, dtype = operation.operand_types[0].dtype, operation.result_type.dtype
    return lambda frame, x: x.astype(source, copy=False).view(dtype)


BUILDERS: dict[str, Builder] = {
    **{name: partial(_on_floats, function) for name, function in _OF_FLOATS.items()},
    **dict.fromkeys(_OF_INTEGERS, _on_integers),
    **dict.fromkeys(_OF_BITS, _on_bits),
    **dict.fromkeys(("arith.negf", "math.absf"), _on_the_sign),
    **dict.fromkeys(("arith.constant", "ub.poison"), _constant),
    **dict.fromkeys(("arith.extf", "arith.truncf", "tt.fp_to_fp"), _float_to_float),
    **dict.fromkeys(("arith.sitofp", "arith.uitofp"), _integer_to_float),
    **dict.fromkeys(("arith.fptosi", "arith.fptoui"), _float_to_integer),
    **dict.fromkeys(("arith.extsi", "arith.extui", "arith.trunci"), _integer_to_integer),
    **dict.fromkeys(("arith.bitcast", "tt.bitcast"), _bitcast),
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.select": _select,
    "tt.clampf": _clamp,
}
