"""`assert_matches`, and `assert_quantized` with a reference function."""

import re

import pytest
import torch
import torch.nn.functional as F

import conformance as cf
from conformance import emulate
from tests.helpers import faked, overlay, running
from tests.kernels import any_kernel as kernels
from tests.kernels.any_kernel import E4M3, KINDS, PROBLEMS, drawn

# Smaller blocks are at least as accurate as the codes that a right kernel may change.
MISSED = {("int8 linear", "blocks of 64"), ("int8 MLP", "blocks of 64")}


def inputs_of(name, kind="normal", dtype=torch.bfloat16):
    return PROBLEMS[name].inputs(drawn(kind, 7), dtype)


def verdict_on(name, kernel, inputs):
    problem = PROBLEMS[name]
    return cf.assert_matches(kernel(*inputs), problem.reference, *inputs, raises=False, **problem.options)


@pytest.mark.integration
@pytest.mark.xfail(strict=True, raises=AssertionError, reason="a known limit: docs/any-kernel.md")
@pytest.mark.parametrize(("name", "fault"), sorted(MISSED))
def test_a_fault_that_is_as_accurate_as_a_right_kernel(name, fault, no_diagnosis):
    assert not verdict_on(name, PROBLEMS[name].faults[fault], inputs_of(name))


@pytest.mark.integration
@pytest.mark.parametrize("name", PROBLEMS)
def test_right_kernels_pass_and_faults_fail(name, no_diagnosis):
    dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.bfloat16, torch.float16)
    for kind, dtype in zip(KINDS, dtypes, strict=True):
        for kernel in PROBLEMS[name].right.values():
            assert (verdict := verdict_on(name, kernel, inputs_of(name, kind, dtype))), verdict.diagnosis
    for fault, kernel in PROBLEMS[name].faults.items():
        assert (name, fault) in MISSED or not verdict_on(name, kernel, inputs_of(name)), fault


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("causal attention", "64 lost keys", r"in positions from 64 on of axis 2\. .* [\d.]+% of the right values"),
        ("causal attention", "P in fp8", r'pass matmul_operands="float8_e4m3fn"\.$'),
        ("causal attention", "a gain of 1%", r"throughout.* (0\.9\d*|1\.0\d*|1)% too large on average\.$"),
        ("RMSNorm", "one output off", r"in row 32, and column 5\."),
        ("convolution", "the wrong padding", "in columns 0, 1, 2"),
    ],
)
def test_a_failure_says_where_and_how_much(name, fault, words):
    assert re.search(words, verdict_on(name, PROBLEMS[name].faults[fault], inputs_of(name)).diagnosis)


X = drawn("normal", 0)(12, 64).bfloat16()
W = (drawn("normal", 1)(64, 64) / 8).bfloat16()
MULTI_HEAD = torch.nn.MultiheadAttention(64, 4).bfloat16()
INDEX = torch.tensor([3, 1, 1, 0])


def updates_in_place(x):
    y = x.clone()
    y[:, ::2] *= 3
    y[INDEX[:2]] += x[:2]
    y.unsqueeze_(0).transpose_(1, 2)
    torch.add(y, 1, out=y)
    return F.silu(y, inplace=True)


@torch.inference_mode()
def in_inference_mode(x):
    return F.linear(x, W).view(-1).softmax(0).mul_(2)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x.float() @ W.float().T


STYLES = {
    "in place": updates_in_place,
    "inference mode": in_inference_mode,
    "autocast": under_autocast,
    "a tuple": lambda x: (x @ W, x.float().logsumexp(-1), None, x.argmax(-1), x > 0),
    "a scalar": lambda x: F.cross_entropy(x[:4].float(), INDEX),
    "float64": lambda x: (x.double().cumsum(-1) / x.double().std(-1, keepdim=True)).type_as(x),
    "Python numbers": lambda x: x * x.abs().max().item() + torch.tensor(x[0, :1].tolist()).to(x),
    "integers": lambda x: (
        F.embedding(INDEX, x) * (INDEX[:, None] / 3).to(x.dtype) + (INDEX.float() / 2).floor()[:, None]
    ),
    "int8 codes": lambda x: (x.float() / x.float().abs().amax() * 127).round().clamp(-127, 127).to(torch.int8),
    "fp8 bits": lambda x: x.to(E4M3).float().sum(-1) + W.view(torch.int16)[:12, 0].view(torch.bfloat16),
    "an fp8 result": lambda x: (x.float() * 300).clamp(-448, 448).to(E4M3),
    "masks": lambda x: torch.where(x > -1, x, -torch.inf).log_softmax(-1),
    "modules": torch.nn.Sequential(
        torch.nn.Linear(64, 32),
        torch.nn.GELU("tanh"),
        torch.nn.GroupNorm(4, 32),
        torch.nn.BatchNorm1d(32),
        torch.nn.Dropout(),
    )
    .bfloat16()
    .eval(),
    "grouped heads": lambda x: F.scaled_dot_product_attention(
        x.view(1, 4, 12, 16), *W.view(2, 1, 2, 64, 16), enable_gqa=True
    ),
    "complex numbers": lambda x: torch.view_as_real(
        torch.view_as_complex(x.float().view(12, 32, 2)) * torch.polar(torch.ones(32), torch.arange(32.0) * 99).conj()
    ),
    "a complex result": lambda x: torch.complex(x.float(), W[:12].float()).square(),
    "a dict": lambda x: {"mean": x.float().mean(-1), "rest": [x.exp()]},
    "a histogram": lambda x: x * torch.histc(x.topk(2).indices.float(), 64, 0, 63).to(x.dtype),
    "groups": lambda x: F.grouped_mm(x, W.view(2, 64, 32), offs=torch.tensor([4, 12], dtype=torch.int32)),
    "scaled_mm": lambda x: F.scaled_mm(
        x.to(E4M3), W.to(E4M3).T, x[:, :1].float(), F.ScalingType.RowWise, W[:1].float(), F.ScalingType.RowWise
    ),
    "foreach": lambda x: torch._foreach_addcdiv(
        [x.float(), x[0].float()], [W[:12].float(), W[0].float()], [x.float(), x[1].float()], 0.3
    ),
    "pools": lambda x: (F.avg_pool3d(x.float().view(1, 12, 8, 8), 2), F.max_pool3d(x.view(1, 12, 8, 8), 2)),
    "a scatter": lambda x: x.new_zeros(4, 64).index_put_((INDEX.repeat(3),), x, accumulate=True),
    "a scale's bits": lambda x: (
        ((x.float().amax(-1) / 448).view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32) * x[:, 0]
    ),
    "fp8 in bytes": lambda x: torch.zeros(14, 64, dtype=torch.uint8).index_copy_(
        0, torch.arange(12), (x.float() / 0.3).to(E4M3).view(torch.uint8)
    ),
    "multi-head attention": lambda x: MULTI_HEAD(x, x, x, need_weights=False)[0],
    "sorting": lambda x: (x @ W).sort(-1).values + F.normalize(x) + x.var(0) + x.norm(dim=1, keepdim=True),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_reference_is_used_as_people_write_it(style):
    if style in ("groups", "scaled_mm") and not hasattr(F, "scaled_mm"):
        pytest.skip("this torch lacks the function")
    reference, before = STYLES[style], (X.clone(), W.clone(), torch.get_rng_state())
    actual = reference(X)
    assert cf.assert_matches(actual, reference, X)
    assert not cf.assert_matches(reference(X.flip(0) * 1.5), reference, X, raises=False)
    assert all(map(torch.equal, before, (X, W, torch.get_rng_state())))


def test_inputs_that_the_reference_updates_stay_as_they_are_and_the_verdict_repeats():
    cache, count = torch.zeros(12, 64), torch.tensor([2])

    def reference(x, count):
        count += 1
        cache.add_(x.mul_(count))
        return cache.tanh()

    x = X.float()
    first, second = (cf.assert_matches((x * 3).tanh(), reference, x, count) for _ in range(2))
    assert (
        first.tolerance_used == second.tolerance_used and count == 2 and not cache.any() and torch.equal(x, X.float())
    )


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: torch.linalg.qr(x.float())[1].bfloat16(), "aten.linalg_qr"),
        (lambda x: F.dropout(x, 0.5), "is random"),
        (lambda x: x + torch.randn(64), "is random"),
        (lambda x: torch.from_numpy(x.float().numpy()).bfloat16(), "numpy"),
        (lambda x: x.to_sparse().to_dense(), "sparse"),
        (lambda x: x.nextafter(x * 2), "aten.nextafter"),
        (lambda x: x + x.data_ptr(), "custom kernel"),
        (lambda x: {"logits": x, "cache": object()}, "object at 'cache'"),
        (lambda x: (x, x), "gave 1 tensors, but the reference returns 2"),
        (lambda x: x.T, "shapes"),
        (lambda x: 1.0, "must be a tensor"),
        (lambda: X, "raised TypeError"),
        (X, "the function, not its result"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(reference, words):
    state = torch.get_rng_state()
    with pytest.raises(cf.InputError, match=words):
        cf.assert_matches(X.clone(), reference, X)
    assert torch.equal(state, torch.get_rng_state())


def test_inf_and_nan_must_match():
    x = torch.tensor([[-1, 0, 1e-3, 2] * 8]).half()

    def reference(x):
        return x.log() * 10_000

    actual = reference(x)
    assert actual[0, 2].isinf() and cf.assert_matches(actual, reference, x)
    for column, value in ((0, 0), (1, -65504), (1, torch.inf), (2, -65504), (3, torch.nan), (3, torch.inf)):
        wrong = actual.index_fill(1, torch.tensor([column]), value)
        assert not cf.assert_matches(wrong, reference, x, raises=False)


def test_a_tolerance_that_would_pass_zeros_is_a_failure():
    def reference(x):
        return (x + 1000) - 1000

    verdict = cf.assert_matches(reference(X / 99), reference, X / 99, raises=False)
    assert "cannot be told from zeros" in verdict.diagnosis
    assert cf.assert_matches(reference(X / 99), reference, X / 99, allow_zeros=True)


def test_either_choice_passes_at_a_tie_and_only_there():
    logits = torch.tensor([[3.0, 2, 2, 0]] * 20 + [[3, 2, 1.9, 0]]).bfloat16()

    def reference(logits, second=None):
        weights, chosen = logits.float().softmax(-1).topk(2)
        if second is not None:
            chosen[:, 1] = second
            weights = logits.float().softmax(-1).gather(1, chosen)
        return chosen, (weights[..., None] * W[chosen]).sum(1).bfloat16()

    second = torch.tensor([1, 2] * 10 + [1])
    assert cf.assert_matches(reference(logits, second), reference, logits)
    second[-1] = 2
    assert "row 20" in cf.assert_matches(reference(logits, second), reference, logits, raises=False).diagnosis


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["normal", "offset"])
def test_an_fp8_matmul_gets_the_error_of_the_sku_s_adder(kind):
    a, b, scale = drawn(kind, 0)(32, 4096).to(E4M3), drawn(kind, 1)(48, 4096).to(E4M3).T, torch.tensor(0.37)

    def dequantised(a, b):
        return (a.float() * scale) @ (b.float() * scale)

    def fused(a, b):
        return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float32, use_fast_accum=True)

    on = {
        sku: emulate.scaled_mm(a, b, scale, scale, out_dtype="float32", use_fast_accum=True, sku=sku)
        for sku in ("h100", "b200")
    }
    for reference in (dequantised, fused):
        assert all(cf.assert_matches(on[sku], reference, a, b, sku=sku, fast_accum=True) for sku in on)
        assert not cf.assert_matches(on["h100"], reference, a, b, sku="b200", fast_accum=True, raises=False)
    assert "pass fast_accum=True" in cf.assert_matches(on["h100"], fused, a, b, sku="h100", raises=False).diagnosis
    promoted = emulate.scaled_mm(a, b, scale, scale, out_dtype="float32", sku="h100")
    assert cf.assert_matches(promoted, fused, a, b, sku="h100")
    # Truncation only shrinks a sum.
    assert not cf.assert_matches(on["b200"] * 1.03, fused, a, b, sku="h100", fast_accum=True, raises=False)
    assert not cf.assert_matches(on["b200"] * 0.85, fused, a, b, sku="h100", fast_accum=True, raises=False)


@pytest.mark.integration
def test_tf32_operands_have_to_be_named():
    a, b = drawn("normal", 0)(2, 64, 512)
    actual = emulate.addmm(a[:, :64], a, b.T, beta=0, sku="h100", tf32=True)

    def reference(a, b):
        return a @ b.T

    assert 'matmul_operands="tf32"' in cf.assert_matches(actual, reference, a, b, sku="h100", raises=False).diagnosis
    assert cf.assert_matches(actual, reference, a, b, sku="h100", matmul_operands="tf32")


@pytest.mark.integration
@pytest.mark.parametrize(("splits", "partials"), [(4, "output"), (16, "in-place")])
def test_16_bit_partial_sums_have_to_be_named(splits, partials):
    a, b, bias = (drawn("normal", 0)(*shape).bfloat16() for shape in ((16, 4096), (64, 4096), (64,)))
    actual = emulate.addmm(bias, a, b.T, sku="l4", splits=splits, partials=partials)
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    assert (
        "pass reduced_reduction=True"
        in cf.assert_matches(actual, F.linear, a, b, bias, sku="l4", raises=False).diagnosis
    )
    assert cf.assert_matches(actual, F.linear, a, b, bias, sku="l4", reduced_reduction=True)
    assert not cf.assert_matches(actual * 1.02, F.linear, a, b, bias, sku="l4", reduced_reduction=True, raises=False)


def test_it_is_recorded_and_the_registry_applies(tmp_path):
    wrong = kernels.silu_mul(X, X) * 1.02
    with running("user/it") as now:
        verdict = cf.assert_matches(wrong, kernels.silu_mul, X, X, raises=False)
    assert now.records[0].tolerance.used > 1 and now.records[0].tolerance.needed and now.records[0].failure.entry
    assert cf.replay(verdict.witness.path, raises=False).diagnosis == verdict.diagnosis
    for text, passes in (
        ("overrides: {o: {cases: user/it, factor: 20}}", True),
        ("overrides: {o: {cases: user/it, atol: 0, rtol: 0.03}}", True),
        ("overrides: {o: {cases: user/it, atol: 0, rtol: 0.01}}", False),
        ("overrides: {o: {cases: user/it, atol: 1000, rtol: 0}}", False),
        (now.records[0].failure.entry, True),
    ):
        with running("user/it", overlay(tmp_path, text), faked("cpu", torch=torch.__version__)):
            assert cf.assert_matches(wrong, kernels.silu_mul, X, X, raises=False).passed == passes, text


def quantised(x, block):
    blocks = x.float().view(1, 1, -1) if block is None else x.float().unflatten(-1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    return (blocks / scales).to(E4M3).view(x.shape), scales.squeeze(-1)


@pytest.mark.parametrize(
    ("rows", "block"), [(1, 128), (5, None), pytest.param(520, 128, marks=pytest.mark.integration)]
)
@pytest.mark.usefixtures("no_diagnosis")
def test_a_fused_quantiser_needs_no_slack(rows, block):
    inputs = kernels.norm_inputs(drawn("normal", 3), torch.bfloat16, rows)
    blocks = {"block": (1, block) if block else (None, None), "raises": False}
    for kernel in (kernels.staged_layer_norm, kernels.layer_norm):
        assert cf.assert_quantized(*quantised(kernel(*inputs), block), kernels.staged_layer_norm, *inputs, **blocks)
    without_a_bias, too_large = kernels.layer_norm(*inputs[:2], inputs[2] * 0), kernels.layer_norm(*inputs) * 1.06
    for wrong in (without_a_bias, too_large, kernels.staged_layer_norm(*inputs, eps=0.2)):
        assert not cf.assert_quantized(*quantised(wrong, block), kernels.layer_norm, *inputs, **blocks)
