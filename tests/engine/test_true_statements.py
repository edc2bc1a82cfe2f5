"""A crash is no refusal, a keyword is offered only for its own freedom, and a diagnosis says only what is so."""

import re
import time
from functools import partial

import pytest
import torch

import conformance as cf
from tests.kernels import all_kernels, mx
from tests.ops.test_kernels import FREEDOMS

FP8 = torch.float8_e4m3fn
SMALL = {"shapes": [(16, 24, 64)], "raises": False}


def product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def raising_on_views(error):
    def kernel(a, b):
        if not b.is_contiguous():
            raise error("no")
        return product(a, b)

    return kernel


@pytest.mark.parametrize("error", [AssertionError, ValueError, NotImplementedError, RuntimeError])
def test_these_errors_refuse_a_view(error):
    assert "refuses some views" in cf.check_matmul(raising_on_views(error), **SMALL).coverage


@pytest.mark.parametrize("error", [NameError, TypeError, IndexError, KeyError, AttributeError, RecursionError])
def test_any_other_error_is_a_crash_and_gets_no_keyword(error):
    verdict = cf.check_matmul(raising_on_views(error), **SMALL)
    assert not verdict and "crash on views" in verdict.diagnosis and "contiguous_only" not in verdict.diagnosis


def test_an_unsupported_shape_fails_a_user_s_check():
    def kernel(a, b):
        if len(a) == 1:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return product(a, b)

    assert "multiple_of, shapes" in cf.check_matmul(kernel, raises=False).diagnosis


def quantize(x, maximum=lambda x: x.abs().amax(-1, keepdim=True), scale=None, scaled=torch.div):
    amax = maximum(x.float()).clamp(min=1e-10) if x.numel() else torch.ones(1)
    scales = scale(amax) if scale else amax / 448
    return scaled(x.float(), scales).clamp(-448, 448).to(FP8), scales


def in_whole_blocks(x):
    data, scales = quantize(x.unflatten(-1, (x.shape[-1] // 128, 128)))
    return data.flatten(-2), scales[..., 0]


@pytest.mark.whole_sweep
def test_a_verdict_counts_only_the_shapes_that_it_judged():
    assert ", columns 128 to" in cf.check_quantize(in_whole_blocks).coverage


def test_a_lone_scale_of_an_empty_input_passes():
    assert cf.check_quantize(partial(quantize, maximum=lambda x: x.abs().amax()), block=(None, None))


def test_torch_may_refuse_the_maximum_of_no_rows():
    kernel = partial(quantize, maximum=lambda x: x.abs().amax(0, keepdim=True))
    verdict = cf.check_quantize(lambda x: (x.amax(0), kernel(x))[1], block=(None, 1), multiple_of=(1, 1))
    assert "refuses some empty inputs" in verdict.coverage


def test_a_later_crash_does_not_hide_wrong_values():
    def kernel(x):
        return (x.float() * (2 if x.numel() else 1 // 0)).clamp(-448, 448).to(FP8)

    assert "It also raised ZeroDivisionError" in cf.check_cast(kernel, raises=False).diagnosis


def in_bf16(values):
    return values.bfloat16().float()


IN_BF16 = {
    "the scale": partial(quantize, scale=lambda amax: in_bf16(in_bf16(amax) / 448)),
    "the quotient": partial(quantize, scaled=lambda x, scales: in_bf16(x / scales)),
    "both": partial(quantize, scale=lambda amax: in_bf16(amax / 448), scaled=lambda x, scales: in_bf16(x / scales)),
    "the multiplier": partial(
        quantize, scale=lambda amax: 1 / in_bf16(448 / amax), scaled=lambda x, scales: in_bf16(x * in_bf16(1 / scales))
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize("what", IN_BF16)
def test_computes_in_is_offered_and_accepted(what):
    assert 'pass computes_in="bfloat16"' in cf.check_quantize(IN_BF16[what], block=(1, None), raises=False).diagnosis
    assert cf.check_quantize(IN_BF16[what], block=(1, None), computes_in=torch.bfloat16)


@pytest.mark.usefixtures("no_diagnosis")
@pytest.mark.parametrize(
    "options",
    [
        {"scale": lambda amax: in_bf16(amax / 447)},
        {"scale": lambda amax: amax / 448 * 1.001},
        {"scale": lambda amax: ((amax / 448).view(torch.int32) & -65_536).view(torch.float32)},
        {"scaled": lambda x, scales: x / scales * 1.004},
        {"scaled": lambda x, scales: ((x / scales).view(torch.int32) & -65_536).view(torch.float32)},
    ],
)
def test_computes_in_allows_no_other_error_of_that_size(options):
    assert not cf.check_quantize(partial(quantize, **options), block=(1, None), computes_in="bfloat16", raises=False)


@pytest.mark.integration
def test_computes_in_takes_a_right_mx_cast():
    assert cf.check_mx_cast(mx.quantize, computes_in="bfloat16")


def with_a_bias(a, b, *, bias, parts=1, cast=torch.Tensor.bfloat16):
    total = sum(cast(x.float() @ y.float()) for x, y in zip(a.chunk(parts, 1), b.chunk(parts), strict=True))
    return total + bias


@pytest.mark.integration
@pytest.mark.usefixtures("known_causes_only")
def test_late_bias_is_offered_and_allows_nothing_more():
    check = partial(cf.check_matmul, bias=True, shapes=[(64, 64, 4096), (1, 4096, 512)], raises=False)
    assert check(with_a_bias).diagnosis.endswith("pass late_bias=True.") and check(with_a_bias, late_bias=True)
    assert cf.check_addmm(
        lambda c, a, b, *, beta, alpha: (
            (a.float() @ b.float() * alpha).bfloat16().float() + (beta * c.float() if beta else 0)
        ).bfloat16(),
        late_bias=True,
    )

    def truncated(x):
        return (x.view(torch.int32) & -65_536).view(torch.float32).bfloat16()

    for options in ({"parts": 2}, {"parts": 8}, {"cast": truncated}, {"cast": lambda x: (x * 1.003).bfloat16()}):
        assert not check(partial(with_a_bias, **options), late_bias=True)
    with pytest.raises(cf.InputError, match="late_bias does not apply"):
        cf.check_matmul(product, late_bias=True)


def test_bf16_operands_are_not_put_down_to_split_k():
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    assert "pass" not in cf.assert_gemm_close(a.bfloat16() @ b.bfloat16(), a, b, raises=False).diagnosis


@pytest.mark.integration
@pytest.mark.usefixtures("no_diagnosis")
@pytest.mark.parametrize("keyword", [{"late_bias": True}, {"computes_in": "bfloat16"}], ids=str)
def test_a_narrow_keyword_lets_no_other_fault_through(keyword):
    (name,), tried = keyword, 0
    checks = (cf.check_addmm,) if name == "late_bias" else (cf.check_quantize, cf.check_mx_cast)
    for kernel in (
        each for each in all_kernels() if each.cause and each.check in checks and "large" not in each.options
    ):
        # A rounding to bf16 moves a value further than the rule for a tie or a float32 log2 does.
        if (
            not re.search(FREEDOMS[name] + "|ties |float32 log2", kernel.cause)
            and not {"nonfinite", "inf_element"} & kernel.options.keys()
        ):
            tried += 1
            assert not kernel.check(kernel.fn, raises=False, **kernel.options, **keyword), kernel.name
    assert tried > 10


def half_written(x):
    data, scales = in_whole_blocks(x)
    out = torch.empty_like(data)
    out[..., : data.shape[-1] // 2] = data[..., : data.shape[-1] // 2]
    return out, scales


CAUSES = {
    r"never writes part of data \(the second half of the columns\)": (half_written, (1, 128)),
    "rounds its scales to the nearest power of two": (
        partial(quantize, scale=lambda amax: (amax / 448).double().log2().round().exp2().float()),
        (1, None),
    ),
    "divides by its scale rounded up to a power of two": (
        partial(quantize, scaled=lambda x, scales: x / scales.double().log2().ceil().exp2().float()),
        (1, None),
    ),
    "maximum over only the first 1,024 columns": (
        partial(quantize, maximum=lambda x: x[..., :1024].abs().amax(-1, keepdim=True)),
        (1, None),
    ),
    "maximum over only the first 4,096 elements of the tensor": (
        partial(quantize, maximum=lambda x: x.flatten()[:4096].abs().amax()),
        (None, None),
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize("words", CAUSES)
def test_these_causes_are_named(words):
    kernel, block = CAUSES[words]
    assert re.search(words, cf.check_quantize(kernel, block=block, finite_only=True, raises=False).diagnosis)


@pytest.mark.integration
def test_a_missing_floor_is_not_taken_for_a_bf16_multiplier():
    def kernel(x):
        scale = x.float().abs().max() / 448
        return (x.float() * (1 / scale)).clamp(-448, 448).to(FP8), scale

    diagnosis = cf.check_quantize(kernel, block=(None, None), raises=False).diagnosis
    assert "bf16" not in diagnosis and "no floor" in diagnosis


@pytest.mark.parametrize("check", [cf.check_matmul, partial(cf.check_quantize, block=(None, None))])
def test_no_call_starts_after_the_time_limit(check, monkeypatch):
    calls = []
    monkeypatch.setattr(time, "monotonic", lambda: len(calls))

    def kernel(*inputs):
        calls.append(1)
        return product(*inputs) * 2 if inputs[1:] else quantize(*inputs, lambda x: x.abs().amax(), scaled=torch.mul)

    verdict = check(kernel, time_limit=40, raises=False)
    assert len(calls) == 41 and not verdict and "time limit ran out" in verdict.diagnosis


def test_a_cpu_that_flushes_subnormal_products_passes():
    a, b = (torch.randn(2, 48, 256, generator=torch.Generator().manual_seed(0)) * 3e-20).bfloat16()
    terms = a.double()[:, None] * b.double()
    flushed = (terms * (terms.abs() >= torch.finfo().tiny)).sum(-1).bfloat16()
    assert cf.assert_gemm_close(flushed, a, b.T)
    assert not cf.assert_gemm_close(flushed, a, b.T, sku="h100", allow_zeros=True, raises=False)


@pytest.mark.parametrize("level", ["high", "medium"])
def test_a_kernel_may_read_the_matmul_precision(level):
    def kernel(a, b):
        assert torch.get_float32_matmul_precision() == "highest"
        return (a.double() @ b.double()).float()

    torch.set_float32_matmul_precision(level)
    try:
        assert cf.check_matmul(kernel, dtype="float32", **SMALL) and torch.get_float32_matmul_precision() == level
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.whole_sweep
@pytest.mark.usefixtures("no_diagnosis")
def test_a_quantiser_gets_a_ragged_prefill_shape():
    def kernel(x):
        is_prefill = x.ndim == 2 and len(x) > 1024 and len(x) % 2 and x.shape[1] % 512 == 0
        return in_whole_blocks(x.flip(0) if is_prefill else x)

    assert not cf.check_quantize(kernel, raises=False)


def test_b_of_a_scaled_gemm_comes_with_a_stride_of_0():
    def kernel(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
        b = b.as_strided(b.shape, (1, b.stride(1) or len(b)))
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    assert "broadcast views" in cf.check_scaled_mm(kernel, raises=False).diagnosis
