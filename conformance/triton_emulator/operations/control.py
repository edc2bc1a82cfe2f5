"""Branches, loops and calls. Programs that go different ways run apart, and meet again afterwards."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count

import numpy as np

from conformance.reference.compiled import Array
from conformance.triton_emulator.frames import Frame, Step, Stopped, joined
from conformance.triton_emulator.ir import Operation, Region, entry_of
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import Unknown, rows_of

# A `while` loop that takes more turns than this is taken never to end. A dry run reads zeros, so it leaves much sooner.
MOST_TURNS, _MOST_DRY_TURNS = 1 << 18, 64
# A `for` loop does end, but with more turns than this it would take hours.
_MOST_COUNTED_TURNS = 1 << 24

Way = Callable[[Frame], list[Array]]


def _either(frame: Frame, condition: Array, ways: Sequence[Way], names: Iterable[str]) -> list[Array]:
    if condition.all():
        return ways[0](frame)
    if not condition.any():
        return ways[1](frame)
    sides = zip((np.flatnonzero(condition), np.flatnonzero(~condition)), ways, strict=True)
    return joined(len(frame.ids), [(rows, way(frame.part(rows, names))) for rows, way in sides])


def _if(operation: Operation, target: Target) -> Step:
    def way(region: Region) -> Way:
        return lambda frame: frame.run(entry_of(region)) if region else []

    ways = list(map(way, operation.regions))
    return lambda frame, condition: _either(frame, condition, ways, operation.captured)


def jump(operation: Operation, region: Region) -> Step:
    """A branch to another block of a region, as an early `return` needs."""
    blocks = [region[label] for label in operation.successors]
    names = operation.operands[len(blocks) - 1 :]
    passed = [names[: len(blocks[0].arguments)], names[len(blocks[0].arguments) :]]

    def way(number: int) -> Way:
        return lambda frame: frame.run(blocks[number], [frame.values[name] for name in passed[number]])

    if len(blocks) == 1:
        return lambda frame, *operands: way(0)(frame)
    return lambda frame, condition, *operands: _either(frame, condition, [way(0), way(1)], list(frame.values))


class _Loop:
    """The programs that are still in a loop, and the results of those that have left it."""

    def __init__(self, frame: Frame, operation: Operation) -> None:
        self.frame = frame
        self._captured = operation.captured
        self._count = len(frame.ids)
        self._rows = np.arange(self._count)
        self._left: list[tuple[Array, Sequence[Array]]] = []

    def keep(self, stays: Array, results: Sequence[Array], state: Sequence[Array]) -> list[Array]:
        """The others leave with their `results`. Returns the `state` of those that stay."""
        inside, outside = np.flatnonzero(stays), np.flatnonzero(~stays)
        self._left.append((self._rows[outside], [rows_of(x, outside) for x in results]))
        self._rows, self.frame = self._rows[inside], self.frame.part(inside, self._captured)
        return [rows_of(x, inside) for x in state]

    def end(self, results: list[Array]) -> list[Array]:
        return joined(self._count, [*self._left, (self._rows, results)]) if self._left else results


def _turns(frame: Frame, start: Array, stop: Array, step: Array) -> Array:
    start, stop, step = (x.astype(np.int64) for x in (start, stop, step))
    if (is_stuck := (start < stop) & (step <= 0)).any():
        raise Stopped("never ends: the step of its loop does not lead to the end", int(frame.ids[is_stuck.argmax()]))
    turns: Array = np.maximum(-((start - stop) // np.maximum(step, 1)), 0)
    if turns.max() > _MOST_COUNTED_TURNS and not frame.launch.memory.is_dry:
        raise Unknown(f"a loop of {int(turns.max()):,} turns")
    return turns


def _for(operation: Operation, target: Target) -> Step:
    body = entry_of(operation.regions[0])

    def run(frame: Frame, start: Array, stop: Array, step: Array, *initial: Array) -> list[Array]:
        turns, loop, state = _turns(frame, start, stop, step), _Loop(frame, operation), list(initial)
        fewest, most = int(turns.min()), int(turns.max())
        for turn in range(min(most, 2) if frame.launch.memory.is_dry else most):
            if turn >= fewest:
                turns, start, step, *state = loop.keep(turns > turn, state, [turns, start, step, *state])
                fewest = int(turns.min())
            # A dry run takes only the first turn and the last.
            done = (turns - 1).astype(step.dtype) if turn and frame.launch.memory.is_dry else turn
            state = loop.frame.run(body, [start + step * done, *state])
        return loop.end(state)

    return run


def waits_for_others(operation: Operation) -> bool:
    """Whether it is a loop that watches memory, as a lock does."""
    return operation.name == "scf.while" and any(
        inner.name.startswith("tt.atomic") or inner.attribute("isVolatile") == "true" for inner in operation.nested()
    )


def _while(operation: Operation, target: Target) -> Step:
    test, body = map(entry_of, operation.regions)
    waits = waits_for_others(operation)

    def never_ends(frame: Frame, why: str) -> Exception:
        launch, program = frame.launch, int(frame.ids[0])
        launch.operation = operation
        if waits and program < np.prod(launch.grid) - 1:
            return Unknown("a program that waits for a later one")
        return Stopped(f"never ends: its loop {why}", program)

    def run(frame: Frame, *initial: Array) -> list[Array]:
        loop, state, launch = _Loop(frame, operation), list(initial), frame.launch
        for turn in count():
            before, changes = state, launch.changes
            stays, *state = loop.frame.run(test, state)
            if not stays.any() or (launch.memory.is_dry and turn == _MOST_DRY_TURNS):
                break
            if not stays.all():
                state = loop.keep(stays, state, state)
            state = loop.frame.run(body, state)
            if launch.memory.is_dry:
                continue
            if launch.changes == changes and all(map(np.array_equal, before, state)):
                raise never_ends(loop.frame, "goes round without changing anything")
            if turn == MOST_TURNS:
                raise never_ends(loop.frame, f"is still running after {MOST_TURNS:,} turns")
        return loop.end(state)

    return run


def _call(operation: Operation, target: Target) -> Step:
    name = operation.text("callee")
    return lambda frame, *operands: Frame(frame.launch, frame.ids).run(
        entry_of(frame.launch.functions[name].regions[0]), operands
    )


def _assert(operation: Operation, target: Target) -> Step:
    def run(frame: Frame, holds: Array) -> None:
        fails = ~holds.reshape(len(holds), -1).all(1)
        if fails.any() and not frame.launch.memory.is_dry:
            raise Stopped(f"fails its own assertion {operation.text('message')!r}", int(frame.ids[fails.argmax()]))

    return run


def _program_id(operation: Operation, target: Target) -> Step:
    axis = operation.integer("axis")

    def run(frame: Frame) -> Array:
        own = frame.launch.coordinates(frame.ids)[axis].astype(np.int32)
        # What follows from it alone is then worked out once for all the programs.
        return np.asarray(own[:1] if (own == own[0]).all() else own)

    return run


def _programs(operation: Operation, target: Target) -> Step:
    axis = operation.integer("axis")
    return lambda frame: np.array([frame.launch.grid[axis]], np.int32)


def _passing_on(operation: Operation, target: Target) -> Step:
    return lambda frame, *operands: list(operands)


def _nothing(operation: Operation, target: Target) -> Step:
    return lambda frame, *operands: None


_TERMINATORS = "scf.yield scf.condition tt.return tt.reduce.return tt.scan.return tt.map_elementwise.return"
# Barriers and hints change no value.
_WITHOUT_EFFECT = (
    "gpu.barrier ttg.barrier llvm.intr.assume tt.print tt.grid_dependency_wait tt.grid_dependency_launch_dependents"
)
BUILDERS: dict[str, Builder] = {
    "scf.if": _if,
    "scf.for": _for,
    "scf.while": _while,
    "tt.call": _call,
    "tt.assert": _assert,
    "tt.get_program_id": _program_id,
    "tt.get_num_programs": _programs,
    **dict.fromkeys(_TERMINATORS.split(), _passing_on),
    **dict.fromkeys(_WITHOUT_EFFECT.split(), _nothing),
}
