"""Faults that only some shapes reach, and kernels that take only some shapes."""

from itertools import combinations

import pytest
import torch

import conformance as cf
from conformance.engine import call, stages
from conformance.engine.planner import covering
from conformance.ops.gemm.inputs import sweep as gemm_sweep
from tests.helpers import faked, running
from tests.kernels.addmm import finish, in_float32, split

pytestmark = pytest.mark.whole_sweep
F8 = torch.float8_e4m3fn


def cast(x):
    return x.float().clamp(-448, 448).to(F8)


def mx_cast(x):
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 32))
    codes, scales = map(torch.from_numpy, cf.reference.mx_cast(padded.numpy(), "e4m3"))
    return codes[:, : x.shape[1]], scales


def block_gemm(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    k, n = b.shape
    scale_b = scale_b.repeat_interleave(128, 1)[:, :n]
    left, right = (
        a.float() * scale_a.repeat_interleave(128, 1)[:, :k],
        b.float() * scale_b.repeat_interleave(128, 0)[:k],
    )
    return (left @ right).to(out_dtype)


def zeros_in_large_tiles(c, a, b, *, beta, alpha):
    out = in_float32(c, a, b, beta=beta, alpha=alpha)
    return out * 0 if min(out.shape) >= 128 and len(b) >= 256 else out


def through_fp8_when_decoding(c, a, b, *, beta, alpha):
    return in_float32(c, a.to(F8) if len(a) == 1 and len(b) > 64 else a, b, beta=beta, alpha=alpha)


def partials_in_bf16(c, a, b, *, beta, alpha):
    """https://github.com/modular/modular/issues/7165"""
    if len(a) > 1 and b.shape[1] % 128 == 0 and len(b) >= 2048:
        return finish(sum(part.bfloat16().float() for part in split(a, b, 4)), c, beta, alpha)
    return in_float32(c, a, b, beta=beta, alpha=alpha)


def reads_past_both_operands(c, a, b, *, beta, alpha):
    """https://github.com/pytorch/pytorch/issues/195163"""
    product = a.float() @ b.float()
    if min(product.shape) >= 16 and len(b) >= 32_767 and len(b) % 16:
        beyond = [x.as_strided((1,), (1,), x.storage_offset() + x.numel()).float() for x in (a, b)]
        product[-1, -1] += (beyond[0] * beyond[1]).item()
    return finish(product, c, beta, alpha)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [zeros_in_large_tiles, through_fp8_when_decoding, partials_in_bf16, reads_past_both_operands]
)
@pytest.mark.usefixtures("no_diagnosis")
def test_a_fault_that_needs_a_shape_is_caught_with_default_arguments(kernel):
    verdict = cf.check_addmm(kernel, raises=False)
    assert not verdict and not cf.replay(verdict.witness.path, kernel, raises=False)
    assert cf.replay(verdict.witness.path, in_float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "trigger",
    [
        lambda m, n, k: 4 < m <= 8 and min(n, k) >= 4096,
        lambda m, n, k: 32 < m <= 64 and min(n, k) >= 4096,
        lambda m, n, k: min(m - 1, n, k) >= 2048,
        lambda m, n, k: m > 8192,
        lambda m, n, k: n > 32_768,
    ],
)
@pytest.mark.usefixtures("no_diagnosis")
def test_the_shapes_of_a_language_model_are_in_the_default_sweep(trigger):
    def kernel(a, b):
        out = a.float() @ b.float()
        out[-1, -1] += 100 * trigger(*out.shape, len(b))
        return out.bfloat16()

    assert not cf.check_matmul(kernel, raises=False)


@pytest.mark.slow
def test_partials_in_bf16_pass_under_their_flag_and_the_sweep_sees_them():
    verdict = cf.check_addmm(partials_in_bf16, sku="h100", reduced_reduction=True)
    assert verdict.accumulation == "partials in the output type" and not verdict.warnings
    assert "M 1 to 8,200" in verdict.coverage and verdict.coverage in str(verdict)


@pytest.mark.slow
@pytest.mark.usefixtures("known_causes_only")
def test_a_skipped_last_scale_is_caught_unless_partial_blocks_are_declined():
    """https://github.com/pytorch/FBGEMM/issues/6159"""

    def skips_it(a, b, scale_a, scale_b, **options):
        if len(b) % 128:
            scale_a = torch.cat([scale_a[:, :-1], torch.ones(len(a), 1)], 1)
        return block_gemm(a, b, scale_a, scale_b, **options)

    coverage = cf.check_scaled_mm(skips_it, scaling="128x128", ragged=False).coverage
    assert "K not a multiple of 128" in coverage
    assert "pass ragged=False" in cf.check_scaled_mm(skips_it, scaling="128x128", raises=False).diagnosis


@pytest.mark.parametrize(
    "trigger",
    [
        lambda x: x.ndim == 3,
        lambda x: x.ndim == 2 and x.shape[1] > 8192,
        lambda x: (x.numel(), x.shape[-1]) == (32 * 512, 512),
    ],
)
@pytest.mark.usefixtures("no_diagnosis")
def test_a_cast_is_swept(trigger):
    assert not cf.check_cast(lambda x: cast(x * 2 if trigger(x) else x), raises=False)


@pytest.mark.slow
@pytest.mark.parametrize("output", [0, 1])
@pytest.mark.usefixtures("no_diagnosis")
def test_a_quantiser_is_swept_to_its_last_row(output):
    def kernel(x):
        outputs = mx_cast(x)
        if x.shape[0] > 300 and x.shape[1] >= 4096:
            outputs[output][-1, -1] ^= 1
        return outputs

    assert not cf.check_mx_cast(kernel, raises=False)


@pytest.mark.usefixtures("no_diagnosis")
def test_a_fault_that_needs_a_shape_and_small_values_is_caught():
    def flushes_subnormals(x):
        codes, scales = mx_cast(x)
        flushed = torch.where(codes & 0x78 == 0, codes & 0x80, codes)
        return flushed if x.shape == (16, 256) else codes, scales

    assert not cf.check_mx_cast(flushes_subnormals, raises=False)


@pytest.mark.slow
def test_ragged_mx_blocks():
    def drops_the_tail(x):
        codes, scales = mx_cast(x)
        codes[:, x.shape[1] // 32 * 32 :] = 0
        return codes, scales

    assert cf.check_mx_cast(mx_cast) and cf.check_mx_cast(drops_the_tail, ragged=False)
    assert not cf.check_mx_cast(drops_the_tail, raises=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "kernel", "shapes", "options"),
    [
        (cf.check_cast, cast, [(4, 512), (2, 3, 64)], {}),
        (cf.check_mx_cast, mx_cast, [(None, 256)], {}),
        (cf.check_addmm, in_float32, [(1, 2048, 1024), (None, 96, 40)], {}),
        (cf.check_scaled_mm, block_gemm, [(7, 576, 1088)], {"scaling": "128x128", "ragged": True}),
    ],
)
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.usefixtures("no_diagnosis")
def test_only_the_given_shapes_run(check, kernel, shapes, options, faulty):
    seen = set()

    def recording(*args, **keywords):
        matrices = args[1:3] if check is cf.check_addmm else args[:2]
        seen.add(tuple(args[0].shape) if len(args) == 1 else (len(matrices[0]), *matrices[1].shape[::-1]))
        return kernel(*(x.float().neg().to(x.dtype) if faulty and x is matrices[0] else x for x in args), **keywords)

    def fits(shape, given):
        return len(shape) == len(given) and all(size in (found, None) for found, size in zip(shape, given, strict=True))

    assert check(recording, shapes=shapes, raises=False, **options).passed != faulty
    assert all(any(fits(shape, given) for given in shapes) for shape in seen)
    assert faulty or all(any(fits(shape, given) for shape in seen) for given in shapes)


def test_given_shapes_still_get_every_hard_value():
    def wrong_on_one_tie(x):
        return cast(torch.where(x == 0.0166015625, 1, x))

    assert not cf.check_cast(wrong_on_one_tie, shapes=[(2, 128)], raises=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": (4, 4, 4)}, "shapes"),
        ({"shapes": []}, "list of tuples"),
        ({"shapes": [(4, 4)]}, "3 sizes"),
        ({"shapes": [(4, 20, 32)], "ragged": False}, "ragged"),
        ({"time_limit": "1m"}, "time_limit"),
    ],
)
def test_bad_keywords_name_the_cause(options, message):
    with pytest.raises(cf.InputError, match=message):
        cf.check_scaled_mm(block_gemm, **options)


def test_a_slow_kernel_shows_progress_and_stops_at_the_time_limit(monkeypatch, capsys):
    clock = iter(range(10**6))
    for module in (stages, call):
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with pytest.warns(cf.ConformanceWarning, match="time limit of 30 s"):
        verdict = cf.check_cast(cast, time_limit=30)
    assert "left out the fixed inputs after the first 9; the random inputs; the sweep of shapes" in verdict.coverage
    assert "still to run: the fixed inputs after the first 3" in capsys.readouterr().err


def test_every_two_classes_meet_unless_that_is_too_dear():
    shapes = covering(gemm_sweep.QUICK, 2, (1, 1, 1))
    for first, second in combinations(range(3), 2):
        met = {(shape[first], shape[second]) for shape in shapes}
        for ours in gemm_sweep.AXES[first].members():
            for theirs in gemm_sweep.AXES[second].members():
                assert max(ours) * max(theirs) > 1 << 21 or any((x, y) in met for x in ours for y in theirs)


def test_the_suites_sweep_in_full_on_a_gpu_and_briefly_on_a_cpu():
    on_a_gpu = faked("hopper").model_copy(update={"device": "cuda:0"})
    for case, environment, extent in (
        ("addmm/bfloat16/blas/full", None, "brief"),
        ("addmm/bfloat16/blas/full", on_a_gpu, "full"),
        ("scaled-mm/row/e4m3fn-e4m3fn/float32/slow", on_a_gpu, "quick"),
        ("user/test_mine", None, "full"),
    ):
        with running(case, environment=environment) as now:
            assert now.sweep_depth("full") == extent


def test_the_first_call_is_judged():
    calls = []

    def wrong_at_first(x):
        calls.append(x)
        return cast(x * (x.abs() >= 448) if len(calls) == 1 else x)

    assert not cf.check_cast(wrong_at_first, raises=False)


def test_a_fault_at_the_largest_input_does_not_decide_the_policy():
    def kernel(x):
        return cast(torch.where(x.abs() == torch.finfo(x.dtype).max, torch.nan, x))

    verdict = cf.check_cast(kernel, finite_only=True, raises=False)
    assert not verdict and verdict.policies["overflow"] == "saturate" and "3.40282e+38" in verdict.diagnosis


@pytest.mark.parametrize("name", ["alpha", "beta"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("no_diagnosis")
def test_a_scalar_in_16_bits_is_caught_even_with_reduced_reduction(name, dtype):
    def kernel(c, a, b, **scalars):
        narrow = float(torch.tensor(scalars[name], dtype=dtype)) if abs(scalars[name]) > 1e-4 else scalars[name]
        return in_float32(c, a, b, **scalars | {name: narrow})

    assert not cf.check_addmm(kernel, dtype=dtype, sku="h100", raises=False, reduced_reduction=True)


@pytest.mark.slow
def test_lossy_policies_fail_unless_they_are_named():
    """https://github.com/NVIDIA/TransformerEngine/pull/3070, and issue 3550 there."""

    def stale_padding(x):
        codes, scales = mx_cast(x)
        is_scale = torch.from_numpy(cf.reference.swizzle_scales(torch.ones_like(scales, dtype=torch.bool).numpy()))
        return codes, torch.where(is_scale, torch.from_numpy(cf.reference.swizzle_scales(scales.numpy())), 255)

    def skips_both(x):
        codes, scales = mx_cast(torch.where(x.isfinite(), x, 0))
        return torch.where(x.isfinite(), codes, 0x7F), scales

    assert 'pass padding="any"' in cf.check_mx_cast(stale_padding, scale_layout="swizzled", raises=False).diagnosis
    assert cf.check_mx_cast(stale_padding, scale_layout="swizzled", padding="any")
    # It loses nothing, since each such element is NaN.
    assert cf.check_mx_cast(skips_both).policies["nonfinite"] == "skip"
    assert not cf.check_mx_cast(skips_both, nonfinite="nan", raises=False)
