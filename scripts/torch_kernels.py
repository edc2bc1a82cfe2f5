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


def test_a_compiled_backward_pass_is_checked_at_every_size(device):
    make = lambda tokens: leaves((tokens, 512), (512,))  # noqa: E731
    cf.check_kernel(torch.compile(rms_norm), rms_norm, make, sizes={"tokens": [1, 7, 256]}, time_limit=SECONDS)


def test_cuda_graphs(device):
    kernel = torch.compile(rms_norm, mode="reduce-overhead")
    make = lambda: (torch.randn(16, 512).bfloat16(), torch.randn(512).bfloat16())  # noqa: E731
    cf.check_kernel(kernel, rms_norm, make, contiguous_only=True, time_limit=SECONDS)


@pytest.mark.parametrize("operands", [None, "tf32"])
def test_float32_products_follow_the_flags(operands, device):
    def reference(image, weight):
        return F.conv2d(image, weight).flatten(2).mT @ weight.flatten(1)

    make = lambda: (torch.randn(2, 32, 16, 16), torch.randn(64, 32, 3, 3))  # noqa: E731
    cf.check_kernel(reference, reference, make, matmul_operands=operands, time_limit=SECONDS)


def test_views_of_fp8_inputs(device):
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("it needs fp8 tensor cores")

    def kernel(a, b):
        one = torch.ones((), device=a.device)
        a, b = (x if x.stride(1) == 1 else x.contiguous() for x in (a, b))
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)

    def make(tokens):
        return [torch.randn(rows, 1024).to(torch.float8_e4m3fn) for rows in (tokens, 256)]

    reference = lambda a, b: (a.float() @ b.float().T).bfloat16()  # noqa: E731
    cf.check_kernel(kernel, reference, make, sizes={"tokens": [1, 16, 200]}, fast_accum=True, time_limit=SECONDS)


def test_atomics_and_views_of_indices(device):
    def combine(outputs, weights, tokens):
        sums = torch.zeros(16, outputs.shape[1], device=outputs.device)
        return sums.index_add_(0, tokens.flatten(), outputs.float() * weights).to(outputs.dtype)

    def make():
        return torch.randn(512, 256).bfloat16(), torch.rand(512, 1), torch.randint(16, (64, 8))

    cf.check_kernel(combine, combine, make, time_limit=SECONDS)


def test_a_scripted_reference(device):
    def gated(x, bias):
        return (x + bias) * torch.tanh(0.8 * (x + bias))

    cf.check_kernel(gated, torch.jit.script(gated), lambda: list(torch.randn(2, 16, 512)), time_limit=SECONDS)
