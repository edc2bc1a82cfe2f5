"""Kernels that compute something and then quantise it. Run with `pytest examples/fused-quantisers`.

Give `assert_quantized` your own float64 reference for the value before quantising. `slack` is how far the kernel's
value may be from that: 2^-8 for each rounding to bf16, and about 2^-20 for a few steps in float32.
"""

import pytest
import torch
from torch.nn.functional import rms_norm, silu

import conformance as cf

pytestmark = pytest.mark.sku


def quantize(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


def test_silu_mul(device):
    gate, up = torch.randn(2, 33, 14_336, device=device).bfloat16()
    data, scales = quantize(silu(gate) * up)  # rounds to bf16 twice
    cf.assert_quantized(data, scales, silu(gate.double()) * up.double(), slack=2 * 2**-8)


@pytest.mark.sku(expects_mismatch=True)
def test_rms_norm(device):
    x, weight = torch.randn(4, 7, 4096, device=device).bfloat16(), torch.rand(4096, device=device) + 0.5
    reference = rms_norm(x.double(), [4096], weight.double(), 1e-6)
    cf.assert_quantized(*quantize(rms_norm(x.float(), [4096], weight, 1e-6)), reference, slack=2**-20)

    with_another_epsilon = quantize(rms_norm(x.float(), [4096], weight, 1e-5))
    with pytest.raises(cf.Mismatch):
        cf.assert_quantized(*with_another_epsilon, reference, slack=2**-20)
