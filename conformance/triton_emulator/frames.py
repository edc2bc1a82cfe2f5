"""The state of the programs that run together, and the loop that carries out their operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.core.launches import Exact
from conformance.reference.compiled import Array
from conformance.triton_emulator.ir import Block, Operation
from conformance.triton_emulator.memory import Memory
from conformance.triton_emulator.values import rows_of

Grid = tuple[int, int, int]


@dataclass
class Launch:
    """What all the programs of one launch share."""

    grid: Grid
    memory: Memory
    functions: Mapping[str, Operation]
    # The operation that is being carried out, for the message of an error.
    operation: Operation | None = None
    # How many stores and atomics have changed memory, which tells a loop that waits in vain.
    changes: int = 0
    # In a dry run: whether 32-bit integers get 64 bits, and otherwise the first operation whose result wrapped.
    never_wraps: bool = False
    wrapped: Operation | None = None
    exact: Exact | None = None

    def coordinates(self, ids: Any) -> tuple[Any, Any, Any]:
        x, y, _ = self.grid
        return ids % x, ids // x % y, ids // (x * y)


@dataclass
class Frame:
    """The values of some programs, by name. `ids` numbers the programs, with x as the fastest axis of the grid."""

    launch: Launch
    ids: Array
    values: dict[str, Array] = field(default_factory=dict)

    def part(self, rows: Array, names: Iterable[str]) -> "Frame":
        """Some of the programs, with some of their values."""
        return Frame(self.launch, self.ids[rows], {name: rows_of(self.values[name], rows) for name in names})

    def run(self, block: Block, arguments: Sequence[Array] = ()) -> list[Array]:
        """Returns what the last operation gives, which is the block's terminator."""
        values, launch = self.values, self.launch
        values.update(zip(block.arguments, arguments, strict=True))
        results: Any = []
        for operation in block.operations:
            launch.operation = operation
            results = operation.step(self, *[values[name] for name in operation.operands])  # type: ignore[misc]
            if type(results) is list:
                values.update(zip(operation.results, results, strict=False))
            elif results is not None:
                values[operation.results[0]] = results
            for name in operation.last_uses:
                del values[name]
        return list(results)


# It takes a frame and the operands, and gives one result, a list of them, or None.
Step = Callable[..., Any]


@dataclass
class Stopped(Exception):
    """A program cannot go on. `what` completes "The kernel"."""

    what: str
    program: int


def joined(count: int, parts: Sequence[tuple[Array, Sequence[Array]]]) -> list[Array]:
    """The values of programs that went different ways. Each part has its rows, and its values."""
    whole = []
    for pieces in zip(*(values for _, values in parts), strict=True):
        shape = np.broadcast_shapes(*(piece.shape[1:] for piece in pieces))
        whole.append(np.empty((count, *shape), np.result_type(*pieces)))
        for (rows, _), piece in zip(parts, pieces, strict=True):
            whole[-1][rows] = piece
    return whole
