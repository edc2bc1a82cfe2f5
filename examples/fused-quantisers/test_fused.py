"""Kernels that compute something and then quantise it. Run with `pytest examples/fused-quantisers`.

Give `assert_quantized` a plain torch function for the value before quantising, and then its arguments. How far the
kernel's own value may be from that is derived from the function.
"""

import pytest
import torch
from torch.nn.functional import layer_norm, silu

import conformance as cf

pytestmark = pytest.mark.sku


def quantize(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


def silu_mul(gate, up):
    return silu(gate.float()) * up.float()


def test_silu_mul(device):
    gate, up = torch.randn(2, 33, 14_336, device=device).bfloat16()
    data, scales = quantize(silu(gate) * up)  # rounds to bf16 twice on the way
    cf.assert_quantized(data, scales, silu_mul, gate, up)


def norm(x, weight, bias):
    """The kernel rounds to bf16 before it adds the bias, so the reference has to say so."""
    return layer_norm(x.float(), [4096], weight.float()).to(x.dtype).float() + bias.float()


@pytest.mark.sku(expects_mismatch=True)
def test_layer_norm(device):
    x = torch.randn(4, 7, 4096, device=device).bfloat16()
    weight, bias = torch.randn(2, 4096, device=device).bfloat16()
    normed = layer_norm(x, [4096], weight)
    cf.assert_quantized(*quantize(normed + bias), norm, x, weight, bias)

    with pytest.raises(cf.Mismatch):
        cf.assert_quantized(*quantize(normed), norm, x, weight, bias)
