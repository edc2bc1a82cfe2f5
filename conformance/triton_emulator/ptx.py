"""Carries out straight-line PTX on registers. A register is an array of uint64 that holds its bits."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from conformance.core.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, FP64, TF32, Format
from conformance.reference import rounding
from conformance.reference.compiled import Array
from conformance.triton_emulator.values import TO_WHOLE, Unknown, decoded, encoded, saturated, unsigned

Registers = dict[str, Array]

_FORMATS = {"f64": FP64, "f32": FP32, "f16": FP16, "bf16": BF16, "e4m3": E4M3, "e5m2": E5M2, "e2m1": E2M1}
_FORMATS |= {"ue8m0": E8M0, "tf32": FP32}
_TYPE = re.compile(rf"({'|'.join(_FORMATS)})(x2)?|[bsu](8|16|32|64)|pred")
_MODES = {"rn": "rn", "rz": "rz", "rm": "rd", "rp": "ru"}
_TO_WHOLE_NUMBERS = {f"{name}i": TO_WHOLE[mode] for name, mode in _MODES.items()}
_TESTS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_KNOWN_OPTIONS = {*_MODES, *_TO_WHOLE_NUMBERS, *_TESTS, "rna", "approx", "full", "ftz", "satfinite", "lo", "NaN"}
# These order memory or fetch it early, and change no value.
_WITHOUT_EFFECT = ("griddepcontrol", "prefetch", "fence", "membar")
_ON_NUMBERS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.fmax,
    "min": np.fmin,
    **dict.fromkeys(("fma", "mad"), lambda a, b, c: a * b + c),
}
_ON_FLOATS: dict[str, Callable[..., Array]] = {
    "div": np.divide,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    **{name: getattr(np, name) for name in ("sqrt", "tanh", "sin", "cos")},
}


def _permuted(a: Array, b: Array, choices: Array) -> Array:
    """Each digit of `choices` picks one of eight bytes. With its top bit set, it repeats that byte's sign."""
    pool, result = a & 0xFFFFFFFF | b << np.uint64(32), []
    for digit in _parts(choices, 4, 4):
        byte = pool >> (digit & 7) * 8 & 255
        result.append(np.where(digit & 8, (byte >> 7) * 255, byte))
    return _packed(result, 8)


def _by_table(a: Array, b: Array, c: Array, table: Array) -> Array:
    rows = [row for row in range(8) if int(table.flat[0]) >> row & 1]
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows]
    return reduce(operator.or_, terms, a & 0)


_ON_BITS: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shf.l.wrap": lambda low, high, by: _packed([low, high], 32) << (by & 31) >> np.uint64(32),
    "shf.r.wrap": lambda low, high, by: _packed([low, high], 32) >> (by & 31),
    "prmt": _permuted,
    "lop3": _by_table,
    "selp": lambda a, b, condition: np.where(condition, a, b),
}


def _parts(bits: Array, width: int, count: int) -> list[Array]:
    """The lowest first."""
    return [bits >> np.uint64(width * place) & np.uint64((1 << width) - 1) for place in range(count)]


def _packed(parts: Sequence[Array], width: int) -> Array:
    fields = (_parts(part.astype(np.uint64), width, 1)[0] << np.uint64(width * at) for at, part in enumerate(parts))
    return np.asarray(reduce(operator.or_, fields))


@dataclass(frozen=True)
class _Type:
    """`count` is 2 for a pair, such as `f16x2`."""

    name: str
    fmt: Format | None
    width: int
    count: int

    @staticmethod
    def of(name: str) -> "_Type":
        fmt = _FORMATS.get(name.removesuffix("x2"))
        return _Type(name, fmt, fmt.bits if fmt else 1 if name == "pred" else int(name[1:]), 1 + name.endswith("x2"))

    @property
    def integers(self) -> np.dtype[Any]:
        return np.dtype(f"{'i' if self.name[0] == 's' else 'u'}{max(self.width // 8, 1)}")

    def numbers(self, bits: Array) -> list[Array]:
        words = [part.astype(self.integers) for part in _parts(bits, self.width, self.count)]
        if self.fmt is None:
            return words
        return [decoded(x.view(self.fmt.name) if self.width > 16 else x, self.fmt).astype(np.float64) for x in words]

    def immediate(self, text: str) -> Array:
        if re.fullmatch("0[fFdD][0-9a-fA-F]{8,}", text):
            return np.array([int(text[2:], 16)], np.uint64)
        if self.fmt and "." in text:
            return unsigned(encoded(np.array([float(text)]), self.fmt)).astype(np.uint64)
        return np.array([int(text.rstrip("U"), 0) % (1 << 64)], np.uint64)


@dataclass(frozen=True)
class _Instruction:
    """`guard` names the predicate under which it is carried out, after a "!" if that must be false."""

    name: str
    options: frozenset[str]
    types: tuple[_Type, ...]
    operands: tuple[str, ...]
    guard: str

    def _read(self, registers: Registers, operand: str) -> Array:
        kind = self.types[-1]
        if operand.startswith("{"):
            parts = [self._read(registers, name) for name in re.findall(r"[^{},\s]+", operand)]
            return _packed(parts, kind.width // len(parts))
        try:
            return registers[operand] if operand in registers else kind.immediate(operand)
        except ValueError:
            raise Unknown(f"the operand {operand} of inline PTX") from None

    def _flushed(self, x: Array) -> Array:
        return np.where(np.abs(x) < FP32.min_normal, x * 0, x) if "ftz" in self.options else x

    def _bits(self, x: Array, kind: _Type) -> Array:
        """Of a result."""
        if kind.fmt is None:
            whole = saturated(x, kind.integers) if x.dtype.kind == "f" else x.astype(kind.integers)
            return whole.astype(np.uint64)
        mode = next((_MODES[option] for option in self.options if option in _MODES), "rn")
        if kind.fmt == E8M0:
            overflow = "saturate" if "satfinite" in self.options else "nonfinite"
            return rounding.encode_e8m0(x, overflow, "up" if mode == "ru" else "down")
        if kind.name == "tf32":
            return unsigned(to_tf32(x.astype(np.float32), "rna" if "rna" in self.options else mode))
        x = np.clip(x, -kind.fmt.max, kind.fmt.max) if "satfinite" in self.options else x
        return unsigned(encoded(self._flushed(x), kind.fmt, mode))

    def _converted(self, sources: Sequence[Array]) -> Array:
        # Of two sources, the first goes into the upper half.
        numbers = [x for bits in reversed(sources) for x in self.types[1].numbers(bits)]
        for option in self.options & _TO_WHOLE_NUMBERS.keys():
            numbers = list(map(_TO_WHOLE_NUMBERS[option], numbers))
        results = [self._bits(x, self.types[0]) for x in numbers]
        return _packed(results, self.types[0].width) if len(results) > 1 else results[0]

    def _result(self, sources: Sequence[Array]) -> Array:
        kind = self.types[0]
        if self.name == "mov":
            return sources[0]
        if self.name == "cvt":
            return self._converted(sources)
        if self.name in _ON_BITS:
            return _parts(_ON_BITS[self.name](*sources), kind.width, 1)[0]
        lanes = list(zip(*map(kind.numbers, sources), strict=True))
        if self.name == "setp":
            (test,) = self.options & _TESTS.keys()
            a, b = lanes[0]
            return np.asarray(_TESTS[test](a, b) & (a == a) & (b == b))
        if self.name == "shr":
            return np.asarray(operator.rshift(*lanes[0]))
        function = _ON_NUMBERS.get(self.name) or _ON_FLOATS[self.name]
        if "NaN" in self.options:
            function = np.maximum if self.name == "max" else np.minimum
        return _packed([self._bits(function(*map(self._flushed, xs)), kind) for xs in lanes], kind.width)

    def run(self, registers: Registers) -> None:
        result = self._result([self._read(registers, operand) for operand in self.operands[1:]]).astype(np.uint64)
        names = re.findall(r"[^{},\s]+", self.operands[0])
        parts = _parts(result, self.types[0].width // len(names), len(names)) if len(names) > 1 else [result]
        for name, part in zip(names, parts, strict=True):
            if self.guard:
                applies = (registers[self.guard.lstrip("!")] != 0) != self.guard.startswith("!")
                part = np.where(applies, part, registers.get(name, part))
            registers[name] = part


def to_tf32(x: Array, mode: str) -> Array:
    """Rounds float32 values. The mode "rna" is to nearest, with ties away from zero."""
    if mode == "rn":
        return np.where(np.isfinite(x), rounding.nearest(x.astype(np.float64), TF32), x).astype(np.float32)
    dropped = FP32.mantissa_bits - TF32.mantissa_bits
    bits = unsigned(x) if mode == "rz" else np.where(np.isfinite(x), unsigned(x) + (1 << dropped - 1), unsigned(x))
    return np.asarray(bits >> dropped << dropped).view(np.float32)


def _instruction(statement: str) -> _Instruction | None:
    found = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL)
    assert found
    guard, opcode, operands = found.groups("")
    name, *suffixes = opcode.rsplit(".", 1) if opcode.startswith("shf.") else opcode.split(".")
    if not name or name in _WITHOUT_EFFECT:
        return None  # with no name, it declares registers
    types = tuple(_Type.of(suffix) for suffix in suffixes if _TYPE.fullmatch(suffix))
    options = frozenset(suffix for suffix in suffixes if not _TYPE.fullmatch(suffix))
    is_known = name in ("mov", "cvt", "setp", "shr", *_ON_BITS, *_ON_NUMBERS)
    if not types or options - _KNOWN_OPTIONS or not (is_known or (name in _ON_FLOATS and types[0].fmt)):
        raise Unknown(f"the inline PTX instruction {opcode}")
    return _Instruction(name, options, types, tuple(re.findall(r"\{[^}]*\}|[^,\s]+", operands)), guard)


def program(source: str) -> Callable[[Registers], None]:
    """A function that carries the PTX out. Raises Unknown for an instruction that is not known."""
    statements = (each.lstrip("{} \t\n") for each in re.sub(r"//[^\n]*|/\*.*?\*/", "", source, flags=re.S).split(";"))
    instructions = list(filter(None, map(_instruction, filter(None, statements))))

    def run(registers: Registers) -> None:
        for instruction in instructions:
            instruction.run(registers)

    return run
