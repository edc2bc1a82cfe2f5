"""Floating-point formats as data."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic_core import core_schema

from conformance.core.errors import InputError, unknown
from conformance.core.sizes import ceil_div

OVERFLOW_POLICIES = ("saturate", "nonfinite")


@dataclass(frozen=True)
class Format:
    """A binary format. `specials` says which codes are not ordinary numbers.

    ieee: the top exponent holds Inf and NaN. fn: only the all-ones magnitude is NaN.
    fnuz: the code of negative zero is NaN. fnu: as fn, with no sign and no zero. none: all codes are finite.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz", "fnu", "none"]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        """pydantic stores a format as its name."""
        return core_schema.no_info_plain_validator_function(
            lambda value: value if isinstance(value, Format) else stored_format(value),
            serialization=core_schema.plain_serializer_function_ser_schema(lambda fmt: fmt.name),
        )

    @property
    def short(self) -> str:
        return re.sub(r"^float[468]_", "", self.name)

    @cached_property
    def packed(self) -> bool:
        """Whether a tensor holds two codes in a byte, the even element in the low half."""
        return self.bits == 4

    @cached_property
    def dtype(self) -> str:
        """The name of the torch dtype that carries its codes. torch has none for 6 bits."""
        if self.packed:
            return f"{self.name}_x2"
        return "uint8" if self.bits == 6 else self.name

    @property
    def signed(self) -> bool:
        return self.specials != "fnu"

    @cached_property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def narrow(self) -> bool:
        """Of 8 bits or fewer. Such codes travel as bytes, and a GEMM takes such operands with scales."""
        return self.bits <= 8

    @property
    def word_bits(self) -> int:
        """The width of the integer that holds one code, unpacked."""
        return 8 if self.narrow else self.bits

    def size_in_bytes(self, count: int) -> int:
        """Of `count` codes in a tensor. 4-bit codes are packed in pairs, and 6-bit ones take a byte each."""
        return ceil_div(count, 2) if self.packed else count * self.word_bits // 8

    @property
    def sign_bit(self) -> int:
        return self.signed << (self.bits - 1)

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        all_ones = (1 << (self.exponent_bits + self.mantissa_bits)) - 1
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1, "fnu": 1}
        return all_ones - reserved.get(self.specials, 0)

    @property
    def has_nan(self) -> bool:
        return self.specials != "none"

    @property
    def nan_code(self) -> int:
        if not self.has_nan:
            raise InputError(f"{self.name} has no NaN")
        return self.sign_bit if self.specials == "fnuz" else (1 << (self.bits - self.signed)) - 1

    @property
    def code_for_nan(self) -> int:
        """What a cast gives for NaN. Without a NaN code that is the largest value, as from NVIDIA's `cvt`."""
        return self.nan_code if self.has_nan else self.max_code

    @property
    def emin(self) -> int:
        """The exponent of the smallest normal value."""
        return self.signed - self.bias

    @property
    def emax(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        steps = 1 << self.mantissa_bits
        return math.ldexp(1 + self.max_code % steps / steps, self.emax)

    @property
    def min_normal(self) -> float:
        return math.ldexp(1, self.emin)

    @property
    def min_positive(self) -> float:
        return math.ldexp(1, self.emin - self.mantissa_bits)

    @property
    def unit_roundoff(self) -> float:
        return math.ldexp(1, -self.mantissa_bits - 1)

    def value(self, code: int) -> float:
        """Decodes one code: the plain twin of `reference.decode`."""
        magnitude = code & ~self.sign_bit
        sign = -1.0 if code & self.sign_bit else 1.0
        if self.specials == "ieee" and magnitude == self.max_code + 1:
            return sign * math.inf
        if magnitude > self.max_code or (self.specials == "fnuz" and code == self.nan_code):
            return math.nan
        field, mantissa = divmod(magnitude, 1 << self.mantissa_bits)
        if field == 0 and self.signed:
            return sign * mantissa * self.min_positive
        return sign * math.ldexp(1 + mantissa / (1 << self.mantissa_bits), field - self.bias)

    def show(self, code: int) -> str:
        """A code as its value and its bits."""
        return f"{self.value(code)!r} (0x{code:0{ceil_div(self.bits, 4)}x})"


E4M3 = Format("float8_e4m3fn", 4, 3, 7, "fn")
E5M2 = Format("float8_e5m2", 5, 2, 15, "ieee")
E4M3_FNUZ = Format("float8_e4m3fnuz", 4, 3, 8, "fnuz")
E5M2_FNUZ = Format("float8_e5m2fnuz", 5, 2, 16, "fnuz")
E8M0 = Format("float8_e8m0fnu", 8, 0, 127, "fnu")
E2M1 = Format("float4_e2m1fn", 2, 1, 1, "none")
E2M3 = Format("float6_e2m3fn", 2, 3, 1, "none")
E3M2 = Format("float6_e3m2fn", 3, 2, 3, "none")
BF16 = Format("bfloat16", 8, 7, 127, "ieee")
FP16 = Format("float16", 5, 10, 15, "ieee")
FP32 = Format("float32", 8, 23, 127, "ieee")
FP64 = Format("float64", 11, 52, 1023, "ieee")
# Lives in float32 words, so no tensor has this dtype.
TF32 = Format("tf32", 8, 10, 127, "ieee")

OCP_FP8 = (E4M3, E5M2)
FP8 = (*OCP_FP8, E4M3_FNUZ, E5M2_FNUZ, E8M0)
SUB_BYTE = (E2M1, E2M3, E3M2)
MX_ELEMENTS = (*OCP_FP8, *SUB_BYTE)
ELEMENTS = (*MX_ELEMENTS, E4M3_FNUZ, E5M2_FNUZ)
GEMM_FLOATS = (BF16, FP16, FP32)
WIDE = (*GEMM_FLOATS, FP64)

_BY_NAME = {name: fmt for fmt in FP8 + SUB_BYTE + WIDE for name in (fmt.name, fmt.short)} | {
    "e4m3": E4M3,
    "e8m0": E8M0,
    "e2m1": E2M1,
    "fp4": E2M1,
    E2M1.dtype: E2M1,
    "e2m3": E2M3,
    "e3m2": E3M2,
    "bf16": BF16,
    "fp16": FP16,
    "half": FP16,
    "fp32": FP32,
    "float": FP32,
    "fp64": FP64,
    "double": FP64,
}
# Real formats, for which the nearest of ours would be a misleading suggestion.
_NOT_FLOATS = r"(mx|q)?u?int\d*(x\d)?|bool|long|short|complex\d*|nf4|bits.*|tf32|posit\d*|hif(loat)?\d"


def format_of(dtype: object, among: Iterable[Format] = FP8 + SUB_BYTE + WIDE, role: str = "dtype") -> Format:
    """The format of a `torch.dtype` or of its name, which must be one of `among`."""
    name = dtype.name if isinstance(dtype, Format) else str(dtype).strip().lower().removeprefix("torch.")
    if re.fullmatch(_NOT_FLOATS, name):
        raise InputError(f"{name} is not supported; {role} takes {', '.join(fmt.name for fmt in among)}")
    if name not in _BY_NAME:
        raise InputError(unknown(role, name, (fmt.name for fmt in among)))
    if _BY_NAME[name] not in among:
        raise InputError(f"{role} cannot be {name}; it takes {', '.join(fmt.name for fmt in among)}")
    return _BY_NAME[name]


def hfp8(exponent_bits: int, bias: int) -> Format:
    """FBGEMM's generic 8-bit format."""
    return Format(f"hfp8_e{exponent_bits}_bias{bias}", exponent_bits, 7 - exponent_bits, bias, "none")


def stored_format(name: str) -> Format:
    """The format whose `name` a file holds."""
    if parts := re.fullmatch(r"hfp8_e(\d)_bias(\d+)", name):
        return hfp8(int(parts[1]), int(parts[2]))
    return format_of(name)
