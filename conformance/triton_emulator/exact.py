"""Makes a kernel run without rounding: its IR gets float64 in place of every 16- and 32-bit float.

The kernel was compiled for its real types, so it takes the same paths. Casts to fp8 and to integers still round.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from conformance.core.formats import FP16, FP32, Format
from conformance.core.launches import Exact, Line
from conformance.reference.compiled import Array
from conformance.triton_emulator import ir
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.ir import Operation
from conformance.triton_emulator.operations import accesses
from conformance.triton_emulator.program import Program
from conformance.triton_emulator.values import Type, Unknown, decoded, encoded

_WIDENED = re.compile(r"(?<![A-Za-wyz_])(bf16|f16|f32)\b")
_ROUNDS = re.compile(
    r"arith\.(?!constant|extf|select|negf|m..(num|imum)f)|math\.(?!absf)|tt\.(dot|fp_to|precise|approx|extern)"
)
_MAKES_INTEGERS = re.compile(
    r"arith\.fpto|math\.(floor|ceil)|__nv_(ll)?(rint|nearbyint|round|floor|ceil|trunc|float2u?(int|ll))"
)
_READS_BITS = re.compile(r"\.bitcast|_as_|nextafter|inline_asm")
# An error in an operand of these can be far larger than their result.
_CANCELS = ("arith.addf", "arith.subf", "math.fma", "tt.dot", "math.exp", "math.exp2")
_FLOAT_ADD = 5


@cache
def without_rounding(program: Program) -> Program:
    functions = ir.read(program.text)
    originals = [operation for function in program.functions.values() for operation in function.nested()]
    operations = [operation for function in functions for operation in function.nested()]
    for function in functions:
        function.attributes = _WIDENED.sub("f64", function.attributes)
    for operation, original in zip(operations, originals, strict=True):
        operation.signature = _WIDENED.sub("f64", operation.signature)
        if original.name == "arith.constant" and _widened(original.result_type):
            operation.attributes = f"value = {_as_written(original, program.literals)!r} "
    widened = Program.prepared(functions, program.target, program.text, program.literals)
    constants = {each.results[0]: each for each in originals if each.name == "arith.constant"}
    for operation, original in zip(operations, originals, strict=True):
        if operation.step and not operation.regions and operation.signature != original.signature:
            operation.step = _adapted(operation.step, original, constants)
    return widened


def _widened(kind: Type) -> Format | None:
    return kind.fmt if kind.fmt and kind.fmt.bits in (16, 32) else None


def _value_of(constant: Operation) -> Array:
    assert constant.step
    return decoded(constant.step(None), constant.result_type.fmt).astype(np.float64)


def _as_written(constant: Operation, literals: Mapping[str, frozenset[float]]) -> float:
    """The number in the source, if just one there rounds to this constant."""
    value, fmt = float(_value_of(constant).item()), constant.result_type.fmt
    assert fmt
    numbers = np.array([sign * number for number in literals.get(fmt.name, ()) for sign in (1, -1)])
    fitting = set(numbers[_rounded(numbers, fmt) == value].tolist())
    return fitting.pop() if len(fitting) == 1 and value else value


def _rounded(x: Array, fmt: Format) -> Array:
    return decoded(encoded(x, fmt), fmt).astype(np.float64)


def _exact(frame: Frame) -> Exact:
    assert frame.launch.exact
    return frame.launch.exact


def _line(operation: Operation) -> Line:
    return Line(operation.place.file, operation.place.line)


def _adapted(in_float64: Step, original: Operation, constants: Mapping[str, Operation]) -> Step:
    name, results = f"{original.name} {original.text('symbol')}", original.result_types
    fmt = _widened(results[0]) if results else None
    if _READS_BITS.search(name):
        return _refuse_a_pointer if results[0].is_address else _in_its_own_types(original, reads_bits=True)
    if _MAKES_INTEGERS.search(name) or (results and results[0].fmt and results[0].fmt.narrow):
        return _keeping_ties(in_float64)
    if fmt and original.name == "tt.atomic_rmw" and original.integer("atomic_rmw_op") == _FLOAT_ADD:
        return _adding(in_float64, original, fmt)
    return _switched(in_float64, original, fmt, constants) if fmt and _ROUNDS.match(name) else in_float64


def _refuse_a_pointer(frame: Frame, *operands: Array) -> None:
    raise Unknown("a pointer to floats that is used as another type, as in a float atomic_max")


def _keeping_ties(step: Step) -> Step:
    """16-bit inputs are often quantised at an exact tie. It must stay one, whichever way float64's last bit went."""
    return lambda frame, *xs: step(frame, *(_rounded(x, FP32) if x.dtype == np.float64 else x for x in xs))


def _in_its_own_types(original: Operation, reads_bits: bool = False) -> Step:
    def run(frame: Frame, *operands: Array) -> Any:
        assert original.step
        formats = list(map(_widened, original.operand_types))
        held = [encoded(x, fmt) if fmt else x for x, fmt in zip(operands, formats, strict=True)]
        for x, codes, fmt in zip(operands, held, formats, strict=True) if reads_bits else ():
            # PTX on float32 values only computes. Its rounding is too small to count.
            is_harmless = fmt == FP32 and original.name.endswith("asm")
            if fmt and not is_harmless and not np.array_equal(decoded(codes, fmt), x, equal_nan=True):
                _exact(frame).doubt(f"it reads the bits of a rounded value, at {original.place}")
        found = original.step(frame, *held)
        pairs = zip(found if isinstance(found, list) else [found], map(_widened, original.result_types), strict=True)
        return [decoded(x, fmt).astype(np.float64) if fmt else x for x, fmt in pairs] if reads_bits else found

    return run


def _adding(in_float64: Step, original: Operation, fmt: Format) -> Step:
    kind, line = replace(original.result_type, element="f64"), _line(original)

    def run(frame: Frame, pointers: Array, x: Array, *mask: Array) -> Any:
        if not _exact(frame).rounds(line):
            return in_float64(frame, pointers, x, *mask)
        lanes = mask[0] if mask else np.ones((1,) * x.ndim, bool)
        return accesses.update(frame, kind, "add", pointers, lanes, x, returns=True, then=lambda x: _rounded(x, fmt))

    return run


def _keyword_for(dot: Operation) -> str:
    """The one that allows what this dot loses, if it loses more than a float32 sum does."""
    operands = dot.operand_types[0].fmt
    if operands == FP32 and dot.attribute("inputPrecision") == "0":
        return "matmul_operands"
    if operands and operands.narrow:
        return "fast_accum"
    return "fp16_accumulation" if dot.result_type.fmt == FP16 else ""


def _switched(in_float64: Step, original: Operation, fmt: Format, constants: Mapping[str, Operation]) -> Step:
    """It rounds only while its line is switched on."""
    line, keyword = _line(original), _keyword_for(original) if original.name == "tt.dot" else ""
    on_tensor_cores = _in_its_own_types(original) if keyword else None
    compiled = {
        place: _value_of(constants[name])
        for place, (name, kind) in enumerate(zip(original.operands, original.operand_types, strict=True))
        if name in constants and _widened(kind)
    }

    def run(frame: Frame, *given: Array) -> Any:
        exact, operands = _exact(frame), given
        if exact.jitter and original.name in _CANCELS:
            operands = _jittered(operands, exact.jitter)
        if not exact.rounds(line, keyword):
            return in_float64(frame, *operands)
        if on_tensor_cores:
            return decoded(on_tensor_cores(frame, *operands), fmt).astype(np.float64)
        return _rounded(in_float64(frame, *(compiled.get(place, x) for place, x in enumerate(operands))), fmt)

    return run


def _jittered(operands: Sequence[Array], noise: np.random.Generator) -> tuple[Array, ...]:
    """With the error of a float32 rounding. A whole number may be a position, and stays as it is."""

    def moved(x: Array) -> Array:
        return np.where(x == np.rint(x), x, x * (1 + FP32.unit_roundoff * noise.standard_normal(x.shape)))

    return tuple(moved(x) if x.dtype == np.float64 else x for x in operands)
