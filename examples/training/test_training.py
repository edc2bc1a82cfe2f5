"""Gradients of a norm, of a kernel with dropout, and of an fp8 linear layer. Run with `pytest examples/training`.

Plain torch code stands in for your kernels.
"""

import pytest
import torch
import torch.nn.functional as F

import conformance as cf

pytestmark = pytest.mark.sku


def test_a_norm_at_many_sizes():
    def make(tokens, hidden):
        return torch.randn(tokens, hidden).bfloat16().requires_grad_(), torch.randn(hidden).bfloat16().requires_grad_()

    def reference(x, weight):
        wide = x.float()
        return (weight * wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def kernel(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    cf.check_kernel(kernel, reference, make, sizes={"tokens": [1, 5, 33], "hidden": [64, 1000]})


def test_dropout(device):
    """The reference may not draw random numbers, so it is given the mask that the kernel uses."""

    def kernel(x):
        torch.manual_seed(7)
        return torch.native_dropout(F.gelu(x).contiguous(), 0.1, True)

    x = torch.randn(64, 1024, device=device).bfloat16().requires_grad_()
    _, mask = kernel(x)
    cf.assert_gradients_match(lambda x: kernel(x)[0], lambda x: F.gelu(x) * mask / 0.9, x)


def in_fp8(x, dtype=torch.float8_e4m3fn):
    """The codes, as float32, and the one scale."""
    scale = x.float().abs().amax().clamp(min=1e-12) / torch.finfo(dtype).max
    return (x.float() / scale).to(dtype).float(), scale


def fp8_linear(product):
    """A linear layer that quantises the operands of all three products."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return product(*in_fp8(x), *in_fp8(weight.T)).to(x.dtype)

        @staticmethod
        def backward(context, incoming):
            x, weight = context.saved_tensors
            codes, scale = in_fp8(incoming, torch.float8_e5m2)
            return product(codes, scale, *in_fp8(weight)).to(x.dtype), product(codes.T, scale, *in_fp8(x)).to(x.dtype)

    return Linear.apply


def test_an_fp8_linear(device):
    """The reference spells out the recipe, backward pass included. Its quantisations are replayed, not allowed for."""
    reference = fp8_linear(lambda a, of_a, b, of_b: (a * of_a) @ (b * of_b))
    kernel = fp8_linear(lambda a, of_a, b, of_b: (a @ b) * (of_a * of_b))
    x, weight = (torch.randn(rows, 512, device=device).bfloat16().requires_grad_() for rows in (128, 256))
    cf.assert_gradients_match(kernel, reference, x, weight)
