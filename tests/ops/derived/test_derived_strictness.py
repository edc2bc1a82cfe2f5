"""What a pass from `assert_matches` rules out, and what a call leaves behind."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import conformance as cf
from conformance.core.formats import BF16, E4M3, E5M2, FP16
from conformance.engine.large_shapes import peak_bytes
from conformance.ops.derived.noise import rounding as noise
from conformance.ops.derived.tracing.wide import rounded_to
from conformance.reference.rounding import rounded
from tests.kernels import any_kernel as kernels
from tests.kernels.any_kernel import PROBLEMS, drawn

FP8 = torch.float8_e4m3fn
draw = drawn("normal", 5)
X, KEYS, CACHE = draw(16, 256).bfloat16(), draw(4, 256).bfloat16(), draw(2048, 256).bfloat16()
SLOTS = torch.tensor([7, 900, 3, 41])
verdict_on = partial(cf.assert_matches, raises=False)


@pytest.mark.parametrize("fmt", [BF16, FP16, E4M3, E5M2], ids=lambda fmt: fmt.name)
def test_the_replayed_cast_is_the_reference_s(fmt):
    values = torch.cat([draw(4096).double() * 2.0**power for power in range(-28, 20, 3)]).float().double()
    values = torch.cat([values, values.bfloat16().double()])
    right = rounded(values.numpy(), fmt, "saturate" if fmt is E4M3 else "nonfinite")
    assert rounded_to(values, fmt).tolist() == right.tolist()


@pytest.mark.parametrize("shifter", [0.0, 1.5 * 2.0**28])
def test_the_fast_rounding_is_its_plain_twin(shifter):
    values = torch.cat([draw(20_000).double() / 999, torch.tensor([0, torch.inf, torch.nan])])
    (factors, inverses), fast = noise._factors(1), torch.empty_like(values)
    noise._round_on_grid(values.numpy(), fast.numpy(), factors, inverses, 1 << 42, shifter)
    plain = noise.round_on_grid(values, torch.from_numpy(factors), 1 << 42, shifter)
    torch.testing.assert_close(fast, plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2, torch.int8])
def test_a_code_must_round_a_value_within_the_tolerance(dtype):
    def reference(x, reciprocal=False):
        scaled = x.float() * (1 / torch.tensor(0.03)) if reciprocal else x.float() / torch.tensor(0.03)
        return (scaled.round().clamp(-127, 127) if dtype == torch.int8 else scaled).to(dtype)

    assert cf.assert_matches(reference(X, reciprocal=True), reference, X)
    wrong = reference(X)
    wrong.view(torch.uint8)[3, 5] ^= 1
    assert "row 3, and column 5" in verdict_on(wrong, reference, X).diagnosis


@pytest.mark.parametrize("seed", [0, 3])
def test_a_dequantised_result_may_have_either_code_at_a_tie(seed, no_diagnosis):
    x = drawn("normal", seed)(512, 512)

    def reference(x):
        return kernels.quantised(x.sigmoid(), FP8)

    assert cf.assert_matches(kernels.quantised(1 / (1 + (-x).exp()), FP8, reciprocal=True), reference, x)
    assert not verdict_on(x.sigmoid(), reference, x)


def store(keys, cache, slots, step=torch.clone):
    cache[slots] = step(keys)
    return cache


def test_a_moved_value_is_exact_and_does_not_dilute_the_others():
    for step in (torch.clone, torch.tanh):
        reference, right = partial(store, step=step), store(KEYS, CACHE.clone(), SLOTS, step)
        assert cf.assert_matches(right, reference, KEYS, CACHE, SLOTS)
        right.view(torch.int16)[8, 0] ^= 1
        assert "only copies" in verdict_on(right, reference, KEYS, CACHE, SLOTS).diagnosis
    coarse = store(KEYS, CACHE.clone(), SLOTS, lambda keys: keys.tanh() * (1 + draw(4, 256) / 120).bfloat16())
    assert not verdict_on(coarse, reference, KEYS, CACHE, SLOTS)


def test_a_computed_value_that_happens_to_be_exact_may_still_be_rounded():
    def reference(scores, v):
        out = torch.zeros(2, 256)
        out[0] = scores.softmax(-1) @ v
        return out

    v = X[:1].float()
    assert cf.assert_matches(torch.cat([v.nextafter(v * 2), v * 0]), reference, torch.ones(1), v)


def test_fp8_codes_may_be_written_through_a_view_of_a_cache_of_bytes():
    def reference(keys, cache, slots, scale=0.3):
        cache.view(FP8)[slots] = (keys.float() / scale).to(FP8)
        return cache

    cache = torch.full((64, 256), 3, dtype=torch.uint8)
    assert cf.assert_matches(reference(KEYS, cache.clone(), SLOTS % 64), reference, KEYS, cache, SLOTS % 64)
    assert not verdict_on(reference(KEYS, cache.clone(), SLOTS % 64, 0.301), reference, KEYS, cache, SLOTS % 64)
    assert (cache == 3).all()


def test_the_result_does_not_choose_its_precision():
    x = X.float()
    assert "less precise than the reference's float32" in verdict_on(x.tanh().bfloat16(), torch.tanh, x).diagnosis
    assert cf.assert_matches(x.tanh().bfloat16(), lambda x: x.float().tanh(), X)
    assert not verdict_on(X.to(torch.float8_e5m2), lambda x: x.to(FP8), X)
    assert not verdict_on((SLOTS * 57).bfloat16(), lambda slots: slots * 57, SLOTS)


def test_each_result_has_its_own_type_and_each_matmul_its_own_operands():
    def reference(x, a, b):
        return x.tanh(), a.exp() + b, (a @ b.T + x[:, :16]).to(x.dtype)

    inputs = X, draw(16, 256), draw(16, 256)
    first, second, third = reference(*inputs)
    assert cf.assert_matches((first, second, third), reference, *inputs)
    assert "Result 1" in verdict_on((first, second.bfloat16().float(), third), reference, *inputs).diagnosis

    def wide(x, a, b):
        return a @ b.T + x[:, :16]

    narrow = wide(X, *(each.bfloat16().float() for each in inputs[1:]))
    assert 'pass matmul_operands="bfloat16"' in verdict_on(narrow, wide, *inputs).diagnosis


def test_results_in_a_dict_are_paired_by_key():
    def reference(x):
        return {"mean": x.mean(-1), "var": x.var(-1)}

    x = X.float()
    assert cf.assert_matches({"var": x.var(-1), "mean": x.mean(-1)}, reference, x)
    assert "Result 'mean'" in verdict_on({"var": x.mean(-1), "mean": x.var(-1)}, reference, x).diagnosis
    with pytest.raises(cf.InputError, match="'mean', 'std', but the reference's are 'mean', 'var'"):
        cf.assert_matches({"mean": x.mean(-1), "std": x.var(-1)}, reference, x)


def test_a_comparison_with_nothing_finite_is_no_pass():
    nan = torch.full((4, 8), torch.nan)
    assert "no expected value is finite" in verdict_on(nan.exp(), torch.exp, nan).diagnosis
    assert "no expected value is finite" in cf.assert_gemm_close(nan @ nan.T, nan, nan.T, raises=False).diagnosis
    with pytest.raises(AssertionError, match="no expected value is finite"):
        cf.assert_close(nan, nan, equal_nan=True)
    assert cf.assert_matches(nan.exp(), torch.exp, nan, allow_zeros=True)
    assert cf.assert_matches((X.tanh(), X[0] - torch.inf), lambda x: (x.tanh(), x[0] - torch.inf), X)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_outputs_that_the_reference_never_wrote_are_counted_and_not_judged(dtype):
    def reference(x):
        out = torch.empty(16, 256, dtype=dtype)
        out[:10] = x[:10] * 3
        return out

    result = reference(X)
    result[10:] = 7
    verdict = cf.assert_matches(result, reference, X)
    assert verdict.checked == 2560 and "never wrote them: 1,536 outputs" in verdict.coverage
    result[9] = 7
    assert not verdict_on(result, reference, X)
    assert not verdict_on(result, lambda x: torch.empty(16, 256, dtype=dtype), X)


def test_a_result_that_underflows_may_be_zero():
    x = torch.full((64,), -120.0).bfloat16()
    assert cf.assert_matches(x.exp(), torch.exp, x)


def test_an_input_that_the_kernel_overwrote_is_refused():
    x, out = X.clone(), torch.empty_like(X)
    with pytest.raises(cf.InputError, match="has overwritten that input"):
        cf.assert_matches(x.abs_(), torch.relu, x)
    with pytest.raises(cf.InputError, match="has overwritten that input"):
        cf.assert_matches(store(KEYS, x, SLOTS % 16), store, KEYS, x, SLOTS % 16)
    assert cf.assert_matches(out.copy_(X.tanh()), lambda x, out: torch.tanh(x, out=out), X, out)


def test_a_reference_with_state_is_refused_unless_the_state_is_an_argument():
    class Cache:
        keys = KEYS

    def decode(x, cache):
        cache.keys = torch.cat([cache.keys, x[:1]])
        return cache.keys.float().mean(0)

    cache, calls = Cache(), []
    assert cf.assert_matches(decode(X, Cache()), decode, X, cache) and cache.keys is KEYS
    for reference in (partial(decode, cache=Cache()), lambda x: x[0].float() * (calls.append(1) or len(calls))):
        with pytest.raises(cf.InputError, match="keeps state between calls"):
            cf.assert_matches(X[0].float(), reference, X)


def test_a_reference_s_caches_hold_plain_tensors_afterwards():
    kept = {}

    def reference(x):
        if "table" not in kept:
            kept["table"] = (torch.arange(256.0) * 37.123).cos()
        kept["last"] = x.float() * kept["table"]
        return kept["last"]

    assert cf.assert_matches(X * (torch.arange(256.0) * 37.123).cos(), reference, X)
    assert [type(tensor) for tensor in kept.values()] == [torch.Tensor] * 2 and kept["last"].dtype == torch.float32


def test_integer_inputs_are_left_as_they_were():
    def reference(x, slots, counts):
        torch.add(slots, 1, out=slots)
        torch._foreach_add_([counts], 2)
        return x[slots.unsqueeze_(0) % 16] * counts

    slots, counts = SLOTS.clone(), torch.tensor([1])
    assert cf.assert_matches(reference(X, slots.clone(), counts.clone()), reference, X, slots, counts)
    assert torch.equal(slots, SLOTS) and counts == 1


@pytest.mark.integration
def test_torch_s_settings_are_never_changed():
    def flags():
        return torch.backends.cuda.flash_sdp_enabled(), torch.backends.mha.get_fastpath_enabled()

    seen, runs, q = set(), [], X.view(1, 4, 16, 64)

    @torch.compile(backend=lambda graph, _: lambda *args: (runs.append(1), graph(*args))[1])
    def doubled(x):
        return x * 2

    def reference(q):
        seen.add(flags())
        return F.scaled_dot_product_attention(doubled(q), q, q)

    actual = reference(q)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: cf.assert_matches(actual, reference, q), range(6)))
    assert seen == {flags()} == {(True, True)} and reference(q) is not None and len(runs) == 2
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert cf.assert_matches(actual, reference, q)


@pytest.mark.integration
def test_memory_follows_what_the_reference_reads():
    cache = CACHE.repeat(256, 1)

    def decode(x, cache, slots):
        return (x @ cache[slots].T).softmax(-1) @ cache[:4]

    check = partial(cf.assert_matches, decode(X, cache, SLOTS), decode, X, cache, SLOTS)
    assert check() and peak_bytes("cpu", check) < cache.nbytes / 4


@pytest.mark.parametrize(
    ("dtype", "words"), [(torch.float16, "fp16_accumulation=True"), (torch.bfloat16, "accumulates in bf16.$")]
)
def test_a_16_bit_accumulator_is_named(dtype, words):
    a, b, total = draw(8, 4096).to(dtype), (draw(4096, 32) / 10).to(dtype), torch.zeros(8, 32, dtype=dtype)
    for k in range(0, 4096, 32):
        total += (a[:, k : k + 32].float() @ b[k : k + 32].float()).to(dtype)
    assert re.search(words, verdict_on(total, torch.matmul, a, b).diagnosis)
    assert verdict_on(total, torch.matmul, a, b, fp16_accumulation=True).passed == (dtype == torch.float16)


@pytest.mark.integration
@pytest.mark.parametrize("size", [0.005, 0.01, 0.03, 0.1])
def test_no_keyword_is_offered_for_an_error_that_only_has_the_right_size(size):
    q, k, v = PROBLEMS["causal attention"].inputs(draw, torch.bfloat16)
    verdict = verdict_on(kernels.flash(q, k, v, scale=1 + 2 * size), kernels.attention, q, k, v)
    assert not verdict and "pass " not in verdict.diagnosis


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (F.leaky_relu(X.tanh()), r"up to 0\.00?\d+, where the right values are 0\.$"),
        (X.flip(0).tanh().relu(), r"\d+% of the right values' size, and the largest is [\d.]+\.$"),
        (X * 0, "Those outputs are all 0"),
        (-X.tanh().relu(), "wrong sign"),
    ],
)
def test_a_gross_error_is_given_in_real_units(wrong, words):
    assert re.search(words, verdict_on(wrong, lambda x: x.tanh().relu(), X).diagnosis)


def test_a_pass_says_how_small_an_error_it_would_show():
    inputs = kernels.norm_inputs(draw, torch.bfloat16, rows=1)
    right = kernels.rms_norm(*(each.double() for each in inputs))
    diagnosis = cf.assert_matches(right.bfloat16(), kernels.rms_norm, *inputs).diagnosis
    across, single = map(
        float, re.search(r"about ([\d.]+)% across a result, and one of ([\d.]+) in", diagnosis).groups()
    )
    for times, passes in ((0.4, True), (1.5, False)):
        noisy = right * (1 + times * across / 100 * draw(1, 4096).sign())
        assert verdict_on(noisy.bfloat16(), kernels.rms_norm, *inputs).passed == passes
    right[0, right.abs().argmax()] += 1.5 * single
    assert not verdict_on(right.bfloat16(), kernels.rms_norm, *inputs)


def test_a_fused_quantiser_s_reference_may_return_a_residual_too():
    def reference(x, residual):
        return (x + residual).tanh(), x + residual

    value = reference(X, X)[0].float().unflatten(-1, (-1, 128))
    scales = value.abs().amax(-1, keepdim=True) / 448
    assert cf.assert_quantized((value / scales).to(FP8).flatten(-2), scales[..., 0], reference, X, X)


@pytest.mark.integration
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_slice_of_torch_s_operations_passes_against_itself(dtype):
    from tests.kernels.opinfo import OPERATIONS, outcomes

    found = [(op.name, outcome) for op in OPERATIONS[dtype.itemsize :: 5] for outcome in outcomes(op, dtype, 1)]
    assert [pair for pair in found if pair[1].kind in ("false alarm", "unclear")] == []
    assert sum(outcome.kind == "pass" for _, outcome in found) > 0.75 * len(found) > 50


def test_the_largest_int8_code_does_not_widen_the_tolerance():
    """A row's maximum is the code 127. If an added error wrapped it around to -128, an error of 14% would pass."""
    problem = PROBLEMS["int8 MLP"]
    inputs = problem.inputs(drawn("normal", 1001), torch.bfloat16)
    assert not cf.assert_matches(problem.faults["a stuck scale"](*inputs), problem.reference, *inputs, raises=False)


@pytest.mark.parametrize("limit", [1.0004, 4.0019, 2.5009])
def test_a_result_that_is_one_rounded_constant_passes(limit):
    def reference(x):
        return torch._foreach_clamp_min([x], limit)

    x = torch.zeros(20, 20, dtype=torch.float16)
    assert cf.assert_matches(reference(x), reference, x)


def test_float32_attention_on_keys_with_an_offset_passes():
    q, k, v = torch.randn(3, 1, 2, 160, 64, generator=torch.Generator().manual_seed(0))
    out = F.scaled_dot_product_attention(q, k - 128, v, is_causal=True)
    assert cf.assert_matches(out, kernels.attention, q, k - 128, v)
    assert not cf.assert_matches(out * 1.001, kernels.attention, q, k - 128, v, raises=False)


def summed(x):
    return x @ torch.ones(x.shape[-1], 16, dtype=x.dtype)


WITH_A_CONSTANT = {
    "a product with a mask": lambda x, c: x * (x > c),
    "a choice": lambda x, c: torch.where(x >= c, x, -x),
    "hardshrink": F.hardshrink,
    "a clamp before a difference": lambda x, c: (x * 512).clamp(min=-c, max=c) - 0.29,
    "a fill before a matmul": lambda x, c: summed(x.masked_fill(x < 2, c)),
    "padding before a matmul": lambda x, c: summed(F.pad(x[:, :8], (0, 4088), value=c)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", WITH_A_CONSTANT)
def test_a_constant_may_be_rounded_to_its_tensor_s_type_and_no_further(name, dtype):
    function, x = WITH_A_CONSTANT[name], drawn("normal", 0)(1, 4096).to(dtype)
    x[0, :40], x[0, 40:80] = 0.3, 0.305

    def passes(result):
        return bool(cf.assert_matches(result, function, x, 0.3, raises=False))

    own = function(x, 0.3)
    assert passes(own) and passes(function(x.float(), 0.3).to(own.dtype))
    assert not passes(function(x, 0.32))


def test_small_complex_tensors_get_their_noise():
    """torch needs complex numbers aligned to 16 bytes, which a stretch of the table of normal draws need not be."""
    for seed in range(16):
        values = noise.Noise(BF16, seed).round_(torch.ones(1, dtype=torch.complex128), BF16)
        assert 0 < abs(values - 1) < 0.02


def test_a_scale_factor_is_no_such_constant():
    def reference(x):
        return F.interpolate(x, scale_factor=1.7)

    x = drawn("normal", 0)(1, 1, 4096).bfloat16()
    assert cf.assert_matches(reference(x), reference, x)
