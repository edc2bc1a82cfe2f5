"""`check_kernel` on kernels that we did not write. It prints each failure, to be confirmed by a direct call.

Triton's interpreter is slow and has no bfloat16 arithmetic, so those kernels get small sizes, in float16 or float32.

pip install transformers && pip install --no-deps vllm sglang liger-kernel
python -m benchmarks.foreign_sweeps [WORD ...], to run only the kernels whose names hold one of the words
"""

import sys
import time
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.foreign_kernels import liger, vllm_experts
from benchmarks.foreign_sources import sglang, vllm
from tests.kernels import swept
from tests.kernels.swept import Swept

PAGE, HEADS, WIDTH, SPLITS, GROUP = 16, 2, 32, 2, 32


def paged_inputs(sequences, longest, dtype=torch.float16):
    pages = -(-longest // PAGE)
    keys, values = torch.randn(2, sequences * pages, PAGE, HEADS, WIDTH).to(dtype)
    lengths = torch.randint(1, longest + 1, (sequences,), dtype=torch.int32)
    lengths[0] = longest
    table = torch.randperm(sequences * pages, dtype=torch.int32).view(sequences, pages)
    return torch.randn(sequences, HEADS, WIDTH).to(dtype), keys, values, table, lengths


def paged_attention(q, keys, values, table, lengths):
    rows = []
    for query, pages, length in zip(q.float(), table, lengths.tolist(), strict=True):
        k, v = (cache[pages].flatten(0, 1)[:length].float() for cache in (keys, values))
        rows.append(torch.einsum("ht,thd->hd", (torch.einsum("hd,thd->ht", query, k) / WIDTH**0.5).softmax(-1), v))
    return torch.stack(rows).to(q.dtype)


def vllm_decode(q, keys, values, table, lengths):
    out, lse, partials = torch.empty_like(q), torch.empty(q.shape[:2]), torch.empty(len(q), HEADS, SPLITS, WIDTH + 1)
    run = vllm("v1/attention/ops/triton_decode_attention.py").decode_attention_fwd
    run(q, keys, values, out, lse, table, lengths, partials, SPLITS, WIDTH**-0.5, PAGE)
    return out


def sglang_decode(q, keys, values, table, lengths):
    slots = (table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
    indices = torch.cat([row[:length] for row, length in zip(slots, lengths, strict=True)])
    out, starts = torch.empty_like(q), F.pad(lengths.cumsum(0), (1, 0))
    partials = torch.empty(len(q), HEADS, SPLITS, WIDTH), torch.empty(len(q), HEADS, SPLITS)
    splits, caches = torch.full((len(q),), SPLITS), (keys.flatten(0, 1), values.flatten(0, 1))
    run = sglang("kernels/ops/attention/decode_attention.py").decode_attention_fwd_normal
    run(q, *caches, out, starts, indices, *partials, splits, SPLITS, WIDTH**-0.5, 1.0)
    return out


def liger_add_and_norm(x, residual, weight):
    normed, total = liger("fused_add_rms_norm").LigerFusedAddRMSNormFunction.apply(x, residual, weight, 1e-6)
    x.copy_(normed)
    residual.copy_(total)


def rope_inputs(tokens, half):
    angles = (torch.arange(tokens)[:, None] * 10_000 ** (-torch.arange(half) / half)).repeat(1, 2)[None]
    return *torch.randn(2, 1, tokens, 2, 2 * half).half().transpose(2, 3), angles.cos().half(), angles.sin().half()


def rope(q, k, cos, sin):
    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turned(q), turned(k)


def moe_inputs(tokens, hidden):
    x, gate_up, down, weights, chosen = swept.moe_inputs(tokens, hidden, 32, 3)
    return x.half(), gate_up.half(), down.half(), weights, chosen


def liger_moe(x, gate_up, down, weights, chosen):
    return liger("fused_moe").LigerFusedMoEFunction.apply(x, gate_up, down, chosen.int(), weights)


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def int4_inputs(m, n, k):
    scales_and_zeros = torch.stack([torch.rand(k // GROUP, n) / 8, torch.randn(k // GROUP, n) / 8], -1).bfloat16()
    return torch.randn(m, k).bfloat16(), torch.randint(0, 16, (n, k), dtype=torch.int32), scales_and_zeros


def int4_linear(x, weights, scales_and_zeros):
    scales, zeros = scales_and_zeros.float().repeat_interleave(GROUP, 0).unbind(-1)
    return (x.float() @ ((weights.T - 8) * scales + zeros)).to(x.dtype)


def torch_int4(x, weights, scales_and_zeros):
    packed = torch._convert_weight_to_int4pack_for_cpu(weights, 1)
    return torch._weight_int4pack_mm_for_cpu(x, packed, GROUP, scales_and_zeros)


def with_gradients(dtype, *shapes):
    """A `make`. Each shape is a string of the letters t and h, for tokens and hidden."""

    def make(tokens, hidden):
        sizes = [[{"t": tokens, "h": hidden}[letter] for letter in shape] for shape in shapes]
        return [torch.randn(size).to(dtype).requires_grad_() for size in sizes]

    return make


def layer_norm(x, weight, bias):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), 1e-6).to(x.dtype)


def liger_swiglu(gate, up):
    return liger("swiglu").LigerFusedGateUpSiLUMulFunction.apply(torch.cat([gate, up], -1))


def training_kernels(dtype):
    """Liger's kernels work in place, on the incoming gradient or on what they saved."""
    sizes, options = {"tokens": [1, 5], "hidden": [24, 64, 200]}, {"may_overwrite": True}
    kernels = {
        "RMSNorm": (("th", "h"), swept.rms_norm, lambda *x: liger("rms_norm").LigerRMSNormFunction.apply(*x, 1e-6)),
        "LayerNorm": (
            ("th", "h", "h"),
            layer_norm,
            lambda *x: liger("layer_norm").LigerLayerNormFunction.apply(*x, 1e-6),
        ),
        "SwiGLU": (("th", "th"), lambda a, b: F.silu(a) * b, liger_swiglu),
    }
    for name, (shapes, reference, kernel) in kernels.items():
        yield (
            f"Liger {name} gradients, {dtype}",
            Swept(with_gradients(dtype, *shapes), reference, kernel, sizes, options),
        )


DECODING, SMALL = {"sequences": [1, 2], "longest": range(1, 150)}, {"tokens": [1, 3, 18], "hidden": range(32, 161, 32)}
# With other K, torch's int8 kernel kills the process.
LINEAR = {"m": range(1, 2049), "n": range(16, 4097, 16), "k": range(32, 8193, 32)}
PACKED = {"contiguous_only": True}
KERNELS = {
    **{
        f"{name} paged attention, {dtype}": Swept(
            partial(paged_inputs, dtype=dtype), paged_attention, kernel, DECODING, PACKED
        )
        for name, kernel in (("vLLM", vllm_decode), ("SGLang", sglang_decode))
        for dtype in (torch.float16, torch.float32)
    },
    "Liger add and norm": Swept(
        lambda tokens, hidden: (torch.randn(tokens, hidden).half(), *swept.norm_inputs(tokens, hidden, torch.float16)),
        swept.add_and_norm,
        liger_add_and_norm,
        {"tokens": [1, 3, 9], "hidden": range(8, 4097, 8)},
    ),
    "Liger RoPE": Swept(
        rope_inputs,
        rope,
        lambda q, k, cos, sin: liger("rope").LigerRopeFunction.apply(q.clone(), k.clone(), cos, sin),
        {"tokens": [1, 3, 9], "half": range(4, 65, 4)},
    ),
    "vLLM fused MoE": Swept(moe_inputs, swept.moe, vllm_experts, SMALL, {"contiguous_only": ["weights"]}),
    "Liger fused MoE": Swept(moe_inputs, swept.moe, liger_moe, SMALL),
    "torch _int_mm": Swept(
        lambda m, n, k: (codes(m, k), codes(k, n)), lambda a, b: (a.double() @ b.double()).int(), torch._int_mm, LINEAR
    ),
    "torch _weight_int8pack_mm": Swept(
        lambda m, n, k: (torch.randn(m, k).bfloat16(), codes(n, k), (torch.rand(n) / 64).bfloat16()),
        lambda x, weights, scales: (x.float() @ weights.float().T * scales).to(x.dtype),
        torch._weight_int8pack_mm,
        LINEAR,
        PACKED,
    ),
    "torch _weight_int4pack_mm_for_cpu": Swept(int4_inputs, int4_linear, torch_int4, LINEAR, PACKED),
    "torch log_softmax": Swept(
        lambda tokens, hidden: torch.randn(tokens, hidden).bfloat16(),
        lambda x: x.float().log_softmax(-1).to(x.dtype),
        partial(torch.log_softmax, dim=-1),
        swept.TOKENS_AND_HIDDEN,
    ),
    **dict(training_kernels(torch.float16)),
    **dict(training_kernels(torch.float32)),
}

if __name__ == "__main__":
    for name, case in KERNELS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            start, verdict = time.perf_counter(), case.verdict()
            outcome = f"passed, {verdict.tolerance_used:.0%} of the tolerance" if verdict else f"FAILED: {verdict}"
            print(f"{name} ({time.perf_counter() - start:.0f} s): {outcome}", flush=True)
