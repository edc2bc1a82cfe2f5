"""The model against real cuBLAS, with no download: PyTorch's failure logs print outputs of a test with seeded inputs.

B200: https://github.com/pytorch/pytorch/issues/163574. A10G: https://github.com/pytorch/pytorch/issues/154248.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pytest

import conformance as cf
from conformance.core.formats import BF16, FP16, Format
from conformance.engine.samples import Data
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.result import Result
from conformance.ops.gemm.pytorch_tests import fixed_tolerance_errors, upstream_sample
from conformance.reference.rounding import encode
from conformance.tensorcore.plans import compute
from tests.helpers import check_of

SIZE = 10_000


@dataclass(frozen=True)
class Log:
    """The plan that fits a log, and what the log prints: the count of misses, and the places of the two worst."""

    sku: str
    dtype: Format
    parts: int
    misses: int
    largest_difference: float
    places: tuple
    outputs: tuple

    @property
    def spec(self):
        return check_of(cf.check_addmm, dtype=self.dtype, sku=self.sku, reduced_reduction=True).spec

    @property
    def plan(self):
        native = self.spec.allowance.native_plan
        return replace(native, splits=self.parts, tile=SIZE // self.parts, partials="in-place", leftover="first")

    def gemm(self, rows, cols):
        return self.spec.gemm(self.spec.selected(inputs(self.dtype), (np.asarray(rows), np.asarray(cols), None)))


B200 = Log("b200", BF16, 2, 425, 16.0, ((2176, 9325), (376, 3754)), (23.25, 0.0029296875))
A10G = Log("a10g", FP16, 5, 6745, 4.796875, ((5305, 6534), (2571, 9755)), (9.765625, 0.0))


@lru_cache(1)
def inputs(dtype):
    return upstream_sample(dtype, SIZE)


@pytest.mark.integration
@pytest.mark.parametrize("log", [B200, A10G], ids=lambda log: log.sku)
def test_the_model_gives_the_outputs_that_the_log_prints(log):
    gemm = log.gemm(*zip(*log.places, strict=True))
    got = compute(gemm, log.plan)
    assert tuple(got.diagonal()) == log.outputs
    assert fixed_tolerance_errors(gemm, got)[1][0, 0] == log.largest_difference
    assert not any(
        each.wrong.any() for each in judge(Result(gemm, log.spec.allowance, encode(got, log.dtype), Data.GIVEN))
    )
    assert tuple(compute(gemm, replace(log.plan, partials="float32")).diagonal()) != log.outputs
    if log is B200:
        assert tuple(compute(gemm, replace(log.plan, leftover="last")).diagonal()) != log.outputs
    inputs.cache_clear()
