"""Finds the tensors inside containers, objects, modules and tensor subclasses, and copies those around others."""

import copy
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Their objects, such as locks, loggers and arrays, hold no tensors of the user's.
_LIBRARIES = frozenset([*sys.stdlib_module_names, "torch", "numpy"])
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def is_wrapper(value: object) -> bool:
    """Whether it is a tensor subclass that is made of other tensors, as torchao's quantised weights are."""
    return bool(is_traceable_wrapper_subclass(value))


def state_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its own parameters, and the buffers that a checkpoint would hold. Other buffers are only caches."""
    saved = {name: buffer for name, buffer in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {**module._parameters, **saved}


def parts_of(value: Any, only_state: bool = False) -> dict[str, Any] | None:
    """What a value holds, by the text that selects each part, such as ".k" or "[0]". None if it is not opened.

    With `only_state`, a module's caches and other attributes are left out.
    """
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {f".{name}": part for name, part in zip(value._fields, value, strict=True)}
    if isinstance(value, list | tuple | deque):
        return {f"[{place}]": part for place, part in enumerate(value)}
    if isinstance(value, dict):
        return {f"[{key!r}]": part for key, part in value.items()}
    attributes = _attributes_of(value, only_state)
    return None if attributes is None else {f".{name}": part for name, part in attributes.items()}


def _attributes_of(value: Any, only_state: bool) -> Mapping[str, Any] | None:
    if isinstance(value, torch.Tensor):
        wrapper: Any = value
        return {name: getattr(value, name) for name in wrapper.__tensor_flatten__()[0]} if is_wrapper(value) else None
    if isinstance(value, torch.nn.Module):
        others = {name: part for name, part in vars(value).items() if name not in _OF_EVERY_MODULE}
        return state_of(value) | value._modules | ({} if only_state else value._buffers | others)
    is_data = isinstance(value, SimpleNamespace) or hasattr(type(value), "__dataclass_fields__")
    is_built_in = type(value).__module__.partition(".")[0] in _LIBRARIES
    if isinstance(value, type | Enum | ModuleType) or (is_built_in and not is_data):
        return None
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def walk(value: Any, name: str, only_state: bool = False) -> Iterator[tuple[str, Any, bool]]:
    """The value and all that it holds. Each comes with its name, and with whether it lies in a module or a wrapper."""
    opened: set[int] = set()
    waiting = [(name, value, False)]
    while waiting:
        name, value, is_enclosed = waiting.pop()
        yield name, value, is_enclosed
        if id(value) not in opened and (parts := parts_of(value, only_state)):
            opened.add(id(value))
            is_enclosed |= isinstance(value, torch.nn.Module | torch.Tensor)
            waiting += [(name + selector, part, is_enclosed) for selector, part in reversed(parts.items())]


def is_plain_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not is_wrapper(value)


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


class Holder:
    """An argument that is no plain data. `tensors` has the name and the value of each tensor inside it."""

    def __init__(self, value: Any, name: str) -> None:
        self.value = value
        found = list(walk(value, name))
        self.tensors = [(name, part) for name, part, _ in found if is_plain_tensor(part)]
        # Those whose layout and gradient are the business of the module or the wrapper around them.
        self.enclosed = {id(part) for _, part, is_enclosed in found if is_enclosed and is_plain_tensor(part)}
        modules = [part for _, part, _ in found if isinstance(part, torch.nn.Module)]
        self.module_state = [tensor for module in modules for tensor in state_of(module).values()]
        self.wrappers = [part for _, part, _ in found if is_wrapper(part)]
        # A lock or a process group cannot be copied, and neither needs to be.
        self._shared = {
            id(part): part for _, part, _ in found if parts_of(part) is None and not isinstance(part, MethodType | set)
        }

    def around(self, tensors: Sequence[torch.Tensor]) -> Any:
        """A copy that holds these tensors in place of its own, so that a call may change it as it likes."""
        copies = self._shared | {id(old): new for (_, old), new in zip(self.tensors, tensors, strict=True)}
        for wrapper in reversed(self.wrappers):
            names, context = wrapper.__tensor_flatten__()
            inner = {name: copies[id(getattr(wrapper, name))] for name in names}
            copies[id(wrapper)] = type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())
        with _SharingTensors():
            return copy.deepcopy(self.value, copies)
