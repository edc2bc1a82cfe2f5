"""`conformance tolerance`."""

import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import AsJson, SkuFiles, print_json
from conformance.errors import InputError, one_of
from conformance.formats import GEMM_FLOATS, OCP_FP8, format_of
from conformance.reporting import terminal
from conformance.reporting.outline import Grid, Listing
from conformance.scaling import BLOCK_1X128, GEMM_SCALINGS, MX
from conformance.skus.loading import load_registry

_LONGEST_K = 1 << 18


def tolerance(
    operation: Annotated[
        str | None, typer.Argument(help="addmm or scaled-mm. By default, as the dtype suggests.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Of the operands. Default: bfloat16, or e4m3fn for scaled-mm.")
    ] = None,
    shape: Annotated[str | None, typer.Option(metavar="MxNxK")] = None,
    b_dtype: Annotated[str | None, typer.Option(help="scaled-mm: of the second operand, if it differs.")] = None,
    out_dtype: Annotated[str | None, typer.Option(help="Default: the dtype, or bfloat16 for scaled-mm.")] = None,
    scaling: Annotated[str, typer.Option(help="scaled-mm: tensor, row, 1x128, 128x128 or mx.")] = "tensor",
    inputs: Annotated[str, typer.Option(help="normal, uniform (one-signed) or symmetric.")] = "normal",
    scale: Annotated[float, typer.Option(help="Multiplies both operands.")] = 1.0,
    tensors: Annotated[Path | None, typer.Option(metavar="FILE", help="torch.save({'a': a, 'b': b, ...}).")] = None,
    reduced_reduction: Annotated[bool, typer.Option(help="As torch's flag, which is on by default.")] = True,
    fp16_accumulation: bool = False,
    tf32: bool = False,
    fast_accum: bool = False,
    sku: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: every SKU that has the operation.")
    ] = None,
    skus: SkuFiles = None,
    as_json: AsJson = False,
) -> None:
    """Say what atol and rtol your own test should use on each SKU, by emulating every allowed plan."""
    from conformance.tensorcore.allowance import Allowance
    from conformance.tools import advice

    registry = load_registry(skus or ())
    operation = operation and one_of(
        "operation", operation.lower().replace("_", "-").strip("-"), ("addmm", "scaled-mm")
    )
    out = format_of(out_dtype, GEMM_FLOATS + OCP_FP8, "--out-dtype") if out_dtype else None
    if bool(tensors) == bool(shape) or (tensors and (dtype or b_dtype)):
        raise InputError("give either --shape MxNxK with a --dtype, or --tensors FILE")
    if tensors:
        gemm, outputs = advice.saved_gemm(tensors, out)
        source = f"the tensors in {tensors.name}"
    else:
        m, n, k = _dimensions(shape or "")
        if not 0 < scale < math.inf:
            raise InputError("--scale must be positive and finite")
        allowed = {"addmm": GEMM_FLOATS, "scaled-mm": OCP_FP8}.get(operation or "", GEMM_FLOATS + OCP_FP8)
        a = format_of(dtype or allowed[0], allowed, "--dtype")
        b = format_of(b_dtype or a, OCP_FP8 if a.narrow else [a], "--b-dtype")
        one_of("--inputs", inputs, advice.DISTRIBUTIONS)
        out = out or (GEMM_FLOATS[0] if a.narrow else a)
        gemm, outputs = (
            advice.drawn_gemm(a, b, out, k, inputs, scale, one_of("--scaling", scaling, GEMM_SCALINGS)),
            m * n,
        )
        source = f"independent operands, {advice.DISTRIBUTIONS[inputs]} times {scale:g}, with no addend"
        if a.narrow:
            source += f", quantised by {scaling} maximum"

    flags = {
        "reduced_reduction": reduced_reduction,
        "fp16_accumulation": fp16_accumulation,
        "tf32": tf32,
        "fast_accum": fast_accum,
    }
    features = {MX: "mxfp8_gemm", BLOCK_1X128: "fp8_block_gemm"}
    feature = features.get(gemm.scaling, "fp8_gemm") if gemm.a_format.narrow else None
    chosen = [registry.sku(name) for name in sku or registry.file.skus]
    results: dict[Allowance, advice.Advice] = {}
    rows = {}
    for each in chosen:
        if sku or feature is None or each.features.get(feature):
            # torch's CUDA flags do nothing on a CPU.
            acting = flags if each.id != "cpu" else {}
            allowance = Allowance.of(each, gemm.a_format, gemm.out, scaling=gemm.scaling, **acting)
            results[allowance] = rows[each.id] = results.get(allowance) or advice.advise(gemm, allowance, outputs)

    assumptions = [
        f"Every figure is emulated. {gemm.a_format.name} x {gemm.b_format.name} -> {gemm.out.name}, "
        f"K = {gemm.k:,}, {outputs:,} outputs.",
        f"Inputs: {source}.",
        f"Flags on: {', '.join(name for name, value in flags.items() if value) or 'none'}.",
        "Compare as |result - reference| <= atol + rtol * |reference|, "
        "with a float64 reference from the same rounded operands.",
        f"atol is 3 times the largest error of any allowed plan on {gemm.shape[0]} x {gemm.shape[1]} outputs, "
        "raised for more outputs.",
    ]
    if as_json:
        print_json(
            {
                "origin": "emulated",
                "assumptions": assumptions,
                "skus": {name: asdict(row) for name, row in rows.items()},
            }
        )
        return
    cells = [
        (
            name,
            *(f"{value:.2g}" for value in (row.typical_error, row.worst_case_bound, row.atol)),
            f"{row.rtol:.3g}",
            row.rule,
        )
        for name, row in rows.items()
    ]
    warnings = [f"Warning, {name}: {row.warning}." for name, row in rows.items() if row.warning]
    grid = Grid(["SKU (EMULATED)", "typical error", "worst-case bound", "atol", "rtol", "arithmetic"], cells)
    terminal.show([grid, Listing("\n".join(warnings + assumptions))])


def _dimensions(shape: str) -> list[int]:
    parts = re.split(r"\s*[x,*\u00d7]\s*|\s+", shape.strip().lower())
    if len(parts) != 3 or not all(part.isdecimal() and int(part) for part in parts):
        raise InputError(f"--shape takes three positive numbers as MxNxK, got {shape!r}")
    if int(parts[2]) > _LONGEST_K:
        raise InputError(f"K may be at most {_LONGEST_K:,}")
    return list(map(int, parts))
