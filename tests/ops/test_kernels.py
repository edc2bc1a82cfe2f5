"""Every faulty kernel is caught and rightly named, and no correct one is flagged."""

import re

import pytest
import torch

import conformance as cf
from tests.kernels import all_kernels, casts
from tests.kernels.sources import LEFT_OUT, REPORTS

KERNELS = all_kernels()
pytestmark = pytest.mark.integration
# The words of a fault that each keyword is meant for.
FREEDOMS = {
    "late_bias": "rounds the product",
    "reduced_reduction": "split-K partial sums",
    "fp16_accumulation": "accumulates in fp16",
    "fast_accum": "fast accumulation",
    "tf32": "TF32",
    "computes_in": "f?p?b?f?16",
    "contiguous_only": "views",
    "padding": "padding",
}


def where(faulty):
    chosen = [each for each in KERNELS if bool(each.cause) == faulty]
    return pytest.mark.parametrize("kernel", chosen, ids=lambda each: each.name)


@where(faulty=False)
def test_a_correct_kernel_passes(kernel):
    verdict = kernel.verdict()
    assert verdict.passed and verdict.checked > 10_000 and verdict.witness is None, verdict


@where(faulty=True)
def test_a_faulty_kernel_is_caught_and_named(kernel):
    try:
        verdict = kernel.verdict()
    except cf.Unsupported as reason:
        pytest.skip(str(reason))
    assert not verdict.passed
    assert kernel.cause in verdict.diagnosis
    # A keyword is offered only for the kernel's own fault.
    for keyword in re.findall(r"(\w+)=", verdict.diagnosis.partition(", pass ")[2]):
        is_the_cause = kernel.cause in verdict.diagnosis.partition(". ")[0]
        assert is_the_cause or re.search(FREEDOMS.get(keyword, keyword), kernel.cause)
    if "index" not in kernel.options.get("large", ()):
        assert not cf.replay(verdict.witness.path, kernel.fn, raises=False).passed


def test_every_public_report_is_imitated_or_left_out_for_a_reason():
    imitated = {report for kernel in KERNELS for report in kernel.reports.split()}
    assert imitated | LEFT_OUT.keys() == REPORTS.keys()
    assert not imitated & LEFT_OUT.keys()


def test_a_tail_of_really_uninitialised_memory_is_caught():
    assert not cf.check_cast(lambda x: casts.leaves_the_tail_unwritten(x, torch.empty), raises=False)
