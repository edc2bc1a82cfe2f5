"""torchao's MXFP8 casts: `to_mx`, dequantisation, and the CUDA and Triton kernels."""

import torch

import conformance as cf
from conformance.arguments.tensors import torch_dtype
from conformance.catalogue import Case
from conformance.core.formats import E4M3
from conformance.plugin.suite import each_case, scope
from conformance.subjects import torchao_ops


@each_case("mx-cast")
def test_to_mx(case: Case) -> None:
    params = case.params
    to_mx = torchao_ops.to_mx(params["element"], params["scale_mode"], swizzled="scale_layout" in params)
    if case.compiled:
        to_mx = torchao_ops.compiled_to_mx(params["element"], params["scale_mode"])
    options = scope(case)
    options["contiguous_only"] = True
    cf.check_mx_cast(to_mx, **params, **options)


@each_case("mx-dequantize")
def test_dequantize(case: Case) -> None:
    dequantize = torchao_ops.to_dtype(**case.params)
    cf.check_dequantize(
        dequantize, block=(1, 32), scale_dtype="e8m0", contiguous_only=True, **case.params, **scope(case)
    )


@each_case("mx-kernel")
def test_kernel(case: Case) -> None:
    kernel, source, mode = (case.params[name] for name in ("kernel", "source", "scale_mode"))
    quantize, layout = torchao_ops.mx_kernel(kernel, E4M3, mode), torchao_ops.MX_KERNELS[kernel]
    cf.check_mx_cast(
        quantize, source=source, scale_mode=mode, contiguous_only=True, allow_empty=False, **layout, **scope(case)
    )


@each_case("mx-opcheck")
def test_custom_op_registration(case: Case, device: torch.device) -> None:
    x = torch.linspace(-500, 500, 64 * 96, device=device).reshape(64, 96).to(torch_dtype(case.params["source"].name))
    assert set(torchao_ops.opcheck_mxfp8_quantize(x, case.params["scale_mode"]).values()) == {"SUCCESS"}
