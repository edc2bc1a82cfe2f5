"""References as people write them, with right kernels and planted faults, for `assert_matches`.

The right kernels are torch's own, or imitate how a GPU kernel rounds. We wrote all the faults.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn
KINDS = ("normal", "outliers", "small", "offset", "repeated")


def drawn(kind, seed):
    """A function that draws activations of a shape. Weights are always normal."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape, weights=False):
        x = torch.randn(shape, generator=generator)
        if weights or kind == "normal":
            return x
        if kind == "outliers":
            x[..., 3::61] *= 12
        if kind == "repeated" and x.ndim > 1:
            x = x.index_select(-2, torch.randint(min(3, shape[-2]), shape[-2:-1], generator=generator))
        return {"small": x * 0.01, "offset": x + 2}.get(kind, x)

    return draw


@dataclass(frozen=True)
class Problem:
    """`inputs` takes a function that draws values and a dtype."""

    inputs: Callable
    reference: Callable
    right: dict
    faults: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


def attention_inputs(draw, dtype, queries=256, keys=256, heads=2, width=64):
    return tuple(draw(1, heads, length, width).to(dtype) for length in (queries, keys, keys))


def attention(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", q.float(), k.float()) / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1 + k.shape[-2] - q.shape[-2])
    scores.masked_fill_(future, -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(torch.bfloat16 if q.element_size() == 1 else q.dtype)


def flash(q, k, v, p_type=None, p_scale=1, scale=1.0, lookahead=0, lost=slice(0), stale=None):
    """Causal attention in tiles of 64 keys, with a running maximum."""
    out_type = torch.bfloat16 if q.element_size() == 1 else q.dtype
    scores = q.float() @ k.float().mT * (scale / math.sqrt(q.shape[-1]))
    last = torch.arange(q.shape[-2])[:, None] + k.shape[-2] - q.shape[-2] + lookahead
    scores = scores.masked_fill(torch.arange(k.shape[-2]) > last, -torch.inf)
    scores[..., lost] = -torch.inf
    peak, total, out = torch.full_like(scores[..., :1], -1e30), 0, 0
    for number, (tile, values) in enumerate(zip(scores.split(64, -1), v.float().split(64, -2), strict=True)):
        higher = peak.maximum(tile.amax(-1, keepdim=True))
        p, rescale, peak = (tile - higher).exp(), (peak - higher).exp(), higher
        total = total * rescale + p.sum(-1, keepdim=True)
        out = (
            out * (1 if number == stale else rescale) + (p * p_scale).to(p_type or out_type).float() @ values / p_scale
        )
    return (out / total).to(out_type)


def times(kernel, factor):
    return lambda *inputs: (lambda out: (out.float() * factor).to(out.dtype))(kernel(*inputs))


def with_one_output_off(kernel):
    def wrong(*inputs):
        out = kernel(*inputs).clone()
        row = out.view(-1, out.shape[-1])[-1]
        row[5] += row.float().square().mean().sqrt() / 4
        return out

    return wrong


def common_faults(kernel):
    return {"a gain of 1%": times(kernel, 1.01), "one output off": with_one_output_off(kernel)}


def norm_inputs(draw, dtype, rows=33, width=4096):
    weight, bias = (draw(width, weights=True) * 0.2 for _ in range(2))
    return draw(rows, width).to(dtype), (1 + weight).to(dtype), bias.to(dtype)


def rms_norm(x, weight, bias=None, eps=1e-6, width=None):
    wide = x.float()
    variance = wide[..., :width].pow(2).mean(-1, keepdim=True)
    return weight * (wide * torch.rsqrt(variance + eps)).to(x.dtype)


def layer_norm(x, weight, bias):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float()).to(x.dtype)


def staged_layer_norm(x, weight, bias, centre=1, eps=1e-5):
    wide = x.float() - centre * x.float().mean(-1, keepdim=True)
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight + bias


def gated_inputs(draw, dtype, rows=17, width=4096):
    return draw(rows, width).to(dtype), draw(rows, width).to(dtype)


def silu_mul(gate, up):
    return (F.silu(gate.float()) * up.float()).to(gate.dtype)


def gelu_mul(gate, up, approximate="none"):
    return (F.gelu(gate.float(), approximate=approximate) * up.float()).to(gate.dtype)


def rope(x, angle_type=torch.float32, start=2000, base=10_000):
    half = x.shape[-1] // 2
    positions = torch.arange(start, start + x.shape[-2], device=x.device)
    frequencies = base ** (-torch.arange(half, device=x.device) / half)
    angles = (positions[:, None] * frequencies).to(angle_type).float()
    first, second = x.float().chunk(2, -1)
    return torch.cat(
        [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
    ).to(x.dtype)


def moe_inputs(draw, dtype, tokens=64, width=256, inner=128, experts=8):
    shapes = (experts, width), (experts, 2 * inner, width), (experts, width, inner)
    return draw(tokens, width).to(dtype), *((draw(*each, weights=True) / each[-1] ** 0.5).to(dtype) for each in shapes)


def moe(x, router, w1, w2, wide=True, renormalise=True, rank=0, capacity=None, weight_first=False):
    """With `wide` it is the usual float32 reference. Without, it stores each step in the inputs' type."""
    cast = torch.Tensor.float if wide else torch.Tensor.contiguous
    weights, chosen = (x @ router.T).float().softmax(-1).topk(2 + rank)
    weights, chosen = weights[:, [0, -1]], chosen[:, [0, -1]]
    if renormalise:
        weights = weights / weights.sum(-1, keepdim=True)
    out = torch.zeros(x.shape, device=x.device)
    for expert in range(len(w1)):
        tokens, slots = (each[:capacity] for each in torch.where(chosen == expert))
        share = weights[tokens, slots, None]
        rows = (x[tokens] * share).to(x.dtype) if weight_first else x[tokens]
        gate, up = (cast(rows) @ cast(w1[expert]).T).chunk(2, -1)
        result = (F.silu(gate) * up) @ cast(w2[expert]).T
        out.index_add_(0, tokens, result.float() * (1 if weight_first else share))
    return out.to(x.dtype)


def moe_with_a_wide_router(x, router, w1, w2):
    """Its logits are not rounded, so near ties fall otherwise than in the reference's own run."""
    return moe(x.float(), router.float(), w1.float(), w2.float()).to(x.dtype)


def fp8_mlp(x, router, w1, w2, element=E4M3, scale=1.0):
    hidden = F.gelu(x.float() @ w1[0, : w2.shape[-1]].float().T)
    step = hidden.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return ((hidden / step).to(element).float() @ w2[0].float().T * step * scale).to(x.dtype)


def quantised(x, element, length=128, reciprocal=False):
    """`x` after it has been quantised in blocks along its last axis, in float32."""
    blocks, top = x.float().unflatten(-1, (-1, length)), 127 if element == torch.int8 else 448
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / top
    scaled = (blocks * (1 / scale) if reciprocal else blocks / scale).clamp(-top, top)
    return ((scaled.round() if element == torch.int8 else scaled).to(element).float() * scale).flatten(-2)


def w8a8_inputs(draw, dtype, tokens=32, width=1024, inner=256, element=E4M3):
    """Activations, and two matrices of codes, each with a scale for every 128 x 128 of them."""
    top, inputs = 127 if element == torch.int8 else 448, [draw(tokens, width).to(dtype)]
    for rows, terms in ((2 * inner, width), (width, inner)):
        codes = (draw(rows, terms, weights=True) * top / 4).clamp(-top, top)
        scales = (1 + draw(rows // 128, terms // 128, weights=True) / 10) * 4 / top / terms**0.5
        inputs += [(codes.round() if element == torch.int8 else codes).to(element), scales]
    return inputs


def w8a8_linear(x, w, scales, *unused, element=None, out=None, misread=lambda scales: scales, **options):
    weights = w.float() * misread(scales).repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (quantised(x, element or w.dtype, **options) @ weights.T).to(out or x.dtype)


def w8a8_mlp(x, w1, scales1, w2, scales2, between=None, activation=F.silu, **options):
    gate, up = w8a8_linear(x, w1, scales1, out=between, **options).chunk(2, -1)
    return w8a8_linear(activation(gate) * up, w2, scales2, out=x.dtype, **options)


def w8a8_problem(function, element, **sizes):
    right = {"torch": function, "a reciprocal": partial(function, reciprocal=True)}
    faults = {
        "a stuck scale": partial(function, misread=lambda scales: scales[:, :1].expand(scales.shape)),
        "transposed scales": partial(function, misread=lambda scales: scales.T.reshape(scales.shape)),
        "a gain of 1%": times(function, 1.01),
        "blocks of 64": partial(function, length=64),
    }
    if element == E4M3:
        faults["e5m2 for e4m3"] = partial(function, element=torch.float8_e5m2)
    if function is w8a8_mlp:
        right["float32 between"] = partial(function, between=torch.float32)
        faults["GELU for SiLU"] = partial(function, activation=F.gelu)
    return Problem(partial(w8a8_inputs, element=element, **sizes), function, right, faults)


def norm_to_int8(x, weight, bias, rounding=torch.round, eps=1e-6, fused=False):
    y = (rms_norm(x.float(), weight.float(), eps=eps) if fused else rms_norm(x, weight, eps=eps)).float()
    scale = y.abs().amax(-1, keepdim=True) / 127
    return rounding(y / scale).clamp(-128, 127).to(torch.int8), scale


def encoder_inputs(draw, dtype):
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True, dtype=dtype).eval().requires_grad_(False)
    for parameter in (each for each in layer.parameters() if each.ndim == 2):
        parameter.copy_(draw(*parameter.shape, weights=True) / parameter.shape[1] ** 0.5)
    layer.linear1.bias.zero_(), layer.linear2.bias.zero_()
    return layer, draw(2, 48, 128).to(dtype)


def apply(layer, x):
    return layer(x)


def convolution(x, weight, padding_mode="constant"):
    return F.conv1d(F.pad(x, (3, 0), padding_mode), weight)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[-2] > 1)


_ATTENTION_FAULTS = {
    "a softmax scale 2% off": partial(flash, scale=1.02),
    "64 lost keys": partial(flash, lost=slice(64, 128)),
    **common_faults(flash),
}
_IN_FP8 = partial(flash, p_type=E4M3, p_scale=256)
PROBLEMS = {
    "causal attention": Problem(
        attention_inputs,
        attention,
        {"torch": sdpa, "tiled": flash},
        {
            "a mask off by one": partial(flash, lookahead=1),
            "P in fp8": _IN_FP8,
            "a lost rescale": partial(flash, stale=2),
            **_ATTENTION_FAULTS,
        },
    ),
    "decode attention": Problem(
        partial(attention_inputs, queries=1, keys=4096, heads=4, width=128),
        sdpa,
        {"torch": sdpa, "tiled": flash},
        {"P in fp8": _IN_FP8, "the last key lost": partial(flash, lost=slice(-1, None)), **_ATTENTION_FAULTS},
    ),
    "fp8 attention": Problem(
        lambda draw, dtype: attention_inputs(draw, E4M3),
        attention,
        {"tiled": _IN_FP8},
        {
            "a mask off by one": partial(_IN_FP8, lookahead=1),
            "64 lost keys": partial(_IN_FP8, lost=slice(64, 128)),
            "a gain of 10%": times(_IN_FP8, 1.1),
            "P underflows": partial(_IN_FP8, p_scale=1 / 64),
        },
        {"matmul_operands": E4M3},
    ),
    "RMSNorm": Problem(
        norm_inputs,
        rms_norm,
        {"torch": lambda x, weight, bias: F.rms_norm(x, x.shape[-1:], weight, 1e-6)},
        {
            "the wrong epsilon": partial(rms_norm, eps=1e-2),
            "half the row": partial(rms_norm, width=2048),
            **common_faults(rms_norm),
        },
    ),
    "LayerNorm": Problem(
        norm_inputs,
        layer_norm,
        {"torch": lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias)},
        {"the mean left in": partial(staged_layer_norm, centre=0), **common_faults(layer_norm)},
    ),
    "LayerNorm in stages": Problem(norm_inputs, staged_layer_norm, {"torch": staged_layer_norm, "fused": layer_norm}),
    "SiLU-mul": Problem(
        gated_inputs,
        silu_mul,
        {"torch": lambda gate, up: F.silu(gate) * up},
        {"the halves swapped": lambda gate, up: silu_mul(up, gate), **common_faults(silu_mul)},
    ),
    "GELU-mul": Problem(
        gated_inputs,
        gelu_mul,
        {"torch": lambda gate, up: F.gelu(gate) * up},
        {"the tanh form": partial(gelu_mul, approximate="tanh"), **common_faults(gelu_mul)},
    ),
    "RoPE": Problem(
        lambda draw, dtype: (draw(4, 64, 128).to(dtype),),
        rope,
        {"torch": rope},
        {"angles in fp16": partial(rope, angle_type=torch.float16), "a position off by one": partial(rope, start=2001)},
    ),
    "softmax": Problem(
        lambda draw, dtype: (draw(9, 4099).to(dtype),),
        lambda x: x.float().softmax(-1).to(x.dtype),
        {"torch": lambda x: x.softmax(-1)},
        {
            "a tail left out of the sum": lambda x: (
                x.float().exp() / x[:, :4000].float().exp().sum(-1, keepdim=True)
            ).to(x.dtype)
        },
    ),
    "MoE": Problem(
        moe_inputs,
        moe,
        {"torch": partial(moe, wide=False), "wide router": moe_with_a_wide_router},
        {
            "weights not renormalised": partial(moe, renormalise=False),
            "the third expert for the second": partial(moe, rank=1),
            "tokens dropped past a capacity": partial(moe, capacity=18),
            "weights applied to the input": partial(moe, weight_first=True),
            **common_faults(moe),
        },
    ),
    "fp8 MLP": Problem(
        moe_inputs,
        fp8_mlp,
        {"torch": fp8_mlp},
        {"e5m2 for e4m3": partial(fp8_mlp, element=torch.float8_e5m2), "a scale 5% off": partial(fp8_mlp, scale=1.05)},
    ),
    "W8A8 linear": w8a8_problem(w8a8_linear, E4M3),
    "W8A8 MLP": w8a8_problem(w8a8_mlp, E4M3),
    "int8 linear": w8a8_problem(w8a8_linear, torch.int8),
    "int8 MLP": w8a8_problem(w8a8_mlp, torch.int8),
    "RMSNorm to int8": Problem(
        norm_inputs,
        norm_to_int8,
        {"torch": norm_to_int8, "fused": partial(norm_to_int8, fused=True)},
        {
            "truncation": partial(norm_to_int8, rounding=torch.trunc),
            "rounding down": partial(norm_to_int8, rounding=torch.floor),
            "the wrong epsilon": partial(norm_to_int8, eps=0.1),
        },
    ),
    "convolution": Problem(
        lambda draw, dtype: (draw(2, 64, 200).to(dtype), (draw(32, 64, 4, weights=True) / 16).to(dtype)),
        convolution,
        {"torch": convolution},
        {"the wrong padding": partial(convolution, padding_mode="replicate"), **common_faults(convolution)},
    ),
    "encoder layer": Problem(encoder_inputs, apply, {"torch": apply}, common_faults(apply)),
}
