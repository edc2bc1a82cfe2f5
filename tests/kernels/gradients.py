"""Training kernels for `assert_gradients_match`, with planted faults. We wrote all the faults.

Each handwritten backward pass takes `fault`, the name of one mistake to make.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.kernels import any_kernel

GENERAL_FAULTS = ("a gain of 2%", "the last row lost", "one output off", "a coarse gradient")


def spoiled(gradient, fault):
    """With one of the faults that any gradient can have."""
    rows = gradient.reshape(-1, gradient.shape[-1]).clone()
    if fault == "a gain of 2%":
        rows *= 1.02
    elif fault == "the last row lost":
        rows[-1] = 0
    elif fault == "one output off":
        row = rows[len(rows) * 2 // 3]  # not the middle one, which is a head's first query and has no gradient
        row[5] += row.square().mean().sqrt() / 2
    elif fault == "a coarse gradient":
        fraction, exponent = torch.frexp(rows)
        rows = torch.ldexp((fraction * 32).round() / 32, exponent)
    return rows.view(gradient.shape)


class Norm(torch.autograd.Function):
    """LayerNorm, or RMSNorm without `centred`. It saves its statistics, as Triton's tutorial does."""

    @staticmethod
    def forward(context, x, weight, centred, fault):
        mean = x.float().mean(-1, keepdim=True) * centred
        rstd = ((x.float() - mean).square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        context.save_for_backward(x, weight, mean, rstd)
        context.centred, context.fault = centred, fault
        return ((x.float() - mean) * rstd * weight.float()).to(x.dtype)

    @staticmethod
    def backward(context, incoming):
        (x, weight, mean, rstd), fault = context.saved_tensors, context.fault
        if fault == "strides ignored":
            incoming = (
                incoming.as_strided(incoming.shape, (incoming.shape[1], 1)) if 0 not in incoming.stride() else incoming
            )
        normed, weighted = (x.float() - mean) * rstd, incoming.float() * (1 if fault == "no weight" else weight.float())
        projection = normed * (weighted * normed).mean(-1, keepdim=True) * (fault != "no projection")
        centring = weighted.mean(-1, keepdim=True) * (context.centred != (fault == "the wrong centring"))
        terms = incoming.float() * normed
        of_weight = (
            sum(terms.to(x.dtype))
            if fault == "a 16-bit sum"
            else terms[: -1 if fault == "a row left out" else None].sum(0)
        )
        of_x = spoiled((weighted - projection - centring) * rstd, fault).to(x.dtype)
        if fault == "the incoming gradient overwritten" and incoming.is_contiguous():
            of_x = incoming.copy_(of_x)
        return of_x, None if fault == "no gradient" else of_weight.to(weight.dtype), None, None


class Flash(torch.autograd.Function):
    """Causal attention that recomputes its probabilities from the log-sum-exp, in tiles of 64 keys."""

    @staticmethod
    def scores(q, k, lookahead=0):
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + lookahead), -torch.inf)

    @staticmethod
    def forward(context, q, k, v, fault):
        out, lse = any_kernel.flash(q, k, v), Flash.scores(q, k).logsumexp(-1, keepdim=True)
        context.save_for_backward(q, k, v, out, lse)
        context.fault = fault
        return out

    @staticmethod
    def backward(context, incoming):
        (q, k, v, out, lse), fault = context.saved_tensors, context.fault
        incoming, scale = incoming.float(), 1 / math.sqrt(q.shape[-1])
        delta = (incoming * out.float()).sum(-1, keepdim=True) * {"no delta": 0, "delta 5% off": 1.05}.get(fault, 1)
        scores, of_q, of_k, of_v = Flash.scores(q, k, int(fault == "a mask off by one")), 0, [], []
        for start in range(0, k.shape[-2], 64):
            tile = slice(start, start + 64)
            p = (scores[..., tile] - lse).exp()
            of_scores = (p * (incoming @ v[..., tile, :].float().mT - delta)).to(q.dtype).float()
            of_v.append(p.to(q.dtype).float().mT @ incoming)
            of_k.append(of_scores.mT @ q.float() * (1 if fault == "no scale" else scale))
            if not (fault == "a tile lost" and start == 64):
                of_q = of_q + of_scores @ k[..., tile, :].float() * scale
        return spoiled(of_q, fault).to(q.dtype), *(torch.cat(each, -2).to(q.dtype) for each in (of_k, of_v)), None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(context, gate, up, fault):
        context.save_for_backward(gate, up)
        context.fault = fault
        return any_kernel.silu_mul(gate, up)

    @staticmethod
    def backward(context, incoming):
        (gate, up), fault = (each.float() for each in context.saved_tensors), context.fault
        sigmoid, dtype = gate.sigmoid(), incoming.dtype
        slope = sigmoid * (1 + gate * (1 - sigmoid) * (fault != "half the derivative"))
        gradients = spoiled(incoming * up * slope, fault).to(dtype), (incoming * gate * sigmoid).to(dtype)
        return *gradients[:: -1 if fault == "the gradients swapped" else 1], None


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, targets, fault):
        lse = logits.float().logsumexp(-1, keepdim=True)
        context.save_for_backward(logits, targets, lse)
        context.fault = fault
        return (lse - logits.float().gather(1, targets[:, None])).mean()

    @staticmethod
    def backward(context, incoming):
        (logits, targets, lse), fault = context.saved_tensors, context.fault
        hot = F.one_hot(targets.roll(int(fault == "the wrong targets")), logits.shape[1])
        scale = (1 if fault == "the incoming gradient ignored" else incoming) / (
            len(logits) + (fault == "a count off by one")
        )
        return spoiled(((logits.float() - lse).exp() - hot) * scale, fault).to(logits.dtype), None, None


@dataclass(frozen=True)
class Training:
    """`inputs` takes a function that draws values and a dtype. `handwritten` takes the inputs and then a fault."""

    inputs: Callable
    reference: Callable
    right: dict
    handwritten: Callable | None = None
    faults: tuple = ()

    def leaves(self, draw, dtype):
        return [each.requires_grad_() if each.is_floating_point() else each for each in self.inputs(draw, dtype)]

    def with_fault(self, fault):
        return lambda *inputs: self.handwritten(*inputs, fault)

    @property
    def right_kernels(self):
        return self.right | ({"handwritten": self.with_fault(None)} if self.handwritten else {})


def norm_inputs(draw, dtype, rows=200, width=512):
    return any_kernel.norm_inputs(draw, dtype, rows, width)[:2]


def layer_norm(x, weight):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float()).to(x.dtype)


def rms_norm(x, weight):
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), 1e-5).to(x.dtype)


def mlp_inputs(draw, dtype):
    return draw(96, 128).to(dtype), *((draw(*shape, weights=True) / 12).to(dtype) for shape in ((256, 128), (64, 256)))


def with_a_kink(kink):
    """The reference keeps its hidden values in float32, where torch's own kernel rounds them."""

    def mlp(x, first, second, cast=torch.Tensor.float):
        return (kink(cast(x) @ cast(first).T) @ cast(second).T).to(x.dtype)

    def narrow(x, first, second):
        return (kink(x.float() @ first.float().T).to(x.dtype) @ second.T).to(x.dtype)

    def own(x, first, second):
        return kink(x @ first.T) @ second.T

    return Training(mlp_inputs, own, {"torch": own, "wide": mlp, "fused": narrow})


def convolution(x, weight, bias):
    return F.conv2d(x, weight, bias, stride=2, padding=1)


def widely(function):
    return lambda *inputs: function(*(each.float() for each in inputs)).to(inputs[0].dtype)


_NORM_FAULTS = ("no projection", "the wrong centring", "no weight", "a row left out", "no gradient", "strides ignored")
_NORM_FAULTS += ("the incoming gradient overwritten", *GENERAL_FAULTS)
TRAINING = {
    "LayerNorm": Training(norm_inputs, layer_norm, {}, lambda x, w, fault: Norm.apply(x, w, True, fault), _NORM_FAULTS),
    "RMSNorm": Training(
        norm_inputs,
        rms_norm,
        {"torch": lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-5)},
        lambda x, weight, fault: Norm.apply(x, weight, False, fault),
        _NORM_FAULTS,
    ),
    "attention": Training(
        lambda draw, dtype: any_kernel.attention_inputs(draw, dtype, 160, 160),
        any_kernel.attention,
        {"torch": any_kernel.sdpa},
        Flash.apply,
        ("no delta", "delta 5% off", "a mask off by one", "no scale", "a tile lost", *GENERAL_FAULTS),
    ),
    "SwiGLU": Training(
        lambda draw, dtype: any_kernel.gated_inputs(draw, dtype, 33, 1024),
        any_kernel.silu_mul,
        {"torch": lambda gate, up: F.silu(gate) * up},
        SwiGlu.apply,
        ("half the derivative", "the gradients swapped", *GENERAL_FAULTS),
    ),
    "GELU-mul": Training(
        lambda draw, dtype: any_kernel.gated_inputs(draw, dtype, 33, 1024),
        any_kernel.gelu_mul,
        {"torch": lambda gate, up: F.gelu(gate) * up},
    ),
    "cross entropy": Training(
        lambda draw, dtype: (draw(24, 2000).to(dtype), torch.arange(24) * 83),
        lambda logits, targets: F.cross_entropy(logits.float(), targets),
        {},
        CrossEntropy.apply,
        ("the wrong targets", "the incoming gradient ignored", "a count off by one", *GENERAL_FAULTS),
    ),
    "softmax": Training(
        lambda draw, dtype: (draw(33, 1000).to(dtype),),
        widely(lambda x: x.softmax(-1)),
        {"torch": lambda x: x.softmax(-1)},
    ),
    "ReLU MLP": with_a_kink(torch.relu),
    "in-place ReLU MLP": with_a_kink(torch.relu_),
    "clamp MLP": with_a_kink(lambda x: x.clamp(-0.7, 0.7)),
    "abs MLP": with_a_kink(torch.abs),
    "convolution": Training(
        lambda draw, dtype: (
            draw(4, 8, 12, 12).to(dtype),
            *((draw(*shape, weights=True) / 8).to(dtype) for shape in ((16, 8, 3, 3), (16,))),
        ),
        convolution,
        {"torch": widely(convolution)},
    ),
    "MoE": Training(
        lambda draw, dtype: any_kernel.moe_inputs(draw, dtype, 48, 64, 32, 4),
        any_kernel.moe,
        {
            "torch": lambda *inputs: any_kernel.moe(*inputs, wide=False),
            "wide router": any_kernel.moe_with_a_wide_router,
        },
    ),
}
