"""Triton kernels with bugs that are smaller than a bf16 rounding, and with steps that lose precision. We wrote all.

Each takes `FAULT`, the name of one. The line of a lossy step ends in a comment with its name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def _norm(x, weight, out, means, factors, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0).to(tl.float32)
    mean = tl.sum(tl.where(columns < width - (FAULT == "a mean without the last value"), values, 0)) / width
    if FAULT == "a mean in bf16":
        mean = mean.to(tl.bfloat16).to(tl.float32)  # a mean in bf16
    centred = tl.where(inside | (FAULT == "padding in the variance"), values - mean, 0)
    variance = tl.sum(centred * centred) / (width - (FAULT == "n - 1 for n"))
    if FAULT == "one pass":
        variance = tl.sum((values * values).to(tl.bfloat16).to(tl.float32)) / width - mean * mean  # one pass
    if FAULT == "squares in fp16":
        variance = tl.sum((centred * centred).to(tl.float16).to(tl.float32)) / width  # squares in fp16
    factor = tl.rsqrt(variance + (1.002e-5 if FAULT == "an epsilon 0.2% off" else 1e-5))
    if FAULT == "an epsilon on the deviation too":
        factor = 1 / (tl.sqrt(variance + 1e-5) + 1e-6)
    if FAULT == "one row 0.3% off":
        factor *= tl.where(row == tl.num_programs(0) - 1, 1.003, 1.0)
    tl.store(out + row * width + columns, centred * factor * tl.load(weight + columns, inside), inside)
    if FAULT == "a saved mean in bf16":
        mean = mean.to(tl.bfloat16).to(tl.float32)  # a saved mean in bf16
    tl.store(means + row, mean)
    tl.store(factors + row, factor)


@triton.jit
def _norm_backward(x, weight, incoming, means, factors, of_x, parts, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, places = columns < width, row * width + columns
    factor, gradient = tl.load(factors + row), tl.load(incoming + places, inside, 0).to(tl.float32)
    normed = tl.where(inside, (tl.load(x + places, inside, 0).to(tl.float32) - tl.load(means + row)) * factor, 0)
    weighted = gradient * tl.load(weight + columns, inside, 0)
    along = tl.sum(weighted * normed) / (width + (FAULT == "n + 1 in a projection"))
    common = tl.sum(tl.where(columns >= (FAULT == "a gradient's mean without the first"), weighted, 0)) / width
    gain = 1.002 if FAULT == "a gradient 0.2% off" else 1.0
    tl.store(of_x + places, (weighted - normed * along - common) * factor * gain, inside)
    tl.store(parts + places, gradient * normed, inside)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context, fault, x, weight):
        out, (means, factors) = torch.empty_like(x), x.new_empty(2, len(x), dtype=torch.float32)
        context.rest = x.shape[1], fault, triton.next_power_of_2(x.shape[1])
        _norm[len(x),](x, weight, out, means, factors, *context.rest)
        context.save_for_backward(x, weight, means, factors)
        return out

    @staticmethod
    def backward(context, incoming):
        (x, weight, means, factors), fault = context.saved_tensors, context.rest[1]
        of_x, parts = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        _norm_backward[len(x),](x, weight, incoming.contiguous(), means, factors, of_x, parts, *context.rest)
        if fault == "a sum over rows in bf16":
            parts = sum(parts.bfloat16())[None].float()  # a sum over rows in bf16
        return None, of_x, (parts.sum(0) * (1.003 if fault == "a weight's gradient 0.3% off" else 1)).to(x.dtype)


@triton.jit
def _attend(q, k, v, out, keys, FAULT: tl.constexpr):
    columns, rows = tl.arange(0, 32), tl.arange(0, 16)
    asked = tl.load(q + rows[:, None] * 32 + columns)
    scale = 0.1767766952966369 * (1.4427 if FAULT == "log2(e) as 1.4427" else 1.4426950408889634)
    scale *= 1.002 if FAULT == "a scale 0.2% off" else 1.0
    peak, total = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32)
    sums = tl.zeros([16, 32], tl.float32)
    for start in range(0, keys, 32):
        seen = start + columns
        places, inside = seen[:, None] * 32 + columns, seen[:, None] < keys
        scores = tl.dot(asked, tl.load(k + places, inside, 0).T) * scale
        if FAULT == "scores in bf16":
            scores = scores.to(tl.bfloat16).to(tl.float32)  # scores in bf16
        if FAULT == "a soft cap of 2,000":
            scores = 2000 * (2 * tl.sigmoid(scores / 1000) - 1)
        is_lost = (seen == 1000) & (FAULT == "one lost key")
        scores = tl.where((seen < keys) & ~is_lost, scores, -1e30)
        if FAULT == "the last key weighs 1% more":
            scores += tl.where(seen == keys - 1, 0.0144, 0.0)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale, peak = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher), higher
        total = total * rescale + tl.sum(weights, 1)
        sums = sums * rescale[:, None] + tl.dot(weights.to(tl.bfloat16), tl.load(v + places, inside, 0))
        if FAULT == "a total in bf16":
            total = total.to(tl.bfloat16).to(tl.float32)  # a total in bf16
        if FAULT == "an accumulator in bf16":
            sums = sums.to(tl.bfloat16).to(tl.float32)  # an accumulator in bf16
    total += 1e-3 if FAULT == "an epsilon in the total" else 0.0
    tl.store(out + rows[:, None] * 32 + columns, sums / total[:, None])


def attend(fault, q, k, v):
    _attend[1,](q, k, v, out := torch.empty_like(q), len(k), fault)
    return out


@triton.jit
def _gate(gates, ups, out, count, FAULT: tl.constexpr):
    places = tl.program_id(0) * 256 + tl.arange(0, 256)
    gate, up = (tl.load(gates + places, places < count, 0).to(tl.float32), tl.load(ups + places, places < count, 0))
    cubic = 0.0447 if FAULT == "a cubic term of 0.0447" else 0.044715
    root = 0.7979 if FAULT == "sqrt(2 / pi) as 0.7979" else 0.7978845608028654
    inner = root * (gate + cubic * gate * gate * gate)
    if FAULT == "an argument in bf16":
        inner = inner.to(tl.bfloat16).to(tl.float32)  # an argument in bf16
    tanh = 2 * tl.sigmoid(2 * inner) - 1
    if FAULT == "tanh in fp16":
        tanh = tanh.to(tl.float16).to(tl.float32)  # tanh in fp16
    if FAULT == "tanh stops at 5":
        tanh = 2 * tl.sigmoid(2 * tl.minimum(inner, 5.0)) - 1
    if FAULT == "erf for tanh above 0":
        tanh = tl.where(gate > 0, tl.erf(gate * 0.7071067811865476), tanh)
    result = gate * (1 + tanh) / 2 * up
    if FAULT == "the last block 0.1% off":
        result *= tl.where(tl.program_id(0) == tl.num_programs(0) - 1, 1.001, 1.0)
    tl.store(out + places, result, places < count)


def gate(fault, gates, ups):
    _gate[triton.cdiv(gates.numel(), 256),](gates, ups, out := torch.empty_like(gates), gates.numel(), fault)
    return out


@triton.jit
def _multiply(a, b, out, terms, FAULT: tl.constexpr):
    span = tl.arange(0, 16)
    sums = tl.zeros([16, 16], tl.float32)
    for start in range(tl.program_id(0) * 16, terms, tl.num_programs(0) * 16):
        left = tl.load(a + span[:, None] * terms + start + span, start + span < terms, 0)
        right = tl.load(b + (start + span[:, None]) * 16 + span, start + span[:, None] < terms, 0)
        if FAULT == "a TF32 dot":  # noqa: SIM108 - each dot needs a line of its own
            sums = tl.dot(left, right, sums)  # a TF32 dot
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.atomic_add(out + span[:, None] * 16 + span, sums)  # atomics in bf16


def multiply(fault, a, b):
    out = a.new_zeros(16, 16, dtype=torch.bfloat16 if fault == "atomics in bf16" else torch.float32)
    _multiply[64,](a, b, out, len(b), fault)
    return out.to(a.dtype)


def loss(fault, logits, labels):
    """In torch, with the gradient that autograd derives."""
    wide = logits.float() / (1.001 if fault == "a temperature of 1.001" else 1)
    counted = wide[:, :-1] if fault == "the last class left out" and wide.shape[1] > 2000 else wide
    totals = counted.logsumexp(-1, keepdim=True)
    if fault == "exponents in bf16":
        peaks = wide.detach().amax(-1, keepdim=True)
        totals = (wide - peaks).bfloat16().float().logsumexp(-1, keepdim=True) + peaks  # exponents in bf16
    if fault == "exp without the maximum":
        totals = wide.exp().sum(-1, keepdim=True).log()  # exp without the maximum
    logs = wide - totals
    losses = -logs.gather(1, labels[:, None])[:, 0]
    if fault == "a label smoothing of 1e-4":
        losses = losses * (1 - 1e-4) - 1e-4 * logs.mean(-1)
    if fault == "a z-loss of 1e-5":
        losses = losses + 1e-5 * totals[:, 0].abs()
    return losses.to(logits.dtype)


def step(fault, weights, gradient, mean, variance):
    """Adam's 500th, in torch and in place."""
    number = 501 if fault == "a step number off by one" else 500
    first, second = 0.9, 0.9991 if fault == "beta2 as 0.9991" else 0.999
    new_mean = first * mean.float() + (0.1001 if fault == "a share of 0.1001" else 1 - first) * gradient.float()
    if fault == "a decayed mean in bf16":
        new_mean = (first * mean).float() + (1 - first) * gradient.float()  # a decayed mean in bf16
    new_variance = second * variance.float() + (1 - second) * gradient.float().square()
    stale = variance.float() if fault == "a stale variance" else new_variance
    update = new_mean / ((stale / (1 - second**number)).sqrt() + 1)
    weights.copy_(weights.float() * (1 if fault == "no weight decay" else 1 - 1e-4) - 1e-2 * update)
    mean.copy_(new_mean)
    variance.copy_(new_variance)


def draw(*shape):
    return torch.randn(shape).bfloat16()


@dataclass(frozen=True)
class Subject:
    """`kernel` takes a fault and then the inputs."""

    kernel: Callable
    reference: Callable
    make: Callable
    sizes: dict
    bugs: tuple = ()
    lossy: tuple = ()

    def arguments(self, fault=None):
        return partial(self.kernel, fault), self.reference, self.make


def line_of(fault):
    lines = Path(__file__).read_text().splitlines()
    return f"subtle.py:{next(number for number, line in enumerate(lines, 1) if line.endswith(f'# {fault}'))}"


SUBJECTS = {
    "norm": Subject(
        Norm.apply,
        lambda x, weight: F.layer_norm(x.float(), weight.shape, weight.float()).to(x.dtype),
        lambda rows, width: (draw(rows, width).requires_grad_(), draw(width).requires_grad_()),
        {"rows": [48], "width": [4095]},
        (
            *("a mean without the last value", "padding in the variance", "n - 1 for n", "an epsilon 0.2% off"),
            *("an epsilon on the deviation too", "one row 0.3% off", "n + 1 in a projection", "a gradient 0.2% off"),
            *("a gradient's mean without the first", "a weight's gradient 0.3% off"),
        ),
        (
            "a mean in bf16",
            "one pass",
            "squares in fp16",
            "a saved mean in bf16",
            "a sum over rows in bf16",
        ),
    ),
    "attention": Subject(
        attend,
        lambda q, k, v: ((q.float() @ k.float().T / math.sqrt(32)).softmax(-1) @ v.float()).to(q.dtype),
        lambda keys: (draw(16, 32), draw(keys, 32), draw(keys, 32)),
        {"keys": [4096]},
        (
            *("one lost key", "log2(e) as 1.4427", "a scale 0.2% off", "a soft cap of 2,000"),
            *("the last key weighs 1% more", "an epsilon in the total"),
        ),
        ("scores in bf16", "a total in bf16", "an accumulator in bf16"),
    ),
    "gate": Subject(
        gate,
        lambda gates, ups: (F.gelu(gates.float(), approximate="tanh") * ups).to(gates.dtype),
        lambda rows: (draw(rows, 4096), draw(rows, 4096)),
        {"rows": [4]},
        (
            *("a cubic term of 0.0447", "sqrt(2 / pi) as 0.7979", "tanh stops at 5", "erf for tanh above 0"),
            "the last block 0.1% off",
        ),
        ("an argument in bf16", "tanh in fp16"),
    ),
    "float32 matmul": Subject(
        multiply, torch.mm, lambda k: (torch.randn(16, k), torch.randn(k, 16)), {"k": [1024]}, lossy=("a TF32 dot",)
    ),
    "bf16 matmul": Subject(
        multiply, torch.mm, lambda k: (draw(16, k), draw(k, 16)), {"k": [4096]}, lossy=("atomics in bf16",)
    ),
    "loss": Subject(
        loss,
        lambda logits, labels: F.cross_entropy(logits.float(), labels, reduction="none").to(logits.dtype),
        lambda classes: (draw(8, classes).requires_grad_(), torch.arange(8)),
        {"classes": [8192]},
        ("a temperature of 1.001", "the last class left out", "a label smoothing of 1e-4", "a z-loss of 1e-5"),
        ("exponents in bf16", "exp without the maximum"),
    ),
    "optimiser": Subject(
        step,
        partial(step, None),
        lambda n: (draw(n), draw(n), draw(n), draw(n).abs()),
        {"n": [4096]},
        ("a step number off by one", "beta2 as 0.9991", "a share of 0.1001", "a stale variance", "no weight decay"),
        ("a decayed mean in bf16",),
    ),
}
