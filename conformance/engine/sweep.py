"""Chooses the shapes of a sweep, and says which sizes they covered."""

from collections.abc import Sequence
from itertools import combinations

from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.parts import Sweep
from conformance.engine.planner import TILE, covering
from conformance.engine.shapes import Space, spelled_sizes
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


def spelled_in(space: Space, shape: Shape) -> str:
    return spelled_sizes(space.axes, dict(enumerate(shape))) if space.is_listed else spelled([shape])


def _in_words(sizes: Sequence[int]) -> str:
    *others, last = (f"{size:,}" for size in sizes)
    return f"{', '.join(others)} and {last}" if others else last


def listed_values_missed(space: Space, done: Sequence[Shape]) -> str:
    """A warning, if the user listed a value that was in no shape of the sweep."""
    missed = []
    for place, axis in enumerate(space.axes if space.is_listed else ()):
        tried = {shape[place] for shape in done}
        if axis.is_a_size and not axis.is_a_range and (sizes := [size for size in axis.sizes if size not in tried]):
            missed.append(f"{axis.name} {_in_words(list(map(axis.named, sizes)))}")
    advice = 'They cost too much at this depth, make rejects them, or nothing could be judged there. Try depth="full".'
    return f"These listed values were not tried: {'; '.join(missed)}. {advice}" if missed else ""


def _largest_together(space: Space, done: Sequence[Shape]) -> list[str]:
    """For each two sizes whose largest values never met, the shape in which the smaller of the two was largest."""
    numbered = [place for place, axis in enumerate(space.axes) if axis.is_a_range or axis.sizes[-1] > TILE]
    found = []
    for places in combinations(numbered, 2):
        pairs = {tuple(shape[place] for place in places) for shape in done}
        if tuple(map(max, zip(*pairs, strict=True))) not in pairs:
            sizes = zip(places, max(pairs, key=sorted), strict=True)
            found.append(" with ".join(spelled_sizes(space.axes, {place: size}) for place, size in sizes))
    return found


def _coverage_of_listed_sizes(space: Space, done: Sequence[Shape]) -> str:
    ranges, gaps = [], []
    for place, axis in enumerate(space.axes):
        tried = [axis.named(size) for size in sorted({shape[place] for shape in done})]
        if axis.is_a_range:
            ranges.append(f"{axis.name} " + " to ".join(dict.fromkeys(f"{end:,}" for end in (tried[0], tried[-1]))))
            gaps += [f"{axis.name} above {tried[-1]:,}"] * (tried[-1] < axis.sizes[-1])
        elif axis.is_a_size:
            ranges.append(f"{axis.name} {_in_words(tried)}")
    if not ranges:
        return "No sizes were given, so there was one shape."
    sentences = [f"Swept {len(done):,} shape{'s' * (len(done) > 1)}, with {'; '.join(ranges)}."]
    if pairs := _largest_together(space, done):
        sentences.append(f"Two sizes at once went up to {'; '.join(pairs)}.")
    if gaps:
        sentences.append(f"Not tried: {'; '.join(gaps)}.")
    return " ".join(sentences)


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
