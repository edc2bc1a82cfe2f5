"""Run with `pytest examples/emulated-gpus`. It needs Triton, and no GPU."""

from functools import partial

import pytest
from fp8_matmul import make, matmul

import conformance as cf

SIZES = {"m": [1, 70], "n": [128], "k": [200, 4096]}


def reference(a, b):
    return a.float() @ b.float()


@pytest.mark.sku
@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_a_promoted_sum_is_right_on_both(gpu):
    with cf.emulate.gpu(gpu):
        cf.check_kernel(partial(matmul, promote_after=64), reference, make, sizes=SIZES)


@pytest.mark.sku(expects_mismatch=True)
@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_a_sum_that_is_never_promoted_is_right_only_on_a_b200(gpu):
    with cf.emulate.gpu(gpu):
        verdict = cf.check_kernel(matmul, reference, make, sizes=SIZES, raises=False)
    assert verdict.passed == (gpu == "b200")
