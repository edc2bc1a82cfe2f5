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
