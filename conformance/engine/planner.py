"""Chooses sets of shapes in which the sizes of different axes meet in every combination that is affordable."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations, permutations, product
from random import Random
from typing import Any

from conformance.core.sizes import Shape, round_up
from conformance.engine.shapes import Axis, Space, resized

# The share of the budget that goes into trying each size once.
_FOR_SINGLE_SIZES = 0.5
_COMPLETIONS = 12
# Some of the sizes of a shape, each with the place of its axis.
Combination = tuple[tuple[int, int], ...]


@dataclass
class Cover:
    """A greedy covering array. `closed` has the combinations of `strength` sizes that the chosen shapes hold."""

    strength: int
    closed: set[Combination] = field(default_factory=set)

    def combinations_in(self, shape: Shape) -> set[Combination]:
        return set(combinations(enumerate(shape), self.strength))

    def take_best(self, candidates: Sequence[Shape], tie_break: Callable[[Shape], int]) -> Shape:
        """Chooses the shape that closes the most combinations."""
        best = max(candidates, key=lambda shape: (len(self.combinations_in(shape) - self.closed), tie_break(shape)))
        self.closed |= self.combinations_in(best)
        return best


@lru_cache(maxsize=64)
def covering(space: Space, strength: int, multiples: Shape) -> list[Shape]:
    """Shapes in which every `strength` axes meet in every combination of members. The cheapest come first."""
    members = [axis.members() for axis in space.axes]
    shapes = [_at(members, choice) for choice in _choices(space, members, min(strength, len(members)))]
    fitted = (tuple(map(round_up, shape, multiples)) for shape in [*shapes, *space.landmarks])
    return sorted(dict.fromkeys(fitted), key=space.work)


Members = list[list[tuple[int, ...]]]


def _at(members: Members, choice: Shape) -> Shape:
    """The ragged sizes of a class take turns with the classes of the other axes."""
    groups = [members[axis][index] for axis, index in enumerate(choice)]
    return tuple(group[sum(each // 2 for each in choice) % len(group)] for group in groups)


def _choices(space: Space, members: Members, strength: int) -> Iterator[Shape]:
    """Greedy: each combination that is still open takes the cheap completion that closes the most others."""
    everything = [range(len(groups)) for groups in members]
    affordable = {
        each: work for each in product(*everything) if (work := space.work(_at(members, each))) <= space.most_work
    }
    if strength == len(members):
        yield from affordable
        return
    cover = Cover(strength)
    completions: dict[Combination, list[Shape]] = {}
    for choice in sorted(affordable, key=affordable.__getitem__):
        for part in cover.combinations_in(choice):
            completions.setdefault(part, []).append(choice)
    for part in sorted(completions, key=lambda part: (-affordable[completions[part][0]], *zip(*part, strict=True))):
        if part not in cover.closed:
            ceiling = affordable[completions[part][0]] * 5 // 4 + space.most_work // 64
            yield cover.take_best([choice for choice in completions[part] if affordable[choice] <= ceiling], min)


@dataclass(frozen=True)
class Planner:
    """Chooses shapes from the sizes that a user listed.

    No shape costs more than `most_work`, and all of them together cost about `budget`.
    """

    sizes: Sequence[Axis]
    work: Callable[[Shape], int]
    most_work: int
    budget: int

    def shapes(self) -> list[Shape]:
        """The cheapest first."""
        random, fixed = Random(0), [*self._single_sizes(), *self._orders()]
        share = int(self.budget * _FOR_SINGLE_SIZES / len(fixed)) if fixed else 0
        chosen = dict.fromkeys([self.largest(self.most_work)])
        cover = Cover(2)
        for given in fixed:
            if (shape := self._completed(given, share, cover, random)) is not None:
                chosen[shape] = None
        left = self.budget - sum(map(self.work, chosen))
        for cost, given in sorted(((self.work(self._smallest(given)), given) for given in self._pairs()), key=_first):
            if cost > left:
                break
            if tuple(given.items()) not in cover.closed and (shape := self._completed(given, 2 * cost, cover, random)):
                left -= self.work(shape)
                chosen[shape] = None
        return sorted(chosen, key=self.work)

    def largest(self, limit: float, ragged: bool = False) -> Shape:
        """The largest shape within this work in which every size is as far along its range as the others."""

        def at(progress: float) -> Shape:
            shape = []
            for size in self.sizes:
                low, high = max(size.notable[0], 1), max(size.notable[-1], 1)
                number = size.at_most(low * (high / low) ** progress + 0.5)
                others = [other for other in size.notable if number / 2 < other < number and other & other - 1]
                shape.append(1 if size.labels else max(others if ragged and others else [number, size.at_least(1)]))
            return tuple(shape)

        return next((shape for step in range(40, 0, -1) if self.work(shape := at(step / 40)) <= limit), at(0))

    def affordable(self, shape: Shape, limit: float) -> Shape:
        """Halves the size that saves the most, until the work is within the limit."""
        while self.work(shape) > limit:
            halved = [resized(shape, place, size.at_most(shape[place] / 2)) for place, size in self._numbered()]
            if (smaller := min(halved, key=self.work, default=shape)) == shape or self.work(smaller) >= self.work(
                shape
            ):
                break
            shape = smaller
        return shape

    def _numbered(self) -> list[tuple[int, Axis]]:
        """The sizes that are numbers, with their places."""
        return [(place, size) for place, size in enumerate(self.sizes) if not size.labels]

    def _single_sizes(self) -> Iterator[dict[int, int]]:
        return ({place: number} for place, size in enumerate(self.sizes) for number in size.notable)

    def _orders(self) -> Iterator[dict[int, int]]:
        """For each two sizes, either larger than the other by a little and by a lot, and both the same."""
        for (first, of_first), (second, of_second) in permutations(self._numbered(), 2):
            for wish, times in ((37, 1), (37, 1.1), (5, 8)):
                low = of_second.at_least(max(wish, int(of_first.notable[0] / times)))
                high = of_first.at_least(math.ceil(low * times))
                if high > low or (high == low and times == 1):
                    yield {first: high, second: low}

    def _pairs(self) -> Iterator[dict[int, int]]:
        for first, second in combinations(range(len(self.sizes)), 2):
            for one, other in product(self.sizes[first].notable, self.sizes[second].notable):
                yield {first: one, second: other}

    def _smallest(self, given: Mapping[int, int]) -> Shape:
        return tuple(given.get(place, size.at_least(1)) for place, size in enumerate(self.sizes))

    def _completed(self, given: Mapping[int, int], limit: int, cover: Cover, random: Random) -> Shape | None:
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
                    options = [resized(shape, place, number) for number in self.sizes[place].notable if number]
                    shape = random.choice([option for option in options if self.work(option) <= limit] or [shape])
            candidates.append(shape)
        # A size of 1 hides many faults, so of equally good shapes the roomiest is taken.
        return cover.take_best(candidates, lambda shape: sum(size > 3 for size in shape))


def _first(pair: tuple[int, Any]) -> int:
    return pair[0]
