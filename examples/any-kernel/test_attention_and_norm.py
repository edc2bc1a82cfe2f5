"""Attention and RMSNorm with no hand-written tolerance. Run with `pytest examples/any-kernel`.

torch's own kernels stand in for yours.
"""

import pytest
import torch
import torch.nn.functional as F

import conformance as cf

pytestmark = pytest.mark.sku


def reference_attention(q, k, v):
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return (scores.masked_fill(future, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def reference_rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def test_attention(device):
    q, k, v = torch.randn(3, 1, 4, 256, 128, device=device).bfloat16()
    cf.assert_matches(F.scaled_dot_product_attention(q, k, v, is_causal=True), reference_attention, q, k, v)


def test_rms_norm(device):
    x, weight = torch.randn(33, 4096, device=device).bfloat16(), torch.rand(4096, device=device).bfloat16()
    cf.assert_matches(F.rms_norm(x, [4096], weight, 1e-6), reference_rms_norm, x, weight)


@pytest.mark.sku(expects_mismatch=True)
def test_a_softmax_scale_that_is_2_percent_off_is_caught(device):
    q, k, v = torch.randn(3, 1, 4, 256, 128, device=device).bfloat16()
    wrong = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.02 / 128**0.5)
    with pytest.raises(cf.Mismatch, match="times the expected rounding error"):
        cf.assert_matches(wrong, reference_attention, q, k, v)
