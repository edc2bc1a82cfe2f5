"""The tensors that a reference and a kernel reach without being passed them, such as the weights of a module.

Each that the reference writes or differentiates needs a counterpart in the kernel: the very same tensor, or a twin.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from conformance.arguments.tensors import dtype_name, why_unreadable
from conformance.core.private_torch import Private
from conformance.ops.derived.tracing.isolation import address_of
from conformance.ops.derived.tracing.objects import parts_of, state_of

# A test's `self` may lead to all of pytest. The search goes breadth first, and stops after this many objects.
_MOST_OBJECTS = 50_000
_HOLD_NO_WEIGHTS = (*sys.stdlib_module_names, "torch", "numpy", "triton", "conformance")


@dataclass(frozen=True, eq=False)
class Held:
    """A tensor that a function reaches. For a parameter or a buffer, `slot` has its module and its name there."""

    name: str
    tensor: torch.Tensor
    slot: tuple[torch.nn.Module, str] | None = None

    @staticmethod
    def unnamed(tensor: torch.Tensor) -> "Held":
        return Held(f"a {dtype_name(tensor.dtype)} tensor of shape {list(tensor.shape)}", tensor)

    @property
    def current(self) -> torch.Tensor:
        """The tensor, or one like it that a call has assigned in its place. A cache that has grown is no such one."""
        now = getattr(*self.slot, None) if self.slot and not isinstance(self.tensor, torch.nn.Parameter) else None
        is_alike = isinstance(now, torch.Tensor) and now.shape == self.tensor.shape
        return now if now is not None and is_alike else self.tensor

    def put_back(self) -> None:
        if self.slot and self.current is not self.tensor:
            setattr(*self.slot, self.tensor)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """Its defaults, its closure, and the globals that it names."""
    code = function.__code__
    names = reversed(code.co_varnames[: code.co_argcount])
    found = dict(zip(names, reversed(function.__defaults__ or ()), strict=False)) | (function.__kwdefaults__ or {})
    if function.__globals__.get("__name__", "").partition(".")[0] in _HOLD_NO_WEIGHTS:
        return {"": getattr(function, "__wrapped__", None)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that is not assigned yet
            found[name] = cell.cell_contents
    return found | {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}


def _reached_from(value: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        return list(_variables_of(value).items())
    if isinstance(value, MethodType):
        return [(name, value.__self__), (name, value.__func__)]
    if isinstance(value, partial):
        return [(name, value.func), *((f"arg{i}", arg) for i, arg in enumerate(value.args)), *value.keywords.items()]
    if isinstance(value, torch.nn.Module) and hasattr(value, "_orig_mod"):
        return [(name, value._orig_mod)]
    return [((name + selector).lstrip("."), part) for selector, part in (parts_of(value) or {}).items()]


def reachable(function: object) -> list[Held]:
    """The tensors in a module, or in what a function names. It may miss some, such as those of a C++ object."""
    found: dict[int, Held] = {}
    slots: dict[int, tuple[torch.nn.Module, str]] = {}
    seen: dict[int, Any] = {}
    waiting = deque([("", function)])
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor) and not why_unreadable(value):
            found[id(value)] = Held(name, value)
        if isinstance(value, torch.nn.Module):
            slots |= {id(tensor): (value, key) for key, tensor in state_of(value).items()}
        waiting += _reached_from(value, name)
    return [Held(held.name, held.tensor, slots.get(key)) for key, held in found.items()]


def parameters_of(function: object) -> dict[str, torch.Tensor]:
    """Those that require a gradient, of the module that a function is or belongs to."""
    function = getattr(function, "func", function)
    owner = getattr(function, "__self__", function)
    module = getattr(owner, "_orig_mod", owner)
    if not isinstance(module, torch.nn.Module):
        return {}
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def common_ending(first: str, second: str) -> int:
    """How many of the last parts of two dotted names agree."""
    pairs = zip(reversed(first.split(".")), reversed(second.split(".")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def have_equal_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Once they are rounded to the type of either, since a reference may keep its weights in a wider one."""
    one, other = first.detach(), second.detach().to(first.device)
    if one.element_size() == 1 or other.element_size() == 1:
        return torch.equal(one.float(), other.float())  # torch cannot compare fp8
    return torch.equal(one.to(other.dtype), other) or torch.equal(one, other.to(one.dtype))


@contextmanager
def with_values(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[None]:
    """For a while, the first tensor of each pair has the second's values. Its own memory is not touched."""
    if not pairs:
        yield
        return
    with Private.WITHOUT_DISPATCH():
        before = [(tensor, tensor.data) for tensor, _ in pairs]
    try:
        with Private.WITHOUT_DISPATCH():
            for tensor, values in pairs:
                tensor.data = values.to(tensor.device, tensor.dtype)
        yield
    finally:
        with Private.WITHOUT_DISPATCH():
            for tensor, values in before:
                tensor.data = values


@contextmanager
def left_as_they_were(state: Sequence[Held]) -> Iterator[dict[Held, torch.Tensor]]:
    """Yields the values that these tensors have now, and gives them those again at the end."""
    before = {held: held.tensor.detach().clone() for held in state}
    try:
        yield before
    finally:
        for held, values in before.items():
            held.put_back()
            with torch.inference_mode(held.tensor.is_inference()):
                held.tensor.data.copy_(values)


class Outside:
    """What the two functions of one check reach, and which tensor of the kernel stands for which of the reference."""

    def __init__(self, reference: Callable[..., Any], kernel: object) -> None:
        self._reference = reference
        self.kernel = kernel
        self._twins: dict[int, tuple[Held, Held | None]] = {}

    @cached_property
    def of_the_reference(self) -> list[Held]:
        return reachable(self._reference)

    @cached_property
    def of_the_kernel(self) -> list[Held]:
        return reachable(self.kernel)

    @cached_property
    def buffers(self) -> list[Held]:
        """Those of the reference's modules."""
        return _buffers_among(self.of_the_reference)

    @property
    def all_buffers(self) -> list[Held]:
        return _buffers_among([*self.of_the_reference, *self.of_the_kernel])

    def held(self, tensors: Sequence[torch.Tensor]) -> list[Held]:
        """These tensors of the reference with their names, in the order in which it holds them."""
        wanted = {id(tensor): tensor for tensor in tensors}
        named = [held for held in self.of_the_reference if wanted.pop(id(held.tensor), None) is not None]
        return [*named, *map(Held.unnamed, wanted.values())]

    def is_shared(self, held: Held) -> bool:
        return any(other.tensor is held.tensor for other in self.of_the_kernel)

    def twin(self, held: Held, in_use: Collection[Held]) -> Held | None:
        """The kernel's own tensor of the same values, or else of the same name. The reference has those `in_use`."""
        if id(held.tensor) not in self._twins:
            # Tests often give two modules the same memory, so only the other tensors of the reference are ruled out.
            taken = {id(other.tensor) for other in in_use if address_of(other.tensor) != address_of(held.tensor)}
            taken |= {id(held.tensor), *(id(twin.tensor) for _, twin in self._twins.values() if twin)}
            ranks = {
                other: (have_equal_values(held.tensor, other.tensor), common_ending(held.name, other.name))
                for other in self.of_the_kernel
                if other.tensor.shape == held.tensor.shape and id(other.tensor) not in taken
            }
            best = max(ranks, key=ranks.__getitem__, default=None)
            self._twins[id(held.tensor)] = held, best if best and any(ranks[best]) else None
        return self._twins[id(held.tensor)][1]


def _buffers_among(found: Sequence[Held]) -> list[Held]:
    return [held for held in found if held.slot and not isinstance(held.tensor, torch.nn.Parameter)]
