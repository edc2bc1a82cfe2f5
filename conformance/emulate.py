"""A GPU on a CPU: for Triton kernels, and as the tensor-core model behind torch's signatures.

The model's results are bit-exact for the plan that is asked for.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from conformance.arguments import tensors
from conformance.arguments.gemm import read_gemm
from conformance.core.errors import InputError, one_of
from conformance.core.formats import BF16, E2M1, FP16, FP32, GEMM_FLOATS, MX_ELEMENTS, OCP_FP8, format_of
from conformance.reference.gemm import Gemm
from conformance.skus import context, detection
from conformance.skus.schema import Arithmetic
from conformance.tensorcore import plans, step, wide
from conformance.tensorcore.allowance import Allowance
from conformance.triton_emulator import session
from conformance.triton_emulator.gpu import Gpu

__all__ = ["addmm", "gpu", "mma", "scaled_mm"]

_ADDER_KINDS = {**dict.fromkeys(MX_ELEMENTS, "fp8"), FP16: "float16", BF16: "bfloat16", FP32: "tf32"}


@contextmanager
def gpu(sku: object) -> Iterator[None]:
    """Inside this context, Triton kernels run on the CPU as that GPU would compute them, and checks judge them so.

    Code that asks `torch.cuda` about the GPU gets the emulated one, and tensors for "cuda" lie in the CPU's memory.
    Import a library inside the context if it looks for a GPU as it is imported.

    Args:
        sku: The GPU to emulate, such as "h100".
    """
    registry = context.current().registry
    with session.running_as(Gpu.named(registry, sku)), context.emulating(detection.emulated(registry, sku)):
        yield


def mma(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    *,
    sku: object = None,
    arithmetic: str | Mapping[str, Any] | None = None,
    path: str = "native",
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    a_dtype: object = None,
    b_dtype: object = None,
) -> torch.Tensor:
    """Computes `c + a @ b` as one chain of tensor-core instructions, in the dtype of c.

    Args:
        a: [M, K], or for fp4 [M, K/2]. float32 means TF32.
        b: [K, N], or for fp4 [K/2, N].
        c: The accumulator's first value, in float32 or float16.
        sku: The GPU to emulate.
        arithmetic: In place of `sku`, the name of a parameter set in the registry, or a dict of its parameters.
        path: "native" is the GPU's own instruction. "lowered" is fp8 `mma.sync` on sm_90 and sm_100, which runs on the
            fp16 adder. "mixed" takes fp4 through the instruction that fp8 and fp6 share.
        scale_a: MX scales as e8m0 or uint8, of shape [M, K/32]. For fp4 they may also cover 16 terms, and be e4m3.
        scale_b: The same for b, of shape [K/32, N].
        a_dtype: The format of a's codes if they are in uint8, as fp6 codes are.
        b_dtype: The same for b.
    """
    tensors.require_tensors(c=c)
    accumulator = format_of(c.dtype, (FP32, FP16), "c")
    scale_a, scale_b = (
        each.view(torch.float8_e8m0fnu) if getattr(each, "dtype", None) == torch.uint8 and each is not None else each
        for each in (scale_a, scale_b)
    )
    given: dict[str, Any] = {"scale_a": scale_a, "scale_b": scale_b, "scale_b_order": _order_of(scale_b)}
    gemm = read_gemm(a, b, accumulator, addend=c, a_dtype=a_dtype, b_dtype=b_dtype, **given)
    kind = _kind(gemm, one_of("path", path, ("native", "lowered", "mixed")))
    if accumulator == FP16 and kind not in ("fp8", "float16"):
        raise InputError(f"{kind} operands have no fp16 accumulator")
    adder = _adder(sku, arithmetic, "float16" if path == "lowered" else kind)

    left, right = _operands(gemm, a, b)
    if path == "lowered":
        result = step.lowered_chain(left, right, gemm.scaled_addend, adder, accumulator)
    elif kind == "fp4" and adder.group_length:
        result = wide.wide_chain(*plans.in_groups(gemm, np.arange(gemm.k)), gemm.scaled_addend, adder)
    else:
        scales = gemm.with_scales(np.ones(left.shape), np.ones(right.shape)) if gemm.scale_block else (None, None)
        factors = (step.Factor.of(left, gemm.a_format, scales[0]), step.Factor.of(right, gemm.b_format, scales[1]))
        result = step.chain(*factors, gemm.scaled_addend, adder, accumulator)
    return tensors.from_values(result, accumulator, c.device)


def _kind(gemm: Gemm, path: str) -> str:
    """The key of the adder for one instruction."""
    scaled = gemm.scale_a is not None
    if gemm.a_format.narrow != gemm.b_format.narrow:
        raise InputError("no instruction mixes 16-bit operands with narrower ones")
    if path == "lowered" and (gemm.a_format not in OCP_FP8 or scaled):
        raise InputError("only unscaled fp8 has a lowered path")
    if not scaled:
        return _ADDER_KINDS[gemm.a_format]
    if gemm.a_format == gemm.b_format == E2M1 and gemm.scaling.scale_format.narrow and path == "native":
        return "fp4"
    if not (gemm.scaling.is_mx and gemm.a_format.narrow):
        raise InputError("mma takes scales only as e8m0, with operands of 8 bits or fewer, or as e4m3 with fp4")
    return "mxfp8"


def addmm(
    c: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    sku: object,
    tf32: bool = False,
    fp16_accumulation: bool = False,
    splits: int = 1,
    split: str = "contiguous",
    tile: int = 128,
    partials: str = "float32",
    leftover: str = "last",
) -> torch.Tensor:
    """Computes `torch.addmm` as a GPU would. By default the sum over K is not split.

    Args:
        sku: The GPU to emulate.
        tf32: Truncates float32 operands to TF32.
        fp16_accumulation: Uses an fp16 accumulator.
        splits: The number of parts into which K is split.
        split: How the tiles of K are dealt to the parts: "contiguous", as on an H100, or "interleaved", as on an
            RTX 4060 with `tile=64`.
        tile: The length of those tiles.
        partials: How the parts are added: in "float32" in order, in float32 "pairwise", after each is rounded to the
            "output" type, or "in-place" in the output buffer.
        leftover: Whether the short step of a part comes "last", or "first" as in cuBLAS's kernels for unaligned shapes.
    """
    tensors.require_tensors(a=a, c=c)
    gemm = read_gemm(a, b, format_of(a.dtype, GEMM_FLOATS, "a"), addend=c, alpha=alpha, beta=beta)
    target = context.current().sku(sku)
    allowance = Allowance.of(target, gemm.a_format, gemm.out, tf32=tf32, fp16_accumulation=fp16_accumulation)
    plan = replace(allowance.native_plan, splits=splits, split=split, tile=tile, partials=partials, leftover=leftover)
    return _run(gemm, plan, a.device)


def _order_of(scale_b: object) -> str | None:
    """Where the shape does not tell, scales are [blocks of K, N], as in torch."""
    shape: tuple[int, ...] = getattr(scale_b, "shape", ())
    return "kn" if len(shape) == 2 and shape[0] == shape[1] else None


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    out_dtype: object,
    use_fast_accum: bool = False,
    sku: object,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    scale_layout: str | None = None,
    global_scale_a: torch.Tensor | None = None,
    global_scale_b: torch.Tensor | None = None,
    promotion: int | None = None,
    splits: int = 1,
    split: str = "contiguous",
    tile: int = 128,
    partials: str = "float32",
    leftover: str = "last",
) -> torch.Tensor:
    """Computes `torch._scaled_mm` as a GPU would. The scales' shapes and dtype give the scaling, as in torch.

    `splits` and the keywords after it are those of `emulate.addmm`.

    Args:
        sku: The GPU to emulate.
        scale_layout: How e8m0 and e4m3 scales lie in memory, as for `assert_gemm_close`.
        global_scale_a: The global scale of a, as for NVFP4.
        global_scale_b: The global scale of b.
        promotion: The number of terms after which the sum moves to float32. The default is the GPU's own.
    """
    scales = {"scale_a": scale_a, "scale_b": scale_b, "scale_result": scale_result}
    scales |= {"global_scale_a": global_scale_a, "global_scale_b": global_scale_b}
    gemm = read_gemm(
        a, b, out_dtype, addend=bias, scale_layout=scale_layout, scale_b_order=_order_of(scale_b), **scales
    )
    operand, target = format_of(gemm.a_format, MX_ELEMENTS, "a"), context.current().sku(sku)
    if target.arithmetic and "fp8" not in target.arithmetic:
        raise InputError(f"SKU {target} has no fp8 tensor cores")
    plan = Allowance.of(
        target, operand, gemm.out, other=gemm.b_format, scaling=gemm.scaling, fast_accum=use_fast_accum
    ).native_plan
    plan = replace(plan, splits=splits, split=split, tile=tile, partials=partials, leftover=leftover)
    return _run(gemm, replace(plan, promotion=promotion or plan.promotion), a.device)


def _run(gemm: Gemm, plan: plans.Plan, device: torch.device) -> torch.Tensor:
    if min(plan.splits, plan.tile, plan.promotion or 1) < 1:
        raise InputError("splits, tile and promotion must be at least 1")
    one_of("split", plan.split, plans.SPLITS)
    one_of("partials", plan.partials, plans.PARTIALS)
    one_of("leftover", plan.leftover, plans.LEFTOVERS)
    return tensors.from_values(plans.compute(gemm, plan), gemm.out, device)


def _operands(gemm: Gemm, a: torch.Tensor, b: torch.Tensor) -> list[Any]:
    """TF32 drops the low 13 bits before it looks at a word, so a NaN whose payload is only there is Inf."""
    if gemm.a_format != FP32:
        return [gemm.a, gemm.b]
    return [tensors.values((tensors.words_of(x) & -(1 << 13)).view(torch.float32)) for x in (a, b)]


def _adder(sku: object, arithmetic: str | Mapping[str, Any] | None, kind: str) -> Arithmetic:
    if (sku is None) == (arithmetic is None):
        raise InputError("give either sku or arithmetic")
    now = context.current()
    if isinstance(arithmetic, str):
        return now.registry.file.arithmetic[one_of("arithmetic", arithmetic, now.registry.file.arithmetic)]
    if arithmetic is not None:
        try:
            return Arithmetic.model_validate(arithmetic)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise InputError(f"bad arithmetic: {'; '.join(problems)}") from None
    if kind not in (target := now.sku(sku)).arithmetic:
        raise InputError(f"SKU {target} has no {kind} tensor cores")
    return target.arithmetic[kind]
