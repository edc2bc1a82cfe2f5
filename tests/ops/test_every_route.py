"""A kernel gets the same verdict through every public function that accepts it."""

import re

import pytest
import torch

import conformance as cf
from tests.kernels import all_kernels

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("no_diagnosis")]


def as_quantize(fn, axis=-1, scale_mode="rceil", scale_dtype="e8m0", **options):
    block = (1, 32) if axis % 2 else (32, 1)
    options = {"multiple_of": (1, 1), **options}
    return cf.check_quantize(fn, block=block, scale_mode=scale_mode, scale_dtype=scale_dtype, **options)


def as_matmul(fn, addend_ranks=None, **options):
    """A linear layer is an addmm with a 1-D addend, and alpha and beta of 1."""
    return cf.check_matmul(lambda a, b, bias: fn(bias, a, b, beta=1.0, alpha=1.0), bias=True, **options)


def as_batches(fn, **options):
    def batched(*operands, **keywords):
        members = zip(*(each if each is not None else [None] * len(operands[0]) for each in operands), strict=True)
        return torch.stack([fn(*member, **keywords) for member in members])

    return cf.check_scaled_mm(batched, batched=True, **options)


def other_routes(kernel):
    options = kernel.options
    if "large" in options:
        return
    if kernel.check is cf.check_mx_cast:
        yield as_quantize
    # A linear layer cannot show a fault that needs alpha or beta.
    if kernel.check is cf.check_addmm and not re.search("alpha|beta|scalars|nan_by_zero", kernel.name):
        yield as_matmul
    if kernel.check is cf.check_scaled_mm and not options.keys() & {"bias", "scale_result", "global_scale"}:
        yield as_batches


ROUTES = [
    pytest.param(kernel, route, id=f"{kernel.name}-{route.__name__}")
    for kernel in all_kernels()
    for route in other_routes(kernel)
]


@pytest.mark.parametrize(("kernel", "route"), ROUTES)
def test_another_check_gives_the_same_verdict(kernel, route):
    verdict = route(kernel.fn, raises=False, **kernel.options)
    assert verdict.passed == (kernel.cause is None), str(verdict)
