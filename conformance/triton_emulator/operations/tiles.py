"""Operations that make a tile, or move its elements."""

import numpy as np

from conformance.reference.compiled import Array
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.ir import Operation
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import spread, with_rank


def _range(operation: Operation, target: Target) -> Step:
    numbers = np.arange(operation.integer("start"), operation.integer("end"), dtype=np.int32).reshape(1, -1)
    return lambda frame: numbers


def _splat(operation: Operation, target: Target) -> Step:
    rank = len(operation.result_type.shape)
    return lambda frame, x: with_rank(x, rank)


def _broadcast(operation: Operation, target: Target) -> Step:
    return lambda frame, x: x


def _new_axis(operation: Operation, target: Target) -> Step:
    axis = operation.integer("axis") + 1
    return lambda frame, x: x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _reshape(operation: Operation, target: Target) -> Step:
    before, after = operation.operand_types[0].shape, operation.result_type.shape
    return lambda frame, x: spread(x, before).reshape(len(x), *after)


def _transpose(operation: Operation, target: Target) -> Step:
    order = [0, *(axis + 1 for axis in operation.integers("order"))]
    return lambda frame, x: x.transpose(order)


def _join(operation: Operation, target: Target) -> Step:
    return lambda frame, first, second: np.stack(np.broadcast_arrays(first, second), -1)


def _split(operation: Operation, target: Target) -> Step:
    return lambda frame, pairs: [pairs[..., 0], pairs[..., -1]]


def _concatenate(operation: Operation, target: Target) -> Step:
    shape = operation.operand_types[0].shape
    return lambda frame, *xs: np.concatenate([spread(x, shape, max(map(len, xs))) for x in xs], 1)


def _gather(operation: Operation, target: Target) -> Step:
    axis, (source, index) = operation.integer("axis"), operation.operand_types

    def run(frame: Frame, x: Array, places: Array) -> Array:
        programs = max(len(x), len(places))
        # On a GPU, a place outside the tile gives some other element.
        places = spread(places.astype(np.int64) % source.shape[axis], index.shape, programs)
        return np.take_along_axis(spread(x, source.shape, programs), places, axis + 1)

    return run


def _histogram(operation: Operation, target: Target) -> Step:
    shape, bins = operation.operand_types[0].shape, operation.result_type.size

    def run(frame: Frame, x: Array, *mask: Array) -> Array:
        counts = (x >= 0) & (x < bins) & (mask[0] if mask else True)
        programs = len(counts)
        places = spread(x + bins * np.arange(programs)[:, None], shape)[spread(counts, shape)]
        return np.bincount(places, minlength=programs * bins).astype(np.int32).reshape(programs, bins)

    return run


BUILDERS: dict[str, Builder] = {
    "tt.make_range": _range,
    "tt.splat": _splat,
    "tt.broadcast": _broadcast,
    "tt.expand_dims": _new_axis,
    "tt.reshape": _reshape,
    "tt.unsplat": _reshape,
    "tt.trans": _transpose,
    "tt.join": _join,
    "tt.split": _split,
    "tt.cat": _concatenate,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
}
