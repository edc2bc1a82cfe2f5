"""What a check of any kernel can afford: the cost of each shape, and the shapes of its sweep."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from conformance.core.sizes import Shape
from conformance.engine.admission import MOST_FIRST_TRIES, Admission
from conformance.engine.planner import Budget, Planner
from conformance.engine.shapes import Axis, resized
from conformance.ops.derived.inputs.work import SMALL, Load, Measurement, Prices, WorkModel

MILLION = 1_000_000


@dataclass(frozen=True)
class Depth:
    """The work that each stage of a check may take, in the units of `work`, and the memory that one shape may."""

    sweep: Budget
    fixed: float
    repeated: float
    diagnosis: float
    # As `Prices.volume` counts it. If only some rows are judged, it is the elements of the inputs and the results.
    volume: float
    volume_in_rows: float


QUICK = Depth(
    Budget(40 * MILLION, 300 * MILLION, reserved=600 * MILLION, most=900 * MILLION, usual=380 * MILLION),
    fixed=350 * MILLION,
    repeated=60 * MILLION,
    diagnosis=2400 * MILLION,
    volume=60 * MILLION,
    volume_in_rows=1 << 27,
)
FULL = Depth(
    Budget(450 * MILLION, 3000 * MILLION, reserved=8000 * MILLION, most=13_000 * MILLION, usual=7000 * MILLION),
    fixed=5000 * MILLION,
    repeated=1500 * MILLION,
    diagnosis=QUICK.diagnosis,
    volume=600 * MILLION,
    volume_in_rows=1 << 29,
)
# The cost of a shape that does not fit in memory is at least this.
_UNAFFORDABLE = 1e15
# From this share of the memory that one shape may take, it matters what earlier shapes have left behind.
_MUCH_MEMORY = 0.3
# The fixed inputs and those of Hypothesis do this much work beyond that of the smallest shape, or have every size at
# least `_ROOMY` if this many of them are then affordable.
_MODERATE, _ROOMY, _FIXED_INPUTS = 500_000, 5, 30
# Up to this much work, a shape of the sweep may also be tried with a view or with harder values, as two in three are.
CHEAP, _WITH_VARIANTS = 3 * MILLION, 5 / 3


def first_shape(axes: Sequence[Axis], admission: Admission) -> Shape | None:
    """A small one that `make` takes."""

    def small(axis: Axis) -> int:
        if axis.labels:
            return 1
        return axis.at_least(SMALL) if axis.is_a_range else max(axis.at_most(2 * SMALL), axis.at_least(1))

    return admission.near(tuple(map(small, axes)), (), tries=MOST_FIRST_TRIES)


def cheapest_labels(
    axes: Sequence[Axis], shape: Shape, measure: Callable[[Shape], Measurement | None], admission: Admission
) -> Shape:
    """The same shape with the cheapest of each list of other values, which may be whole shapes."""

    def cost(other: Shape) -> float:
        found = measure(other) if admission.takes(other) else None
        return math.inf if found is None else found.load.elements + found.load.inputs

    for place, axis in enumerate(axes):
        if axis.labels:
            costs = {label: cost(resized(shape, place, label)) for label in axis.sizes}
            # The first value is the usual one, unless another saves much.
            best = next(label for label in axis.sizes if costs[label] <= min(costs.values()) * 2 + _MODERATE / 10)
            shape = resized(shape, place, best if admission.takes(resized(shape, place, best)) else shape[place])
    return shape


class Plans:
    """The work of each shape at one depth, and what follows from that."""

    def __init__(
        self, axes: Sequence[Axis], base: Shape, model: WorkModel, prices: Prices, depth: Depth, admission: Admission
    ) -> None:
        self.depth = depth
        self.prices = prices
        self._model = model
        self._rank = len(axes)
        self._whole = cache(lambda shape: self.work_of(model.load(shape)))
        least = tuple(size if axis.labels else axis.at_least(1) for axis, size in zip(axes, base, strict=True))
        self.planner = Planner(axes, self._planned_work, self.work_in_rows, admission, least, base, depth.sweep)
        roomy = tuple(
            size if axis.labels else max(axis.at_most(_ROOMY), size) for axis, size in zip(axes, least, strict=True)
        )
        affordable = min(self.work(roomy), depth.fixed / _FIXED_INPUTS)
        self.moderate = max(self.work(least) * 1.25 + _MODERATE, affordable)

    def work_of(self, load: Load, slack: float = 1) -> float:
        """With `slack`, as if the load were that many times smaller."""
        fits = self.prices.volume(load) <= self.depth.volume * slack
        return self.prices.work(load) / slack + (0 if fits else _UNAFFORDABLE)

    def work_whole(self, shape: Shape) -> float:
        return self._whole(shape[: self._rank])

    def _planned_work(self, shape: Shape) -> float:
        work = self.work_whole(shape)
        return work + min(work, CHEAP) * (_WITH_VARIANTS - 1)

    def work_in_rows(self, shape: Shape) -> float:
        load = self._model.load(shape[: self._rank])
        limit = self.depth.volume_in_rows
        fits = load.inputs + load.results <= limit and max(load.largest, load.largest_made) <= limit / 2
        return self.prices.work_in_rows(load) + (0 if fits else _UNAFFORDABLE)

    def fills_memory(self, shape: Shape) -> bool:
        return self.prices.volume(self._model.load(shape[: self._rank])) > self.depth.volume * _MUCH_MEMORY

    def is_affordable(self, work: float) -> bool:
        return work <= self.depth.sweep.reserved_shape

    def work(self, shape: Shape) -> int:
        """Of the way in which the shape will be judged."""
        whole = self.work_whole(shape)
        return int(whole if self.is_affordable(whole) else min(self.work_in_rows(shape), whole))
