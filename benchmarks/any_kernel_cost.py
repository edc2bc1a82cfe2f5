"""What `assert_matches` costs at LLM shapes, beside one plain run of the same reference in float64.

Usage: python -m benchmarks.any_kernel_cost
"""

import gc
from functools import partial
from unittest import mock

import torch

import conformance as cf
from benchmarks.timing import median_seconds
from conformance.engine.large_shapes import peak_bytes
from conformance.ops.derived.tracing.wide import is_float
from tests.kernels import any_kernel as kernels

CASES = {
    "Causal attention, 8 heads, 1,024 x 1,024": (
        kernels.attention,
        partial(kernels.attention_inputs, queries=1024, keys=1024, heads=8, width=128),
    ),
    "Decode attention, 32 heads, 4,096 keys": (
        kernels.attention,
        partial(kernels.attention_inputs, queries=1, keys=4096, heads=32, width=128),
    ),
    "RMSNorm, 2,048 x 4,096": (kernels.rms_norm, partial(kernels.norm_inputs, rows=2048)),
    "SiLU-mul, 512 x 14,336": (kernels.silu_mul, partial(kernels.gated_inputs, rows=512, width=14_336)),
    "MoE, 256 tokens, 8 experts of 2,048 x 1,024": (
        kernels.moe,
        partial(kernels.moe_inputs, tokens=256, width=2048, inner=1024),
    ),
}


def paged_decode(q, keys, values, blocks):
    return kernels.attention(q, *(cache[blocks].flatten(0, 1).transpose(0, 1)[None] for cache in (keys, values)))


def paged_inputs(draw, dtype):
    caches = [draw(64, 16, 8, 128).to(dtype).repeat(256, 1, 1, 1) for _ in range(2)]
    return draw(1, 8, 1, 128).to(dtype), *caches, torch.arange(0, 16_384, 64)


CASES["Paged decode, 4,096 keys from a cache of 1 GiB"] = paged_decode, paged_inputs
# What is judged is a kernel that rounds as real ones do. By default that is the reference itself.
KERNELS = {kernels.attention: kernels.flash, kernels.moe: partial(kernels.moe, wide=False)}


def in_float64(reference, inputs):
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
        # A cache is read in its own type, and only the part that is read is widened.
        reference(*(value.double() if is_float(value) and reference is not paged_decode else value for value in inputs))
    torch.set_default_dtype(default)


if __name__ == "__main__":
    print("| Reference | Time, in float64 runs | Peak memory, in MiB |\n|---|---|---|")
    for name, (reference, make) in CASES.items():
        inputs = make(kernels.drawn("normal", 0), torch.bfloat16)
        actual = KERNELS.get(reference, reference)(*inputs)
        peers = {
            "float64": partial(in_float64, reference, inputs),
            "ours": partial(cf.assert_matches, actual, reference, *inputs, sku="h100"),
        }
        seconds = median_seconds(peers, rounds=3)
        memory = {}
        for peer, run in peers.items():
            gc.collect()
            memory[peer] = peak_bytes("cpu", run)
        time, space = seconds["ours"] / seconds["float64"], f"{memory['ours'] >> 20} against {memory['float64'] >> 20}"
        print(f"| {name} | {time:.0f} ({seconds['ours']:.1f} s) | {space} |", flush=True)
