"""The sizes that a user names, and the shapes to try from them within a budget of work."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations, product
from random import Random
from typing import Any

from conformance.core.errors import InputError
from conformance.core.sizes import Shape
from conformance.engine.shapes import Axis

# Work is counted in elements that the reference produces. Each of its operations costs as much as this many, and
# each input as much as this many again, whatever its size.
_AN_OPERATION, _AN_INPUT = 20_000, 150_000
# Work is measured with every size near this, and with each in turn this many times and its square larger.
_SMALL, _STEP = 8, 4
# The share of the budget that goes into trying each size once.
_FOR_SINGLE_SIZES = 0.5
_COMPLETIONS = 12
_MOST_LISTED = 256


@dataclass(frozen=True)
class Size:
    """One of the user's sizes. `axis` has the numbers that stand for its values, and `notable` those worth trying.

    A size stands for itself. In a list of any other values, each is known by its place, counted from 1.
    """

    axis: Axis
    notable: tuple[int, ...]
    values: Sequence[Any] = ()

    @staticmethod
    def of(name: str, given: Any) -> "Size":
        if not isinstance(given, range | list | tuple):
            raise InputError(f"the size {name} takes a range or a list, got {given!r}")
        if not given:
            raise InputError(f"the size {name} has no values")
        if isinstance(given, range) and min(given[0], given[-1]) >= 0:
            ordered = given if given.step > 0 else given[::-1]
            axis = Axis(name, _tops(ordered), ordered)
            return Size(axis, _notable(axis))
        if len(given) > _MOST_LISTED:
            raise InputError(f"the size {name} lists {len(given):,} values, and each is tried; use a range of integers")
        if all(type(value) is int and value > 0 for value in given):
            numbers = tuple(sorted(set(given)))
            return Size(Axis(name, numbers, numbers), numbers)
        places = tuple(range(1, len(given) + 1))
        return Size(Axis(name, places, places, tuple(map(label_of, given))), places, given)

    def value(self, number: int) -> Any:
        return self.values[number - 1] if self.values else number

    def at_most(self, limit: float) -> int:
        return max((number for number in self.notable if number <= limit), default=self.notable[0])


def label_of(value: Any) -> str:
    """As a message and a registry entry spell it."""
    text = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    return text.replace(" ", "").replace("|", "/")


def _tops(sizes: range) -> tuple[int, ...]:
    axis = Axis("", (), sizes)
    return tuple(sorted({axis.at_least(1 << power) for power in range(sizes[-1].bit_length() + 1)} - {0})) or (0,)


def _notable(axis: Axis) -> tuple[int, ...]:
    """Both ends, the second value, 1, 2 and 3, and in each octave its power of two and a ragged size."""
    sizes = axis.sizes
    found = {sizes[0], sizes[-1], *sizes[1:2], *(size for size in (1, 2, 3) if size in sizes), *axis.tops}
    step = sizes[1] - sizes[0] if len(sizes) > 1 else 1
    for turn, top in enumerate(axis.tops):
        # An odd number of steps ends in a partial tile of any size. It lies low and high in turn.
        steps = int(top * (0.57, 0.93, 0.72)[turn % 3]) // step | 1
        found.add(axis.at_least(steps * step))
    return tuple(sorted(found))


def _power_law(small: int, points: Sequence[tuple[int, float]]) -> Callable[[int], float]:
    """How many times a cost grows with one size, as a constant plus a power, from two measured ratios."""
    growing = [(size / small, ratio - 1) for size, ratio in points if size > small and ratio > 1]
    if not growing:
        return lambda size: 1.0
    (near, near_gain), (far, far_gain) = growing[0], growing[-1]
    power = min((1, 2, 3), key=lambda p: abs(math.log((far**p - 1) / (near**p - 1) * near_gain / far_gain)))
    share = far_gain / (far**power - 1)
    return lambda size: max(1 + share * ((size / small) ** power - 1), min(size / small, 1) ** power)


def work_model(sizes: Sequence[Size], measure: Callable[[Shape], tuple[int, int]]) -> Callable[[Shape], int]:
    """Extrapolates from small shapes. `measure` gives the elements that a reference produces, and its operations."""
    base = tuple(1 if size.values else max(size.axis.at_least(_SMALL), size.axis.at_least(1)) for size in sizes)
    at_base = [max(count, 1) for count in measure(base)]
    growth: list[list[Callable[[int], float]]] = [[], []]
    for place, size in enumerate(sizes):
        larger = size.notable if size.values else [size.axis.at_least(base[place] * _STEP**n) for n in (1, 2)]
        found = {number: measure(_with(base, place, number)) for number in dict.fromkeys(larger)}
        for kind in (0, 1):
            ratios = {number: counts[kind] / at_base[kind] for number, counts in found.items()}
            growth[kind].append(
                ratios.__getitem__ if size.values else _power_law(max(base[place], 1), [*ratios.items()])
            )

    def work(shape: Shape) -> int:
        elements, operations = (
            at_base[kind] * math.prod(grow(number) for grow, number in zip(growth[kind], shape, strict=False))
            for kind in (0, 1)
        )
        return int(elements + _AN_OPERATION * operations + _AN_INPUT)

    return work


def _with(shape: Shape, place: int, number: int) -> Shape:
    return (*shape[:place], number, *shape[place + 1 :])


@dataclass(frozen=True)
class Planner:
    """No shape costs more than `most_work`, and all of them together cost about `budget`."""

    sizes: Sequence[Size]
    work: Callable[[Shape], int]
    most_work: int
    budget: int

    def shapes(self) -> list[Shape]:
        """The cheapest first."""
        random, fixed = Random(0), [*self._single_sizes(), *self._orders()]
        share = int(self.budget * _FOR_SINGLE_SIZES / len(fixed)) if fixed else 0
        chosen = dict.fromkeys([self.largest(self.most_work)])
        covered: set[object] = set()

        def take(shape: Shape) -> None:
            chosen[shape] = None
            covered.update(self._pairs_in(shape))

        for given in fixed:
            if (shape := self._completed(given, share, covered, random)) is not None:
                take(shape)
        left = self.budget - sum(map(self.work, chosen))
        for cost, given in sorted(((self.work(self._smallest(given)), given) for given in self._pairs()), key=_first):
            if cost > left:
                break
            if tuple(given.items()) not in covered and (shape := self._completed(given, 2 * cost, covered, random)):
                left -= self.work(shape)
                take(shape)
        return sorted(chosen, key=self.work)

    def largest(self, limit: float, ragged: bool = False) -> Shape:
        """The largest shape within this work in which every size is as far along its range as the others."""

        def at(progress: float) -> Shape:
            shape = []
            for size in self.sizes:
                low, high = max(size.notable[0], 1), max(size.notable[-1], 1)
                number = size.at_most(low * (high / low) ** progress + 0.5)
                others = [other for other in size.notable if number / 2 < other < number and other & other - 1]
                shape.append(
                    1 if size.values else max(others if ragged and others else [number, size.axis.at_least(1)])
                )
            return tuple(shape)

        return next((shape for step in range(40, 0, -1) if self.work(shape := at(step / 40)) <= limit), at(0))

    def affordable(self, shape: Shape, limit: float) -> Shape:
        """Halves the size that saves the most, until the work is within the limit."""
        while self.work(shape) > limit:
            halved = [_with(shape, place, size.at_most(shape[place] / 2)) for place, size in self._numbered()]
            if (smaller := min(halved, key=self.work, default=shape)) == shape or self.work(smaller) >= self.work(
                shape
            ):
                break
            shape = smaller
        return shape

    def _numbered(self) -> list[tuple[int, Size]]:
        """The sizes that are numbers, with their places."""
        return [(place, size) for place, size in enumerate(self.sizes) if not size.values]

    def _single_sizes(self) -> Iterator[dict[int, int]]:
        return ({place: number} for place, size in enumerate(self.sizes) for number in size.notable)

    def _orders(self) -> Iterator[dict[int, int]]:
        """For each two sizes, either larger than the other by a little and by a lot, and both the same."""
        for (first, of_first), (second, of_second) in permutations(self._numbered(), 2):
            for wish, times in ((37, 1), (37, 1.1), (5, 8)):
                low = of_second.axis.at_least(max(wish, int(of_first.notable[0] / times)))
                high = of_first.axis.at_least(math.ceil(low * times))
                if high > low or (high == low and times == 1):
                    yield {first: high, second: low}

    def _pairs(self) -> Iterator[dict[int, int]]:
        for first, second in combinations(range(len(self.sizes)), 2):
            for one, other in product(self.sizes[first].notable, self.sizes[second].notable):
                yield {first: one, second: other}

    def _pairs_in(self, shape: Shape) -> set[object]:
        return set(combinations(enumerate(shape), 2))

    def _smallest(self, given: Mapping[int, int]) -> Shape:
        return tuple(given.get(place, size.axis.at_least(1)) for place, size in enumerate(self.sizes))

    def _completed(self, given: Mapping[int, int], limit: int, covered: set[object], random: Random) -> Shape | None:
        """Of a few random ways to fill in the other sizes, the one with the most new pairs. None if none fits."""
        smallest = self._smallest(given)
        if self.work(smallest) > self.most_work:
            return None
        limit = min(max(limit, self.work(smallest) * 3 // 2), self.most_work)
        candidates = []
        for _ in range(_COMPLETIONS):
            shape = smallest
            for place in random.sample(range(len(shape)), len(shape)):
                if place not in given:
                    options = [_with(shape, place, number) for number in self.sizes[place].notable if number]
                    shape = random.choice([option for option in options if self.work(option) <= limit] or [shape])
            candidates.append(shape)
        # A size of 1 hides many faults, so of equally good shapes the roomiest is taken.
        return max(candidates, key=lambda shape: (len(self._pairs_in(shape) - covered), sum(n > 3 for n in shape)))


def _first(pair: tuple[int, Any]) -> int:
    return pair[0]
