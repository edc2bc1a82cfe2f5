"""Calls the kernel again, on fresh inputs of any shape, to measure a fault."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from conformance.core.sizes import Shape, round_up
from conformance.engine.accepts import Accepts
from conformance.engine.comparison import Observation, Outputs, Terms
from conformance.engine.samples import Sample
from conformance.engine.shapes import Space
from conformance.reference.compiled import Array
from conformance.skus.conditions import meets

# The calls that may go into finding a fault's trigger. What is not measured by then is not said. A budget of
# seconds would give another diagnosis on a busy machine.
CALLS = 4000
# A call on an input as large as any in the sweep counts as this many.
_LARGE_CALL = 48
# A description keeps several judged arrays, each in float64 many times over. Larger ones would fill memory.
MOST_VALUES = 1 << 21
# A failure by less than this many times the tolerance may pass at the next size, although the fault is still there.
CLEARLY_WRONG = 3
# Of a longer range, the search knows this many sizes, and all of the smallest.
_MOST_SIZES, _SMALLEST_SIZES = 1 << 17, 4096
# The name of a trial that is made from a failing input. It is no fresh evidence for a cause.
REPEATED_FAILURE = "a failing block, repeated"


class OutOfCalls(Exception):
    """The diagnosis has used up its budget."""


@dataclass(frozen=True)
class Description:
    """What the kernel does, as a clause. It explains `explained` of the `failing` inputs that it was held against."""

    clause: str
    explained: int = 1
    failing: int = 1


@dataclass
class Laboratory:
    """Runs experiments on a kernel that has failed. `make_trials` takes a shape, a turn and a seed.

    `base` is a shape that fails, and `trigger` holds a condition for each axis on which the fault depends.
    """

    accepts: Accepts
    make_trials: Callable[[Shape, int, int], Iterable[Sample]]
    # The operands whose layout may vary.
    free_layouts: Collection[str]
    space: Space
    terms: Terms
    caller: Callable[[Sample], Outputs]
    judge: Callable[[Sample, Outputs], Observation]
    failing: Sequence[Observation]
    base: Shape
    # The inputs of the check itself that passed.
    passing: Sequence[Observation] = ()
    turn: int = 0
    trigger: Mapping[int, str] = field(default_factory=dict)
    # Or else a comparison of two axes on which it depends, as (larger, smaller, whether they may be equal).
    relation: tuple[int, int, bool] | None = None
    # Without a confirmed trigger, only `base` is known to fail.
    knows_when: bool = False
    # The axes along which the error fades below the tolerance, so that not every size inside the trigger fails.
    fading: set[int] = field(default_factory=set)
    # The shapes that turned out too costly to make. They did not fail, but neither did they pass.
    unmade: set[Shape] = field(default_factory=set)
    _calls_left: float = field(default_factory=lambda: CALLS)
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def more_calls(self) -> None:
        """What the kernel does gets the calls that are left, and at least half as many as its trigger had."""
        self._calls_left = max(self._calls_left, CALLS / 2)

    def call(self, sample: Sample) -> Outputs:
        if self._calls_left <= 0:
            raise OutOfCalls
        work = self.space.work(self.in_full_rank(sample))
        self._calls_left -= 1 + _LARGE_CALL * work / self.space.most_work
        return self.caller(sample)

    def in_full_rank(self, sample: Sample) -> Shape:
        """Its shape, in which a flat input is one row, and further leading axes count as rows."""
        shape = (1,) * len(self.base) + sample.shape
        return (math.prod(shape[: len(shape) - len(self.base) + 1]), *shape[len(shape) - len(self.base) + 1 :])

    def observe(self, sample: Sample) -> Observation:
        return self.judge(sample, self.call(sample))

    @property
    def steps(self) -> Shape:
        return self.accepts.multiples(len(self.base))

    def affords(self, shape: Shape) -> bool:
        accepted = self.accepts.nearest(shape) == shape
        is_cheap = self.space.work(shape) <= max(self.space.most_work, 2 * self.space.work(self.base))
        return accepted and is_cheap and shape not in self.unmade and self.space.admits(shape)

    def trials(self, shape: Shape, seed: int = 0) -> Iterator[Sample]:
        """Fresh inputs of one shape, in the layouts and under the conditions of the smallest failing input."""
        like = self.failing[-1].sample
        for sample in self.make_trials(shape, self.turn, seed):
            operands = dict(sample.operands)
            for name in self.free_layouts:
                if name in operands and len(operands[name].shape) == len(like[name].shape):
                    operands[name] = operands[name].laid_out(like[name].layout)
            trial = replace(sample, operands=operands, conditions=like.conditions)
            # A broadcast layout changes the values, so that the sample's pool no longer matches.
            yield trial.with_operands() if any(operand.layout.broadcast for operand in operands.values()) else trial

    def severity(self, shape: Shape, seed: int = 0) -> float:
        """0 if fresh inputs of this shape pass. Otherwise how many times its tolerance the worst one uses."""
        worst = 0.0
        self.unmade.add(shape)
        for sample in self.trials(shape, seed):
            self.unmade.discard(shape)
            if (observation := self.observe(sample)).misses:
                shares = [each.tolerance.used for each in observation.comparisons if each.tolerance]
                is_graded = max(shares, default=0) > 1
                worst = max(worst, max(shares) if is_graded else math.inf)
            if worst >= CLEARLY_WRONG:
                break
        return worst

    def fails(self, shape: Shape, seed: int = 0) -> bool:
        return any(self.observe(sample).misses for sample in self.trials(shape, seed))

    def sizes(self, axis: int, most: int = 0) -> Array:
        """Those that the kernel takes along an axis, up to twice the largest in the sweep or else up to `most`."""
        if listed := self.space.axes[axis].sizes:
            thinned = listed[:: 1 + len(listed) // _MOST_SIZES]
            is_a_range = isinstance(thinned, range)
            sizes = np.arange(thinned.start, thinned.stop, thinned.step) if is_a_range else np.asarray(thinned)  # type: ignore[attr-defined]
            sizes = np.union1d(sizes, listed[:_SMALLEST_SIZES]) if len(thinned) < len(listed) else sizes
            return np.asarray(sizes[sizes > 0])
        return np.arange(self.steps[axis], max(2 * self.space.axes[axis].tops[-1], most) + 1, self.steps[axis])

    def is_triggered(self, shape: Shape) -> bool:
        return len(shape) == len(self.base) and all(meets(shape[axis], each) for axis, each in self.trigger.items())

    def size_inside(self, axis: int, most: int, least: int = 1) -> int:
        """At random, with small sizes as likely as large ones, and within these limits where the trigger allows."""
        sizes = self.sizes(axis)
        sizes = sizes[meets(sizes, self.trigger[axis])] if axis in self.trigger else sizes
        if not sizes.size:
            return self.base[axis]
        if self.space.axes[axis].labels:
            return int(self._rng.choice(sizes))
        if self.steps[axis] > least // 4:
            # Sizes come in whole blocks here, and it takes several to tell one reading of them from another.
            fewest_blocks = min(1 + least // 32, 9)
            least = fewest_blocks * self.steps[axis]
            most = max(most, 16 * self.steps[axis])
        sizes = sizes[sizes >= min(least, sizes[len(sizes) // 2])]
        sizes = sizes[sizes <= max(most, 2 * sizes[0])]
        return int(self._rng.choice(sizes, p=1 / sizes / (1 / sizes).sum()))

    def shapes(self, count: int, most: int = 300, least: int = 24) -> list[Shape]:
        """Fresh shapes at which the fault shows, with sizes from about `least` to `most`."""
        if not self.knows_when or self.fading:
            return [self.base] * count
        drawn = [tuple(self.size_inside(axis, most, least) for axis in range(len(self.base))) for _ in range(count)]
        return [shape if self.affords(shape) else self.base for shape in drawn]

    def resized(self, axis: int, size: int) -> Shape:
        size = self.space.axes[axis].at_least(round_up(size, self.steps[axis]))
        return (*self.base[:axis], size, *self.base[axis + 1 :])
