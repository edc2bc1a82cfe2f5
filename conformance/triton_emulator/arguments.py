"""Turns the arguments of a launch into the values of the kernel's parameters."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from conformance.core.launches import OWN_BYTES, Exact
from conformance.reference.compiled import Array
from conformance.triton_emulator.memory import Allocation, Memory
from conformance.triton_emulator.operations.descriptors import descriptor
from conformance.triton_emulator.program import Program
from conformance.triton_emulator.values import Type, Unknown, encoded

# The name of an argument, its type as Triton spells it or a tuple of those, and its value.
Argument = tuple[str, Any, Any]

# The storages whose addresses a launcher has taken, which it may pass on as integers.
_exposed: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


def expose(tensor: torch.Tensor) -> None:
    if tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        _exposed[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()


def exposed() -> list[Allocation]:
    return [_allocation(storage) for storage in _exposed.values()]


def _allocation(storage: torch.UntypedStorage, least: int = 0) -> Allocation:
    """A kernel may reach all of a tensor's storage, as the launchers of fused weights rely on."""
    return Allocation(storage.data_ptr(), max(getattr(storage, OWN_BYTES, storage.nbytes()), least), storage)


def _tensor_behind(name: str, value: Any) -> torch.Tensor:
    """Triton takes any object with a `data_ptr`, such as the result of its own `reinterpret`."""
    tensor = next((x for x in (value, *getattr(value, "__dict__", {}).values()) if isinstance(x, torch.Tensor)), None)
    if tensor is None or not tensor.is_cpu:
        raise Unknown(f"the argument {name}, which is not in the CPU's memory")
    return tensor


def _scalar(value: Any, kind: Type) -> Array:
    if kind.fmt:
        return encoded(np.array([float(value)]), kind.fmt)
    return np.array([int(value) % (1 << 8 * kind.word.itemsize)], kind.word).view(kind.dtype)


def _flattened(arguments: Iterable[Argument]) -> Iterator[Argument]:
    for name, kind, value in arguments:
        if isinstance(kind, tuple):
            yield from _flattened((f"{name}[{at}]", *pair) for at, pair in enumerate(zip(kind, value, strict=True)))
        elif kind != "constexpr":
            yield name, kind, value


class _Binder:
    def __init__(self, program: Program, memory: Memory, exact: Exact | None) -> None:
        self.values: list[Array] = []
        self._program = program
        self._memory = memory
        self._exact = exact

    @property
    def _next(self) -> Type:
        return self._program.parameters[len(self.values)]

    def _pointer(self, name: str, value: Any) -> Array:
        tensor = _tensor_behind(name, value)
        title = f"{name} ({str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)})"
        if self._exact:
            value = tensor = self._exact.memory_of(tensor)
            if tensor is None or tensor.element_size() != self._next.element_bytes:
                raise Unknown(f"the argument {name}, whose memory is also used as another type")
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        # A guarded tensor may have been resized into its guard.
        end = (int(tensor.storage_offset()) + last + 1) * tensor.element_size() if tensor.numel() else 0
        allocation, stored = _allocation(tensor.untyped_storage(), end), self._program.stored.get(len(self.values), 0)
        address = value.data_ptr() if tensor.numel() else allocation.address
        return np.array([self._memory.pointer_to(title, allocation, address, stored)])

    def _add_scalars(self, values: Iterable[Any]) -> None:
        for value in values:
            self.values.append(_scalar(value, self._next))

    def _add_descriptor(self, name: str, given: Any) -> None:
        geometry, pointer = [*given.shape, *given.strides], self._pointer(name, given.base)
        flags = given.padding == "nan", getattr(given, "round_f32_to_tf32", False)
        if self._next.shape:
            self.values.append(descriptor(pointer, *flags, [np.array([number]) for number in geometry]))
        else:
            # For a GPU without a TMA, the compiler has taken the descriptor apart.
            self.values.append(pointer)
            self._add_scalars(geometry)
            self._add_scalars(flag for flag in flags if self._next.element == "i1")
        self._add_scalars(geometry)

    def add(self, name: str, kind: str, value: Any) -> None:
        if kind.startswith("tensordesc"):
            self._add_descriptor(name, value)
        elif not self._next.is_address:
            self._add_scalars([value])
        elif value is None or isinstance(value, int):
            self.values.append(self._memory.pointers(np.array([value or 0])))
        else:
            self.values.append(self._pointer(name, value))


def bound(program: Program, arguments: Iterable[Argument], memory: Memory, exact: Exact | None) -> list[Array]:
    binder = _Binder(program, memory, exact)
    for argument in _flattened(arguments):
        binder.add(*argument)
    return binder.values
