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


def in_float64(reference, inputs):
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
        reference(*(each.double() for each in inputs))
    torch.set_default_dtype(default)


if __name__ == "__main__":
    print("| Reference | Time, in float64 runs | Memory, in float64 runs |\n|---|---|---|")
    for name, (reference, make) in CASES.items():
        inputs = make(kernels.drawn("normal", 0), torch.bfloat16)
        actual = reference(*(each.float() for each in inputs)).bfloat16()
        peers = {
            "float64": partial(in_float64, reference, inputs),
            "ours": partial(cf.assert_matches, actual, reference, *inputs, sku="h100"),
        }
        seconds = median_seconds(peers, rounds=1)
        memory = {}
        for peer, run in peers.items():
            gc.collect()
            memory[peer] = peak_bytes("cpu", run)
        time, space = seconds["ours"] / seconds["float64"], memory["ours"] / memory["float64"]
        print(f"| {name} | {time:.0f} ({seconds['ours']:.1f} s) | {space:.1f} |", flush=True)
