"""Runs all the programs of one launch, many at a time."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch

from conformance.core.launches import NotEmulated, Watch, reported, watch_in_force
from conformance.reference.compiled import Array
from conformance.triton_emulator import findings
from conformance.triton_emulator.arguments import Argument, bound, exposed
from conformance.triton_emulator.exact import without_rounding
from conformance.triton_emulator.frames import Frame, Grid, Launch, Stopped
from conformance.triton_emulator.ir import Place
from conformance.triton_emulator.memory import BadAccess, Memory
from conformance.triton_emulator.program import Program
from conformance.triton_emulator.values import Unknown

# Programs run together until their largest tiles have this many elements, which keeps the values in the cache.
BATCH_ELEMENTS = 1 << 16
GRID_LIMITS = ((1 << 31) - 1, 65_535, 65_535)
# A dry run takes programs at this many places along each axis of the grid. An offset that wraps twice may look right.
_DRY_PLACES = 4


def launch(program: Program, place: Place, grid: Grid, arguments: Sequence[Argument]) -> None:
    """`place` is that of the kernel's definition. Raises LaunchFault or NotEmulated at the first problem."""
    __tracebackhide__ = True
    watch = watch_in_force() or Watch()
    watch.launches += 1
    if any(not 0 <= length <= limit for length, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise reported(findings.grid_too_large(program.name, place, grid, GRID_LIMITS))
    if not math.prod(grid):
        return
    if program.synchronises:
        watch.synchronised.add(program.name)
    program = without_rounding(program) if watch.exact else program
    finds_races = not (program.synchronises or watch.is_dry or watch.exact) and math.prod(grid) > 1
    state = Launch(grid, Memory(exposed, finds_races, watch.is_dry), program.functions, exact=watch.exact)
    plainly = watch.exact.paused() if watch.exact else nullcontext()
    try:
        with np.errstate(all="ignore"), torch._C.DisableTorchFunction(), plainly:
            values = bound(program, arguments, state.memory, watch.exact)
            (_dry_run if watch.is_dry else _run)(program, state, values)
    except Unknown as unknown:
        raise reported(NotEmulated.at(str(state.operation.place if state.operation else place), str(unknown))) from None
    except (BadAccess, Stopped) as problem:
        raise reported(findings.fault_of(problem, program.name, state)) from None


def _run(program: Program, state: Launch, values: Sequence[Array], ids: Array | None = None) -> None:
    # A program that holds a lock must be able to finish while the others wait.
    batch = 1 if program.waits else max(BATCH_ELEMENTS // program.largest_tile, 1)
    count = math.prod(state.grid) if ids is None else len(ids)
    for start in range(0, count, batch):
        own = np.arange(start, min(start + batch, count))
        Frame(state, own if ids is None else ids[own]).run(program.body, values)


def _dry_run(program: Program, state: Launch, values: Sequence[Array]) -> None:
    """Large tensors hold only zeros here. So a stray access counts only if 64-bit integers would have prevented it."""
    x, y, z = (np.unique(np.linspace(0, length - 1, _DRY_PLACES).astype(np.int64)) for length in state.grid)
    ids = (x + state.grid[0] * (y[:, None] + state.grid[1] * z[:, None, None])).ravel()
    try:
        _run(program, state, values, ids)
    except (BadAccess, Stopped) as stray:
        if state.wrapped is None or isinstance(stray, Stopped):
            return
        wide = Launch(state.grid, state.memory, state.functions, never_wraps=True)
        try:
            _run(program, wide, values, np.array([stray.program]))
        except (BadAccess, Stopped):
            if wide.operation is state.operation:
                return
        raise stray from None
