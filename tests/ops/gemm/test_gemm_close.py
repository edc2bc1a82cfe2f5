from functools import partial

import numpy as np
import pytest
import torch

import conformance as cf
from conformance.core.formats import FP16
from conformance.ops.gemm.pytorch_tests import SplitKDetector
from conformance.skus.loading import shipped_registry
from conformance.tensorcore.plans import compute
from tests.helpers import check_of
from tests.tensorcore import real_gemms
from tests.tensorcore.data_kinds import KINDS
from tests.tensorcore.legitimate import alarms, directed_sample, users_sample

SKUS = list(shipped_registry().file.skus)
ONE = {"scale_a": torch.tensor(1.0), "scale_b": torch.tensor(1.0)}


def operands(dtype=torch.float8_e4m3fn, m=64, n=64, k=4096, draw=torch.randn):
    generator = torch.Generator().manual_seed(k)
    return draw(m, k, generator=generator).to(dtype), draw(k, n, generator=generator).to(dtype)


@pytest.mark.integration
@pytest.mark.parametrize("draw_sample", [directed_sample, users_sample])
def test_no_allowed_plan_is_flagged(draw_sample):
    results = [alarms(seed, draw_sample) for seed in range(200)]
    assert [line for found, _ in results for line in found] == []
    assert set().union(*(layers for _, layers in results)) >= {"bound", "statistics"}


def test_27_equal_parts_that_all_round_the_same_way_are_not_flagged():
    assert alarms(514_378, users_sample)[0] == []


def test_equal_terms_that_are_scaled_first_and_split_are_not_flagged():
    assert alarms(602_271, users_sample)[0] == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_no_real_gemm_is_flagged(kind):
    assert [line for backend in real_gemms.BACKENDS for line in real_gemms.alarms(backend, kind, (33, 70, 1000))] == []


@pytest.mark.slow
@pytest.mark.parametrize("fast", [False, True])
def test_the_tolerance_is_per_gpu(fast):
    a, b = operands()
    out = cf.emulate.scaled_mm(a, b, **ONE, out_dtype="float32", use_fast_accum=fast, sku="hopper")
    for sku in SKUS:
        verdict = cf.assert_gemm_close(out, a, b, **ONE, sku=sku, fast_accum=fast, raises=False)
        assert verdict.passed == (sku in ("hopper", "ada", "unknown")), sku


@pytest.mark.integration
@pytest.mark.parametrize("sku", SKUS)
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_zeros_fail_under_every_sku_and_the_loosest_flags(sku, draw):
    loosest = {"sku": sku, "fast_accum": True, "reduced_reduction": True, "fp16_accumulation": True, "tf32": True}
    for dtype, out in ((torch.float8_e4m3fn, torch.float32), (torch.bfloat16,) * 2, (torch.float16,) * 2):
        verdict = cf.assert_gemm_close(
            torch.zeros(64, 64, dtype=out), *operands(dtype, draw=draw), **loosest, raises=False
        )
        assert not verdict and "whole product" in verdict.diagnosis


def test_zeros_fail_on_integer_data_where_every_model_is_exact():
    a, b = (each.float().sign().to(each.dtype) for each in operands())
    assert not cf.assert_gemm_close(torch.zeros(64, 64), a, b, sku="h100", fast_accum=True, raises=False)


def test_one_dead_tile_of_a_large_result_is_found():
    a, b = operands(m=700, n=600)
    out = (a.float() @ b.float()).bfloat16()
    assert cf.assert_gemm_close(out, a, b, sku="h100", fast_accum=True).layers == ("bound", "statistics")
    out[640:656, 512:528] = 0
    verdict = cf.assert_gemm_close(out, a, b, sku="h100", fast_accum=True, raises=False)
    assert not verdict and "rows 640 to 655, and columns 512 to 527. For example, the output at [6" in verdict.diagnosis


def test_one_wrong_output_is_not_blamed_on_a_known_fault():
    a, b = operands(k=128)
    out = cf.emulate.scaled_mm(a, b, **ONE, out_dtype="float32", sku="h100")
    out[3, 5] += 9
    verdict = cf.assert_gemm_close(out, a, b, sku="h100", raises=False)
    assert verdict.mismatched == 1 and "Your kernel" not in verdict.diagnosis and "[3, 5]" in str(verdict)
    assert [tuple(each.shape) for each in verdict.witness.args] == [(1, 128), (128, 1)]


def test_a_verdict_that_would_accept_zeros_fails_unless_that_is_allowed():
    a, b = operands(m=1, n=1, k=2048, draw=torch.rand)
    a, b = torch.cat([a, a], 1), torch.cat([b, (-b.float()).to(b.dtype)])
    b[0] = 0
    out = a.float() @ b.float()
    with pytest.raises(cf.Mismatch, match=r"cannot be told from zeros.*allow_zeros=True"):
        cf.assert_gemm_close(out, a, b, sku="h100", fast_accum=True)
    assert out.item() and cf.assert_gemm_close(out, a, b, sku="h100", fast_accum=True, allow_zeros=True)
    assert not cf.assert_gemm_close(out, a, b, sku="b200").warnings


def test_repeated_rows_are_not_taken_for_evidence():
    a, b = operands(torch.bfloat16, 1, 1, 512)
    a, b = a.expand(64, -1), b.expand(-1, 64)
    assert cf.assert_gemm_close(a @ b, a, b).layers == ("bound",)


def test_nan_passes_only_where_an_fp16_partial_can_really_overflow():
    a, b = (each * 9 for each in operands(torch.float16, 8, 8, 8192))
    nan = torch.full((8, 8), torch.nan, dtype=torch.float16)
    assert not cf.assert_gemm_close(nan, a / 2, b / 2, sku="h100", reduced_reduction=True, raises=False)
    a, b = torch.full((8, 512), 65504.0).half(), torch.cat([torch.ones(256, 8), -torch.ones(256, 8)]).half()
    assert cf.assert_gemm_close(nan, a, b, sku="h100", reduced_reduction=True)
    assert not cf.assert_gemm_close(nan, a, b, sku="h100", reduced_reduction=False, raises=False)


@pytest.mark.slow
def test_every_argument_counts():
    a, b = operands(m=128, n=128, k=256)
    scales = {"scale_a": torch.rand(128, 2) + 0.5, "scale_b": torch.rand(2, 1) + 0.5}
    extras = {"bias": torch.randn(128).bfloat16() * 9, "scale_result": torch.tensor(0.5)}
    exact = (a.double() * scales["scale_a"].repeat_interleave(128, 1)) @ (
        b.double() * scales["scale_b"].repeat_interleave(128, 0)
    )
    out = ((exact + extras["bias"]) * 0.5).float().to(torch.float8_e4m3fn)
    assert cf.assert_gemm_close(out, a, b, **scales, **extras)
    assert (
        "ignores scale_result"
        not in cf.assert_gemm_close(out, a, b, **scales, bias=extras["bias"], raises=False).diagnosis
    )
    for name in extras:
        assert not cf.assert_gemm_close(out, a, b, **scales, **{name: extras[name]}, raises=False)


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        (torch.zeros(3, 3), {}, r"should be \(4, 8\)"),
        (torch.zeros(4, 8), {"scale_a": 1.0}, "both scale_a and scale_b"),
        (torch.zeros(4, 8), {"scale_a": torch.ones(3, 3), "scale_b": 1.0}, "scale_a has shape"),
        (torch.zeros(4, 8), {"c": torch.ones(5)}, "does not broadcast"),
        (np.zeros((4, 8)), {}, "out must be a tensor"),
    ],
)
def test_bad_arguments_name_the_cause(out, options, message):
    with pytest.raises(cf.InputError, match=message):
        cf.assert_gemm_close(out, *operands(m=4, n=8, k=32), **options)


@pytest.mark.parametrize("sku", ["cpu", "a100", "h100", "unknown"])
def test_the_split_k_detector_passes_float32_plans_and_no_fp16_partial(sku):
    def results(reduced):
        spec = check_of(cf.check_addmm, dtype=FP16, sku=sku, reduced_reduction=reduced).spec
        check, allowance = SplitKDetector(spec=spec, side=1), spec.allowance
        gemm = check.spec.gemm(next(check.inputs.fixed("quick")))
        return [(plan.partials, compute(gemm, plan).item()) for plan in allowance.plans(gemm.k)]

    assert all(np.isfinite(value) for _, value in results(False))
    assert not any(np.isfinite(value) for partials, value in results(True) if partials in ("output", "in-place"))


def test_a_square_scale_b_is_refused_unless_its_order_is_given():
    a, b = operands(m=32, n=16, k=512)
    scale_a, scale_b = (torch.randint(124, 130, (rows, 16), dtype=torch.uint8) for rows in (32, 16))
    wide_a, wide_b = (
        x.double() * torch.exp2(scale.double() - 127).repeat_interleave(32, 1)
        for x, scale in ((a, scale_a), (b.T, scale_b))
    )
    judge = partial(
        cf.assert_gemm_close, (wide_a @ wide_b.T).bfloat16(), a, b, scale_a=scale_a, sku="b200", raises=False
    )
    for given, order, other in ((scale_b, "nk", "kn"), (scale_b.T, "kn", "nk")):
        with pytest.raises(cf.InputError, match="scale_b_order"):
            judge(scale_b=given)
        assert not judge(scale_b=given, scale_b_order=order).warnings
        assert not judge(scale_b=given, scale_b_order=other)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_column_of_128x128_scales_is_not_taken_for_row_scales(is_transposed):
    """At N = 128 and K = 16,384 both have 128 entries."""
    a, b = operands(m=4, n=128, k=16_384)
    scale_a, scale_b = torch.rand(4, 128) + 1, torch.rand(128, 1) + 1
    out = (a.double() * scale_a.repeat_interleave(128, 1)) @ (b.double() * scale_b.repeat_interleave(128, 0))
    scales = {"scale_a": scale_a, "scale_b": scale_b.T if is_transposed else scale_b}
    assert cf.assert_gemm_close(out.bfloat16(), a, b, **scales, sku="h100")


def test_python_scales_ignore_the_default_dtype():
    a, b = operands(k=64)
    out = (a.double() @ b.double() * 0.3 * 0.7).float()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert cf.assert_gemm_close(out, a, b, scale_a=0.3, scale_b=0.7, sku="cpu")
    finally:
        torch.set_default_dtype(torch.float32)
