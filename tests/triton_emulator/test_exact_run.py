"""Triton kernels that are run without rounding."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import conformance as cf
from tests.kernels import in_triton
from tests.kernels.subtle import SUBJECTS, draw, line_of

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("h100")]
SMALL = {"norm": {"rows": [24], "width": [255]}, "attention": {"keys": [1024]}, "gate": {"rows": [1]}}


def verdict_on(name, fault, **options):
    subject = SUBJECTS[name]
    sizes = SMALL.get(name, subject.sizes)
    return cf.check_kernel(*subject.arguments(fault), sizes=sizes, contiguous_only=True, raises=False, **options)


@pytest.mark.parametrize(
    ("name", "bug"),
    [("norm", "a gradient 0.2% off"), ("attention", "the last key weighs 1% more"), ("gate", "sqrt(2 / pi) as 0.7979")],
)
def test_a_bug_below_a_rounding_fails_only_without_rounding(name, bug):
    assert "formula agrees" in verdict_on(name, None, exact=True).diagnosis
    with pytest.warns(cf.ConformanceWarning, match="The formula differs"):
        assert verdict_on(name, bug, vary_values=False)
    assert verdict_on(name, bug, exact=True, vary_values=False).diagnosis.startswith("The formula differs.")


@pytest.mark.parametrize(
    ("name", "fault", "ending"),
    [
        ("norm", "a saved mean in bf16", ""),
        ("norm", "a sum over rows in bf16", ""),
        ("attention", "an accumulator in bf16", ""),
        ("bf16 matmul", "atomics in bf16", ""),
        ("float32 matmul", "a TF32 dot", 'If what that line loses is intended, pass matmul_operands="tf32".'),
    ],
)
def test_the_line_of_a_lossy_step_is_named(name, fault, ending):
    diagnosis = verdict_on(name, fault).diagnosis
    assert diagnosis.startswith("The formula is right, and this is rounding: ") and ending in diagnosis
    assert diagnosis.partition("comes from ")[2].startswith(f"{line_of(fault)} (`")


@triton.jit
def _scale(x, out, largest, FACTOR: tl.constexpr, KEEPS_THE_LARGEST: tl.constexpr):
    values = tl.load(x + tl.arange(0, 64))
    tl.store(out + tl.arange(0, 64), values * FACTOR)
    if KEEPS_THE_LARGEST:
        tl.atomic_max(largest, tl.max(values).to(tl.float32))


def scale(x, factor, keeps_the_largest=False):
    _scale[1,](x, out := torch.empty_like(x), torch.zeros(1), factor, keeps_the_largest)
    return out


def test_a_number_counts_as_it_was_written():
    verdict = cf.check_kernel(partial(scale, factor=0.3), lambda x: x * 0.3, partial(draw, 64), exact=True)
    assert "agrees with the reference's exactly" in verdict.diagnosis


def test_a_float_atomic_max_cannot_be_run_exactly():
    verdict = cf.check_kernel(partial(scale, factor=2, keeps_the_largest=True), lambda x: x * 2, partial(draw, 64))
    assert "because it has a pointer to floats that is used as another type" in verdict.coverage


def test_casts_to_fp8_still_round():
    def reference(x):
        groups = x.float().view(-1, 128)
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (groups / scales).to(torch.float8_e4m3fn).view(x.shape)

    kernel, make = lambda x: in_triton.quantize_groups(x)[0], partial(draw, 8, 256)
    assert cf.check_kernel(kernel, reference, make, exact=True, contiguous_only=True, vary_values=False)
