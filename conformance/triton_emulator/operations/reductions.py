"""Operations that apply a function of scalars to tiles.

Reductions and scans run as balanced trees. A GPU's order depends on how it lays a tile out, so last bits may differ.
"""

from collections.abc import Callable, Sequence

import numpy as np

from conformance.reference.compiled import Array
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.ir import Operation, entry_of
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import spread

Applied = Callable[[Frame, Sequence[Array]], list[Array]]


def _applied(operation: Operation) -> Applied:
    """Its region as a function of arrays that have one shape, with a row for each program."""
    block = entry_of(operation.regions[0])
    first = block.operations[0]
    if len(block.operations) == 2 and sorted(first.operands) == sorted(block.arguments) and len(first.results) == 1:
        order = list(map(block.arguments.index, first.operands))
        if block.operations[1].operands == first.results and first.name.startswith("arith."):
            return lambda frame, xs: [first.step(frame, *(xs[place] for place in order))]  # type: ignore[misc]

    def as_programs(frame: Frame, xs: Sequence[Array]) -> list[Array]:
        """Each element runs as a program of its own, so that the function may branch."""
        shape, count = xs[0].shape, xs[0].size
        rows = np.repeat(np.arange(len(frame.ids)), count // len(frame.ids))
        results = frame.part(rows, operation.captured).run(block, [x.reshape(-1) for x in xs])
        return [spread(result, (), count).reshape(shape) for result in results]

    return as_programs


def _reduce(operation: Operation, target: Target) -> Step:
    axis, shape, combine = operation.integer("axis") + 1, operation.operand_types[0].shape, _applied(operation)

    def run(frame: Frame, *operands: Array) -> list[Array]:
        xs = [spread(x, shape, len(frame.ids)).swapaxes(axis, -1) for x in operands]
        while half := xs[0].shape[-1] // 2:
            xs = combine(frame, [*(x[..., :half] for x in xs), *(x[..., half:] for x in xs)])
        return [x.swapaxes(axis, -1).squeeze(axis) for x in xs]

    return run


def _scan(operation: Operation, target: Target) -> Step:
    axis, shape, combine = operation.integer("axis") + 1, operation.operand_types[0].shape, _applied(operation)
    direction = -1 if operation.attribute("reverse") == "true" else 1

    def scanned(frame: Frame, xs: list[Array]) -> list[Array]:
        """It scans the totals of pairs, and fills in the places between those."""
        if xs[0].shape[-1] == 1:
            return xs
        pairs = scanned(frame, combine(frame, [*(x[..., ::2] for x in xs), *(x[..., 1::2] for x in xs)]))
        results = [np.array(x) for x in xs]
        for result, totals in zip(results, pairs, strict=True):
            result[..., 1::2] = totals
        if xs[0].shape[-1] > 2:
            between = combine(frame, [*(x[..., :-1] for x in pairs), *(x[..., 2::2] for x in xs)])
            for result, totals in zip(results, between, strict=True):
                result[..., 2::2] = totals
        return results

    def run(frame: Frame, *operands: Array) -> list[Array]:
        xs = [spread(x, shape, len(frame.ids)).swapaxes(axis, -1)[..., ::direction] for x in operands]
        return [x[..., ::direction].swapaxes(axis, -1) for x in scanned(frame, xs)]

    return run


def _map(operation: Operation, target: Target) -> Step:
    """With `pack`, the function takes that many elements of each operand at once."""
    pack, shape, function = operation.integer("pack", 1), operation.result_type.shape, _applied(operation)

    def run(frame: Frame, *operands: Array) -> list[Array]:
        packs = [spread(x, shape, len(frame.ids)).reshape(len(frame.ids), -1, pack) for x in operands]
        results = function(frame, [x[..., place] for x in packs for place in range(pack)])
        groups = [results[start : start + pack] for start in range(0, len(results), pack)]
        return [np.stack(group, -1).reshape(len(frame.ids), *shape) for group in groups]

    return run


BUILDERS: dict[str, Builder] = {"tt.reduce": _reduce, "tt.scan": _scan, "tt.map_elementwise": _map}
