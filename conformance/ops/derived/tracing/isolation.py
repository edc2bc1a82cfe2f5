"""Calls a reference so that it leaves nothing changed: not its inputs, not torch's settings, and no other thread."""

import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from conformance.arguments.tensors import why_unreadable
from conformance.core.errors import InputError, raise_any_interrupt
from conformance.core.private_torch import Private
from conformance.ops.derived.tracing.wide import NotModelled, address_for, is_float, whole_storage

# torch keeps part of the state of a dispatch mode, and the stance of its compiler, for the whole process.
_lock = threading.RLock()
_ON_ONE_DEVICE = " Only make has a default device, so give each tensor that the reference builds that of its inputs."


class Undo:
    """Saves the storage of each tensor that is about to be written, and puts it back at the end."""

    def __init__(self) -> None:
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def save(self, tensor: torch.Tensor) -> None:
        if address_of(tensor) not in self.saved:
            raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            self.saved[address_of(tensor)] = raw, raw.clone()

    def restore(self) -> None:
        for raw, before in self.saved.values():
            raw.copy_(before)


def address_of(tensor: torch.Tensor) -> int:
    """Of its storage."""
    return tensor.untyped_storage().data_ptr()


def require_dense(tensor: torch.Tensor) -> None:
    if reason := why_unreadable(tensor):
        raise InputError(f"the reference uses {reason}")


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """Another tensor on the same memory, so that a change of its shape or its version does not reach the first."""
    tensor = tensor.resolve_conj().resolve_neg()
    return whole_storage(tensor).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data


def own_copy(inputs: Sequence[Any], convert: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    """The same lists and dicts, with each tensor converted."""
    return list(tree_map_only(torch.Tensor, convert, list(inputs)))


def _attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`scaled_dot_product_attention` in plain operations, whichever back end is selected."""
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    named = dict(zip(names, args, strict=False)) | kwargs
    mask = named.get("attn_mask")
    if mask is not None and mask.dtype == torch.bool:
        named["attn_mask"] = torch.zeros_like(mask, dtype=named["query"].dtype).masked_fill(~mask, -torch.inf)
    result: torch.Tensor = Private.ATTENTION(**named)[0]
    return result


def _refuse_multi_head_attention(*args: Any, **kwargs: Any) -> NoReturn:
    what = f"calls nn.MultiheadAttention, which cannot be taken apart in torch {torch.__version__}"
    raise NotModelled(what, "call scaled_dot_product_attention yourself")


@cache
def _replacements() -> dict[Any, Callable[..., Any]]:
    # No mode sees the calls inside this function, so it gets a copy of its globals with our attention in them.
    original: Any = F.multi_head_attention_forward
    names = original.__globals__ | {"scaled_dot_product_attention": _attention}
    multi_head: Callable[..., Any] = types.FunctionType(original.__code__, names, argdefs=original.__defaults__)
    if "scaled_dot_product_attention" not in original.__code__.co_names:
        multi_head = _refuse_multi_head_attention
    fused = torch.ops.aten.scaled_dot_product_attention
    return {original: multi_head, **dict.fromkeys([F.scaled_dot_product_attention, fused, fused.default], _attention)}


class PlainOperations(TorchFunctionMode):
    """Takes fused attention apart. Under any function mode, torch's transformer layers leave their fused path too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and is_float(args[0]):
            caller = sys._getframe(1)
            while caller.f_back and caller.f_code.co_name == "__torch_function__":
                caller = caller.f_back
            return address_for(args[0], caller)
        if getattr(func, "__name__", "") == "flex_attention":
            return Private.FLEX_ATTENTION(*args, **(kwargs or {}))
        return _replacements().get(func, func)(*args, **(kwargs or {}))


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """The surroundings of any of our dispatch modes."""
    # Under a dispatch mode, dynamo would mark a compiled function as one to run eagerly for good.
    with _lock, torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def _in_one_order() -> Iterator[None]:
    """On CUDA, atomics would add in another order in each run, and cuDNN has operations that cannot be taken apart."""
    memory: Any = torch.utils.deterministic
    cudnn, fills = torch.backends.cudnn.enabled, memory.fill_uninitialized_memory
    mode, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Dd]eterministic")
        try:
            # The public function also imports Inductor, which takes a second.
            Private.SET_DETERMINISTIC(True, warn_only=True)
            memory.fill_uninitialized_memory = False
            Private.SET_CUDNN(False)
            yield
        finally:
            Private.SET_DETERMINISTIC(mode, warn_only=only_warns)
            memory.fill_uninitialized_memory = fills
            Private.SET_CUDNN(cudnn)


@contextmanager
def isolated(undo: Undo) -> Iterator[None]:
    """The surroundings of one call of a reference."""
    # TorchScript would fuse operations into native code.
    unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
    with one_at_a_time(), torch.inference_mode(False), torch.no_grad(), unfused, _in_one_order():
        try:
            yield
        finally:
            undo.restore()


def called(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Any error of the function becomes an InputError."""
    try:
        with PlainOperations():
            return function(*inputs)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise_any_interrupt(error)
        advice = _ON_ONE_DEVICE if "same device" in str(error) else ""
        raise InputError(f"the reference raised {type(error).__name__}: {error}{advice}") from error
