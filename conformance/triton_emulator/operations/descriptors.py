"""Tensor descriptors, through which a GPU's TMA moves whole tiles.

A descriptor is held as a row of integers: its pointer, its two flags, and then its lengths and its strides.
"""

from collections.abc import Sequence

import numpy as np

from conformance.reference.compiled import Array
from conformance.triton_emulator.frames import Frame, Step, Stopped
from conformance.triton_emulator.ir import Operation
from conformance.triton_emulator.operations.accesses import load, store, update
from conformance.triton_emulator.ptx import to_tf32
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import Type, Unknown, encoded, spread, with_rank

_ALIGNMENT = 16
_POINTER, _PADS_WITH_NAN, _ROUNDS_TO_TF32, _LENGTHS = range(4)
_NAN_PADDING = 2
_REDUCTIONS = {1: "add", 2: "min", 3: "max", 6: "and", 7: "or", 8: "xor"}


def descriptor(pointer: Array, pads_with_nan: bool, rounds_to_tf32: bool, geometry: Sequence[Array]) -> Array:
    parts = np.broadcast_arrays(pointer, pads_with_nan, rounds_to_tf32, *geometry)
    return np.stack(parts, -1).astype(np.int64)


def _require_aligned(frame: Frame, offsets: Array, what: str) -> None:
    if (is_off := offsets % _ALIGNMENT != 0).any() and not frame.launch.memory.is_dry:
        problem = f"uses a misaligned descriptor: {what} is no multiple of {_ALIGNMENT} bytes"
        raise Stopped(problem, int(frame.ids[is_off.argmax()]))


def _make(operation: Operation, target: Target) -> Step:
    pads_with_nan, size = operation.integer("padding") == _NAN_PADDING, operation.result_type.element_bytes

    def run(frame: Frame, pointer: Array, *geometry: Array) -> Array:
        memory = frame.launch.memory
        name = memory.name_at(int(pointer[0]))
        _require_aligned(frame, memory.addresses(pointer), f"its address in {name}")
        for stride in geometry[len(geometry) // 2 : -1]:
            _require_aligned(frame, stride * size, f"a stride of {name}")
        return descriptor(pointer, pads_with_nan, False, geometry)

    return run


def _lanes(frame: Frame, held: Array, block: Type, starts: Sequence[Array]) -> tuple[Type, Array, Array]:
    """The type of the tile that is moved, its pointers, and which of them lie inside the tensor.

    For a gather or a scatter, the first start is a list of rows.
    """
    rank, size = len(block.shape), block.element_bytes
    name = frame.launch.memory.name_at(int(held[0, _POINTER]))
    _require_aligned(frame, starts[-1] * size, f"the start of its tile along the last axis of {name}")
    columns = [with_rank(column, rank) for column in held.T]
    pointers, mask, shape = columns[_POINTER], with_rank(np.ones(1, bool), rank), list(block.shape)
    for axis, start in enumerate(starts):
        steps = np.arange(shape[axis]).reshape([-1 if other == axis else 1 for other in range(-1, rank)])
        places = with_rank(start, rank) + steps
        pointers = pointers + places * columns[_LENGTHS + rank + axis] * size
        mask = mask & (places >= 0) & (places < columns[_LENGTHS + axis])
    return Type(pointers.shape[1:], block.element), pointers, mask


def _starts(operation: Operation, given: Sequence[Array], first: int) -> list[Array]:
    return [spread(x, kind.shape) for x, kind in zip(given, operation.operand_types[first:], strict=False)]


def _load(operation: Operation, target: Target) -> Step:
    block, result = operation.operand_types[0], operation.result_type

    def run(frame: Frame, held: Array, *starts: Array) -> Array:
        kind, pointers, mask = _lanes(frame, held, block, _starts(operation, starts, 1))
        padding = encoded(np.where(held[:, _PADS_WITH_NAN], np.nan, 0), kind.fmt) if kind.fmt else None
        tile = load(frame, kind, pointers, mask, None if padding is None else with_rank(padding, len(kind.shape)))
        if held[0, _ROUNDS_TO_TF32] and not frame.launch.exact:
            tile = to_tf32(tile, "rn")
        return tile.reshape(len(tile), *result.shape)

    return run


def _store(operation: Operation, target: Target) -> Step:
    block, is_a_scatter = operation.operand_types[0], operation.name == "tt.descriptor_scatter"
    source = operation.operand_types[-1 if is_a_scatter else 1]
    how = _REDUCTIONS.get(operation.integer("kind"), "")
    if operation.name == "tt.descriptor_reduce" and not how:
        raise Unknown("a descriptor's increment or decrement")
    if how in ("min", "max") and "xui" in operation.signature:
        how = f"u{how}"

    def run(frame: Frame, held: Array, *rest: Array) -> None:
        values, starts = (rest[-1], _starts(operation, rest[:-1], 1)) if is_a_scatter else (rest[0], list(rest[1:]))
        kind, pointers, mask = _lanes(frame, held, block, starts)
        values = spread(values, source.shape).reshape(len(values), *kind.shape)
        if how:
            update(frame, kind, how, pointers, mask, values, returns=False)
        else:
            store(frame, kind, pointers, values, mask)

    return run


BUILDERS: dict[str, Builder] = {
    "tt.make_tensor_descriptor": _make,
    **dict.fromkeys(("tt.descriptor_load", "tt.descriptor_gather"), _load),
    **dict.fromkeys(("tt.descriptor_store", "tt.descriptor_scatter", "tt.descriptor_reduce"), _store),
}
