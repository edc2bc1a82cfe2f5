"""What the checks find, what they do with the user's own tensors, and the formats of fewer than eight bits."""

import ml_dtypes
import numpy as np
import pytest
import torch

import conformance as cf
from tests.kernels import quantisers as q

KERNELS = {each.name: each for each in q.shelf}
SUB_BYTE = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "policies"),
    [
        (
            "a_floor_under_the_maximum",
            {"scale": "divisor", "scale_mode": "exact", "amax_floor": "1e-10", "nan": "block"},
        ),
        ("a_cap_and_a_floor_under_the_scale", {"amax_floor": "0.001953125", "amax_cap": "1200", "inf": "saturated"}),
        ("fnuz_scaled_to_224", {"top": "224"}),
        ("a_power_of_two_by_log2", {"scale_mode": "rceil"}),
        ("a_zero_block_gets_one", {"zero_scale": "1"}),
        ("stores_the_multiplier", {"scale": "multiplier", "amax_floor": "1e-12"}),
        (
            "a_masked_multiplier_that_is_one_for_specials",
            {"scale": "multiplier", "scale_mode": "rceil", "nan": "element"},
        ),
        ("nvfp4_with_a_normal_floor", {"global_scale": "divisor", "scale_floor": "0.015625"}),
        ("nvfp4_with_an_encode_scale", {"global_scale": "multiplier"}),
    ],
)
def test_policies_are_found_and_can_be_required_by_name(name, policies):
    kernel = KERNELS[name]
    found = kernel.verdict()
    assert found.policies.items() >= policies.items()
    named = {key: value for key, value in found.policies.items() if key not in ("deterministic", "batch_invariant")}
    assert not found.warnings and cf.check_quantize(kernel.fn, **kernel.options | named)


@pytest.mark.parametrize(
    "wrong",
    [{"scale": "multiplier"}, {"scale_mode": "rceil"}, {"amax_floor": 0}, {"amax_cap": 1200}, {"zero_scale": 1}],
)
def test_a_named_policy_that_the_subject_does_not_follow_is_red(wrong):
    verdict = cf.check_quantize(q.a_floor_under_the_maximum, raises=False, **wrong)
    assert not verdict and f"the {next(iter(wrong))} policy" in verdict.diagnosis


@pytest.mark.parametrize(("floor", "passes"), [(2.0**-7, True), (0.008, False)])
def test_how_high_a_floor_may_be(floor, passes):
    def kernel(x):
        return q.divided(x, q.maxima(x).clamp(min=floor) / 448)

    assert cf.check_quantize(kernel, raises=False).passed == passes
    assert cf.check_quantize(kernel, amax_floor=floor)


@pytest.mark.slow
@pytest.mark.parametrize(("error", "passes"), [(2.0**-21, True), (2.0**-19, False)])
@pytest.mark.parametrize("stage", ["scale", "element"])
def test_the_band(stage, error, passes):
    def kernel(x):
        scales = q.maxima(x).clamp(min=1e-4) / 448
        inexact = torch.frexp(scales)[0] != 0.5
        scales = scales * (1 + error * inexact * (stage == "scale"))
        return q.multiplied(x, (1 + error * inexact * (stage == "element")) / scales), scales

    assert cf.check_quantize(kernel, source="float32", raises=False).passed == passes


def test_a_refusal_is_on_record():
    coverage = KERNELS["takes_only_contiguous_matrices"].verdict().coverage
    assert "refuses some 3-D inputs" in coverage and "some views" in coverage


def mx(x, element="e4m3", mode="rceil", floor=0.0):
    """A floor is one more element in the block."""
    blocks = x.float().reshape(len(x), -1, 32)
    _, scales = cf.reference.mx_cast(
        blocks.abs().amax(-1, True).clamp(min=floor).expand(-1, -1, 32).numpy(), element, mode
    )
    codes = cf.reference.cast(blocks.numpy() / cf.reference.decode(scales, "e8m0"), element).reshape(x.shape)
    return torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4 if element == "e2m1" else codes), torch.from_numpy(
        scales[..., 0]
    )


@pytest.mark.integration
@pytest.mark.parametrize("element", ["e4m3", "e2m1", "e2m3", "e3m2"])
@pytest.mark.parametrize("mode", ["floor", "rceil", "ceil", "even", "from-1.75"])
def test_an_mx_mode_is_found_under_a_floor(element, mode):
    verdict = cf.check_mx_cast(lambda x: mx(x, element, mode, 1e-4), element=element, scale_mode=None)
    same = {("e2m1", "from-1.75"): "even"}
    assert verdict.policies["scale_mode"] == same.get((element, mode), mode) and "scale_floor" in verdict.policies
    assert cf.check_mx_cast(lambda x: mx(x, element, mode, 1e-4), element=element, scale_mode=mode, amax_floor=1e-4)


def test_an_mx_floor_hides_no_other_fault_and_a_high_one_is_a_fault():
    assert (
        "uses floor scales, not rceil"
        in cf.check_mx_cast(lambda x: mx(x, mode="floor", floor=1e-30), raises=False).diagnosis
    )
    assert "pass scale_floor=0.00390625" in cf.check_mx_cast(lambda x: mx(x, floor=1.0), raises=False).diagnosis
    assert not cf.check_mx_cast(lambda x: mx(x, floor=1e-30), amax_floor=0, raises=False)


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.0001, False)])
def test_mx_scales_as_float32(factor, passes):
    def kernel(x):
        data, scales = mx(x)
        return data, scales.view(torch.float8_e8m0fnu).float() * factor

    assert cf.check_mx_cast(kernel, scale_dtype="float32", raises=False).passed == passes


@pytest.mark.parametrize("name", SUB_BYTE)
def test_the_reference_agrees_with_ml_dtypes(name):
    x = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    x, theirs = x[~np.isnan(x)], getattr(ml_dtypes, name)
    codes = cf.reference.cast(x, name)
    assert np.array_equal(codes, x.astype(theirs).view(np.uint8))
    assert np.array_equal(cf.reference.decode(codes, name), codes.view(theirs).astype(float))


@pytest.mark.parametrize("name", SUB_BYTE)
def test_casts_to_and_from_few_bits(name):
    theirs, packed = getattr(ml_dtypes, name), name == SUB_BYTE[0]

    def encode(x):
        with np.errstate(invalid="ignore"):
            codes = x.float().numpy().astype(theirs).view(np.uint8)
        return torch.from_numpy(codes[..., ::2] | codes[..., 1::2] << 4 if packed else codes)

    def decode(x):
        return q.from_fp4(x) if packed else torch.from_numpy(x.numpy().view(theirs).astype(np.float32))

    assert cf.check_cast(encode, target=name) and cf.check_cast(decode, source=name, target="float32")
    verdict = cf.check_cast(lambda x: encode(x.bfloat16()), target=name, raises=False)
    assert "through bf16" in verdict.diagnosis and not cf.replay(verdict.witness.path, raises=False)
    assert not cf.check_cast(lambda x: encode(x) | 0x80, target=name, raises=False)


@pytest.mark.parametrize("shape", [(1, 4096), (2, 9, 7168), (300, 200), (128,)])
def test_the_user_s_own_tensors(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    data, scales = q.a_floor_under_the_maximum(torch.atleast_2d(x))
    assert cf.assert_quantized(data, scales, x).checked == data.numel() + scales.numel()
    data.view(torch.uint8).view(-1)[-5] ^= 1
    verdict = cf.assert_quantized(data, scales, x, raises=False)
    assert verdict.mismatched == 1 and not cf.replay(verdict.witness.path, raises=False)


def test_slack_allows_the_error_of_a_fused_step_and_no_more():
    x = torch.randn(64, 512, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    outputs = q.a_floor_under_the_maximum(x.bfloat16())
    assert cf.assert_quantized(*outputs, x, slack=2**-8)
    assert not cf.assert_quantized(*outputs, x, slack=2**-10, raises=False)


def test_one_scale_that_is_off_is_no_floor_or_cap():
    x = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    scales = q.maxima(x) / 448
    for place, factor in ((scales.argmin(), 1.02), (scales.argmax(), 0.98)):
        wrong = scales.clone()
        wrong.view(-1)[place] *= factor
        assert not cf.assert_quantized(*q.divided(x, wrong), x, raises=False)


def test_given_nvfp4_and_calibrated_scales():
    x = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    data, scales, outer = q.nvfp4(x, outer=torch.tensor(0.003))
    assert cf.assert_quantized(data, scales, x, block=(1, 16), global_scale=1 / outer, static=True)
    assert not cf.assert_quantized(data, scales, x, block=(1, 16), global_scale=outer, raises=False)
    scale = torch.tensor(0.005)
    assert cf.assert_quantized(q.a_static_scale(x, scale), scale, x, block=(None, None), static=True)
    assert not cf.assert_quantized(
        q.a_static_scale(x, scale), scale * 1.01, x, block=(None, None), static=True, raises=False
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cf.check_quantize(print, element="int8"), "int8 is not supported"),
        (lambda: cf.check_addmm(print, sku="MI300X"), "MI300X is not supported"),
        (lambda: cf.check_quantize(print, block=128), "block"),
        (lambda: cf.check_quantize(print, global_scale=True), "as in NVFP4"),
        (lambda: cf.check_quantize(print, amax_floor="tiny"), "amax_floor"),
        (
            lambda: cf.assert_quantized(torch.ones(4, 256).to(q.E4M3), torch.ones(4, 1), torch.ones(4, 256)),
            r"not \[4, 2\]",
        ),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises(cf.InputError, match=message):
        call()
