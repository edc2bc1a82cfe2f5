"""Judges any kernel's result against the plain torch function that is its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from conformance.api.keywords import DType, public
from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.formats import GEMM_FLOATS, OCP_FP8, TF32, Format, format_of
from conformance.core.records import Verdict
from conformance.engine import driver
from conformance.ops.derived.check import pieces, precision_of
from conformance.ops.derived.running import Reference
from conformance.skus import context


def operand_format(name: DType | None) -> Format | None:
    if str(name).lower() == TF32.name:
        return TF32
    return None if name is None else format_of(name, GEMM_FLOATS + OCP_FP8, "matmul_operands")


@public()
def assert_matches(
    actual: torch.Tensor | Sequence[torch.Tensor],
    reference: Callable[..., Any],
    *inputs: Any,
    matmul_operands: DType | None = None,
    sku: str | None = None,
    allow_zeros: bool = False,
    raises: bool = True,
) -> Verdict:
    """Judges the result of any kernel, with a tolerance that is derived from its reference function.

    Args:
        actual: The kernel's result: a tensor, or a tuple of them.
        reference: The plain torch function or module that computes the same. It is called many times.
        inputs: The arguments of `reference`. They are not changed.
        matmul_operands: The type to which the kernel rounds the operands of its matmuls, or "tf32". The default is
            the least precise 16- or 32-bit type among the inputs and results.
        sku: The GPU whose tensor cores did the matmuls. The default is that of the result's device.
        allow_zeros: Accepts a tolerance so wide that a result of all zeros would pass too.
        raises: False returns a failing verdict instead of raising `Mismatch`.
    """
    __tracebackhide__ = True
    results = [each for each in tree_leaves(actual) if each is not None]
    for result in results:
        tensors.require_tensors(actual=result)
        if result.is_complex():
            raise InputError("actual is complex; compare its torch.view_as_real")
    if not callable(reference):
        raise InputError(f"reference must be the function, not its result; got {type(reference).__name__}")
    if not any(each.numel() for each in results):
        raise InputError("actual is empty, so nothing can be checked")
    now, device = context.current(), results[0].device
    precision = precision_of(reference, inputs, results, now.sku_for(sku, device), operand_format(matmul_operands))
    return driver.judge_given(
        *pieces(Reference(reference, inputs, precision), results, allow_zeros), now, device, raises
    )
