"""Checks the quantisers of four other projects as black boxes, on a CPU. docs/evidence.md says whose each failure is.

Needs: pip install compressed-tensors nvidia-modelopt transformers accelerate requests torchao
"""

import warnings
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme, quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.quantization import Float8Tensor, PerRow
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import conformance as cf
from conformance.subjects import torchao_ops

NVFP4 = {"element": "e2m1", "block": (1, 16), "scale_dtype": "e4m3", "global_scale": True}
# modelopt pads a partial block of NVFP4, and transformers leaves such a weight unquantised.
WHOLE = {"ragged": False}
FLOAT32 = {"source": "float32"}


def compressed_fp8(x, **strategy):
    args = QuantizationArgs(num_bits=8, type="float", dynamic=True, **strategy)
    scale, zero = compute_dynamic_scales_and_zp(x, args, None)
    return quantize(x, scale, zero, args, torch.float8_e4m3fn), scale


def compressed_nvfp4(x):
    args, outer = preset_name_to_scheme("NVFP4", []).input_activations, generate_gparam(x.min(), x.max())
    scale, zero = compute_dynamic_scales_and_zp(x, args, None, outer)
    return pack_fp4_to_uint8(quantize(x, scale, zero, args, global_scale=outer)), scale.to(torch.float8_e4m3fn), outer


def modelopt(kind, x, **options):
    quantized, *scales = kind.quantize(x, **options)
    return quantized._quantized_data, *scales


def modelopt_mxfp4(x):
    data, scales = modelopt(MXFP4QTensor, x, block_size=32)
    return data, scales.reshape(len(x), -1)


def transformers_fp8(x, scale_fmt="float"):
    config = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(128, 128), scale_fmt=scale_fmt))
    return tuple(Fp8Quantize(config)._quantize_one("weight", x).values())


def torchao_rows(x):
    quantized = Float8Tensor.from_hp(x, granularity=PerRow())
    return quantized.qdata, quantized.scale


groups = partial(compressed_fp8, strategy="group", group_size=128)
TRIALS = [
    ("compressed-tensors", "fp8 1x128, float32 input", cf.check_quantize, groups, FLOAT32),
    ("compressed-tensors", "fp8 1x128, bf16 input", cf.check_quantize, groups, {"scale_dtype": "bfloat16"}),
    (
        "compressed-tensors",
        "fp8 per tensor, float32 input",
        cf.check_quantize,
        partial(compressed_fp8, strategy="tensor"),
        FLOAT32 | {"block": (None, None)},
    ),
    ("compressed-tensors", "NVFP4, float32 input", cf.check_quantize, compressed_nvfp4, NVFP4 | FLOAT32),
    ("compressed-tensors", "NVFP4, bf16 input", cf.check_quantize, compressed_nvfp4, NVFP4),
    ("nvidia-modelopt", "NVFP4", cf.check_quantize, partial(modelopt, NVFP4QTensor, block_size=16), NVFP4 | WHOLE),
    ("nvidia-modelopt", "MXFP8", cf.check_mx_cast, partial(modelopt, MXFP8QTensor), {"contiguous_only": True}),
    ("nvidia-modelopt", "MXFP4", cf.check_mx_cast, modelopt_mxfp4, {"element": "e2m1", "contiguous_only": True}),
    (
        "nvidia-modelopt",
        "fp8 128x128, float32 input",
        cf.check_quantize,
        partial(modelopt, FP8QTensor, block_sizes={-1: 128, -2: 128}),
        FLOAT32 | {"block": (128, 128)},
    ),
    ("transformers", "fp8 128x128", cf.check_quantize, transformers_fp8, {"block": (128, 128)} | WHOLE),
    (
        "transformers",
        "fp8 128x128, e8m0 scales",
        cf.check_quantize,
        partial(transformers_fp8, scale_fmt="ue8m0"),
        {"block": (128, 128), "scale_dtype": "e8m0"} | WHOLE,
    ),
    ("torchao", "fp8 1x128", cf.check_quantize, torchao_ops.blockwise((1, 128)), {}),
    ("torchao", "fp8 128x128", cf.check_quantize, torchao_ops.blockwise((128, 128)), {"block": (128, 128)}),
    ("torchao", "Float8Tensor per row", cf.check_quantize, torchao_rows, {"block": (1, None)}),
    ("torchao", "NVFP4, one level", cf.check_quantize, torchao_ops.nvfp4(False), NVFP4 | {"global_scale": False}),
    ("torchao", "NVFP4, two levels", cf.check_quantize, torchao_ops.nvfp4(True), NVFP4),
    (
        "torchao",
        "MXFP4",
        cf.check_mx_cast,
        lambda x: to_mx(x.contiguous(), torch.float4_e2m1fn_x2, 32)[::-1],
        {"element": "e2m1", "scale_mode": None},
    ),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| library | quantiser | verdict |\n|---|---|---|")
    for library, name, check, adapter, options in TRIALS:
        verdict = check(adapter, raises=False, **options)
        policies = ", ".join(f"{key}={value}" for key, value in verdict.policies.items())
        print(f"| {library} {version(library)} | {name} | {f'passes: {policies}' if verdict else verdict.diagnosis} |")
