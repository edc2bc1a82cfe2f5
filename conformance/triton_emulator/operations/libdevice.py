"""The functions of CUDA's libdevice. Each is worked out in float64 and rounded once, so it is at least as precise."""

import re

import numpy as np
import torch

from conformance.reference.compiled import Array
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.ir import Operation
from conformance.triton_emulator.operations.arithmetic import Function, high_half, of_torch
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import TO_WHOLE, Unknown, decoded, encoded, saturated, unsigned

_AS_IN_NUMPY = (
    "cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmax fmin fmod hypot isfinite isinf isnan ldexp log log10 "
    "log1p log2 rint signbit sin sinh sqrt tan tanh trunc"
)


def _half_away(x: Array) -> Array:
    return np.asarray(np.trunc(x) + np.trunc(2 * (x - np.trunc(x))))


def _bits_of(x: Array) -> Array:
    """The lowest first, along a new last axis."""
    return np.unpackbits(np.ascontiguousarray(x[..., None]).view(np.uint8), axis=-1, bitorder="little")


_OF_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: of_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), lambda x: np.where(np.isfinite(x), _half_away(x), x)),
    **dict.fromkeys(("div", "divide"), np.divide),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10**x,
    "scalbn": np.ldexp,
    "finite": np.isfinite,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "sinpi": lambda x: np.sin(np.pi * np.fmod(x, 2)),
    "cospi": lambda x: np.cos(np.pi * np.fmod(x, 2)),
    "lgamma": of_torch(torch.lgamma),
    "normcdf": of_torch(torch.special.ndtr),
    "normcdfinv": of_torch(torch.special.ndtri),
    "cyl_bessel_i0": of_torch(torch.special.i0),
    "cyl_bessel_i1": of_torch(torch.special.i1),
}
_OF_INTEGERS: dict[str, Function] = {
    "abs": np.abs,
    "mulhi": high_half,
    "umulhi": lambda a, b: high_half(unsigned(a), unsigned(b)),
    "popc": lambda x: _bits_of(x).sum(-1),
    "clz": lambda x: np.where(x == 0, 8 * x.itemsize, _bits_of(x)[..., ::-1].argmax(-1)),
    "ffs": lambda x: np.where(x == 0, 0, _bits_of(x).argmax(-1) + 1),
}


def _function(name: str, mode: str) -> Function:
    if found := re.fullmatch(r"(float|double|u?int|u?ll)2(float|double|u?int|u?ll)", name):
        read: Function = unsigned if found[1].startswith("u") else np.asarray
        return read if found[2] in ("float", "double") else TO_WHOLE[mode]
    # A letter before or after the name stands for the type, as in fadd, expf and isnand.
    for spelling in (name, name[:-1], name[1:], name[1:-1]):
        if spelling in _OF_FLOATS:
            return _OF_FLOATS[spelling]
    raise Unknown(f"libdevice's {name}")


def _call(operation: Operation, target: Target) -> Step:
    found = re.fullmatch(r"__nv_(?:fast_)?(\w+?)(?:_(r[nzdu]))?", operation.text("symbol"))
    if found is None:
        raise Unknown(f"the external function {operation.text('symbol')}")
    name, mode, kind = found[1], found[2] or "rn", operation.result_type
    if "_as_" in name:
        return lambda frame, x: x.view(kind.dtype)
    if of_integers := _OF_INTEGERS.get(name.removeprefix("ll").removesuffix("ll")):
        return lambda frame, *xs: of_integers(*xs).astype(kind.dtype)
    if name.startswith("nextafter"):
        return lambda frame, x, toward: np.nextafter(x, toward)
    if mode != "rn" and kind.element == "f64":
        raise Unknown(f"libdevice's {name}_{mode}")
    function, formats = _function(name, mode), [each.fmt for each in operation.operand_types]
    whole = kind.word if "2u" in name else kind.dtype

    def run(frame: Frame, *xs: Array) -> Array:
        result = function(
            *(decoded(x, fmt).astype(np.float64) if fmt else x for x, fmt in zip(xs, formats, strict=True))
        )
        if kind.fmt:
            return encoded(result, kind.fmt, mode)
        return result.astype(kind.dtype) if result.dtype == bool else saturated(result, whole).view(kind.dtype)

    return run


BUILDERS: dict[str, Builder] = {"tt.extern_elementwise": _call}
