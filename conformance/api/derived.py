"""Judges any kernel against the plain torch function that is its reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import torch
from typing_extensions import Unpack

from conformance.api.keywords import DType, public
from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.formats import GEMM_FLOATS, OCP_FP8, TF32, format_of
from conformance.core.records import Verdict
from conformance.engine import driver
from conformance.ops.derived.check import DerivedCheck, given
from conformance.ops.derived.precision import Freedoms
from conformance.ops.derived.problem import Problem
from conformance.ops.derived.rehearsal import require_inputs_intact
from conformance.ops.derived.results import paired, results_in
from conformance.skus import context


class ReferencePrecision(TypedDict, total=False):
    """Every function that takes a reference also takes these, which say how precise the kernel must be. Each flag is
    off by default, whatever torch's own flags say.

    matmul_operands: The type to which the kernel rounds the operands of its matmuls, or "tf32". For each matmul, the
        default is the least precise 16- or 32-bit type among the tensors that reach it.
    fast_accum: Allows an fp8 sum to stay in the tensor core's short accumulator, as `use_fast_accum=True` does.
    reduced_reduction: Allows a matmul's split-K partial sums to be rounded to 16 bits.
    fp16_accumulation: Allows an fp16 matmul to use an fp16 accumulator.
    sku: The GPU whose tensor cores did the matmuls. The default is that of the result's device.
    """

    matmul_operands: DType | None
    fast_accum: bool
    reduced_reduction: bool
    fp16_accumulation: bool
    sku: str | None


def freedoms_of(keywords: Mapping[str, Any]) -> Freedoms:
    operands = keywords.get("matmul_operands")
    if operands is not None:
        is_tf32 = str(operands).lower() == TF32.name
        operands = TF32 if is_tf32 else format_of(operands, GEMM_FLOATS + OCP_FP8, "matmul_operands")
    flags = {name: keywords.get(name, False) for name in ("fast_accum", "reduced_reduction", "fp16_accumulation")}
    return Freedoms(operands, **flags)


def problem_of(
    reference: Callable[..., Any], inputs: Sequence[Any], device: object, keywords: Mapping[str, Any]
) -> Problem:
    if not callable(reference):
        raise InputError(f"reference must be the function, not its result; got {type(reference).__name__}")
    return Problem(reference, inputs, context.current().sku_for(keywords.get("sku"), device), freedoms_of(keywords))


@public(ReferencePrecision)
def assert_matches(
    actual: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    reference: Callable[..., Any],
    *inputs: Any,
    allow_zeros: bool = False,
    raises: bool = True,
    **precision: Unpack[ReferencePrecision],
) -> Verdict:
    """Judges the result of any kernel, with a tolerance that is derived from its reference function.

    Args:
        actual: The kernel's result: a tensor, or a tuple, list or dict of them.
        reference: The plain torch function or module that computes the same. It is called many times.
        inputs: The arguments of `reference`, as they were before the kernel ran. They are not changed.
        allow_zeros: Accepts a tolerance so wide that zeros would pass too, and a result with no finite value.
        raises: False returns a failing verdict instead of raising `Mismatch`.
    """
    __tracebackhide__ = True
    by_path = results_in(actual, "actual")
    for result in by_path.values():
        tensors.require_tensors(actual=result)
    if not any(result.numel() for result in by_path.values()):
        raise InputError("actual is empty, so nothing can be checked")
    device = next(iter(by_path.values())).device
    problem = problem_of(reference, inputs, device, precision)
    results = paired(by_path, list(problem.rehearsal.results))
    shapes = [[list(result.shape) for result in side] for side in (results, problem.expected)]
    if shapes[0] != shapes[1]:
        raise InputError("the results' shapes are {}, but the reference's are {}".format(*shapes))
    if [result.is_complex() for result in results] != [result.is_complex() for result in problem.expected]:
        raise InputError("a result is complex where the reference's is real, or the reverse")
    require_inputs_intact(results, reference, inputs, problem.rehearsal)
    check = DerivedCheck(allow_zeros=allow_zeros)
    return driver.judge_given(check, [given(problem, results)], context.current(), device, raises)
