"""Chooses sets of shapes in which the sizes of different axes meet in every combination that is affordable."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations, islice, permutations, product
from random import Random

from conformance.core.sizes import Shape, round_up
from conformance.engine.admission import Admission
from conformance.engine.shapes import Axis, Space, resized

# Few kernels have a larger tile along any axis, or a smaller one.
TILE, _SMALLEST_TILE = 128, 16
# The listed values may take this share of the reserved work.
_FOR_LISTED_VALUES = 0.8
# The shares of the usual work for the largest pairs, and for the other sizes of the shapes that try each size once.
_FOR_LARGE_PAIRS, _FOR_ROOM = 0.4, 0.25
# The other sizes may make a shape this many times as costly, or a reserved one this share of the costliest.
_ROOM, _ROOM_OF_RESERVED = 1.25, 1 / 16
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

    def ranked(self, candidates: Sequence[Shape], tie_break: Callable[[Shape], int]) -> list[Shape]:
        """Those that close the most combinations come first."""
        return sorted(
            candidates, key=lambda shape: (-len(self.combinations_in(shape) - self.closed), -tie_break(shape))
        )

    def close(self, shape: Shape) -> Shape:
        self.closed |= self.combinations_in(shape)
        return shape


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
            yield cover.close(
                cover.ranked([choice for choice in completions[part] if affordable[choice] <= ceiling], min)[0]
            )


@dataclass(frozen=True)
class Budget:
    """The work that a sweep of listed sizes may take."""

    # For one ordinary shape, and for one that nothing cheaper can stand for.
    shape: float
    reserved_shape: float
    # For all the reserved shapes, and for all shapes. Pairs of sizes are added only up to `usual`.
    reserved: float
    most: float
    usual: float


# Some of the sizes of a shape, by the places of their axes.
Wish = Mapping[int, int]


@dataclass
class Planner:
    """Chooses shapes from the sizes that a user listed, within a budget of work.

    `work_in_part` is the work of a shape if only a part of its results is judged.
    """

    axes: Sequence[Axis]
    work: Callable[[Shape], float]
    work_in_part: Callable[[Shape], float]
    admission: Admission
    # The shape from which the others grow: each size at 1 or as near as it gets, and the cheapest of other values.
    least: Shape
    # A shape that is known to be taken.
    known: Shape
    budget: Budget
    _chosen: dict[Shape, float] = field(default_factory=dict, init=False)
    _cover: Cover = field(default_factory=lambda: Cover(2), init=False)
    _random: Random = field(default_factory=lambda: Random(0), init=False)

    def shapes(self) -> list[Shape]:
        """The cheapest come first. The budget goes first to the shapes that are the likeliest to show a bug."""
        budget = self.budget
        self._reserve([[wish] for wish in self._listed_values()], budget.reserved * _FOR_LISTED_VALUES)
        self._reserve([*self._far_ends(), *self._two_tiles()], budget.reserved)
        self._reserve(list(self._ragged_far_ends()), budget.reserved)
        self._take_each(self._largest_pairs(), min(self._spent + budget.usual * _FOR_LARGE_PAIRS, budget.most))
        singles = [{place: size} for place, axis in enumerate(self.axes) for size in axis.notable]
        singles += self._orders()
        self._take_each(singles, budget.most, share=budget.usual * _FOR_ROOM / max(len(singles), 1))
        self._take_each(self._pairs(), budget.usual)
        if not self._chosen:
            self._chosen[self.smallest] = 0
        return sorted(self._chosen, key=self._chosen.__getitem__)

    @cached_property
    def smallest(self) -> Shape:
        """The cheapest shape that is taken."""
        return self.admission.near(self.least, (), self.work, self.work(self.known)) or self.known

    @property
    def _spent(self) -> float:
        return sum(self._chosen.values())

    def _smallest(self, wish: Wish) -> Shape:
        return tuple(wish.get(place, size) for place, size in enumerate(self.least))

    def _holds(self, wish: Wish) -> bool:
        if len(wish) == 2:
            return tuple(sorted(wish.items())) in self._cover.closed
        return any(all(shape[place] == size for place, size in wish.items()) for shape in self._chosen)

    def _reserve(self, ladders: Sequence[Sequence[Wish]], limit: float) -> None:
        """Each ladder has wishes, the boldest first. The cheap are served first, and the rest share what is left."""
        ladders = sorted(filter(None, ladders), key=lambda ladder: self.work(self._smallest(ladder[0])))
        for turn, ladder in enumerate(ladders):
            left = limit - self._spent
            share = min(left if len(ladder) == 1 else left / (len(ladders) - turn), self.budget.reserved_shape)
            is_judged_in_part = False
            for wish in ladder:
                if self._holds(wish) or self._take(wish, share, self.budget.shape * _ROOM_OF_RESERVED):
                    break
                if not is_judged_in_part and wish is ladder[0]:
                    is_judged_in_part = self._take_in_part(wish, min(left, self.budget.reserved_shape))
                    # The smaller shape is then only a fallback, in case the rows do not come apart.
                    share = min(share, self.budget.shape) if is_judged_in_part else share

    def _take_in_part(self, wish: Wish, limit: float) -> bool:
        shape = self._smallest(wish)
        if self.work_in_part(shape) <= limit and (found := self.admission.near(shape, wish, self.work_in_part, limit)):
            self._chosen[found] = self.work_in_part(found)
        return shape in self._chosen

    def _take_each(self, wishes: Iterable[Wish], limit: float, share: float = 0) -> None:
        """The cheapest first. Each may cost `share`, or twice its least, to have room along the other axes."""
        priced = sorted(((self.work(self._smallest(wish)), wish) for wish in wishes), key=lambda pair: pair[0])
        for cost, wish in priced:
            left = min(limit - self._spent, self.budget.shape)
            if cost > left:
                break
            if not self._holds(wish):
                self._take(wish, left, max(share, cost * (2 if len(wish) > 1 and not share else 1)))

    def _take(self, wish: Wish, limit: float, room: float) -> bool:
        """Of a few random ways to fill in the other sizes within `room`, it takes the one with the most new pairs."""
        smallest = self._smallest(wish)
        if self.work(smallest) > limit:
            return False
        room = min(max(room, self.work(smallest) * _ROOM), limit)
        candidates = {self._filled(smallest, wish, room): None for _ in range(_COMPLETIONS)}
        # A size of 1 hides many faults, so of equally good shapes the roomiest is taken.
        ranked = self._cover.ranked(list(candidates), lambda shape: sum(size > 3 for size in shape))
        best = next(filter(self.admission.takes, ranked), None) or self.admission.near(smallest, wish, self.work, limit)
        if best is None:
            return False
        self._cover.close(best)
        self._chosen[best] = self.work(best)
        return True

    def _filled(self, shape: Shape, wish: Wish, limit: float) -> Shape:
        for place in self._random.sample(range(len(shape)), len(shape)):
            if place not in wish:
                axis = self.axes[place]
                options = [resized(shape, place, size) for size in axis.notable if size]
                if axis.labels:
                    options = [option for option in options if self.work(option) <= limit]
                else:
                    options = options[: bisect_right(options, limit, key=self.work)]
                shape = self._random.choice(options or [shape])
        return shape

    def _listed_values(self) -> Iterator[Wish]:
        return ({place: size} for place, axis in enumerate(self.axes) if not axis.is_a_range for size in axis.sizes)

    @property
    def _numbered(self) -> list[tuple[int, Axis]]:
        """The axes that have several numbers, with their places."""
        return [(place, axis) for place, axis in enumerate(self.axes) if not axis.labels and len(axis.sizes) > 1]

    def _far_ends(self) -> Iterator[list[Wish]]:
        for place, axis in self._numbered:
            if axis.is_a_range:
                yield [{place: size} for size in reversed(axis.notable)]

    def _ragged_far_ends(self) -> Iterator[list[Wish]]:
        """A range usually ends at a round size, which hides a fault in the last tile of a large input."""
        for place, axis in self._numbered:
            if axis.is_a_range and axis.sizes[-1] % TILE == 0:
                yield [{place: size} for size in reversed(axis.notable) if size & size - 1]

    def _two_tiles(self) -> Iterator[list[Wish]]:
        """For each two sizes, both past one tile and ragged. There a kernel must combine what its tiles found."""
        for (first, one), (second, other) in combinations(self._numbered, 2):
            if min(one.sizes[-1], other.sizes[-1]) > TILE:
                yield [{first: _ragged_past(one, TILE), second: _ragged_past(other, TILE)}]

    def _largest_pairs(self) -> list[Wish]:
        """For each two sizes: both as large as is affordable, and each so with the other past one tile."""
        pairs = list(combinations(self._numbered, 2))
        share = min(self.budget.usual * _FOR_LARGE_PAIRS / (3 * len(pairs) or 1), self.budget.shape)
        wishes = []
        for (first, one), (second, other) in pairs:
            octaves = [TILE >> 5 << power for power in range(max(one.sizes[-1], other.sizes[-1]).bit_length())]
            for sizes in (zip(octaves, octaves, strict=True), product([TILE], octaves), product(octaves, [TILE])):
                ladder = [{first: _ragged_past(one, low), second: _ragged_past(other, high)} for low, high in sizes]
                wishes += [wish for wish in ladder if self.work(self._smallest(wish)) <= share][-1:]
        if (largest := self.largest(self.budget.shape)) is not None:
            wishes.append(dict(enumerate(largest)))
        return wishes  # type: ignore[return-value]

    def largest(self, limit: float, ragged: bool = False) -> Shape | None:
        """The largest shape within this work in which every size is as far along its range as the others."""

        def at(progress: float) -> Shape:
            shape = []
            for axis, least in zip(self.axes, self.least, strict=True):
                low, high = max(axis.notable[0], 1), max(axis.notable[-1], 1)
                size = axis.at_most(low * (high / low) ** progress + 0.5)
                others = [other for other in axis.notable if size / 2 < other < size and other & other - 1]
                shape.append(least if axis.labels else max(others if ragged and others else [size, least]))
            return tuple(shape)

        affordable = (shape for step in range(40, 0, -1) if self.work(shape := at(step / 40)) <= limit)
        found = (self.admission.near(shape, {}, self.work, limit) for shape in islice(affordable, _COMPLETIONS))
        return next((shape for shape in found if shape is not None), None)

    def affordable(self, shape: Shape, limit: float) -> Shape:
        """Makes the size smaller that saves the most, until the work is within the limit."""
        while self.work(shape) > limit:
            smaller = [
                resized(shape, place, self.least[place] if axis.labels else axis.at_most(shape[place] / 2))
                for place, axis in enumerate(self.axes)
            ]
            if self.work(best := min(smaller, key=self.work, default=shape)) >= self.work(shape):
                return self.smallest
            shape = best
        return self.admission.near(shape, {}, self.work, limit) or self.smallest

    def _orders(self) -> Iterator[dict[int, int]]:
        """For each two sizes, either larger than the other by a little and by a lot, and both the same."""
        for (first, of_first), (second, of_second) in permutations(self._numbered, 2):
            for wish, times in ((37, 1), (37, 1.1), (5, 8)):
                low = of_second.at_least(max(wish, int(of_first.notable[0] / times)))
                high = of_first.at_least(math.ceil(low * times))
                if high > low or (high == low and times == 1):
                    yield {first: high, second: low}

    def _pairs(self) -> Iterator[Wish]:
        for first, second in combinations(range(len(self.axes)), 2):
            for one, other in product(self.axes[first].notable, self.axes[second].notable):
                yield {first: one, second: other}


def _ragged_past(axis: Axis, edge: int) -> int:
    """A size a little above a power of two that ends in a partial tile, or else the largest."""
    size = axis.at_least(edge + edge // 16 + 1)
    return axis.at_least(size + 1) if axis.is_a_range and size % _SMALLEST_TILE == 0 and size < axis.sizes[-1] else size
