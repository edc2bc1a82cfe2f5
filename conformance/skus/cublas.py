"""The version of cuBLAS, and the settings that decide which kernel a product gets."""

import ctypes
import os

_VARIABLES = (
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "CUBLAS_EMULATION_STRATEGY",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "DISABLE_ADDMM_CUDA_LT",
    "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_TUNABLEOP_ENABLED",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
    "TRITON_F32_DEFAULT",
)
# Functions of `torch.backends.cuda` that give a setting when they are called with no argument. Some are new.
_GETTERS = ("preferred_blas_library", "cublas_workspace_size", "cublaslt_workspace_size")


def cublas_version(cuda: str | None) -> str | None:
    """Of the library that torch has loaded, which need not be the one that its wheel asked for."""
    try:
        library = ctypes.CDLL(f"libcublasLt.so.{str(cuda).partition('.')[0]}")
    except OSError:
        return None
    library.cublasLtGetVersion.restype = ctypes.c_size_t
    number = library.cublasLtGetVersion()
    return f"{number // 10_000}.{number // 100 % 100}.{number % 100}"


def kernel_settings() -> dict[str, str]:
    import torch

    cuda = torch.backends.cuda
    settings: dict[str, object] = {name: os.environ.get(name) for name in _VARIABLES}
    if torch.version.cuda:
        settings |= {name: getattr(cuda, name)() for name in _GETTERS if hasattr(cuda, name)}
    settings["prefer_cublaslt_grouped_gemm"] = getattr(cuda.matmul, "prefer_cublaslt_grouped_gemm", None)
    settings["deterministic_algorithms"] = torch.are_deterministic_algorithms_enabled() or None
    return {name: str(value) for name, value in settings.items() if value is not None}
