"""Chooses the shapes of a sweep, and says which sizes they covered."""

from collections.abc import Sequence

from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.parts import Sweep
from conformance.engine.planner import covering
from conformance.engine.shapes import Space
from conformance.skus.context import BRIEF

# A brief sweep takes this many shapes, from those that cost at most this share of the costliest in a quick one.
_BRIEF_SHAPES, _BRIEF_SHARE = 6, 64


def planned(sweep: Sweep, accepts: Accepts, depth: str) -> tuple[Space, list[Shape]]:
    """The shapes to try, the cheapest first. A quick sweep covers pairs of sizes, and a full one triples."""
    full = depth not in (BRIEF, "quick")
    space = sweep.space(full)
    shapes = (
        list(space.landmarks)
        if space.is_listed
        else covering(space, 3 if full else 2, accepts.multiples(len(space.axes)))
    )
    if accepts.shapes:
        return space, list(
            dict.fromkeys(accepts.completed(given, shape) for shape in shapes for given in accepts.shapes)
        )
    if depth == BRIEF:
        cheap = [shape for shape in shapes if space.work(shape) <= space.most_work // _BRIEF_SHARE] or shapes[:1]
        return space, cheap[:: -max(len(cheap) // _BRIEF_SHAPES, 1)][:_BRIEF_SHAPES]
    return space, shapes


def spelled(shapes: Sequence[Shape]) -> str:
    """A few of these shapes, as in "1x8x16, 1x8x32 and 5 more"."""
    listed = ", ".join("x".join(map(str, shape)) for shape in shapes[:3])
    return f"{listed} and {len(shapes) - 3:,} more" if len(shapes) > 3 else listed


def _coverage_of_listed_sizes(space: Space, done: Sequence[Shape]) -> str:
    axes = {place: axis for place, axis in enumerate(space.axes) if axis.is_a_size}
    ranges, gaps = [], []
    for place, axis in axes.items():
        tried = sorted({shape[place] for shape in done})
        ends = tried if axis.labels else dict.fromkeys((tried[0], tried[-1]))
        ranges.append(
            f"{axis.name} " + (" and " if axis.labels else " to ").join(f"{axis.named(end):,}" for end in ends)
        )
        if tried[-1] < axis.sizes[-1] and not axis.labels:
            gaps.append(f"{axis.name} above {tried[-1]:,}")
    largest = max(done, key=space.work)
    if any(largest[place] != axis.sizes[-1] for place, axis in axes.items()):
        costliest = ", ".join(f"{axis.name}={axis.named(largest[place])}" for place, axis in axes.items())
        gaps.append(f"shapes that cost more than {costliest}")
    not_tried = f" Not tried: {'; '.join(gaps)}." if gaps else ""
    return f"Swept {len(done):,} shapes, with {', '.join(ranges)}.{not_tried}"


def coverage(space: Space, accepts: Accepts, done: Sequence[Shape]) -> str:
    """Two sentences: the sizes that were tried, and those that were not."""
    if not done:
        return "No shape of the sweep was tried."
    if space.is_listed:
        return _coverage_of_listed_sizes(space, done)
    names, ranges = [axis.name for axis in space.axes], []
    in_full_rank = [((1,) * len(names) + shape)[-len(names) :] for shape in done]
    for name, sizes in zip(names, zip(*in_full_rank, strict=True), strict=True):
        ranges.append(f"{name} " + " to ".join(dict.fromkeys(f"{end:,}" for end in (min(sizes), max(sizes)))))
    gaps = ["any shape but those given" if accepts.shapes else "larger sizes"]
    for name, multiple in zip(names, accepts.multiples(len(names)), strict=True):
        if multiple > 1:
            gaps.append(f"{name} not a multiple of {multiple}")
    return f"Swept {len(done):,} shapes, with {', '.join(ranges)}. Not tried: {'; '.join(gaps)}."
