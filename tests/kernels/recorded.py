"""Triton kernels that are run both on a GPU and emulated as that GPU, and the recordings that such a run leaves."""

from dataclasses import dataclass, field
from functools import partial

import torch

import conformance as cf
from tests.kernels import in_triton
from tests.kernels.in_triton import E4M3


@dataclass(frozen=True)
class Compared:
    """`is_exact` says that the emulator models every step, so the bits must agree."""

    kernel: object
    reference: object
    shapes: list
    dtype: torch.dtype = torch.bfloat16
    is_exact: bool = False
    options: dict = field(default_factory=dict)

    def inputs(self):
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(shape, generator=generator).to(self.dtype) for shape in self.shapes]


def rms_norm(x, weight):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def attention(q, k, v):
    return (q.float() @ k.float().mT / q.shape[-1] ** 0.5).softmax(-1).to(q.dtype) @ v


def fp8_product(a, b, promote):
    one = torch.ones(1, device=a.device)
    return in_triton.scaled_mm(a, b, one, one, torch.float32, promote=promote)


def product(a, b):
    return a.float() @ b.float()


OPERANDS = [(16, 1024), (1024, 32)]
COMPARED = {
    "add": Compared(in_triton.add, torch.add, [(3000,)] * 2, is_exact=True),
    "rms-norm": Compared(in_triton.rms_norm, rms_norm, [(4, 4096), (4096,)]),
    "attention": Compared(in_triton.attention, attention, [(1, 100, 64)] * 3),
    "fp8-promoted": Compared(partial(fp8_product, promote=128), product, OPERANDS, E4M3, True, {"fast_accum": True}),
    "fp8-unpromoted": Compared(partial(fp8_product, promote=None), product, OPERANDS, E4M3, True),
}


def judged(name, inputs):
    """The result, and whether it passes."""
    case = COMPARED[name]
    result = case.kernel(*inputs)
    return result.cpu(), bool(cf.assert_matches(result, case.reference, *inputs, raises=False, **case.options))


def against_the_emulator(recording):
    """How many outputs have other bits in the emulator, and whether the verdict there is the same."""
    with cf.emulate.gpu(recording["sku"]):
        result, passes = judged(recording["kernel"], recording["inputs"])
    unequal = result.view(torch.uint8) != recording["result"].view(torch.uint8)
    return int(unequal.view(result.numel(), -1).any(1).sum()), passes == recording["passes"]


def record(name, sku, device):
    inputs = COMPARED[name].inputs()
    result, passes = judged(name, [x.to(device) for x in inputs])
    return {"kernel": name, "sku": sku, "inputs": inputs, "result": result, "passes": passes}
