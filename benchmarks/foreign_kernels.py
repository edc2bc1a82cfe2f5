"""Other projects' kernels, each with a reference that those projects wrote. `any_kernel_trial` runs them.

The Triton kernels run on a CPU under Triton's interpreter, in float16 and float32, since it has no bfloat16 arithmetic.
"""

import importlib.abc
import importlib.util
import os
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ |= {"TRITON_INTERPRET": "1", "LIGER_FUSED_MOE_AUTOTUNE": "0"}

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from transformers import AutoModel, AutoTokenizer, MixtralConfig
from transformers.models.llama.modeling_llama import LlamaRMSNorm, eager_attention_forward
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from benchmarks.foreign_sources import vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, HEADS, HEAD, WIDTH, INNER = 96, 3, 64, 576, 1536


def liger(name):
    module = importlib.import_module(f"liger_kernel.ops.{name}")
    module.rsqrt = lambda x: tl.rsqrt(x)  # the interpreter has no libdevice
    return module


def drawn_activations(draw):
    widths = {"hidden": WIDTH, "normed": WIDTH, "gate": INNER, "up": INNER} | dict.fromkeys("qkv", HEADS * HEAD)
    return {name: draw(TOKENS, width) for name, width in widths.items()} | {"weight": 1 + draw(WIDTH, weights=True) / 5}


@cache
def _model():
    text = (Path(__file__).parents[1] / "docs" / "registry.md").read_text()
    return AutoModel.from_pretrained(MODEL, dtype=torch.float32), AutoTokenizer.from_pretrained(MODEL)(text)[
        "input_ids"
    ]


def model_activations(seed):
    """Those of one layer of a small language model, on a stretch of this project's manual."""
    model, tokens = _model()
    layer, seen = model.layers[seed * 3 // 2 % len(model.layers)], {}
    modules = {name: getattr(layer.self_attn, f"{name}_proj") for name in "qkv"}
    modules |= {"normed": layer.post_attention_layernorm, "gate": layer.mlp.gate_proj, "up": layer.mlp.up_proj}
    hooks = [
        each.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out[0]}))
        for name, each in modules.items()
    ]
    hooks.append(layer.input_layernorm.register_forward_pre_hook(lambda _, args: seen.update(hidden=args[0][0])))
    with torch.no_grad():
        start = 50 * seed % (len(tokens) - TOKENS)
        model(torch.tensor([tokens[start : start + TOKENS]]))
    for hook in hooks:
        hook.remove()
    return seen | {"q": seen["q"][:, ::3].contiguous(), "weight": layer.input_layernorm.weight.detach()}


def attention_problem(data, draw):
    def reference(q, k, v):
        mask = torch.full((TOKENS, TOKENS), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
        module = SimpleNamespace(num_key_value_groups=1, training=False)
        return eager_attention_forward(module, *(each.transpose(0, 1)[None] for each in (q, k, v)), mask, HEAD**-0.5)[
            0
        ][0]

    return reference, [data[name].view(TOKENS, HEADS, HEAD) for name in "qkv"]


def torch_attention(reference, q, k, v):
    heads_first = (each.transpose(0, 1)[None] for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True)[0].transpose(0, 1)


def vllm_attention(reference, q, k, v):
    out, run = torch.empty_like(q), vllm("v1/attention/ops/triton_prefill_attention.py").context_attention_fwd
    run(q, k, v, out, torch.tensor([0]), torch.tensor([TOKENS]), TOKENS)
    return out


def norm_problem(data, draw):
    norm = LlamaRMSNorm(WIDTH, 1e-5).requires_grad_(False)
    norm.weight.data = data["weight"]
    return norm, [data["hidden"][:24]]


def vllm_norm_problem(data, draw):
    return partial(vllm("ir/ops/layernorm.py").rms_norm.plain, epsilon=1e-5), [data["hidden"][:24], data["weight"]]


def vllm_norm(reference, x, weight):
    with mock.patch("torch.accelerator.device_index"), mock.patch("torch.cuda.device"):
        return vllm("model_executor/layers/mamba/ops/layernorm_gated.py").rms_norm_gated(x, weight, None, eps=1e-5)


def silu_problem(data, draw):
    """The line that vLLM's SiluAndMul and transformers' LlamaMLP both have."""
    return lambda gate, up: F.silu(gate) * up, [data["gate"][:24], data["up"][:24]]


def moe_problem(data, draw):
    config = MixtralConfig(hidden_size=128, intermediate_size=64, num_local_experts=4, experts_implementation="eager")
    block = MixtralSparseMoeBlock(config).eval().requires_grad_(False)
    for parameter in block.parameters():
        parameter.data = (draw(*parameter.shape, weights=True) / parameter.shape[-1] ** 0.5).to(data["normed"].dtype)
    return block, [data["normed"][None, :32, :128].contiguous()]


def liger_moe(block, x):
    _, weights, chosen = block.gate(x)
    experts = block.experts
    return liger("fused_moe").LigerFusedMoEFunction.apply(
        x[0], experts.gate_up_proj, experts.down_proj, chosen.int(), weights
    )[None]


def vllm_moe(block, x):
    _, weights, chosen = block.gate(x)
    return vllm_experts(x[0], block.experts.gate_up_proj, block.experts.down_proj, weights, chosen)[None]


def vllm_experts(x, gate_up, down, weights, chosen):
    """vLLM's kernel does both matmuls. Its own launcher sorts the tokens with a CUDA kernel, so that is done here."""
    count, tile = chosen.numel(), 16
    slots = [torch.where(chosen.flatten() == expert)[0] for expert in range(len(down))]
    slots = [F.pad(each, (0, -len(each) % tile), value=count) for each in slots]
    owners, order = torch.cat([torch.full((len(each) // tile,), i) for i, each in enumerate(slots)]), torch.cat(slots)

    def grouped(a, b, top_k, weighted):
        (_, n, k), out = b.shape, a.new_empty(count, b.shape[1])
        kernel = vllm("model_executor/layers/fused_moe/fused_moe.py").fused_moe_kernel
        given = dict.fromkeys(kernel.arg_names, 0) | {"a_ptr": a, "b_ptr": b, "c_ptr": out, "topk_weights_ptr": weights}
        given |= {"sorted_token_ids_ptr": order, "expert_ids_ptr": owners, "N": n, "K": k, "EM": len(order)}
        given |= {"num_tokens_post_padded_ptr": torch.tensor([len(order)]), "num_valid_tokens": count, "top_k": top_k}
        strides = ("am", "ak", "be", "bn", "bk", "cm", "cn"), (*a.stride(), *b.stride(), *out.stride())
        given |= {f"stride_{name}": stride for name, stride in zip(*strides, strict=True)}
        given |= {"BLOCK_SIZE_M": tile, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "SPLIT_K": 1}
        given |= {"MUL_ROUTED_WEIGHT": weighted, "compute_type": getattr(tl, str(a.dtype).removeprefix("torch."))}
        kernel[len(owners) * triton.cdiv(n, 128),](**given)
        return out

    gate, up = grouped(x, gate_up, 2, False).chunk(2, -1)
    return grouped(F.silu(gate) * up, down, 1, True).view(-1, 2, x.shape[-1]).sum(1)


def eager(reference, *inputs):
    return reference(*inputs)


@torch.compile
def compiled(reference, *inputs):
    return reference(*inputs)


ON_A_CPU, INTERPRETED = (torch.bfloat16, torch.float16, torch.float32), (torch.float16, torch.float32)
# The project, the kernel, its reference and inputs, how to run it, and its dtypes.
KERNELS = [
    ("torch", "attention", attention_problem, torch_attention, ON_A_CPU),
    ("torch", "RMSNorm", norm_problem, lambda norm, x: F.rms_norm(x, [WIDTH], norm.weight, 1e-5), ON_A_CPU),
    ("torch", "SiLU-mul", silu_problem, eager, ON_A_CPU),
    ("torch", "MoE", moe_problem, eager, ON_A_CPU),
    ("torch.compile", "attention", attention_problem, compiled, ON_A_CPU),
    ("torch.compile", "RMSNorm", norm_problem, compiled, ON_A_CPU),
    ("torch.compile", "SiLU-mul", silu_problem, compiled, ON_A_CPU),
    ("vLLM", "attention", attention_problem, vllm_attention, INTERPRETED),
    ("vLLM", "RMSNorm", vllm_norm_problem, vllm_norm, INTERPRETED),
    ("vLLM", "fused MoE", moe_problem, vllm_moe, INTERPRETED),
    (
        "Liger",
        "RMSNorm",
        norm_problem,
        lambda norm, x: liger("rms_norm").LigerRMSNormFunction.apply(x, norm.weight, 1e-5),
        INTERPRETED,
    ),
    (
        "Liger",
        "SiLU-mul",
        silu_problem,
        lambda _, *inputs: liger("swiglu").LigerFusedGateUpSiLUMulFunction.apply(torch.cat(inputs, -1)),
        INTERPRETED,
    ),
    ("Liger", "fused MoE", moe_problem, liger_moe, INTERPRETED),
]
