"""Inputs on which an autotuned Triton kernel runs with each of its configurations, and after the tuner's trial runs."""

from collections.abc import Iterable, Iterator, Sequence

from conformance.core.sizes import Shape
from conformance.engine.launch_log import LaunchLog
from conformance.engine.planner import TILE
from conformance.engine.samples import Sample
from conformance.engine.shapes import Space

_MOST_SHAPES = 4
# All the configurations of one shape may together cost as much as this many of the sweep's costliest.
_WORK_OF_A_SHAPE = 4
# Tiles are at least this long, so a multiple of it still ends in a partial one of some other length.
_SMALLEST_TILE = 16


def _traits(space: Space, shape: Shape, log: LaunchLog) -> set[tuple[object, ...]]:
    """What a configuration could get wrong at this shape: how it ends a tile, and how it goes on to the next."""
    traits: set[tuple[object, ...]] = set(log.offered.get(shape, ()))
    for place, (axis, size) in enumerate(zip(space.axes, shape, strict=False)):
        if axis.labels:
            traits.add((place, size))
            continue
        tiles = [edge for edge in (_SMALLEST_TILE, TILE // 2, TILE, 2 * TILE) if size > edge]
        traits |= {(place, "past", edge) for edge in tiles} | {(place, "ragged", edge) for edge in tiles if size % edge}
    return traits


def telling_shapes(space: Space, swept: Sequence[Shape], log: LaunchLog) -> list[Shape]:
    """A few of the sweep's shapes, the cheapest first. Each has the most traits that those before it lack."""
    count = max(map(len, log.offered.values()))
    swept = sorted(swept, key=space.work)
    affordable = [shape for shape in swept if space.work(shape) * count <= space.most_work * _WORK_OF_A_SHAPE]
    traits = {shape: _traits(space, shape, log) for shape in affordable or swept[:1]}
    chosen: list[Shape] = []
    seen: set[tuple[object, ...]] = set()
    while traits and len(chosen) < _MOST_SHAPES:
        best = max(traits, key=lambda shape: len(traits[shape] - seen))
        if traits[best] <= seen:
            break
        chosen.append(best)
        seen |= traits[best]
    # A tuner may offer a configuration only at some sizes.
    for shape in swept:
        if not log.offered.get(shape, set()) <= seen:
            chosen.append(shape)
            seen |= log.offered[shape]
    return sorted(chosen, key=space.work)


def in_turn(samples: Iterable[Sample], log: LaunchLog, only_the_ends: bool) -> Iterator[Sample]:
    """The first input also gets the trial runs. `only_the_ends` means the first and the last configuration."""
    for number, sample in enumerate(samples):
        sample = sample.under(trial_run=number == 0)
        yield sample
        others = range(1, log.configurations)
        yield from (sample.under(configuration=other) for other in (others[-1:] if only_the_ends else others))
