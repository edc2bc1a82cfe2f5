"""Plain, batched, grouped and fp4 products: real ones pass with a one-line adapter, and planted faults do not."""

from functools import partial
from itertools import pairwise

import pytest
import torch

import conformance as cf
from conformance.subjects import torch_gemms
from tests.kernels.quantisers import from_fp4

pytestmark = pytest.mark.slow

BF16, F8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("check", "kernel", "options"),
    [
        (cf.check_matmul, torch.matmul, {}),
        (cf.check_matmul, torch.matmul, {"dtype": "float32", "batched": True}),
        (cf.check_matmul, torch.nn.functional.linear, {"weights": "nk", "bias": True}),
        (cf.check_matmul, lambda a, b: a.float() @ b.float(), {"out_dtype": "float32", "dtype": "float16"}),
        (cf.check_matmul, torch.bmm, {"batched": True}),
        (
            cf.check_matmul,
            lambda a, b, bias: torch.baddbmm(bias, a, b.mT),
            {"batched": True, "bias": True, "weights": "nk", "dtype": "float32"},
        ),
        (cf.check_grouped_mm, torch._grouped_mm, {}),
        (cf.check_grouped_mm, torch._grouped_mm, {"split": "k"}),
        (cf.check_grouped_mm, lambda a, b, offs: torch._grouped_mm(a, b.mT, offs), {"weights": "nk"}),
    ],
)
def test_torch_passes(check, kernel, options):
    verdict = check(kernel, **options)
    assert {"probes", "bound", "statistics"} <= set(verdict.layers)


def test_a_plain_matmul_is_held_to_float32_sums_unless_told_otherwise():
    def halves(a, b):
        return sum((x.float() @ y.float()).to(BF16).float() for x, y in zip(a.chunk(2, 1), b.chunk(2), strict=True)).to(
            BF16
        )

    assert "partial sums in the output type" in cf.check_matmul(halves, sku="h100", raises=False).diagnosis
    assert cf.check_matmul(halves, sku="h100", reduced_reduction=True)


@pytest.mark.parametrize("weights", ["kn", "nk"])
def test_a_kernel_for_contiguous_tensors_gets_only_those(weights):
    def kernel(a, b):
        return (a @ (b.T if weights == "nk" else b)) * (a.is_contiguous() and b.is_contiguous())

    assert cf.check_matmul(kernel, weights=weights, contiguous_only=True)
    assert not cf.check_matmul(kernel, weights=weights, raises=False)


def grouped(a, b, offs, weight_of=lambda group, seen: group, skip=lambda rows: False, fill=torch.nan):
    out, seen = torch.full((len(a), b.shape[2]), fill, dtype=a.dtype), 0
    for group, (start, stop) in enumerate(pairwise([0, *offs.tolist()])):
        if stop > start and not skip(stop - start):
            out[start:stop] = a[start:stop].float() @ b[weight_of(group, seen)].float()
            seen += 1
    return out


def by_terms(a, b, offs, empty=0.0, overlap=0):
    parts = [a[:, i : j + overlap].float() @ b[i : j + overlap].float() for i, j in pairwise([0, *offs.tolist()])]
    return torch.stack([part + empty * (not part.any()) for part in parts]).to(a.dtype)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [
        (partial(grouped, weight_of=lambda group, seen: 0), {}, "first one's weights"),
        (partial(grouped, weight_of=lambda group, seen: seen), {}, ""),
        (partial(grouped, weight_of=lambda group, seen: group % 64), {}, ""),
        (partial(grouped, skip=lambda rows: rows == 1), {}, ""),
        (partial(by_terms, empty=1.0), {"split": "k"}, "zeros for an empty group"),
        (partial(by_terms, overlap=8), {"split": "k"}, ""),
        (
            lambda a, b, offs: grouped(a[:, : a.shape[1] // 64 * 64], b[:, : a.shape[1] // 64 * 64], offs),
            {},
            "last K mod 64",
        ),
    ],
)
def test_a_grouped_fault_is_caught_and_replays(kernel, options, cause):
    verdict = cf.check_grouped_mm(kernel, raises=False, **options)
    assert not verdict and cause in verdict.diagnosis and "of group" in str(verdict)
    assert not cf.replay(verdict.witness.path, kernel, raises=False) and not cf.replay(
        verdict.witness.path, raises=False
    )
    assert cf.replay(verdict.witness.path, by_terms if options else grouped)


def test_rows_past_the_last_offset_are_not_judged_and_groups_can_be_aligned():
    assert cf.check_grouped_mm(grouped)
    assert cf.check_grouped_mm(partial(grouped, skip=lambda rows: rows % 16), group_multiple=16)


def test_a_batch_stride_fault():
    assert not cf.check_matmul(lambda a, b: a @ b[torch.arange(len(b)) % 64], batched=True, raises=False)


@pytest.mark.parametrize("split", ["m", "k"])
@pytest.mark.parametrize(
    "options",
    [
        {"scaling": "row"},
        {"scaling": "128x128"},
        {"scaling": "mx"},
        {"scaling": "mx", "scale_layout": "linear"},
        {"scaling": "nvfp4", "global_scale": True},
    ],
    ids=str,
)
@pytest.mark.integration
@pytest.mark.usefixtures("no_diagnosis")
def test_scaled_groups(split, options):
    """The same call goes through `assert_gemm_close`, which reads it in its own way."""
    layout = options.get("scale_layout", "swizzled") if options["scaling"] in ("mx", "nvfp4") else None

    def kernel(a, b, scale_a, scale_b, offs, **outer):
        return torch_gemms._emulated("b200", a, b, offs, scale_a=scale_a, scale_b=scale_b, scale_layout=layout, **outer)

    def rolls_its_scales(a, b, scale_a, scale_b, offs, **outer):
        rolled = scale_b.contiguous().view(torch.uint8).roll(scale_b.element_size() * (scale_b.numel() // len(offs)))
        return kernel(a, b, scale_a, rolled.view(scale_b.dtype), offs, **outer)

    assert cf.check_grouped_mm(kernel, split=split, sku="b200", **options)
    verdict = cf.check_grouped_mm(rolls_its_scales, split=split, sku="b200", raises=False, **options)
    (a, b, scale_a, scale_b, offs), outer = verdict.witness.args, verdict.witness.kwargs
    given = {"scale_a": scale_a, "scale_b": scale_b, "offs": offs, "scale_layout": layout, "sku": "b200", **outer}
    assert cf.assert_gemm_close(kernel(*verdict.witness.args, **outer), a, b, **given)
    assert not cf.assert_gemm_close(rolls_its_scales(*verdict.witness.args, **outer), a, b, raises=False, **given)


def wide(data, scales, block):
    values = from_fp4(data) if data.dtype == torch.float4_e2m1fn_x2 else data.float()
    return values * scales.float().repeat_interleave(block, -1)[..., : values.shape[-1]]


def fp4_gemm(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum, global_scale_a=1, global_scale_b=1, reach=16):
    """Weights as [N, K]. K is split in 16s, and each part reads `reach` terms."""
    block = 16 if scale_b.dtype == F8 else 32
    left, right = a.float() if scale_a is None else wide(a, scale_a, block), wide(b, scale_b, block)
    total = left @ right.T
    if reach > 16 and left.shape[1] <= 64:
        total = sum(left[:, k : k + reach] @ right[:, k : k + reach].T for k in range(0, left.shape[1], 16))
    return (total * (global_scale_a * global_scale_b)).to(out_dtype)


FP4 = {"a_dtype": "e2m1", "b_dtype": "e2m1", "weights": "nk", "scale_layout": "linear", "sku": "b200"}


@pytest.mark.parametrize(
    "options",
    [{"scaling": "mx"}, {"scaling": "nvfp4", "global_scale": True}, {"scaling": "nvfp4", "a_dtype": "bfloat16"}],
)
@pytest.mark.usefixtures("no_diagnosis")
def test_fp4(options):
    """The fault is https://github.com/ml-explore/mlx/pull/3854."""
    assert cf.check_scaled_mm(fp4_gemm, **FP4 | options)
    verdict = cf.check_scaled_mm(partial(fp4_gemm, reach=32), raises=False, **FP4 | options)
    assert not verdict and cf.replay(verdict.witness.path, fp4_gemm)


@pytest.mark.usefixtures("no_diagnosis")
def test_weights_may_be_widened_with_their_scales_but_not_to_fp8():
    def kernel(through, a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
        return (a.float() @ (b.float() * scale_b).to(through).float().T).to(out_dtype)

    options = {"a_dtype": "bfloat16", "scaling": "row", "weights": "nk", "sku": "a100"}
    assert cf.check_scaled_mm(partial(kernel, BF16), **options)
    assert not cf.check_scaled_mm(partial(kernel, F8), raises=False, **options)


@pytest.mark.parametrize("scaling", ["row-tensor", "tensor-row"])
def test_one_scale_per_token_beside_one_per_tensor(scaling):
    def kernel(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
        assert sorted(each.ndim for each in (scale_a, scale_b)) == [0, 2]
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    assert cf.check_scaled_mm(kernel, scaling=scaling)


@pytest.mark.usefixtures("no_diagnosis")
def test_scales_that_are_only_powers_of_two():
    def kernel(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
        assert scale_a.is_contiguous() and scale_b.is_contiguous() and scale_b.shape[0] == len(b) // 128
        scale_a, scale_b = (torch.exp2(each.log2().round()) for each in (scale_a, scale_b.repeat_interleave(128, 0)))
        return (wide(a, scale_a, 128) @ wide(b, scale_b, 128).T).to(out_dtype)

    assert cf.check_scaled_mm(kernel, scaling="128x128", weights="nk", power_of_two=True)
    assert not cf.check_scaled_mm(kernel, scaling="128x128", weights="nk", raises=False)


@pytest.mark.parametrize(
    ("check", "call"),
    [
        (cf.check_addmm, r"fn\(c, a, b, beta=1.0, alpha=1.0\)"),
        (cf.check_grouped_mm, r"fn\(a, b, offs\)"),
        (
            partial(cf.check_scaled_mm, a_dtype="bf16"),
            r"fn\(a, b, None, scale_b, out_dtype=torch.bfloat16, use_fast_accum=False\)",
        ),
    ],
)
def test_a_wrong_signature_shows_the_call(check, call):
    for kernel in (lambda a, b: a @ b, torch.matmul):
        with pytest.raises(cf.InputError, match=call):
            check(kernel)


def test_a_type_error_inside_the_kernel_is_its_own():
    assert "raised TypeError" in cf.check_matmul(lambda a, b: a @ None, raises=False).diagnosis


def randn(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def given_products():
    x, w, offs = randn(3, 5, 256), randn(48, 256), torch.tensor([4, 4, 13], dtype=torch.int32)
    yield torch.nn.functional.linear(x.float(), w.float(), w[:, 0].float()).to(BF16), x, w.T, {"bias": w[:, 0]}
    yield x[0, 0] @ w.T, x[0, 0], w.T, {}
    yield x @ randn(3, 256, 8), x, randn(3, 256, 8), {}
    yield torch._grouped_mm(x.flatten(0, 1), randn(3, 256, 8), offs), x.flatten(0, 1), randn(3, 256, 8), {"offs": offs}
    yield torch._grouped_mm(x[0], w.T, offs * 16), x[0], w.T, {"offs": offs * 16}
    tokens, channels = torch.rand(3, 5, 1) + 0.5, torch.rand(48, 1) + 0.5
    out = (x.to(F8).float() * tokens) @ (w.to(F8).float() * channels).T
    yield out.to(BF16), x.to(F8), w.to(F8).T, {"scale_a": tokens, "scale_b": channels}
    yield (x.float() @ (w.to(F8).float() * channels).T).to(BF16), x, w.to(F8).T, {"scale_b": channels}
    a, b = (torch.randint(0, 256, (rows, 128), dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for rows in (7, 48))
    scale_a, scale_b = (randn(rows, 16).abs().to(F8) for rows in (7, 48))
    out = wide(a, scale_a, 16) @ wide(b, scale_b, 16).T * 0.01 * 0.3
    yield (
        out.to(BF16),
        a,
        b.T,
        {"scale_a": scale_a, "scale_b": scale_b, "global_scale_a": 0.01, "global_scale_b": torch.tensor(0.3)},
    )


@pytest.mark.parametrize("number", range(8))
def test_results_as_people_have_them(number):
    out, a, b, options = list(given_products())[number]
    assert cf.assert_gemm_close(out, a, b, sku="b200", **options)
    out[(slice(-1, None),) * (out.ndim - 1) + (3,) if "offs" not in options or out.ndim == 3 else (12, 3)] += 40
    assert not cf.assert_gemm_close(out, a, b, sku="b200", raises=False, **options)


@pytest.mark.parametrize(("offs", "message"), [([4, 2], "never falls"), ([4, 9], "ends at 9"), ([4], "1 groups")])
def test_bad_offsets(offs, message):
    with pytest.raises(cf.InputError, match=message):
        cf.assert_gemm_close(randn(8, 8), randn(8, 16), randn(2, 16, 8), offs=offs)
