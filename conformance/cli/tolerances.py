"""`conformance tolerance`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import AsJson, SkuFiles, print_json
from conformance.reporting import terminal
from conformance.reporting.document import Grid, Listing
from conformance.skus.loading import load_registry


def tolerance(
    operation: Annotated[
        str | None, typer.Argument(help="matmul, addmm or scaled-mm. By default, as the dtype suggests.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Of the operands. Default: bfloat16, or e4m3fn for scaled-mm.")
    ] = None,
    shape: Annotated[str | None, typer.Option(metavar="MxNxK", help="Default: 4096x4096x4096.")] = None,
    b_dtype: Annotated[str | None, typer.Option(help="scaled-mm: of the second operand, if it differs.")] = None,
    out_dtype: Annotated[str | None, typer.Option(help="Default: the dtype, or bfloat16 for scaled-mm.")] = None,
    scaling: Annotated[
        str, typer.Option(help="scaled-mm: tensor, row, 1x128, 128x128, mx or nvfp4. For fp4 and fp6, tensor means mx.")
    ] = "tensor",
    inputs: Annotated[str, typer.Option(help="normal, uniform (one-signed) or symmetric.")] = "normal",
    scale: Annotated[float, typer.Option(help="Multiplies both operands.")] = 1.0,
    tensors: Annotated[Path | None, typer.Option(metavar="FILE", help="torch.save({'a': a, 'b': b, ...}).")] = None,
    reduced_reduction: Annotated[
        bool, typer.Option(help="Allow split-K partial sums in the output type, as torch does by default.")
    ] = False,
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
    from conformance.tools.tolerances import problem_of

    registry = load_registry(skus or ())
    problem = problem_of(operation, dtype, shape, b_dtype, out_dtype, scaling, inputs, scale, tensors)
    flags = {
        "reduced_reduction": reduced_reduction,
        "fp16_accumulation": fp16_accumulation,
        "tf32": tf32,
        "fast_accum": fast_accum,
    }
    rows = {
        each.id: problem.advice_for(each, flags)
        for each in map(registry.sku, sku or registry.file.skus)
        if sku or problem.feature is None or each.features.get(problem.feature)
    }
    gemm, outputs, source = problem.gemm, problem.outputs, problem.source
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
    warnings = [f"Warning, {name} (EMULATED): {row.warning}." for name, row in rows.items() if row.warning]
    grid = Grid(["SKU (EMULATED)", "typical error", "worst-case bound", "atol", "rtol", "arithmetic"], cells)
    terminal.show([grid, Listing("\n".join(warnings + assumptions))])
