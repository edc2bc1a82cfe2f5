"""Kernels for `check_kernel`, each with a `make` and a reference as people write them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import conformance as cf
from tests.kernels import any_kernel


@dataclass(frozen=True)
class Swept:
    make: Callable
    reference: Callable
    kernel: Callable
    sizes: dict
    options: dict = field(default_factory=dict)

    def verdict(self, kernel=None, **options):
        options = {"sizes": self.sizes, "raises": False} | self.options | options
        return cf.check_kernel(kernel or self.kernel, self.reference, self.make, **options)


def norm_inputs(tokens, hidden, dtype=torch.bfloat16):
    return torch.randn(tokens, hidden).to(dtype), torch.randn(hidden).to(dtype)


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def fused_rms_norm(x, weight, eps=1e-6):
    return rms_norm(x.float(), weight.float(), eps).to(x.dtype)


def add_and_norm(x, residual, weight):
    residual.copy_(x.float() + residual.float())
    x.copy_(rms_norm(residual, weight))


def fused_add_and_norm(x, residual, weight):
    total = x.float() + residual.float()
    residual.copy_(total)
    x.copy_(rms_norm(total, weight.float()))


def attention_inputs(queries, keys, width):
    return tuple(torch.randn(1, 2, length, width).bfloat16() for length in (queries, keys, keys))


def attention(q, k, v):
    return ((q.float() @ k.float().mT / q.shape[-1] ** 0.5).softmax(-1) @ v.float()).to(q.dtype)


def gated(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def moe_inputs(tokens, hidden, inner, experts):
    w1, w2 = torch.randn(experts, 2 * inner, hidden) / hidden**0.5, torch.randn(experts, hidden, inner) / inner**0.5
    weights, chosen = torch.randn(tokens, experts).softmax(-1).topk(2)
    return torch.randn(tokens, hidden).bfloat16(), w1.bfloat16(), w2.bfloat16(), weights, chosen


def moe(x, w1, w2, weights, chosen, cast=torch.Tensor.detach):
    out = torch.zeros(x.shape, device=x.device)
    for expert in range(len(w1)):
        tokens, slots = torch.where(chosen == expert)
        result = cast(gated(cast(x[tokens]) @ cast(w1[expert]).T).to(x.dtype)) @ cast(w2[expert]).T
        out.index_add_(0, tokens, result.float() * weights[tokens, slots, None])
    return out.to(x.dtype)


def rope_inputs(tokens, half):
    angles = torch.arange(tokens)[:, None] * 10_000 ** (-torch.arange(half) / half)
    return torch.randn(tokens, 2 * half).bfloat16(), angles.cos(), angles.sin()


def rope(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def w8a8_inputs(tokens, hidden):
    weights = torch.randn(64, hidden)
    scales = weights.abs().amax(-1) / 127
    return torch.randn(tokens, hidden).bfloat16(), (weights / scales[:, None]).round().to(torch.int8), scales


def w8a8(x, codes, scales, reciprocal=False):
    return (any_kernel.quantised(x, torch.int8, x.shape[-1], reciprocal) @ codes.float().T * scales).to(x.dtype)


TOKENS_AND_HIDDEN = {"tokens": range(1, 4097), "hidden": range(8, 16_385, 8)}
SWEPT = {
    "RMSNorm": Swept(norm_inputs, rms_norm, fused_rms_norm, TOKENS_AND_HIDDEN),
    "add and norm": Swept(
        lambda tokens, hidden: (torch.randn(tokens, hidden).bfloat16(), *norm_inputs(tokens, hidden)),
        add_and_norm,
        fused_add_and_norm,
        TOKENS_AND_HIDDEN,
    ),
    "attention": Swept(
        attention_inputs,
        attention,
        F.scaled_dot_product_attention,
        {"queries": range(1, 2049), "keys": range(1, 4097), "width": [64, 128]},
    ),
    "SiLU-mul": Swept(
        lambda tokens, hidden: torch.randn(tokens, 2 * hidden).bfloat16(),
        gated,
        lambda x: gated(x.float()).to(x.dtype),
        TOKENS_AND_HIDDEN,
    ),
    "RoPE": Swept(rope_inputs, rope, rope, {"tokens": range(1, 4097), "half": range(4, 257, 4)}),
    "W8A8": Swept(w8a8_inputs, w8a8, lambda *inputs: w8a8(*inputs, reciprocal=True), TOKENS_AND_HIDDEN),
    "MoE": Swept(
        moe_inputs,
        moe,
        lambda *inputs: moe(*inputs, cast=torch.Tensor.float),
        {"tokens": range(1, 2049), "hidden": range(64, 4097, 64), "inner": range(64, 2049, 64), "experts": [4, 8]},
    ),
}


def paged_inputs(sequences, length, kv_heads, group, width, page, dtype):
    pages = -(-length // page)
    keys, values = (torch.randn(sequences * pages, page, kv_heads, width).to(dtype) for _ in range(2))
    lengths = torch.randint(1, length + 1, (sequences,))
    lengths[0] = length
    table = torch.randperm(sequences * pages).view(sequences, pages)
    return torch.randn(sequences, kv_heads * group, width).to(dtype), keys, values, table, lengths


def paged_attention(q, keys, values, table, lengths):
    rows = []
    for query, pages, length in zip(q.float(), table, lengths.tolist(), strict=True):
        k, v = (cache[pages].flatten(0, 1)[:length].float() for cache in (keys, values))
        scores = torch.einsum("hgd,thd->hgt", query.unflatten(0, (k.shape[1], -1)), k) / q.shape[-1] ** 0.5
        rows.append(torch.einsum("hgt,thd->hgd", scores.softmax(-1), v).flatten(0, 1))
    return torch.stack(rows).to(q.dtype)


def batched_paged_attention(q, keys, values, table, lengths):
    k, v = (cache[table].flatten(1, 2).transpose(1, 2).float() for cache in (keys, values))
    is_used = torch.arange(k.shape[2]) < lengths[:, None, None, None]
    out = F.scaled_dot_product_attention(q.float().unflatten(1, (k.shape[1], -1)), k, v, is_used)
    return out.flatten(1, 2).to(q.dtype)


def scan_inputs(batch, tokens, width):
    x, gates = torch.randn(2, batch, tokens, width).bfloat16()
    return x.requires_grad_(), F.logsigmoid(gates).requires_grad_()


def scan(x, log_gates):
    state, outputs = torch.zeros(x[:, 0].shape), []
    for token in range(x.shape[1]):
        state = state * log_gates[:, token].float().exp() + x[:, token].float()
        outputs.append(state)
    return torch.stack(outputs, 1).to(x.dtype)


def parallel_scan(x, log_gates):
    total, gates, step = x.float(), log_gates.float().exp(), 1
    # The first gate multiplies a state of zeros, but has a gradient all the same.
    total = total + 0 * gates
    while step < x.shape[1]:
        total = total + gates * F.pad(total[:, :-step], (0, 0, step, 0))
        gates, step = gates * F.pad(gates[:, :-step], (0, 0, step, 0)), 2 * step
    return total.to(x.dtype)


def cross_entropy_inputs(tokens, classes):
    return torch.randn(tokens, classes).bfloat16().requires_grad_(), torch.randint(classes, (tokens,))


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels)


class FusedCrossEntropy(torch.autograd.Function):
    """It works out the gradient in the forward pass, as Liger's does."""

    @staticmethod
    def forward(context, logits, labels):
        wide, rows = logits.float(), torch.arange(len(labels))
        gradient = wide.softmax(-1)
        gradient[rows, labels] -= 1
        context.save_for_backward(gradient / len(labels))
        context.dtype = logits.dtype
        return -wide.log_softmax(-1)[rows, labels].mean()

    @staticmethod
    def backward(context, incoming):
        return (context.saved_tensors[0] * incoming).to(context.dtype), None


def adam_inputs(n, step):
    return torch.randn(n), torch.randn(n), torch.randn(n) / 10, torch.rand(n) / 100, step


def adam(weights, gradient, mean, variance, step):
    mean.lerp_(gradient, 0.1)
    variance.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    weights -= 0.1 * (mean / (1 - 0.9**step)) / ((variance / (1 - 0.999**step)).sqrt() + 1e-8)


def fused_adam(weights, gradient, mean, variance, step):
    """A block at a time, since a real kernel needs no temporaries."""
    for w, g, m, v in zip(*(x.split(1 << 16) for x in (weights, gradient, mean, variance)), strict=True):
        m.copy_(0.9 * m + 0.1 * g)
        v.copy_(0.999 * v + 0.001 * g * g)
        w -= 0.1 / (1 - 0.9**step) * m / (v.sqrt() / (1 - 0.999**step) ** 0.5 + 1e-8)


def wrong_when(kernel, holds):
    """The same kernel, with its first input 5% too large where a condition on its inputs holds."""
    return lambda first, *rest: kernel(first * 1.05 if holds(first, *rest) else first, *rest)


def loses_its_last_block(weights, gradient, mean, variance, step):
    count = len(weights) // 4096 * 4096 if len(weights) > 1 << 20 else len(weights)
    fused_adam(weights[:count], gradient[:count], mean[:count], variance[:count], step)


# Checks whose references are costly in one way or another, each with a fault that only large sizes show.
COSTLY = {
    "paged attention": (
        Swept(
            paged_inputs,
            paged_attention,
            batched_paged_attention,
            {
                "sequences": range(1, 257),
                "length": range(1, 8193),
                "kv_heads": range(1, 9),
                "group": [1, 4, 8],
                "width": [64, 128, 256],
                "page": [16, 32],
                "dtype": [torch.bfloat16, torch.float16],
            },
        ),
        wrong_when(batched_paged_attention, lambda q, keys, values, table, lengths: lengths[0] > 512),
    ),
    "scan with gradients": (
        Swept(
            scan_inputs,
            scan,
            parallel_scan,
            {"batch": range(1, 9), "tokens": range(1, 4097), "width": range(16, 2049, 16)},
        ),
        wrong_when(parallel_scan, lambda x, log_gates: x.shape[1] > 64),
    ),
    "cross entropy": (
        Swept(
            cross_entropy_inputs,
            cross_entropy,
            FusedCrossEntropy.apply,
            {"tokens": range(1, 4097), "classes": [131_072]},
        ),
        wrong_when(FusedCrossEntropy.apply, lambda logits, labels: len(labels) > 4),
    ),
    "optimiser step": (
        Swept(adam_inputs, adam, fused_adam, {"n": range(1, (1 << 24) + 1), "step": range(1, 1001)}),
        loses_its_last_block,
    ),
}
