"""A request for a tolerance, as the command and the function both take it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch

from conformance.arguments.gemm import read_gemm
from conformance.core.errors import InputError, one_of, unknown
from conformance.core.formats import BF16, E2M1, GEMM_FLOATS, MX_ELEMENTS, OCP_FP8, Format, format_of
from conformance.core.records import STATED_SIDE
from conformance.core.scaling import GEMM_SCALINGS
from conformance.ops.gemm import advice
from conformance.ops.gemm.flags import Flags
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.skus import context
from conformance.skus.registry import Sku
from conformance.tensorcore.allowance import Allowance

_USUAL_SHAPE = (STATED_SIDE,) * 3
_LONGEST_K = 1 << 18
_OPERANDS = {"addmm": GEMM_FLOATS, "matmul": GEMM_FLOATS, "scaled-mm": MX_ELEMENTS}
# A flag is worth a word where it makes atol this many times what it would be.
_COSTLY = 4


@dataclass(frozen=True)
class Problem:
    """`gemm` is a sample of the real one, which has `outputs` outputs. `source` says where its values came from."""

    gemm: Gemm
    outputs: int
    source: str
    _advice: dict[Allowance, advice.Advice] = field(default_factory=dict)

    @property
    def feature(self) -> str | None:
        """What a GPU needs to run it."""
        gemm = self.gemm
        if not gemm.a_format.narrow:
            return None
        if gemm.a_format == gemm.b_format == E2M1:
            return "nvfp4_gemm"  # the hardware is the same for MXFP4
        if gemm.scale_block:
            return "mxfp8_gemm" if gemm.scaling.is_mx else "fp8_block_gemm"
        return "fp8_gemm"

    def advice_for(self, sku: Sku, flags: Mapping[str, bool]) -> advice.Advice:
        # torch's CUDA flags do nothing on a CPU.
        flags = {} if sku.id == "cpu" else flags
        found = self._under(sku, flags)
        notes = [found.warning]
        for name in filter(flags.get, flags):
            if found.atol > _COSTLY * (without := self._under(sku, {**flags, name: False}).atol):
                notes.append(f"{name} costs most of this tolerance: without it, atol is {without:.2g}")
        return replace(found, warning="; ".join(filter(None, notes)), sku=sku.id, assumes=self._settings(sku, flags))

    def _settings(self, sku: Sku, flags: Mapping[str, bool]) -> str:
        operand = self.gemm.a_format
        if sku.id == "cpu":
            return ""
        if operand.narrow:
            return f"torch._scaled_mm(..., use_fast_accum={flags.get('fast_accum', False)})"
        chosen = Flags(
            flags.get("reduced_reduction", False), flags.get("fp16_accumulation", False), flags.get("tf32", False)
        )
        return "; ".join(chosen.source(operand))

    def _under(self, sku: Sku, flags: Mapping[str, Any]) -> advice.Advice:
        gemm = self.gemm
        allowance = Allowance.of(sku, gemm.a_format, gemm.out, other=gemm.b_format, scaling=gemm.scaling, **flags)
        if allowance not in self._advice:
            self._advice[allowance] = advice.advise(gemm, allowance, self.outputs)
        return self._advice[allowance]


def problem_of(
    operation: str | None,
    dtype: object,
    shape: str | Sequence[int] | None,
    b_dtype: object,
    out_dtype: object,
    scaling: str,
    inputs: str,
    scale: float,
    tensors: str | PathLike[str] | None,
) -> Problem:
    operation = operation and one_of("operation", operation.lower().replace("_", "-").strip("-"), _OPERANDS)
    out = format_of(out_dtype, GEMM_FLOATS + OCP_FP8, "--out-dtype") if out_dtype else None
    if tensors and (shape or dtype or b_dtype):
        raise InputError("give either --shape MxNxK with a --dtype, or --tensors FILE")
    if tensors:
        return Problem(*saved_gemm(Path(tensors), out), f"the tensors in {Path(tensors).name}")
    m, n, k = _dimensions(shape or _USUAL_SHAPE)
    if not 0 < scale < math.inf:
        raise InputError("--scale must be positive and finite")
    allowed = _OPERANDS.get(operation or "", GEMM_FLOATS + MX_ELEMENTS)
    a = format_of(dtype or (E2M1 if scaling == "nvfp4" else allowed[0]), allowed, "--dtype")
    b = format_of(b_dtype or a, MX_ELEMENTS if a.narrow else [a], "--b-dtype")
    if one_of("--scaling", scaling, GEMM_SCALINGS) == "tensor" and a.bits < 8:
        scaling = "mx"  # no library gives so narrow a type one scale for a whole tensor
    source = f"independent operands, {advice.DISTRIBUTIONS[one_of('--inputs', inputs, advice.DISTRIBUTIONS)]}"
    source += f" times {scale:g}, with no addend"
    if a.narrow:
        source += f", quantised by {scaling} maximum"
    return Problem(advice.drawn_gemm(a, b, out or (BF16 if a.narrow else a), k, inputs, scale, scaling), m * n, source)


def _dimensions(shape: str | Sequence[int]) -> list[int]:
    text = shape if isinstance(shape, str) else "x".join(map(str, shape))
    parts = re.split(r"\s*[x,*\u00d7]\s*|\s+", text.strip().lower())
    if len(parts) != 3 or not all(part.isdecimal() and int(part) for part in parts):
        raise InputError(f"--shape takes three positive numbers as MxNxK, got {shape!r}")
    if int(parts[2]) > _LONGEST_K:
        raise InputError(f"K may be at most {_LONGEST_K:,}")
    return list(map(int, parts))


def tolerance(
    operation: str | None = None,
    *,
    dtype: object = None,
    shape: str | Sequence[int] | None = None,
    sku: object = None,
    b_dtype: object = None,
    out_dtype: object = None,
    scaling: str = "tensor",
    inputs: str = "normal",
    scale: float = 1.0,
    tensors: str | PathLike[str] | None = None,
    reduced_reduction: bool = False,
    fp16_accumulation: bool = False,
    tf32: bool = False,
    fast_accum: bool = False,
) -> advice.Advice:
    """Returns an atol and rtol for a plain test of a GEMM on one SKU, as `conformance tolerance` prints them.

    The result has `atol`, `rtol`, `typical_error`, `worst_case_bound` and `warning`. All are emulated. Its `assumes`
    is the Python that sets torch's flags as the pair needs them. With torch's own defaults, a 16-bit GEMM needs
    `reduced_reduction=True`.

    Args:
        operation: "matmul", "addmm" or "scaled-mm". By default the dtype decides.
        dtype: The dtype of the operands. The default is bfloat16, or e4m3 for "scaled-mm".
        shape: (M, N, K). The default is 4096 for each, and K may be up to 262,144.
        sku: The GPU. The default is this machine's.
        b_dtype: For "scaled-mm", the dtype of b, if it differs.
        out_dtype: The dtype of the result. The default is `dtype`, or bfloat16 for "scaled-mm".
        scaling: For "scaled-mm", the scaling, as for `check_scaled_mm`.
        inputs: The distribution of the operands: "normal", "uniform" on [0, 1), or "symmetric" on [-1, 1).
        scale: A factor on both operands.
        tensors: A file of real operands, saved with `torch.save({"a": a, "b": b}, path)`. It may also hold `c`,
            `bias`, `alpha`, `beta`, `scale_a`, `scale_b` and `scale_result`.
        reduced_reduction: Allows split-K partial sums in the output type, as torch does by default.
        fp16_accumulation: Allows an fp16 accumulator.
        tf32: Allows float32 operands to be cut to TF32.
        fast_accum: Allows an fp8 sum to stay in the tensor core's short accumulator.
    """
    target = context.current().sku_for(sku, None)
    flags = {
        "reduced_reduction": reduced_reduction,
        "fp16_accumulation": fp16_accumulation,
        "tf32": tf32,
        "fast_accum": fast_accum,
    }
    try:
        problem = problem_of(operation, dtype, shape, b_dtype, out_dtype, scaling, inputs, scale, tensors)
    except InputError as error:
        raise InputError(re.sub(r"--([a-z-]+)", lambda name: name[1].replace("-", "_"), str(error))) from None
    found = problem.advice_for(target, flags)
    if target.id == "cpu" or reduced_reduction or problem.gemm.a_format.bits != 16:
        return found
    usual = problem.advice_for(target, flags | {"reduced_reduction": True})
    caution = f"with torch's default flags, atol is {usual.atol:.2g}; for this pair, set {found.assumes}"
    return replace(found, warning="; ".join(filter(None, [found.warning, caution])))


def saved_gemm(path: Path, out: Format | None) -> tuple[Gemm, int]:
    """A sample of the rows and columns of tensors saved with `torch.save`, and the number of outputs."""
    keys = ("a", "b", "c", "bias", "alpha", "beta", "scale_a", "scale_b", "scale_result")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise InputError(f"{path}: not a file of plain tensors written by torch.save") from None
    if not isinstance(saved, dict) or not {"a", "b"} <= saved.keys():
        raise InputError(f"{path}: expected a dict with the tensors 'a' and 'b', and optionally {', '.join(keys[2:])}")
    for key in saved.keys() - set(keys):
        raise InputError(f"{path}: {unknown('key', key, keys)}")
    a, b, addend = saved.pop("a"), saved.pop("b"), saved.pop("c", saved.pop("bias", None))
    default = getattr(a, "dtype", None) if getattr(a, "itemsize", 2) > 1 else "bfloat16"
    gemm = read_gemm(a, b, out or default, addend=addend, **saved)
    if not gemm.a.size or not gemm.b.size:
        raise InputError(f"{path}: the tensors are empty")

    def chosen(vectors: Array) -> Array:
        """The largest ones, which set atol, and a spread of the rest."""
        order = np.argsort(-np.linalg.norm(vectors, axis=1))
        if len(order) <= advice.SAMPLE_SIDE:
            return np.sort(order)
        half = advice.SAMPLE_SIDE // 2
        return np.union1d(order[:half], order[np.linspace(0, len(order) - 1, advice.SAMPLE_SIDE).astype(int)][::2])

    rows, cols = gemm.with_scales(gemm.a, gemm.b)
    return gemm.select(chosen(rows), chosen(cols.T)), math.prod(gemm.shape)
