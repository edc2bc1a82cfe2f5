"""Default checks of other projects' Triton kernels, unchanged, on an emulated H100.

It prints each verdict. A failure has to be confirmed by a direct call before it counts as the library's bug.

pip install einops && pip install --no-deps liger-kernel fla-core vllm sglang
python -m benchmarks.emulated_libraries [WORD ...], to run only the kernels whose names hold one of the words
"""

import ast
import re
import sys
import time
import warnings
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from hypothesis import assume

import conformance as cf
from benchmarks.foreign_sources import sglang, vllm
from tests.kernels import swept

E4M3 = torch.float8_e4m3fn
ROWS = {"tokens": range(1, 4097), "hidden": range(8, 8193, 8)}
SEQUENCES = {"tokens": range(1, 4097), "heads": [1, 4]}


def liger(name):
    return getattr(import_module("liger_kernel.transformers.functional"), f"liger_{name}")


def fla(module, name):
    return getattr(import_module(f"fla.{module}"), name)


def torchao(name):
    return getattr(import_module("torchao.prototype.blockwise_fp8_training.kernels"), f"triton_fp8_{name}")


def draw(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def rows(matrices, vectors=0, trains=True):
    def make(tokens, hidden):
        tensors = [*(draw(tokens, hidden) for _ in range(matrices)), *(draw(hidden) for _ in range(vectors))]
        return [tensor.requires_grad_(trains) for tensor in tensors]

    return make


def in_float32(function):
    """A reference that rounds only its result."""
    return lambda *xs: function(*(x.float() if x.is_floating_point() else x for x in xs)).to(xs[0].dtype)


def of_rows(kernel, reference, matrices=1, vectors=0, trains=True, **options):
    return cf.check_kernel(kernel, reference, rows(matrices, vectors, trains), sizes=ROWS, **options)


layer_norm = in_float32(lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias, 1e-6))
rms_norm = in_float32(lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6))
l2_norm = in_float32(lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6))
gated_norm = in_float32(lambda x, gate, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6) * F.silu(gate))


def cross_entropy(kernel):
    def make(tokens, classes):
        return draw(tokens, classes).requires_grad_(), torch.randint(classes, (tokens,), device="cuda")

    sizes = {"tokens": range(1, 4097), "classes": range(2, 131_073)}
    return cf.check_kernel(kernel, in_float32(F.cross_entropy), make, sizes=sizes, may_overwrite=True)


def group_norm():
    def make(batch, channels, length):
        return [x.float().requires_grad_() for x in (draw(batch, channels, length), draw(channels), draw(channels))]

    return cf.check_kernel(
        lambda x, weight, bias: liger("group_norm")(x, weight, bias, len(weight), 4, 1e-6),
        lambda x, weight, bias: F.group_norm(x, 4, weight, bias, 1e-6),
        make,
        sizes={"batch": range(1, 257), "channels": range(8, 1025, 8), "length": range(16, 65_537)},
    )


def linear_attention(kernel):
    def reference(q, k, v):
        scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()).tril() / 8
        return torch.einsum("bhts,bshd->bthd", scores.to(v.dtype).float(), v.float()).to(v.dtype)

    def make(tokens, heads):
        return [draw(1, tokens, heads, 64) for _ in "qkv"]

    return cf.check_kernel(lambda q, k, v: kernel(q, k, v)[0], reference, make, sizes=SEQUENCES)


def recurrence(kernel, decays_each_key, corrects=False):
    """Linear attention as a loop over tokens, with gradients. With `corrects` it is the delta rule."""

    def reference(q, k, v, log_decay, *strength):
        state, outputs = q.new_zeros(q.shape[2], 64, 64, dtype=torch.float32), []
        for query, key, value, gate, *beta in zip(
            *(x[0].float() for x in (q, k, v, log_decay, *strength)), strict=True
        ):
            state = state * gate.exp().view(len(state), -1, 1)
            if corrects:
                value = (value - (key[..., None] * state).sum(1)) * beta[0][:, None]
            state = state + key[..., None] * value[:, None]
            outputs.append((query[..., None] * state).sum(1) / 8)
        return torch.stack(outputs)[None].to(q.dtype)

    def make(tokens, heads):
        q, k, v = (draw(1, tokens, heads, 64) for _ in "qkv")
        log_decay = F.logsigmoid(torch.randn(1, tokens, heads, *[64] * decays_each_key, device="cuda")) / 16
        tensors = [q, k, v, log_decay]
        if corrects:
            tensors = [q, F.normalize(k.float(), dim=-1).bfloat16(), v, log_decay, draw(1, tokens, heads).sigmoid()]
        return [tensor.requires_grad_() for tensor in tensors]

    return with_its_offer(lambda *xs: kernel(*xs)[0], reference, make, sizes={"tokens": range(1, 257), "heads": [2]})


def with_its_offer(*args, **options):
    """If the failure offers a keyword, the check is made again with that one."""
    verdict = cf.check_kernel(*args, **options, raises=False)
    offer = re.search(r"pass (\w+)=(True|\"\w+\")\.", verdict.diagnosis)
    if verdict:
        return verdict
    print(f"With {offer[1]}={offer[2]}, as offered:" if offer else "", end=" ")
    return cf.check_kernel(*args, **options, **({offer[1]: ast.literal_eval(offer[2])} if offer else {}))


def causal_attention(q, k, v):
    heads_first = (x.transpose(0, 1).float() for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1).to(q.dtype)


def prefill(run):
    def kernel(q, k, v):
        out = torch.empty_like(q)
        run(q, k, v, out, torch.tensor([0], device="cuda"), torch.tensor([len(q)], device="cuda"), len(q))
        return out

    def make(tokens, heads):
        return [draw(tokens, heads, 64) for _ in "qkv"]

    return cf.check_kernel(kernel, causal_attention, make, sizes=SEQUENCES, contiguous_only=True)


def paged(kernel, groups=range(1, 33)):
    def make(sequences, length, kv_heads, group):
        *tensors, table, lengths = swept.paged_inputs(sequences, length, kv_heads, group, 64, 16, torch.bfloat16)
        return *tensors, table.int(), lengths.int()

    sizes = {"sequences": range(1, 257), "length": range(1, 8193), "kv_heads": range(1, 9), "group": groups}
    return cf.check_kernel(kernel, swept.paged_attention, make, sizes=sizes, contiguous_only=True)


def decode(q, keys, values, table, lengths):
    out, run = torch.empty_like(q), vllm("v1/attention/ops/triton_decode_attention.py").decode_attention_fwd
    totals, parts = (q.new_empty(*q.shape[:2], *rest, dtype=torch.float32) for rest in ((), (2, 65)))
    run(q, keys, values, out, totals, table, lengths, parts, 2, 0.125, 16)
    return out


def unified(q, keys, values, table, lengths):
    out, run = torch.empty_like(q), vllm("v1/attention/ops/triton_unified_attention.py").unified_attention
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device="cuda")
    longest, no_scales = table.shape[1] * 16, (None, None, None)
    run(q, keys, values, out, starts, 1, lengths, longest, 0.125, True, (-1, -1), table, 0, *no_scales, kv_quant_mode=0)
    return out


def merged(kernel):
    """Two parts of an attention, each with the logarithm of its total weight, become one."""

    def reference(first, first_total, second, second_total):
        share = (first_total - second_total).sigmoid()[..., None]
        return (first.float() * share + second.float() * (1 - share)).to(first.dtype)

    def make(tokens, heads):
        return [x for _ in range(2) for x in (draw(tokens, heads, 128), draw(tokens, heads).float())]

    return cf.check_kernel(kernel, reference, make, sizes=SEQUENCES, contiguous_only=True)


def vllm_merge(first, first_total, second, second_total):
    out, run = torch.empty_like(first), vllm("v1/attention/ops/triton_merge_attn_states.py").merge_attn_states
    run(out, first, first_total.T.contiguous(), second, second_total.T.contiguous())
    return out


def to_int8(kernel):
    def reference(x):
        scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
        return (x.float() / scales).round().to(torch.int8), scales

    return of_rows(lambda x: kernel(x)[:2], reference, trains=False, contiguous_only=True)


def vllm_scaled_mm():
    run = vllm("model_executor/layers/quantization/compressed_tensors/triton_scaled_mm.py").triton_scaled_mm
    return cf.check_scaled_mm(lambda a, b, scale_a, scale_b, out_dtype, **_: run(a, b, scale_a, scale_b, out_dtype))


def torchao_gemm(step):
    def make(m, n, k):
        assume(m > 1 and n > 128 and k > 128)  # its tests of the layouts refuse a length of 1
        scales = (torch.rand(-(-k // 128), m).T + 0.5, torch.rand(-(-n // 128), -(-k // 128)).T + 0.5)
        return draw(m, k).to(E4M3), draw(n, k).to(E4M3).T, *scales

    def reference(a, b, scale_a, scale_b):
        scale_b = scale_b.repeat_interleave(128, 1)[:, : b.shape[1]]
        blocks = zip(a.split(128, 1), b.split(128), scale_a.T, scale_b, strict=True)
        return sum(x.float() @ y.float() * left[:, None] * right for x, y, left, right in blocks)

    sizes = {"m": range(step, 4097, step), "n": range(256, 4097, 128), "k": range(192, 4097, 64)}
    return cf.check_kernel(torchao("gemm_1x128_128x128"), reference, make, sizes=sizes, contiguous_only=True)


def torchao_quantizer(name, block):
    return cf.check_quantize(
        torchao(f"blockwise_{name}"), block=block, contiguous_only=True, multiple_of=128, nan="dropped"
    )


def elementwise(name):
    return getattr(sglang("kernels/ops/elementwise/elementwise.py"), name)


def vllm_gated_norm(x, gate, weight):
    return vllm("model_executor/layers/mamba/ops/layernorm_gated.py").rms_norm_gated(x, weight, None, gate, 1e-6)


CHECKS = {
    "Liger RMSNorm": lambda: of_rows(partial(liger("rms_norm"), eps=1e-6, in_place=False), swept.rms_norm, 1, 1),
    "Liger LayerNorm": lambda: of_rows(partial(liger("layer_norm"), eps=1e-6), layer_norm, 1, 2),
    "Liger SwiGLU": lambda: of_rows(liger("swiglu"), lambda a, b: F.silu(a) * b, 2, may_overwrite=True),
    "Liger GeGLU": lambda: of_rows(
        liger("geglu"), lambda a, b: F.gelu(a, approximate="tanh") * b, 2, may_overwrite=True
    ),
    "Liger squared ReLU": lambda: of_rows(liger("relu_squared"), lambda x: x.relu().square()),
    "Liger softmax": lambda: of_rows(liger("softmax"), lambda x: x.softmax(-1)),
    "Liger cross entropy": lambda: cross_entropy(liger("cross_entropy")),
    "Liger group norm": group_norm,
    "FLA RMSNorm": lambda: of_rows(
        partial(fla("modules.norm.layernorm", "rms_norm"), bias=None, eps=1e-6), rms_norm, 1, 1
    ),
    "FLA LayerNorm": lambda: of_rows(partial(fla("modules.norm.layernorm", "layer_norm"), eps=1e-6), layer_norm, 1, 2),
    "FLA L2 norm": lambda: of_rows(fla("modules.norm.l2norm", "l2norm"), l2_norm),
    "FLA SwiGLU": lambda: of_rows(fla("modules.activations", "swiglu"), lambda a, b: F.silu(a) * b, 2),
    "FLA sigmoid": lambda: of_rows(fla("modules.activations", "sigmoid"), torch.sigmoid),
    "FLA log sigmoid": lambda: of_rows(fla("modules.activations", "logsigmoid"), F.logsigmoid),
    "FLA cumulative sum": lambda: cf.check_kernel(
        fla("ops.utils.cumsum", "chunk_global_cumsum"),
        lambda x: x.float().cumsum(1),
        lambda tokens, heads: draw(2, tokens, heads),
        sizes=SEQUENCES,
    ),
    "FLA chunked linear attention": lambda: linear_attention(fla("ops.simple_gla", "chunk_simple_gla")),
    "FLA chunked gated attention": lambda: recurrence(fla("ops.gla", "chunk_gla"), True),
    "FLA chunked delta rule": lambda: recurrence(fla("ops.gated_delta_rule", "chunk_gated_delta_rule"), False, True),
    "torchao quantiser of rows": lambda: torchao_quantizer("act_quant_lhs", (1, 128)),
    "torchao quantiser of columns": lambda: torchao_quantizer("act_quant_rhs", (128, 1)),
    "torchao quantiser of weights": lambda: torchao_quantizer("weight_quant_rhs", (128, 128)),
    "torchao blockwise GEMM": lambda: torchao_gemm(1),
    "torchao blockwise GEMM, whole tiles of M": lambda: torchao_gemm(256),
    "vLLM prefill attention": lambda: prefill(
        vllm("v1/attention/ops/triton_prefill_attention.py").context_attention_fwd
    ),
    # vLLM has one kernel for heads that share their keys, and another for those that do not.
    "vLLM decode attention": lambda: paged(decode, [1]),
    "vLLM grouped decode attention": lambda: paged(decode, range(2, 33)),
    "vLLM unified attention": lambda: paged(unified),
    "vLLM merge of attentions": lambda: merged(vllm_merge),
    "vLLM gated RMSNorm": lambda: of_rows(vllm_gated_norm, gated_norm, 2, 1, trains=False),
    "vLLM int8 quantiser": lambda: to_int8(
        vllm("model_executor/layers/quantization/utils/int8_utils.py").per_token_quant_int8
    ),
    "vLLM scaled GEMM": vllm_scaled_mm,
    "SGLang prefill attention": lambda: prefill(
        sglang("kernels/ops/attention/prefill_attention.py").context_attention_fwd
    ),
    "SGLang merge of attentions": lambda: merged(
        lambda *parts: sglang("kernels/ops/attention/merge_state.py").merge_state_triton(*parts)[0]
    ),
    "SGLang sigmoid gate": lambda: of_rows(
        elementwise("fused_sigmoid_mul"), lambda x, gate: x * gate.sigmoid(), 2, trains=False, contiguous_only=True
    ),
    "SGLang int8 quantiser": lambda: to_int8(sglang("kernels/ops/quantization/int8_kernel.py").per_token_quant_int8),
}


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore")
    for name, check in CHECKS.items():
        if words and not any(word in name for word in words):
            continue
        start = time.process_time()
        try:
            verdict = check()
            outcome = " ".join(["passes.", verdict.coverage, *verdict.warnings])
        except cf.Mismatch as mismatch:
            outcome = f"FAILS. {mismatch.verdict.diagnosis}"
        except (cf.Unsupported, cf.InputError) as error:
            outcome = f"NOT CHECKED. {error}"
        print(f"{name} ({time.process_time() - start:.0f} s): {outcome}", flush=True)


if __name__ == "__main__":
    with cf.emulate.gpu("h100"):
        main(sys.argv[1:])
