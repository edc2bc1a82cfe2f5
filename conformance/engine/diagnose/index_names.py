"""Names for a set of indices. One set can have several, which only another size tells apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from conformance.core.sizes import Shape
from conformance.reference.compiled import Array

_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MOST_LISTED = 4
# Errors lie in some positions of an axis if at most this share of them is affected.
_LOCAL = 0.9
# A name such as "rows from 64 on" is used if it holds every wrong index, and at least this share of it is wrong.
_MOSTLY_FILLED = 0.7
# Fewer scattered indices than this can share a lane by chance.
_ENOUGH_FOR_LANES = 24


@dataclass(frozen=True)
class Indices:
    """`holds` takes all the indices of an axis, in order. An empty phrase stands for all of them."""

    phrase: str
    holds: Callable[[Array], Array]

    def among(self, size: int) -> Array:
        return self.holds(np.arange(size))


def names_of(mask: Array, noun: str) -> list[Indices]:
    return (
        [each for each in _candidates(mask, noun) if np.array_equal(each.among(len(mask)), mask)] if mask.any() else []
    )


def _candidates(mask: Array, noun: str) -> Iterator[Indices]:
    chosen, size = np.flatnonzero(mask), len(mask)
    first, last, count = int(chosen[0]), int(chosen[-1]), len(chosen)

    def tail(width: int) -> Indices:
        return Indices(f"the {noun}s after the last multiple of {width}", lambda i: i >= len(i) // width * width)

    yield Indices("", lambda i: i >= 0)
    if count == 1:
        yield Indices(f"the last {noun}", lambda i: i == len(i) - 1)
    yield Indices(f"{noun}s from {first:,} on", lambda i: i >= first)
    if count > 1:
        yield Indices(f"the last {count:,} {noun}s", lambda i: i >= len(i) - count)
    yield from map(tail, _WIDTHS)
    if count <= _MOST_LISTED:
        yield Indices(_listed(chosen, noun), lambda i: np.isin(i, chosen))
    else:
        yield Indices(f"{noun}s {first:,} to {last:,}", lambda i: (i >= first) & (i <= last))
    yield from (_lanes(chosen, width, noun) for width in _WIDTHS if width < size)
    yield Indices(f"the second half of the {noun}s", lambda i: i >= len(i) // 2)


def _listed(indices: Array, noun: str) -> str:
    return f"{noun}{'s' if len(indices) > 1 else ''} {', '.join(map(str, indices))}"


def _lanes(chosen: Array, width: int, noun: str) -> Indices:
    some = np.unique(chosen % width)
    span = _listed(some, noun) if len(some) <= _MOST_LISTED else f"{noun}s {some[0]} to {some[-1]}"
    some = some if len(some) <= _MOST_LISTED else np.arange(some[0], some[-1] + 1)
    return Indices(f"{span} of every {width}", lambda i: np.isin(i % width, some))


@dataclass(frozen=True)
class Rectangle:
    rows: Indices
    cols: Indices

    @property
    def phrase(self) -> str:
        """Empty for the whole matrix."""
        return " of ".join(filter(None, [self.cols.phrase, self.rows.phrase]))

    def among(self, shape: Shape) -> Array:
        return np.outer(self.rows.among(shape[0]), self.cols.among(shape[1]))


def rectangles(mask: Array) -> list[Rectangle]:
    """Of the rows and the columns that hold any of it."""
    return [
        Rectangle(*pair) for pair in product(names_of(mask.max(axis=1), "row"), names_of(mask.max(axis=0), "column"))
    ]


@dataclass(frozen=True)
class Reading:
    """Which index is read in place of each."""

    phrase: str
    source: Callable[[Array], Array]


def readings(sources: Array, noun: str) -> Iterator[Reading]:
    """Rules that give `sources`, as phrases such as "row i + 1 in place of row i"."""
    own = np.arange(len(sources))
    if not (moved := sources != own).any():
        return
    for rule in _rules(int(own[moved][0]), int(sources[moved][0]), noun):
        if np.array_equal(rule.source(own), sources):
            yield rule
        elif np.array_equal(rule.source(own)[moved], sources[moved]):
            yield from (_only_in(rule, where) for where in names_of(moved, noun))


def _only_in(rule: Reading, where: Indices) -> Reading:
    return Reading(f"{rule.phrase}, for {where.phrase}", lambda i: np.where(where.holds(i), rule.source(i), i))


def _rules(index: int, source: int, noun: str) -> Iterator[Reading]:
    def shift(step: int) -> Iterator[Reading]:
        phrase = f"{noun} i {'+' if step > 0 else '-'} {abs(step)} in place of {noun} i"
        yield Reading(phrase, lambda i: (i + step) % len(i))
        yield Reading(phrase, lambda i: np.clip(i + step, 0, len(i) - 1))

    def slices(count: int) -> Reading:
        phrase = f"the {noun}s of slice 1 for every later slice, where K is cut into {count}"
        return Reading(phrase, lambda i: i % -(-len(i) // count))

    flip = index ^ source
    yield Reading(f"{noun} {source} in place of every {noun}", lambda i: np.full_like(i, min(source, len(i) - 1)))
    yield from (each for step in dict.fromkeys((1, -1, source - index)) for each in shift(step))
    yield Reading(f"{noun} i mod {index} in place of {noun} i", lambda i: i % max(index, 1))
    yield Reading(f"{noun} i xor {flip} in place of {noun} i", lambda i: np.where(i ^ flip < len(i), i ^ flip, i))
    yield Reading(f"the {noun}s in reverse order", lambda i: i[::-1])
    if noun == "block":
        yield from map(slices, (2, 3, 4, 8))


def times(factor: float) -> str:
    """As in "is half what it should be"."""
    return {2: "twice", 0.5: "half", -1: "the negative of"}.get(factor, f"{factor:g} times")


def places_in(*masks: Array) -> str:
    """Where wrong values lie in every one of these arrays, as in "rows from 64 on, and column 5". It may be empty."""
    masks = tuple(mask for mask in masks if mask.any())
    if not masks or len({mask.ndim for mask in masks}) > 1:
        return _along([mask.ravel() for mask in masks], "element") if masks else ""
    rank, phrases = masks[0].ndim, []
    for axis in range(rank):
        noun = "column" if axis == rank - 1 else "row" if rank == 2 else "position"
        others = tuple(other for other in range(rank) if other != axis)
        if phrase := _along([np.asarray(mask.any(others)) for mask in masks], noun if rank > 1 else "element"):
            phrases.append(f"{phrase} of axis {axis}" if noun == "position" else phrase)
    # A kernel that works on a flat array has places of its own, which cut across the rows.
    in_flat = _along([mask.ravel() for mask in masks], "element") if rank > 1 and len(masks) > 1 else ""
    return ", and ".join(phrases) or in_flat


def _along(masks: list[Array], noun: str) -> str:
    """The name of the wrong indices of one axis. An index inside it may be right by chance."""
    widest = max(masks, key=len)
    if widest.mean() > _LOCAL:
        return ""
    places = np.flatnonzero(widest)
    if len(masks) == len(places) == 1:
        return f"{noun} {places[0]:,}"

    def fill(name: Indices) -> float:
        insides = [name.among(len(mask)) for mask in masks]
        if not name.phrase or any((mask & ~inside).any() for mask, inside in zip(masks, insides, strict=True)):
            return 0.0
        is_telling = sum(inside.sum() for inside in insides) <= _LOCAL * sum(map(len, masks))
        return float(sum(mask.sum() for mask in masks) / sum(inside.sum() for inside in insides)) * is_telling

    best = max(_candidates(widest, noun), key=fill)
    if fill(best) >= _MOSTLY_FILLED:
        return best.phrase
    # A fault that needs certain values too leaves most of its lanes right.
    scattered = np.unique(np.concatenate([np.flatnonzero(mask) for mask in masks]))
    for width in _WIDTHS if len(scattered) >= _ENOUGH_FOR_LANES else ():
        lanes = _lanes(scattered, width, noun)
        if lanes.among(width).mean() <= 0.5 and len(np.unique(scattered // width)) >= _ENOUGH_FOR_LANES // 2:
            return lanes.phrase
    return f"{len(places):,} of the {noun}s from {places[0]:,} to {places[-1]:,}" if len(masks) == 1 else ""
