"""Pointers, loads, stores and atomics."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.reference.compiled import Array
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.ir import Operation
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import Type, decoded, encoded, spread, unsigned, with_rank

# In the order of their numbers in the IR, from 1 on.
_ATOMICS = ("and", "or", "xor", "add", "add", "max", "min", "umax", "umin", "exchange")
_UPDATES: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "add": np.add,
    "max": np.fmax,
    "min": np.fmin,
    "umax": lambda old, new: np.where(unsigned(new) > unsigned(old), new, old),
    "umin": lambda old, new: np.where(unsigned(new) < unsigned(old), new, old),
    "exchange": lambda old, new: new,
    "compare": lambda old, expected, new: np.where(unsigned(old) == unsigned(expected), new, old),
}
_ON_BITS = ("exchange", "compare")


def _every_lane(kind: Type) -> Array:
    return with_rank(np.ones(1, bool), len(kind.shape))


def load(frame: Frame, kind: Type, pointers: Array, mask: Array, other: Array | None = None) -> Array:
    """Without `other`, a masked lane is 0. Triton promises nothing there, but its code for NVIDIA gives that."""
    memory, shape = frame.launch.memory, np.broadcast(pointers, mask, mask if other is None else other).shape
    if shape[0] < len(frame.ids) and memory.finds_races and memory.has_history(pointers):
        shape = (len(frame.ids), *shape[1:])
    data = np.zeros(shape, kind.dtype)
    if other is not None and unsigned(other).any():
        data[...] = other
    memory.transfer(frame.ids, pointers, mask, data.view(kind.word), is_store=False)
    return data


def store(frame: Frame, kind: Type, pointers: Array, values: Array, mask: Array) -> None:
    shape = (len(frame.ids), *np.broadcast(pointers, mask, values).shape[1:])
    data = np.require(spread(values, shape[1:], shape[0]), kind.dtype, ["C", "W"])
    frame.launch.memory.transfer(frame.ids, pointers, mask, data.view(kind.word), is_store=True)
    frame.launch.changes += 1


def update(
    frame: Frame,
    kind: Type,
    how: str,
    pointers: Array,
    mask: Array,
    *operands: Array,
    returns: bool,
    then: Callable[[Array], Array] = np.asarray,
) -> Array:
    """An atomic. Lanes with one address take turns, in the order of their programs.

    If it `returns` what each found, `then` is applied to what each stores.
    """
    memory, function = frame.launch.memory, _UPDATES[how]
    pointers, mask, *spread_operands = (spread(x, kind.shape, len(frame.ids)) for x in (pointers, mask, *operands))
    found = load(frame, kind, pointers, mask)
    if memory.is_dry:
        return found
    fmt = kind.fmt if kind.fmt and kind.fmt.bits <= 16 and how not in _ON_BITS else None
    for number, lanes in memory.by_tensor(pointers, mask):
        words, places = memory.elements(number, pointers[lanes], kind.word)
        elements, given = words.view(kind.dtype), [x[lanes] for x in spread_operands]
        before = words[places]
        if isinstance(function, np.ufunc) and not fmt and not returns:
            function.at(elements, places, *given)
        else:
            olds = np.empty(len(places), kind.dtype)
            for now in _in_turns(places):
                olds[now] = elements[places[now]]
                result = function(*(decoded(x[now], fmt) for x in (olds, *given)))
                elements[places[now]] = encoded(result, fmt) if fmt else then(result)
            found[lanes] = olds
        frame.launch.changes += not np.array_equal(before, words[places])
    return found


def _in_turns(places: Array) -> list[Array]:
    """The lanes that come first at their address, then those that come second, and so on."""
    order = np.argsort(places, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1])


def _load(operation: Operation, target: Target) -> Step:
    kind = operation.result_type
    every_lane = _every_lane(kind)

    def run(frame: Frame, pointers: Array, mask: Array = every_lane, other: Array | None = None) -> Array:
        data = load(frame, kind, pointers, mask, other)
        return frame.launch.memory.pointers(data) if kind.is_address else data

    return run


def _store(operation: Operation, target: Target) -> Step:
    kind = operation.operand_types[1]
    every_lane = _every_lane(kind)

    def run(frame: Frame, pointers: Array, values: Array, mask: Array = every_lane) -> None:
        store(frame, kind, pointers, frame.launch.memory.addresses(values) if kind.is_address else values, mask)

    return run


def _atomic(operation: Operation, target: Target) -> Step:
    kind, returns = operation.result_type, operation.results[0] in target.used
    every_lane = _every_lane(kind)
    if operation.name == "tt.atomic_cas":
        return lambda frame, pointers, *xs: update(frame, kind, "compare", pointers, every_lane, *xs, returns=returns)
    how = _ATOMICS[operation.integer("atomic_rmw_op") - 1]
    return lambda frame, pointers, x, mask=every_lane: update(frame, kind, how, pointers, mask, x, returns=returns)


def synchronises(operation: Operation, used: frozenset[str]) -> bool:
    """Whether programs may tell each other through it when their stores are done."""
    if operation.name.startswith("tt.atomic"):
        return operation.results[0] in used or operation.integer("atomic_rmw_op", len(_ATOMICS)) == len(_ATOMICS)
    return operation.name == "tt.load" and operation.attribute("isVolatile") == "true"


def _add_to_pointer(operation: Operation, target: Target) -> Step:
    size = operation.result_type.element_bytes
    if size == 1:
        return lambda frame, pointers, offsets: pointers + offsets

    def run(frame: Frame, pointers: Array, offsets: Array) -> Array:
        steps = np.multiply(offsets, size, dtype=np.int64)
        # A large new array costs more than the addition does.
        return np.add(steps, pointers, out=steps if pointers.size == 1 else None)

    return run


BUILDERS: dict[str, Builder] = {
    "tt.load": _load,
    "tt.store": _store,
    "tt.atomic_rmw": _atomic,
    "tt.atomic_cas": _atomic,
    "tt.addptr": _add_to_pointer,
    "tt.ptr_to_int": lambda operation, target: lambda frame, x: frame.launch.memory.addresses(x),
    "tt.int_to_ptr": lambda operation, target: lambda frame, x: frame.launch.memory.pointers(x),
}
