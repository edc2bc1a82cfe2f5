"""torch's own operators, or in an emulated run the model behind the same signatures."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from conformance import emulate
from conformance.arguments.tensors import torch_dtype
from conformance.core.formats import Format
from conformance.core.sizes import ceil_div
from conformance.engine.diagnose.snippet import source_of, with_source
from conformance.engine.harness import Kernel
from conformance.skus import context

# An emulated GEMM splits a K of this length. Its shape is aligned if its rows are whole vectors of 16 bytes.
_SPLIT_FROM, _ALIGNMENT = 4096, 8


def emulated_sku() -> str | None:
    environment = context.current().environment
    return environment.sku if environment and environment.origin == "emulated" else None


def cast(target: Format) -> Kernel:
    dtype = torch_dtype(target.name)
    return with_source(lambda x: x.to(dtype), f"fn = lambda x: x.to({dtype})")


def addmm(backend: str = "blas", reduced_reduction: object = False, **flags: bool) -> Kernel:
    """The flags matter only to the model; torch reads its own."""
    if sku := emulated_sku():
        return partial(emulated_addmm, sku, reduced_reduction is True, flags)
    prefer = 'torch.backends.cuda.preferred_blas_library("cublaslt")\n' if backend == "cublaslt" else ""
    return with_source(
        lambda c, a, b, *, beta, alpha: torch.addmm(c, a, b, beta=beta, alpha=alpha), f"{prefer}fn = torch.addmm"
    )


def is_reported_to_miss_upstream() -> bool:
    """The model keeps partials in the output type for PyTorch's own test only where the real GPU missed that test."""
    now = context.current()
    entries = [each for each in now.registry.file.expected_failures.values() if each.region == "fixed-tolerance"]
    return any(now.environment and now.registry.lists(each.when, now.environment.sku) for each in entries)


def emulated_addmm(sku: str, reduced: bool, flags: dict[str, Any], c: Any, a: Any, b: Any, **scalars: Any) -> Any:
    """Where the flags allow it, a long K is split in the way that others have seen cuBLAS split it on that SKU."""
    (k, n), plan = b.shape, dict[str, Any]()
    if reduced and k >= _SPLIT_FROM and (k % _ALIGNMENT or n % _ALIGNMENT):
        plan = {"splits": 2, "tile": ceil_div(k, 2), "partials": "in-place", "leftover": "first"}
    elif reduced and k >= _SPLIT_FROM:
        plan = {"splits": 4, "tile": 64, "partials": context.current().registry.file.skus[sku].aligned_partials}
    return emulate.addmm(c, a, b, sku=sku, **scalars, **flags, **plan)


def scaled_mm() -> Kernel:
    if sku := emulated_sku():
        return partial(emulate.scaled_mm, sku=sku)
    return with_source(lambda *args, **kwargs: torch._scaled_mm(*args, **kwargs), "fn = torch._scaled_mm")


def scaled_mm_accepts(scaling: str) -> dict[str, Any]:
    """cuBLASLt wants whole tiles, and for 128x128 a scale stride of 16 bytes."""
    multiples = {"1x128": (16, 128, 128), "128x128": (16, 128, 512)}
    return {"multiple_of": multiples.get(scaling, 1), "contiguous_only": scaling not in ("tensor", "row")}


@contextmanager
def blas_backend(name: str, device: torch.device) -> Iterator[None]:
    """Always set on CUDA, because the default has changed between releases."""
    if device.type != "cuda" or emulated_sku():
        yield
        return
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublas" if name == "blas" else name)
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(before)


def compiled(subject: Kernel) -> Kernel:
    """Under `fullgraph`, a graph break or too many recompiles is an error, not a silent return to eager."""
    torch.compiler.reset()
    return with_source(
        torch.compile(subject, fullgraph=True), f"{source_of(subject)}\nfn = torch.compile(fn, fullgraph=True)"
    )
