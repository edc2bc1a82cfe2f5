"""What the five principles of the derived tolerance promise, on random programs and on cases from real kernels."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

import conformance as cf
from conformance.ops.derived.inputs.draws import drawing
from conformance.ops.derived.inputs.values import KINDS
from tests.kernels import any_kernel, gradients
from tests.kernels.any_kernel import E4M3, PROBLEMS, drawn
from tests.kernels.program_trial import tried
from tests.kernels.random_programs import Program

verdict_on = partial(cf.assert_matches, raises=False)
gradients_verdict = partial(cf.assert_gradients_match, raises=False)


@pytest.fixture
def draw():
    return drawn("normal", 0)


@pytest.mark.parametrize(
    "seed",
    [
        *range(4),
        *(
            pytest.param(seed, marks=pytest.mark.integration)
            for seed in (*range(4, 30), 41, 80, 409, 100_772, 101_024, 101_088, 101_247, 101_297)
        ),
    ],
)
def test_a_random_program_has_no_false_alarm_no_loophole_and_one_tolerance(seed):
    trial = tried(Program.of(seed))
    assert (trial.flagged, trial.missed, trial.disagreements) == ([], [], [])
    assert max(trial.ratios, default=1) < 3


def test_the_reference_passes_where_a_step_leaves_the_range_of_its_type(draw):
    def reference(x):
        return x * 1000 / 1000

    x = (draw(4, 64) * 60).half()
    assert "the reference overflows" in cf.assert_matches(reference(x), reference, x).coverage
    assert cf.assert_matches(x.clone(), reference, x)
    assert not verdict_on(reference(x).nan_to_num(5, 5, 5), reference, x)


@pytest.mark.parametrize("junk", [-2, -0.05, 0.35, torch.nan])
def test_nothing_beyond_the_two_outcomes_of_a_threshold_passes(junk, draw):
    def reference(x):
        return torch.where(x > 0.3, x, 0)

    x = draw(16, 64).bfloat16().index_fill(1, torch.tensor(5), 0.3)
    assert cf.assert_matches(torch.where(x.float() > 0.3, x, 0), reference, x)
    assert not verdict_on(torch.where(x == 0.3, junk, reference(x)), reference, x)


def test_a_count_of_comparisons_may_be_off_only_by_those_that_are_near(draw):
    def count(x, limit=0.3):
        return (x > limit).sum(-1)

    x = draw(4, 4096).bfloat16()
    assert not torch.equal(count(x), count(x.float())) and cf.assert_matches(count(x.float()), count, x)
    assert not verdict_on(count(x, 0.32), count, x)


def test_a_logarithm_may_be_nan_where_its_argument_is_within_rounding_of_zero(draw):
    def reference(a, b, c):
        return (a * b - c).log()

    a, b = draw(2, 8, 64).abs().bfloat16() + 1
    c = a * b
    c[:, 1:] /= 2
    assert cf.assert_matches(reference(a.float(), b.float(), c.float()).bfloat16(), reference, a, b, c)
    assert cf.assert_matches(reference(a, b, c), reference, a, b, c)
    assert not verdict_on(reference(a, b, c).index_fill(1, torch.tensor(1), torch.nan), reference, a, b, c)


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (torch.relu, lambda x: x.clamp(min=0)),
        (torch.abs, lambda x: torch.where(x >= 0, x, -x)),
        (lambda x: x.amax(-1), lambda x: x.max(-1).values),
        (lambda x: x.max(-1).values, lambda x: x.flip(-1).max(-1).values),
    ],
)
def test_a_gradient_at_an_exact_kink_or_tie_may_take_either_side(reference, kernel, draw):
    x = draw(8, 64).bfloat16()
    x[0], x[1, :3] = 0, 5
    assert gradients_verdict(kernel, reference, x.requires_grad_())


def test_a_relu_may_not_pass_a_gradient_below_its_kink(draw):
    x = draw(8, 64).bfloat16().requires_grad_()
    assert not gradients_verdict(lambda x: x + (x.relu() - x).detach(), torch.relu, x)


def last_of_equals_first(scores):
    values, places = scores.flip(-1).sort(dim=-1, descending=True, stable=True)
    return values, scores.shape[-1] - 1 - places


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_top_k_is_verified_against_the_scores(is_sorted, draw):
    def reference(logits):
        return tuple(logits.sigmoid().topk(8, sorted=is_sorted))

    logits = (draw(16, 256) * 32).bfloat16()
    values, places = (each[:, :8] for each in last_of_equals_first(logits.sigmoid()))
    assert cf.assert_matches((values, places), reference, logits)
    for wrong in (int(logits[3].argmin()), int(places[3, 0]), 256, -1):
        other = places.clone()
        other[3, 7] = wrong
        assert "row 3" in verdict_on((values, other), reference, logits).diagnosis


def test_only_an_unsorted_top_k_may_have_any_order(draw):
    scores = draw(4, 64)
    values, places = (each.flip(-1) for each in scores.topk(8))
    assert cf.assert_matches((values, places), lambda x: tuple(x.topk(8, sorted=False)), scores)
    assert cf.assert_matches(values, lambda x: x.topk(8, sorted=False).values, scores)
    assert not verdict_on((values, places), lambda x: tuple(x.topk(8)), scores)


@pytest.mark.parametrize("fill", [-torch.inf, 0, -1e9])
def test_a_top_p_filter_may_keep_any_of_many_equal_scores(fill, draw):
    def top_p(logits, sort=None, p=0.3):
        values, places = sort(logits) if sort else logits.sort(descending=True)
        weights = values.float().softmax(-1)
        is_dropped = weights.cumsum(-1) - weights > p
        return logits.masked_fill(is_dropped.scatter(-1, places, is_dropped), fill)

    def in_any_order(logits):
        order = draw(logits.shape[-1]).argsort()
        values, places = logits[:, order].sort(dim=-1, descending=True, stable=True)
        return values, order[places]

    logits = draw(4, 1024).clamp(max=1).round().bfloat16() + 4
    assert cf.assert_matches(top_p(logits, in_any_order), top_p, logits)
    assert not verdict_on(top_p(logits, in_any_order, p=0.9), top_p, logits)
    assert not verdict_on(top_p(logits, p=0.29), top_p, logits)


def test_a_choice_of_experts_may_follow_a_near_tie_between_their_groups(draw):
    def routed(logits, dtype=torch.bfloat16):
        scores = logits.to(dtype).sigmoid()
        groups = scores.view(-1, 8, 8).topk(2).values.sum(-1).topk(3).indices
        is_open = torch.zeros(len(scores), 8, dtype=torch.bool).scatter(1, groups, True).repeat_interleave(8, 1)
        return scores.masked_fill(~is_open, 0).topk(4).indices

    logits = draw(256, 64).bfloat16()
    assert cf.assert_matches(routed(logits), routed, logits)
    assert cf.assert_matches(routed(logits, torch.float32), routed, logits)
    assert not verdict_on(logits.topk(4).indices, routed, logits)


@pytest.mark.integration
@pytest.mark.usefixtures("no_diagnosis")
@pytest.mark.parametrize(
    "second",
    [{"element": torch.float8_e5m2}, {"misread": lambda scales: scales.T.reshape(scales.shape)}],
    ids=["e5m2", "transposed scales"],
)
def test_a_fault_in_the_second_quantisation_fails(second, draw):
    def faulty(x, w1, scales1, w2, scales2):
        gate, up = any_kernel.w8a8_linear(x, w1, scales1).chunk(2, -1)
        return any_kernel.w8a8_linear(F.silu(gate) * up, w2, scales2, **second)

    inputs = PROBLEMS["W8A8 MLP"].inputs(draw, torch.bfloat16, width=256)
    inputs[4] = inputs[4].mean() * torch.tensor([[1, 1.1], [1, 1]])
    assert not verdict_on(faulty(*inputs), any_kernel.w8a8_mlp, *inputs)


def test_a_kernel_may_not_round_before_a_sum_that_follows_no_matmul(draw):
    inputs = any_kernel.norm_inputs(draw, torch.bfloat16, rows=4)
    assert not verdict_on(any_kernel.staged_layer_norm(*inputs), any_kernel.layer_norm, *inputs)


def test_a_kernel_may_normalise_the_residual_that_it_stored(draw):
    def add_and_norm(x, residual, weight, bias, stored=torch.float32):
        total = x.float() + residual.float()
        return any_kernel.layer_norm(total.to(stored), weight, bias).to(x.dtype), total.to(x.dtype)

    x, weight, bias = any_kernel.norm_inputs(draw, torch.bfloat16, rows=4)
    inputs = x, x.flip(-1), weight, bias
    assert cf.assert_matches(add_and_norm(*inputs, torch.bfloat16), add_and_norm, *inputs)


def test_the_scores_of_a_softmax_and_the_angles_of_a_rotation_stay_in_float32(draw):
    q, k, v = (draw(1, 1, 64, 64).bfloat16() * size for size in (8, 1, 1))
    by_hand = (q @ k.mT).float().div(8).masked_fill(torch.ones(64, 64).triu(1) > 0, -torch.inf).softmax(-1) @ v.float()
    assert not verdict_on(by_hand.bfloat16(), any_kernel.attention, q, k, v)

    def turned(x, positions, frequencies, dtype=torch.float32):
        return x * (positions @ frequencies).to(dtype).cos().to(x.dtype)

    inputs = v[0, 0], torch.arange(64.0)[:, None], draw(1, 64)
    assert not verdict_on(turned(*inputs, torch.bfloat16), turned, *inputs)


def test_a_norm_may_not_save_its_statistics_in_16_bits(draw):
    class Saving(gradients.Norm):
        @staticmethod
        def forward(context, *inputs):
            out = gradients.Norm.forward(context, *inputs)
            x, weight, mean, rstd = context.to_save
            context.save_for_backward(x, weight, mean.to(x.dtype).float(), rstd)
            return out

    x, weight = gradients.norm_inputs(draw, torch.bfloat16, 200, 64)
    inputs = (x + 30).requires_grad_(), weight.requires_grad_()
    assert not gradients_verdict(lambda *x: Saving.apply(*x, True, None), gradients.layer_norm, *inputs)


def test_a_probability_may_not_be_rounded_before_one_is_subtracted(draw):
    target = torch.arange(16)
    logits = (draw(16, 100) + 10 * F.one_hot(target, 100)).bfloat16().requires_grad_()
    p, hot, one = logits.detach().float().softmax(-1), F.one_hot(target, 100), torch.tensor(1.0)

    def verdict(p):
        found = ((p - hot) / 16).bfloat16()
        return gradients_verdict(found, lambda x: F.cross_entropy(x.float(), target), logits, grad_outputs=one)

    assert verdict(p) and not verdict(p.bfloat16().float())


def test_a_reference_may_return_float64(draw):
    inputs = [x.requires_grad_() for x in gradients.norm_inputs(draw, torch.bfloat16, 128, 256)]

    def reference(x, weight):
        return F.layer_norm(x.double(), weight.shape, weight.double())

    assert gradients_verdict(gradients.layer_norm, reference, *inputs)
    assert not gradients_verdict(lambda *x: gradients.Norm.apply(*x, True, "a gain of 2%"), reference, *inputs)


@pytest.mark.parametrize("way", [torch.floor, torch.ceil, torch.trunc])
def test_rounding_that_always_goes_one_way_fails(way, draw):
    x = draw(16, 256).bfloat16()
    fraction, exponent = torch.frexp(x.float() * 1.37)
    result = torch.ldexp(way(fraction * 256) / 256, exponent).bfloat16()
    assert re.search(
        "too small|too (low|high)", verdict_on(result, lambda x: (x.float() * 1.37).bfloat16(), x).diagnosis
    )


def test_an_fp8_input_allows_a_16_bit_result_but_no_fp8_one(draw):
    def reference(codes):
        return codes.float() * 1.1

    codes = draw(4, 64).to(torch.float8_e5m2)
    assert cf.assert_matches(reference(codes).bfloat16(), reference, codes)
    assert "less precise" in verdict_on(reference(codes).to(codes.dtype), reference, codes).diagnosis


def test_noise_in_the_other_outputs_never_helps_one(draw):
    x = draw(16, 256).bfloat16()
    exact = x.double().tanh()
    step = 2.0 ** (exact.abs().log2().floor() - 7)
    for others in (0, 0.55):
        result = exact + others * step * draw(16, 256)
        result[3, 5] = exact[3, 5] + 7 * step[3, 5]
        assert not verdict_on(result.bfloat16(), lambda x: x.float().tanh().bfloat16(), x)


def test_outputs_of_minus_infinity_have_no_part_in_the_figures(draw):
    def reference(x):
        return x.logsumexp(-1).index_fill(0, torch.tensor(0), -torch.inf)

    x = draw(4, 256)
    assert "e+" not in cf.assert_matches(reference(x), reference, x).diagnosis


def lower(x):
    return x.tril(-1) / 8 + torch.eye(len(x))


OPERATIONS = {
    "solve_triangular": lambda x: torch.linalg.solve_triangular(lower(x), x, upper=False),
    "inverse": lambda x: torch.inverse(lower(x)),
    "solve": lambda x: torch.linalg.solve(lower(x), x),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.fft(x.T)[:, :9]),
    "a complex matmul": lambda x: (torch.complex(x, x.T) @ torch.complex(x.T, x).conj()).abs(),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_reference_may_solve_and_transform(name, draw):
    if name == "fft" and torch.__version__ < "2.9":
        pytest.skip("torch's own irfft fails on the gradient of a sum")
    reference, x = OPERATIONS[name], draw(16, 16).requires_grad_()
    assert gradients_verdict(lambda x: reference(x.double()).float(), reference, x)
    assert not verdict_on(reference(x).detach() * 1.0001, reference, x)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_reference_may_call_flex_attention(draw):
    slopes, (q, k, v) = torch.tensor([0.1, 0.2]), draw(3, 1, 2, 24, 16).bfloat16()

    def reference(q, k, v):
        return flex_attention(q, k, v, score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i))

    bias = slopes[:, None, None] * (torch.arange(24) - torch.arange(24)[:, None])
    right = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), bias).bfloat16()
    assert cf.assert_matches(right, reference, q, k, v)
    assert not verdict_on(F.scaled_dot_product_attention(q, k, v), reference, q, k, v)


def tf32_matmul(a, b, sku):
    return cf.emulate.addmm(a.new_zeros(len(a), b.shape[1]), a, b, beta=0, sku=sku, tf32=True)


def in_fp8(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (x / scales).to(E4M3), scales


@pytest.mark.integration
@pytest.mark.parametrize("sku", ["a100", "l4", "h100", "b200"])
@pytest.mark.parametrize("kind", KINDS[:-2])
def test_our_model_of_each_tensor_core_passes_under_its_keyword(sku, kind):
    passes = partial(cf.assert_matches, sku=sku, allow_zeros=True)
    with drawing(kind, [0, 1, 2, 3], 0, "cpu"):
        a, b, image, weight = map(torch.randn, [(24, 512), (32, 512), (1, 16, 8, 8), (8, 16, 3, 3)])
    for k in (1, 512):
        passes(tf32_matmul(a[:, :k], b[:, :k].T, sku), torch.mm, a[:, :k], b[:, :k].T, matmul_operands="tf32")
    unfolded = tf32_matmul(weight.flatten(1), F.unfold(image, 3)[0], sku)
    passes(unfolded.view(1, 8, 6, 6), F.conv2d, image, weight, matmul_operands="tf32")
    if sku != "a100":
        (a, of_a), (b, of_b) = in_fp8(a), in_fp8(b)
        result = cf.emulate.scaled_mm(a, b.T, of_a, of_b.T, out_dtype="float32", use_fast_accum=True, sku=sku)
        passes(result, lambda a, b: (a.float() * of_a) @ (b.float() * of_b).T, a, b, fast_accum=True)


def test_fast_math_allows_an_approximate_tanh_and_no_other_formula(draw):
    def gelu(x, bits=17, cubic=0.044715):
        fraction, exponent = torch.frexp((0.7978845608 * (x.double() + cubic * x.double() ** 3)).tanh())
        return (x * (1 + torch.ldexp((fraction * 2**bits).round() / 2**bits, exponent)) / 2).to(x.dtype)

    x, reference = draw(64, 1024).half(), partial(F.gelu, approximate="tanh")
    assert verdict_on(gelu(x), reference, x).diagnosis.endswith("pass fast_math=True.")
    assert cf.assert_matches(gelu(x), reference, x, fast_math=True)
    for wrong in (gelu(x, bits=11), gelu(x, cubic=0.045), F.gelu(x)):
        assert "fast_math" not in verdict_on(wrong, reference, x).diagnosis
        assert not verdict_on(wrong, reference, x, fast_math=True)


def test_reordered_allows_a_chunk_for_a_loop_and_no_other_decay(draw):
    def token_by_token(x, log_decay):
        states = [x[0]]
        for value, decay in zip(x[1:], log_decay[1:].exp(), strict=True):
            states.append(states[-1] * decay + value)
        return torch.stack(states)

    def one_chunk(x, log_decay):
        total = log_decay.cumsum(0)
        return (total[:, None] - total).masked_fill(torch.ones(64, 64).triu(1) > 0, -torch.inf).exp() @ x

    x, log_decay = draw(64, 16), -8 * F.softplus(draw(64) + 1)
    right, wrong = one_chunk(x, log_decay), one_chunk(x, log_decay * 1.01)
    assert verdict_on(right, token_by_token, x, log_decay).diagnosis.endswith("pass reordered=True.")
    assert cf.assert_matches(right, token_by_token, x, log_decay, reordered=True)
    assert "reordered" not in verdict_on(wrong, token_by_token, x, log_decay).diagnosis
    assert not verdict_on(wrong, token_by_token, x, log_decay, reordered=True)
