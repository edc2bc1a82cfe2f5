"""`conformance tolerance`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conformance.cli.options import AsJson, SkuFiles, print_json
from conformance.reporting import terminal
from conformance.reporting.document import Block, Grid, Heading, Listing
from conformance.reporting.torch_flags import REFERENCE, main_flag, setting
from conformance.skus.loading import load_registry

if TYPE_CHECKING:  # these import torch, which the other commands do without
    from conformance.ops.gemm.advice import Advice
    from conformance.tools.tolerances import Problem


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
    chosen = [
        each
        for each in map(registry.sku, sku or registry.file.skus)
        if sku or problem.feature is None or each.features.get(problem.feature)
    ]
    operand = problem.gemm.a_format
    other = flags | {main_flag(operand): not flags[main_flag(operand)]}
    asked, opposite = ({each.id: problem.advice_for(each, given) for each in chosen} for given in (flags, other))
    notes = _assumptions(problem)
    if as_json:
        rows = {name: asdict(row) for name, row in asked.items()}
        other_rows = {name: asdict(row) for name, row in opposite.items()}
        print_json(
            {
                "origin": "emulated",
                "assumptions": notes,
                "setting": setting(operand, flags),
                "skus": rows,
                "other_setting": {"setting": setting(operand, other), "skus": other_rows},
            }
        )
        return
    warnings = [f"Warning, {name} (EMULATED): {row.warning}." for name, row in asked.items() if row.warning]
    tables = [*_table(setting(operand, flags), asked), *_table(setting(operand, other), opposite)]
    terminal.show([*tables, Listing("\n".join(warnings + notes))])


def _table(title: str, rows: Mapping[str, "Advice"]) -> Iterator[Block]:
    yield Heading(f"With {title}", 2)
    cells = [
        (
            name,
            f"{row.atol:.2g}",
            f"{row.rtol:.3g}",
            f"{row.typical_error:.2g}",
            f"{row.worst_case_bound:.2g}",
            row.rule,
        )
        for name, row in rows.items()
    ]
    yield Grid(["SKU (EMULATED)", "atol", "rtol", "typical error", "worst-case bound", "arithmetic"], cells)


def _assumptions(problem: "Problem") -> list[str]:
    gemm = problem.gemm
    return [
        f"Every figure is emulated. {gemm.a_format.name} x {gemm.b_format.name} -> {gemm.out.name}, "
        f"K = {gemm.k:,}, {problem.outputs:,} outputs.",
        f"Inputs: {problem.source}.",
        REFERENCE,
        f"atol is 3 times the largest error of any allowed summation on {gemm.shape[0]} x {gemm.shape[1]} outputs, "
        "raised for more outputs.",
    ]
