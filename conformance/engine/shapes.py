"""The sizes of an operation, in classes. Libraries choose a kernel by such classes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hypothesis import strategies as st

from conformance.core.sizes import Shape
from conformance.engine.samples import Label


@dataclass(frozen=True)
class Axis:
    """Each class runs up to one of `tops`. The last also holds sizes just beyond its top.

    `sizes` has, in order, the only sizes that there are, if not every number is one. With `labels` they are the
    places, counted from 1, of values that are no numbers.
    """

    name: str
    tops: tuple[int, ...]
    sizes: Sequence[int] = ()
    labels: tuple[str, ...] = ()
    # False for an axis that chooses something else than a size, such as the kind of values.
    is_a_size: bool = True

    def named(self, size: int) -> int:
        return Label(size, self.labels[size - 1]) if self.labels else size

    def at_least(self, size: int) -> int:
        """The smallest size that there is from this one on, or else the largest."""
        return self.sizes[min(bisect_left(self.sizes, size), len(self.sizes) - 1)] if self.sizes else size

    @property
    def is_a_range(self) -> bool:
        return isinstance(self.sizes, range) and len(self.sizes) > 1

    def at_most(self, limit: float) -> int:
        """The largest notable size up to this one, or else the smallest."""
        return max((size for size in self.notable if size <= limit), default=self.notable[0])

    @cached_property
    def notable(self) -> tuple[int, ...]:
        """Of `sizes`: both ends, the second, -1 to 3, and in each octave its power of two and a ragged size."""
        sizes = self.sizes
        if not isinstance(sizes, range):
            return tuple(sizes)
        found = {sizes[0], sizes[-1], *sizes[1:2], *(size for size in (-1, 0, 1, 2, 3) if size in sizes), *self.tops}
        step = sizes.step if len(sizes) > 1 else 1
        for turn, top in enumerate(self.tops):
            # An odd number of steps ends in a partial tile of any size. It lies low and high in turn.
            steps = int(top * (0.57, 0.93, 0.72)[turn % 3]) // step | 1
            found.add(self.at_least(steps * step))
        return tuple(sorted(found))

    def members(self) -> list[tuple[int, ...]]:
        """For each class its whole-tile size, and then the ragged sizes, which take turns."""
        groups: list[tuple[int, ...]] = []
        for below, top in zip((0, *self.tops), self.tops, strict=False):
            groups.append((top,))
            start = top if top == self.tops[-1] else top * 5 // 8
            odd = (start + start // 50) | 3
            # These suit vector loads, but end in half a tile of 32 or of 128.
            half_tiles = [start // tile * tile + tile // 2 for tile in (32, 128)]
            ragged = [odd, *half_tiles]
            inside = [size for size in ragged if below < size < top or (top == self.tops[-1] and size > top)]
            if inside:
                groups.append(tuple(dict.fromkeys(inside)))
        return groups

    def drawn(self, most: int) -> st.SearchStrategy[int]:
        """Any size up to about `most`, with each class as likely as the next and whole tiles as likely as others."""
        classes = [
            (below + 1, top) for below, top in zip((0, *self.tops), self.tops, strict=False) if top <= max(most, 1)
        ]
        return st.sampled_from(classes).flatmap(lambda ends: st.integers(*ends) | st.just(ends[1]))


ROWS = Axis("rows", (1, 4, 16, 32, 64, 128, 256, 512, 1024))
COLUMNS = Axis("columns", (1, 16, 32, 64, 128, 256, 512, 1024, 4096))
DEPTH = Axis("K", (1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 16_384, 32_768))


@dataclass(frozen=True)
class Space:
    """The shapes of one operation. `landmarks` are those of real models, and `work` is what a call costs us.

    `most_work` leaves out the combinations of large classes, for which the landmarks stand. `batch` is the shape at
    which a kernel is watched for batch invariance when the caller does not require that.
    """

    axes: tuple[Axis, ...]
    landmarks: tuple[Shape, ...]
    work: Callable[[Shape], int]
    most_work: int
    batch: Shape = (256, 4096)
    # Where the reference is costly, the work that all the repeated calls may take, and that a diagnosis may.
    work_to_repeat: float = math.inf
    work_to_diagnose: float = math.inf
    # Whether a shape's sizes go together.
    admits: Callable[[Shape], bool] = lambda shape: True

    @property
    def is_listed(self) -> bool:
        """Whether the user gave the sizes. Then `landmarks` are all the shapes to try."""
        return all(axis.sizes for axis in self.axes)


def spelled_sizes(axes: Sequence[Axis], sizes: Mapping[int, int]) -> str:
    """Such as "tokens=5, dtype=float16", from the size at each place."""
    return ", ".join(f"{axes[at].name}={axes[at].named(size):,}" for at, size in sizes.items() if axes[at].is_a_size)


def drawn(axes: Sequence[Axis], most: int) -> st.SearchStrategy[Shape]:
    """Shapes from the same classes as the sweep, whose sizes multiply to about `most` or less."""

    @st.composite
    def shapes(draw: st.DrawFn) -> Shape:
        sizes = [1] * len(axes)
        for axis in draw(st.permutations(range(len(axes)))):
            sizes[axis] = draw(axes[axis].drawn(most // math.prod(sizes)))
        return tuple(sizes)

    return shapes()


def resized(shape: Shape, place: int, size: int) -> Shape:
    return (*shape[:place], size, *shape[place + 1 :])
