"""The words for what goes wrong in a launch."""

import linecache

from conformance.core.launches import LaunchFault
from conformance.triton_emulator.frames import Grid, Launch, Stopped
from conformance.triton_emulator.ir import Place
from conformance.triton_emulator.memory import MISALIGNED, OUTSIDE, WRITTEN_BY_ANOTHER, BadAccess


def _quoted(place: Place) -> str:
    return f"{place.file}:{place.line}: {linecache.getline(place.file, place.line).strip()}"


def _program(launch: Launch, number: int | None) -> str:
    return "another program" if number is None else f"program {launch.coordinates(number)}"


def grid_too_large(name: str, place: Place, grid: Grid, limits: Grid) -> LaunchFault:
    limit = ", ".join(f"{length:,} along {axis}" for axis, length in zip("xyz", limits, strict=True))
    return LaunchFault(f"launches {name} ({place}) on the grid {grid}, which CUDA refuses: it takes up to {limit}")


def fault_of(problem: BadAccess | Stopped, name: str, launch: Launch) -> LaunchFault:
    assert launch.operation
    place = launch.operation.place
    where = f"{_program(launch, problem.program)} of {name}, at {place}"
    if isinstance(problem, Stopped):
        return LaunchFault(f"{problem.what}, in {where}", _quoted(place))
    tensor = problem.tensor.name if problem.tensor else "no tensor"
    access = f"{where}, {'writes' if problem.is_store else 'reads'} element {problem.element:,} of {tensor}"
    if launch.wrapped:
        what = f"has an offset that overflows 32 bits at {launch.wrapped.place}, so that {access}"
        return LaunchFault(what, "\n".join(map(_quoted, dict.fromkeys([launch.wrapped.place, place]))))
    if problem.kind == OUTSIDE:
        return LaunchFault(f"{'stores' if problem.is_store else 'loads'} outside a tensor: {access}", _quoted(place))
    if problem.kind == MISALIGNED:
        return LaunchFault(f"uses a misaligned address: {access}", _quoted(place))
    other = _program(launch, problem.other)
    if problem.kind != WRITTEN_BY_ANOTHER:
        return LaunchFault(f"has a race: {access}, which {other} uses too", _quoted(place))
    did = "writes another value to" if problem.is_store else "writes"
    return LaunchFault(f"has a race: {access}, which {other} {did}", _quoted(place))
