"""torchao's MX and float8 entry points. Each imports torchao when asked for, since it is optional."""

from dataclasses import replace
from typing import Any

import torch

from conformance.arguments.tensors import torch_dtype
from conformance.core.formats import Format
from conformance.core.scaling import MX_BLOCK
from conformance.engine.diagnose.snippet import source_of, with_source
from conformance.engine.harness import Kernel
from conformance.subjects.torch_ops import compiled

_MX = "torchao.prototype.mx_formats"

# What each kernel accepts and how it lays its results out, as keywords of `check_mx_cast`.
MX_KERNELS: dict[str, dict[str, Any]] = {
    "cuda-dim1": {"axis": 0, "multiple_of": 32, "scale_layout": "transposed", "column_major": (True, True)},
    "triton-dim0": {"axis": -1, "column_major": (False, False)},
    # It accepts multiples of 128, but may tune itself to a 512 x 256 tile and does not mask its store of the scales.
    "triton-dim1": {"axis": 0, "multiple_of": (512, 256), "scale_layout": "transposed", "column_major": (True, False)},
    "to-mx-transposed": {"axis": 0, "scale_layout": "transposed", "column_major": (True, False)},
}
_BLOCKWISE = {(1, 128): "act_quant_lhs", (128, 1): "act_quant_rhs", (128, 128): "weight_quant"}


def _mx_element(element: Format) -> object:
    return f"fp6_{element.short.removesuffix('fn')}" if element.bits == 6 else torch_dtype(element.dtype)


def to_mx(element: Format, scale_mode: str, swizzled: bool = False) -> Kernel:
    from torchao.prototype.mx_formats import mx_tensor

    dtype, mode = _mx_element(element), mx_tensor.ScaleCalculationMode[scale_mode.upper()]
    options = {"is_swizzled_scales": True} if swizzled else {}

    def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales, data = mx_tensor.to_mx(x, dtype, MX_BLOCK, mode, **options)
        return data, scales

    call = f"to_mx(x, {dtype!r}, 32, ScaleCalculationMode.{mode.name}, **{options})"
    return with_source(
        quantize, f"from {_MX}.mx_tensor import ScaleCalculationMode, to_mx\nfn = lambda x: {call}[::-1]"
    )


def nvfp4(two_levels: bool) -> Kernel:
    from torchao.prototype.mx_formats import nvfp4_tensor

    def quantize(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outer = [nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())] if two_levels else []
        scales, data = nvfp4_tensor.nvfp4_quantize(x, 16, *outer)
        return data, scales, *outer

    outer = "per_tensor_amax_to_scale(x.abs().max())" if two_levels else "None"
    imports = f"from {_MX}.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale"
    return with_source(quantize, f"{imports}\nfn = lambda x: nvfp4_quantize(x, 16, {outer})[::-1]")


def blockwise(block: tuple[int, int]) -> Kernel:
    """The eager casts of blockwise fp8 training."""
    from torchao.prototype.blockwise_fp8_training import kernels

    name = f"torch_blockwise_scale_{_BLOCKWISE[block]}"
    quantize = getattr(kernels, name)
    return with_source(lambda x: quantize(x), f"from {kernels.__name__} import {name} as fn")


def compiled_to_mx(element: Format, scale_mode: str) -> Kernel:
    """Inductor has no e8m0 on a CPU, so the compiled elements are judged against the eager scales."""
    eager = to_mx(element, scale_mode)
    elements = compiled(lambda x: eager(x)[0])
    source = f"{source_of(eager)}\nfn = torch.compile(lambda x, eager=fn: eager(x)[0], fullgraph=True)"
    return with_source(lambda x: (elements(x), eager(x)[1]), source)


def to_dtype(element: Format, target: Format) -> Kernel:
    from torchao.prototype.mx_formats import mx_tensor

    arguments = torch_dtype(element.name), MX_BLOCK, torch_dtype(target.name)
    source = f"from {_MX}.mx_tensor import to_dtype\nfn = lambda x, scales: to_dtype(x, scales, *{arguments})"
    return with_source(lambda x, scales: mx_tensor.to_dtype(x, scales, *arguments), source)


def mx_kernel(kernel: str, element: Format, scale_mode: str) -> Kernel:
    from torchao.prototype.mx_formats import kernels

    if kernel == "to-mx-transposed":
        along_rows = to_mx(element, scale_mode)

        def transposed(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            data, scales = along_rows(x.t().contiguous())
            return data.t(), scales

        turned = "fn = lambda x, rows=fn: (lambda data, scales: (data.t(), scales))(*rows(x.t().contiguous()))"
        return with_source(transposed, f"{source_of(along_rows)}\n{turned}")
    name = {"cuda-dim1": "mxfp8_quantize_cuda"}.get(kernel, f"triton_to_mxfp8_{kernel[-4:]}")

    def quantize(x: torch.Tensor) -> Any:
        if x.dtype == torch.float16:
            raise TypeError("fp16 would pass the CUDA operator's validation and then exit the process")
        outputs = getattr(kernels, name)(x, scaling_mode=scale_mode)
        return outputs[1::2] if kernel == "cuda-dim1" else outputs

    return with_source(
        quantize, f"from {_MX}.kernels import {name}\nfn = lambda x: {name}(x, scaling_mode={scale_mode!r})"
    )


def opcheck_mxfp8_quantize(x: torch.Tensor, scale_mode: str) -> dict[str, str]:
    import torchao.prototype.mx_formats.kernels  # noqa: F401  (registers the operator)

    arguments = (x, False, True, 1, MX_BLOCK, "e4m3", scale_mode)
    return torch.library.opcheck(torch.ops.torchao.mxfp8_quantize.default, arguments)


def dynamic_cast(target: Format, axis: int | None, power_of_two: bool) -> Kernel:
    from torchao.float8 import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    dtype, granularity = (torch_dtype(target.name), ScalingGranularity["TENSORWISE" if axis is None else "AXISWISE"])
    options = {"scaling_granularity": granularity, "axiswise_dim": axis, "round_scales_to_power_of_2": power_of_two}

    def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = hp_tensor_to_float8_dynamic(x, dtype, LinearMMConfig(), **options)
        return result._data, result._scale

    source = (
        "from torchao.float8 import ScalingGranularity\n"
        "from torchao.float8.float8_scaling_utils import LinearMMConfig, hp_tensor_to_float8_dynamic\n"
        f"fn = lambda x: vars(hp_tensor_to_float8_dynamic(x, {dtype}, LinearMMConfig(), "
        f"{', '.join(f'{name}={value}' for name, value in options.items())}))"
    )
    return with_source(quantize, source)


def float8_tensor() -> Kernel:
    from torchao.quantization import Float8Tensor
    from torchao.quantization.quantize_.common import KernelPreference

    def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if x.shape[-1] == 1:
            raise NotImplementedError("a single column is not supported")  # torchao 0.18 fails an assertion there
        result = Float8Tensor.from_hp(x, kernel_preference=KernelPreference.TORCH)
        return result.qdata, result.scale

    return with_source(
        quantize, "from torchao.quantization import Float8Tensor\nfn = lambda x: Float8Tensor.from_hp(x).dequantize()"
    )


def linear(recipe: str, dtypes: tuple[Format, ...] | None, emulate: bool) -> Kernel:
    from torchao.float8 import CastConfig, Float8LinearConfig, convert_to_float8_training

    if dtypes:
        roles = zip(("input", "weight", "grad_output"), dtypes, strict=True)
        casts = {f"cast_config_{role}": CastConfig(target_dtype=torch_dtype(fmt.name)) for role, fmt in roles}
        config = Float8LinearConfig(emulate=emulate, **casts)
    else:
        config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)

    def forward_and_backward(x: torch.Tensor, weight: torch.Tensor, grad_output: torch.Tensor) -> tuple[Any, ...]:
        layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = torch.nn.Parameter(weight)
        converted = convert_to_float8_training(layer, config=config)
        with torch.enable_grad():
            y = converted(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, converted.weight), grad_output)

    return forward_and_backward
