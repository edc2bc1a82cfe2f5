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
        str | None, typer.Argument(help="matmul, addmm or scaled-mm. By default the dtype decides.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The operands' dtype. Default: bfloat16, or e4m3fn for scaled-mm.")
    ] = None,
    shape: Annotated[str | None, typer.Option(metavar="MxNxK", help="Default: 4096x4096x4096.")] = None,
    b_dtype: Annotated[str | None, typer.Option(help="For scaled-mm, the dtype of b if it differs.")] = None,
    out_dtype: Annotated[
        str | None, typer.Option(help="The result's dtype. Default: --dtype, or bfloat16 for scaled-mm.")
    ] = None,
    scaling: Annotated[
        str, typer.Option(help="scaled-mm: tensor, row, 1x128, 128x128, mx or nvfp4. For fp4 and fp6, tensor means mx.")
    ] = "tensor",
    inputs: Annotated[
        str, typer.Option(help="The operands' distribution: normal, uniform on [0, 1), or symmetric on [-1, 1).")
    ] = "normal",
    scale: Annotated[float, typer.Option(help="A factor on both operands.")] = 1.0,
    tensors: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your own operands, saved with torch.save({'a': a, 'b': b}, FILE)."),
    ] = None,
    reduced_reduction: Annotated[
        bool, typer.Option(help="Allow split-K partial sums in the output type, as torch does by default.")
    ] = False,
    fp16_accumulation: Annotated[bool, typer.Option(help="Allow an fp16 accumulator.")] = False,
    tf32: Annotated[bool, typer.Option(help="Allow float32 operands to be cut to TF32.")] = False,
    fast_accum: Annotated[bool, typer.Option(help="Allow fp8 fast accumulation, as use_fast_accum=True does.")] = False,
    sku: Annotated[
        list[str] | None, typer.Option(help="A GPU, such as h100. Repeatable. Default: all that have the operation.")
    ] = None,
    skus: SkuFiles = None,
    as_json: AsJson = False,
) -> None:
    """Give an atol and rtol for a matmul on each GPU.

    The figures come from a model of each GPU, so no GPU is needed.
    """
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
