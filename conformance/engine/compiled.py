"""Makes sure that a kernel under `torch.compile` is checked as compiled code."""

import sys
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any

import torch

from conformance.core.private_torch import Private

# More shapes than any check tries. Past its limit, dynamo would run a compiled kernel eagerly.
_RECOMPILES = 1 << 20


def _may_compile() -> bool:
    """Importing dynamo takes a second, and nothing is compiled without it."""
    return "torch._dynamo" in sys.modules


def is_compiled(kernel: object) -> bool:
    return hasattr(kernel, "_torchdynamo_orig_callable") or hasattr(kernel, "_orig_mod")


def forget_earlier_limits() -> None:
    """A function that has reached its limit of recompilations, as in an earlier test, would never be compiled again."""
    if _may_compile():
        torch.compiler.reset()


def unlimited_recompiles(never_compiled: CodeType) -> AbstractContextManager[Any]:
    if not _may_compile():
        return nullcontext()
    _never_compile(never_compiled)
    limits = {"recompile_limit": _RECOMPILES, "accumulated_recompile_limit": _RECOMPILES}
    patched: AbstractContextManager[Any] = Private.DYNAMO_CONFIG.found.patch(limits)
    return patched


def _never_compile(code: CodeType) -> None:
    """dynamo may still trace it as a part of the kernel."""
    Private.SET_FRAME_STRATEGY(code, Private.FRAME_STRATEGY(Private.SKIP_FRAME.found, Private.SKIP_FRAME.found))
