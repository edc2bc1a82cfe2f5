"""Finds shapes whose sizes go together, where the user's code rejects some combinations."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from random import Random

from conformance.core.sizes import Shape
from conformance.engine.shapes import Axis, resized

# So many rejections are put up with in all, and so many shapes are tried in the place of one.
_MOST_REJECTIONS, _MOST_TRIES = 6000, 160
# The search for a first shape goes on for this long, since without one nothing can be checked.
MOST_FIRST_TRIES = 2000
_REMEMBERED = 6


@dataclass
class Admission:
    """`admits` asks the user's code. Sizes usually have to be equal, ordered, or multiples of something."""

    axes: Sequence[Axis]
    admits: Callable[[Shape], bool]
    _taken: dict[Shape, None] = field(default_factory=dict, init=False)
    _rejected: set[Shape] = field(default_factory=set, init=False)

    def takes(self, shape: Shape) -> bool:
        if len(self._rejected) >= _MOST_REJECTIONS and shape not in self._taken:
            return False
        if not self.admits(shape):
            self._rejected.add(shape)
            return False
        self._taken[shape] = None
        return True

    def near(
        self,
        shape: Shape,
        fixed: Collection[int],
        work: Callable[[Shape], float] = lambda shape: 0,
        limit: float = math.inf,
        tries: int = _MOST_TRIES,
    ) -> Shape | None:
        """This shape if it is taken, or else a similar one. A `fixed` size moves only in a range, and only a little."""
        if work(shape) <= limit and self.takes(shape):
            return shape
        unknown = (other for other in islice(self._similar(shape, fixed), 4 * tries) if other not in self._rejected)
        return next(filter(self.takes, islice((other for other in unknown if work(other) <= limit), tries)), None)

    def _similar(self, shape: Shape, fixed: Collection[int]) -> Iterator[Shape]:
        movable = [place for place, axis in enumerate(self.axes) if place not in fixed or axis.is_a_range]
        free = [place for place in movable if place not in fixed]
        rounded = self._on_the_grid(shape, movable)
        for start in dict.fromkeys([shape, rounded]):
            yield start
            # Another size in its place, for those that must be equal or ordered.
            for place in movable if len(fixed) > 1 else free:
                sizes = [size for other, size in enumerate(start) if other != place and not self.axes[other].labels]
                if not self.axes[place].labels:
                    ordered = [size for size in sizes if place in free or size >= start[place]]
                    yield from (resized(start, place, self.axes[place].at_least(size)) for size in ordered)
            for known in islice(reversed(list(self._taken)), _REMEMBERED):
                yield tuple(known[place] if place in free else size for place, size in enumerate(start))
        ways = [self._changed(rounded, place, place in free) for place in movable]
        mixed = zip_longest(*ways, self._at_random(rounded, free))
        yield from (other for other in chain.from_iterable(mixed) if other is not None)

    def _on_the_grid(self, shape: Shape, movable: Collection[int]) -> Shape:
        """With each size a multiple of what all those that were taken are multiples of."""
        sizes = list(shape)
        for place in movable:
            axis, step = self.axes[place], math.gcd(*(known[place] for known in self._taken))
            if axis.is_a_range and step > 1:
                above = -(-shape[place] // step) * step
                sizes[place] = axis.at_least(above if above <= axis.sizes[-1] else above - step)
        return tuple(sizes)

    def _changed(self, shape: Shape, place: int, is_free: bool) -> Iterator[Shape]:
        """Along one axis: its notable sizes from the nearest on, in turn with the next sizes, for an odd multiple."""
        axis, now = self.axes[place], shape[place]
        notable = [size for size in axis.notable if is_free or now / 2 <= size <= 2 * now]
        notable.sort(key=lambda size: abs(math.log(max(size, 1) / max(now, 1))))
        at = axis.sizes.index(now)
        following = axis.sizes[at + 1 : at + MOST_FIRST_TRIES] or axis.sizes[max(at - _MOST_TRIES, 0) : at][::-1]
        sizes = chain.from_iterable(zip_longest(notable, following))
        return (resized(shape, place, size) for size in sizes if size is not None)

    def _at_random(self, shape: Shape, free: Collection[int]) -> Iterator[Shape]:
        """Powers of two divide one another, so they have the best chance."""
        random = Random(0)
        for _ in range(MOST_FIRST_TRIES if len(free) > 1 else 0):
            reach = 1 << random.randint(3, 9)
            choices = [[top for top in axis.tops if top <= reach or axis.labels] or axis.tops[:1] for axis in self.axes]
            yield tuple(random.choice(choices[place]) if place in free else size for place, size in enumerate(shape))
