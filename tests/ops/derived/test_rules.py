"""Each rule of the derived tolerance is needed, and its limit cannot be doubled unnoticed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F

import conformance as cf
from conformance.ops.derived.rules import LIMITS, Rule
from tests.kernels import any_kernel, gradients
from tests.kernels.any_kernel import drawn

pytestmark = pytest.mark.usefixtures("no_diagnosis")


@dataclass(frozen=True)
class Case:
    """`kernel` takes the size of its fault and then the inputs. At 0 it is right, and at `fault` just wrong."""

    reference: Callable
    kernel: Callable
    inputs: Callable
    fault: float
    options: dict = field(default_factory=dict)

    def passes(self, size):
        inputs = self.inputs(drawn("normal", 0))
        if inputs[0].requires_grad:
            incoming = signs(self.reference(*inputs)).to(inputs[0].dtype)
            found = torch.autograd.grad(self.kernel(size, *inputs), inputs, incoming)
            return cf.assert_gradients_match(found, self.reference, *inputs, grad_outputs=incoming, raises=False).passed
        result = self.kernel(size, *inputs)
        return cf.assert_matches(result, self.reference, *inputs, raises=False, **self.options).passed


def signs(like):
    return drawn("normal", 1)(*like.shape).sign()


def noisy(values, size):
    """With this relative error in each, of either sign."""
    return values.float() * (1 + size * signs(values))


def one_matrix(dtype, rows=32, width=128):
    return lambda draw: [draw(rows, width).to(dtype)]


def in_float32(function):
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


def through_subnormals(size, x):
    return (x * 1e-6 * 1000 * 1000).float().add(size * signs(x)).half()


def at_a_threshold(size, a, b):
    return torch.where(a * b > 0.5 + size, a, b)


def sums_of_codes(size, x, y, weights):
    out = (x * y).round().float() @ weights
    return out + size * out.std() * signs(out)


def routed(x):
    return (x * 1.7).topk(8).indices


def routed_by_noisy_scores(size, x):
    return noisy(x * 1.7, size).topk(8).indices


def rounds_before_the_bias(size, x, w, bias):
    return noisy(x.float() @ w.float(), size).bfloat16() + bias


class Tanh(torch.autograd.Function):
    """Its backward pass reads the stored result."""

    @staticmethod
    def forward(context, size, x):
        context.result = noisy(x.float().tanh(), size).to(x.dtype).float()
        return x.tanh()

    @staticmethod
    def backward(context, incoming):
        return None, (incoming * (1 - context.result**2)).to(incoming.dtype)


class Attention(torch.autograd.Function):
    """Its backward pass takes the sum of P * dP from the stored result."""

    @staticmethod
    def forward(context, size, q, k, v):
        out = gradients.Flash.forward(context, q, k, v, None)
        q, k, v, _, lse = context.to_save
        context.save_for_backward(q, k, v, noisy(out, size), lse)
        return out

    @staticmethod
    def backward(context, incoming):
        return None, *gradients.Flash.backward(context, incoming)[:3]


def peaked_attention(draw):
    q, k, v = any_kernel.attention_inputs(draw, torch.bfloat16, 64, 64, heads=1)
    return [x.requires_grad_() for x in (q * 8, k, v + 8)]


def convolution(x, taps):
    return F.conv1d(F.pad(x, (127, 0))[:, None], taps.flip(0)[None, None])[:, 0]


def by_fourier_transform(size, x, taps):
    out = torch.fft.irfft(torch.fft.rfft(x, 256) * torch.fft.rfft(taps, 256))[:, :128]
    out[:, 0] += size * out.std()
    return out


def on_tensor_cores(size, a, b):
    return cf.emulate.addmm(a[:, :32], a, b, beta=0, sku="h100", tf32=True) * (1 - size)


def with_one_output_off(size, x):
    out = x.float().exp()
    out[3, 5] *= 1 + size
    return out.to(x.dtype)


CASES = {
    Rule.UNDERFLOW: Case(
        lambda x: x * 1e-6 * 1000 * 1000, through_subnormals, lambda draw: [draw(32, 128).abs().half() + 1], 0.1
    ),
    Rule.OUTCOMES: Case(
        lambda a, b: at_a_threshold(0, a, b), at_a_threshold, lambda draw: draw(2, 64, 512).bfloat16().unbind(), 0.015
    ),
    Rule.MANY_OUTCOMES: Case(
        lambda x, y, weights: (x * y).round().float() @ weights,
        sums_of_codes,
        lambda draw: [*(draw(2, 512, 512) + 3).bfloat16(), draw(512, 16)],
        0.022,
    ),
    Rule.CHOICES: Case(routed, routed_by_noisy_scores, lambda draw: [draw(16, 256).sigmoid().bfloat16()], 0.015),
    Rule.MATMULS: Case(
        in_float32(lambda x, w, bias: x @ w + bias),
        rounds_before_the_bias,
        lambda draw: [x.bfloat16() for x in (draw(32, 64), draw(64, 64) / 8, draw(64))],
        0.009,
    ),
    Rule.RESULTS: Case(
        in_float32(torch.tanh), Tanh.apply, lambda draw: [draw(32, 128).bfloat16().requires_grad_()], 0.0063
    ),
    Rule.NUMBERS: Case(
        lambda x: x * 1.0038, lambda size, x: (x.float() * (1 - size)).bfloat16(), one_matrix(torch.bfloat16), 0.0097
    ),
    Rule.FUNCTIONS: Case(
        torch.expm1, lambda size, x: x.exp() - 1 + size * signs(x), lambda draw: [draw(32, 128) / 100], 3.8e-07
    ),
    Rule.ROWS: Case(
        convolution,
        by_fourier_transform,
        lambda draw: [draw(32, 128), draw(128).index_fill(0, torch.tensor(0), 1e-3)],
        1e-06,
    ),
    Rule.TRUNCATION: Case(
        torch.mm,
        on_tensor_cores,
        lambda draw: [draw(32, 256), draw(256, 32)],
        0.0008,
        {"sku": "h100", "matmul_operands": "tf32"},
    ),
    Rule.BACKWARD_ROUTES: Case(any_kernel.attention, Attention.apply, peaked_attention, 0.0023),
    Rule.PEAK: Case(torch.exp, with_one_output_off, one_matrix(torch.bfloat16, 256, 256), 0.025),
    Rule.SPREAD: Case(
        torch.exp, lambda size, x: noisy(x.float().exp(), size).bfloat16(), one_matrix(torch.bfloat16, 1, 4096), 0.0063
    ),
    Rule.GAIN: Case(
        torch.exp, lambda size, x: (x.float().exp() * (1 + size)).bfloat16(), one_matrix(torch.bfloat16, 1, 256), 0.0037
    ),
}
# The gain of one rounding always passes. A scalar that went through several has more.
RIGHT_KERNELS = CASES | {
    Rule.GAIN: Case(
        lambda x, a, b: x * (a + b) * (a + b) * (a + b),
        lambda size, x, a, b: x * (a + b) * (a + b) * (a + b),
        lambda draw: [draw(8, 128).bfloat16(), *torch.tensor([1, 0.0038]).bfloat16()],
        0,
    )
}
each_rule = pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)


@each_rule
def test_a_right_kernel_fails_without_the_rule(rule, monkeypatch):
    assert RIGHT_KERNELS[rule].passes(0)
    monkeypatch.setitem(LIMITS, rule, rule.limit / 1e6)
    assert not RIGHT_KERNELS[rule].passes(0)


@each_rule
def test_a_fault_passes_if_the_limit_is_doubled(rule, monkeypatch):
    case = CASES[rule]
    assert not case.passes(case.fault)
    monkeypatch.setitem(LIMITS, rule, rule.limit * 2)
    assert case.passes(case.fault)
