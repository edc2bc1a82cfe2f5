"""The limits of the built-in quantisers' contracts."""

import pytest
import torch

from conformance.core import scaling
from conformance.core.formats import E4M3, FP32
from conformance.engine.accepts import Accepts
from conformance.ops.quantize.check import FLOAT8_TENSOR, QuantizeCheck
from tests.helpers import inspect
from tests.kernels.casts import e4m3
from tests.kernels.training import scale_of

ROW_SCALE = QuantizeCheck(source=FP32, element=E4M3, scaling=FLOAT8_TENSOR, accepts=Accepts(finite_only=True))


@pytest.mark.integration
@pytest.mark.parametrize(("ulps", "passes"), [(1, True), (-1, True), (2, False), (-2, False)])
def test_a_row_scale_may_be_one_ulp_from_the_rounded_quotient(ulps, passes):
    def quantize(x):
        scale = x.abs().amax(1, keepdim=True) / 448
        scale = torch.where(scale == 0, 1, (scale.view(torch.int32) + ulps).view(torch.float32))
        return e4m3(x / scale), scale

    verdict = inspect(ROW_SCALE, quantize, raises=False)
    assert verdict.passed == passes and ("scales:" in str(verdict)) != passes


@pytest.mark.usefixtures("no_diagnosis")
@pytest.mark.parametrize(("code", "passes"), [(0, True), (1, False)])
def test_a_vanishing_row_must_decode_to_no_more_than_it_held(code, passes):
    def quantize(x):
        scale = x.abs().amax(1, keepdim=True) / 448
        codes = torch.where(scale == 0, code, e4m3(x / scale).view(torch.uint8))
        return codes.to(torch.uint8), torch.where(scale == 0, 1, scale)

    assert inspect(ROW_SCALE, quantize, raises=False).passed == passes


def test_a_float_scale_has_diagnoses_too():
    def quantize(x):
        scale = torch.where(x.isfinite().all(1, keepdim=True), scale_of(x.clamp(min=0)), scale_of(x))
        return e4m3(x * scale), scale

    check = QuantizeCheck(source=FP32, element=E4M3, scaling=scaling.dynamic(-1, False))
    assert "without the absolute value" in inspect(check, quantize, raises=False).diagnosis
