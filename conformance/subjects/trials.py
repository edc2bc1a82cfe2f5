"""Small trial calls, for features and GEMM variants whose support only the installed stack can tell."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from conformance.api.gemm import scaled_spec
from conformance.core.errors import BrokenLibrary, Unsupported
from conformance.core.formats import BF16, E2M1, E4M3, E5M2, FP16
from conformance.engine.accepts import Accepts
from conformance.engine.witness import Witness
from conformance.ops.gemm import flags
from conformance.ops.gemm.check import GemmCheck
from conformance.ops.gemm.grouped import GroupedCheck
from conformance.skus.nvml import gpus_can_be_shared
from conformance.subjects import fbgemm_ops, isolation, torch_gemms, torch_ops, torchao_ops
from conformance.subjects.isolation import Trial
from conformance.subjects.shared_trials import SharedTrials


def _arguments(device: str, split: Any = None, **params: Any) -> Witness:
    """One small call of a scaled GEMM with the parameters of a case, in groups if there is a `split`."""
    dtypes = (
        params.get("a_dtype", params.get("dtype")),
        params.get("b_dtype", params.get("dtype")),
        params.get("out_dtype", BF16),
    )
    spec = scaled_spec(
        {"sku": "cpu", "fast_accum": params.get("fast_accum", False)},
        dtypes,
        params.get("scaling", "tensor"),
        global_scale=params.get("global_scale", False),
        addend_ranks=(1,) if params.get("bias") else (),
    )
    accepts = Accepts((128, 128, 512), contiguous_only=True)
    check = GroupedCheck(spec=spec, split=split, accepts=accepts) if split else GemmCheck(spec=spec, accepts=accepts)
    return Witness(check, next(check.inputs.at_shape((256, 256, 1024 if split == "k" else 512), 1)), device)


def _scaled_mm(device: str, **params: Any) -> None:
    call = _arguments(device, **params)
    torch._scaled_mm(*call.args, **call.kwargs)


def _functional_scaled_mm(device: str, **params: Any) -> None:
    call = _arguments(device, **params)
    torch_gemms.call_scaled_mm(params["scaling"], *call.args, **call.kwargs)


def _scaled_grouped_mm(device: str, split: str = "m", **params: Any) -> None:
    call = _arguments(device, split, **params)
    torch_gemms.call_scaled_grouped_mm(params["scaling"], *call.args, **call.kwargs)


def _grouped_mm(device: str) -> None:
    ones = torch.ones(2, 32, 32, dtype=torch.bfloat16, device=device)
    torch._grouped_mm(ones[0], ones, torch.tensor([16, 32], dtype=torch.int32, device=device))


def _matmul(dtype: torch.dtype, device: str) -> None:
    ones = torch.ones(32, 32, dtype=dtype, device=device)
    torch.addmm(ones, ones, ones)


def _outer_product(device: str) -> None:
    ones = torch.ones(2, 8, 1, dtype=torch.bfloat16, device=device)
    torch.bmm(ones, ones.mT)


def lacks_bmm_of_one_term(device: str) -> bool:
    """On a GPU, torch 2.13 and later send K = 1 to a Triton kernel, which needs a compiler."""
    has_triton_kernel = bool(find_spec("torch._native") and find_spec("torch._native.ops.bmm_outer_product"))
    is_a_gpu = device != "cpu" and not torch_ops.emulated_sku()
    return is_a_gpu and has_triton_kernel and bool(isolation.why_it_fails(_outer_product, device))


def _cublaslt(device: str) -> None:
    with torch_ops.blas_backend("cublaslt", torch.device(device)):
        _matmul(torch.float16, device)


def _fp16_accumulation(device: str) -> None:
    with flags.Flags(fp16_accumulation=True).applied(FP16):
        _matmul(torch.float16, device)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def _mx_kernel(kernel: str, device: str) -> None:
    torchao_ops.mx_kernel(kernel, E4M3, "rceil")(torch.ones(128, 128, dtype=torch.bfloat16, device=device))


def _compile(dtype: torch.dtype, device: str) -> None:
    torch_ops.compiled(lambda x: (x + 1).to(dtype))(torch.ones(64, device=device))


_TRIALS: dict[str, Trial] = {
    "cublaslt": _cublaslt,
    "tf32": lambda device: _require(torch.cuda.is_tf32_supported(), "torch reports no TF32"),
    "fp16_accumulation": _fp16_accumulation,
    "split_k_flag": lambda device: _require(flags.has_split_k_flag(), "this torch has no such form"),
    "fp8_gemm": _scaled_mm,
    "fp8_gemm_e5m2_pair": partial(_scaled_mm, a_dtype=E5M2, b_dtype=E5M2),
    "fp8_rowwise_gemm": partial(_scaled_mm, scaling="row"),
    "fp8_rowwise_gemm_e5m2": partial(_scaled_mm, scaling="row", b_dtype=E5M2),
    "fp8_block_gemm": partial(_scaled_mm, scaling="1x128"),
    "mxfp8_gemm": partial(_scaled_mm, scaling="mx"),
    "nvfp4_gemm": partial(_scaled_mm, scaling="nvfp4", a_dtype=E2M1, b_dtype=E2M1),
    "mxfp4_gemm": partial(_functional_scaled_mm, scaling="mx", dtype=E2M1),
    "functional_gemms": partial(_functional_scaled_mm, scaling="tensor"),
    "grouped_gemm": _grouped_mm,
    "fp8_grouped_gemm": partial(_scaled_grouped_mm, scaling="row"),
    "mx_grouped_gemm": partial(_scaled_grouped_mm, scaling="mx"),
    "mxfp8_cast": partial(_mx_kernel, "triton-dim0"),
    "compile": partial(_compile, torch.bfloat16),
    "compile_fp8": partial(_compile, torch.float8_e4m3fn),
    "torchao": lambda device: torchao_ops.to_mx(E4M3, "rceil"),
    "torchao_blockwise": lambda device: torchao_ops.blockwise((1, 128)),
    "torchao_cuda_op": partial(_mx_kernel, "cuda-dim1"),
    "torchao_triton": partial(_mx_kernel, "triton-dim0"),
    "fbgemm": lambda device: fbgemm_ops.hfp8_decode(4, 7),
    "fbgemm_cuda": lambda device: fbgemm_ops.rowwise_quantize(True)(torch.ones(4, 4, device=device)),
}


# These launch no kernel of a library, or must compile in the process that will use the result.
_SAFE = ("tf32", "split_k_flag", "compile", "compile_fp8", "torchao", "torchao_blockwise", "fbgemm")
_MODULES = {"torchao": "torchao", "fbgemm": "fbgemm_gpu"}


def _require_importable(module: str) -> None:
    if find_spec(module) is None:
        return
    try:
        import_module(module)
    except Exception as error:  # a build for another torch raises anything from OSError to AttributeError
        raise BrokenLibrary(f"{module} is installed, but does not import: {type(error).__name__}: {error}") from error


def _named_trial(name: str, device: str) -> None:
    _TRIALS[name](device)


# A worker of a run sets this.
shared: SharedTrials | None = None


def _why_it_fails(trial: Trial, device: str, question: str) -> str | None:
    if question in _SAFE or device == "cpu" or not gpus_can_be_shared():
        return isolation.why_it_fails(trial, device)
    ask = partial(isolation.why_it_fails_in_a_child, trial, device)
    return shared.answer(f"{device} {question}", ask) if shared else ask()


def feature_in_a_child(device: str, name: str) -> str | None:
    """As `feature`, but the trials that each process makes for itself are taken to pass."""
    return None if name in _SAFE else feature(device, name)


@cache
def feature(device: str, name: str) -> str | None:
    """Why the feature is missing on `device`, or None. Raises BrokenLibrary where its library fails to import."""
    if name not in _TRIALS:
        return "no trial call is known for it"
    if name in _MODULES:
        _require_importable(_MODULES[name])
    return _why_it_fails(partial(_named_trial, name), device, name)


_VARIANTS: dict[str, Callable[..., None]] = {
    "scaled-mm": _scaled_mm,
    "functional-scaled-mm": _functional_scaled_mm,
    "scaled-grouped-mm": _scaled_grouped_mm,
}


def scaled_mm_variant(device: str, params: Mapping[str, Any], operation: str = "scaled-mm") -> str | None:
    reason = _why_it_fails(partial(_VARIANTS[operation], **params), device, f"{operation} {dict(params)}")
    return reason and f"a trial call was refused: {reason}"
