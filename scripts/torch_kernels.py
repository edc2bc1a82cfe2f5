"""The checks for any kernel, on torch's own kernels. `gpu_run.py` runs this file with pytest.

A failure is a false alarm of ours, unless a direct call shows that torch is that imprecise.
"""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import conformance as cf

pytestmark = pytest.mark.sku
SECONDS = 40
BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH)


def attention(q, k, v):
    return ((q.float() @ k.float().mT / q.shape[-1] ** 0.5).softmax(-1) @ v.float()).to(q.dtype)


def rms_norm(x, weight):
    wide = x.float()
    return (weight * wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, weight):
    return F.layer_norm(x.float(), weight.shape, weight.float()).to(x.dtype)


def block(x, weight, up, down):
    return x + F.gelu(rms_norm(x, weight) @ up) @ down


NORMS = {
    "rms": (lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), rms_norm),
    "layer": (lambda x, weight: F.layer_norm(x, weight.shape, weight), layer_norm),
}


def leaves(*shapes, device=None, gain=1):
    return [(torch.randn(shape, device=device) * gain).bfloat16().requires_grad_() for shape in shapes]


@pytest.fixture(params=["default stream", "side stream"])
def stream(request, device):
    if request.param == "side stream" and device.type != "cuda":
        pytest.skip("it needs CUDA")
    with torch.cuda.stream(torch.cuda.Stream(device)) if request.param == "side stream" else nullcontext():
        yield


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_attention(backend, device, stream):
    def kernel(q, k, v):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v)

    def make(queries, keys):
        return [torch.randn(1, 2, length, 64).bfloat16() for length in (queries, keys, keys)]

    inputs = leaves(*[(1, 2, 256, 64)] * 3, device=device)
    try:
        result = kernel(*inputs)
    except RuntimeError as error:
        pytest.skip(str(error))
    cf.assert_matches(result, attention, *inputs)
    cf.assert_gradients_match(kernel, attention, *inputs, contiguous_only=True)
    sizes = {"queries": range(2, 2049), "keys": range(2, 4097)}
    cf.check_kernel(kernel, attention, make, sizes=sizes, contiguous_only=True, time_limit=SECONDS)


@pytest.mark.parametrize("name", NORMS)
def test_norm(name, device, stream):
    # On a CPU, torch's layer norm sums the weight's gradient in the weight's type.
    sums = "bfloat16" if (name, device.type) == ("layer", "cpu") else None
    sizes = {"tokens": range(1, 4097), "hidden": range(8, 16_385, 8)}
    make = lambda tokens, hidden: leaves((tokens, hidden), (hidden,))  # noqa: E731
    cf.check_kernel(*NORMS[name], make, sizes=sizes, sums=sums, time_limit=SECONDS)


def test_compiled_block(device, stream):
    inputs = leaves((128, 512), (512,), device=device) + leaves((512, 1024), (1024, 512), device=device, gain=1 / 32)
    cf.assert_gradients_match(torch.compile(block), block, *inputs, contiguous_only=True, reduced_reduction=True)
