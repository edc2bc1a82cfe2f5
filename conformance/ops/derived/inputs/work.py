"""Predicts what it costs to check one shape, from calls of `make` and of the reference at a few small ones.

Work is counted in units of about 15 ns on one core of a CPU. No clock is read, so every machine tries the same shapes.
Each line of the user's code grows with each size by a power of its own, so each is fitted apart.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from functools import cache

import numpy as np

from conformance.core.sizes import Shape
from conformance.engine.shapes import Axis, resized
from conformance.ops.derived.arguments import root_of
from conformance.ops.derived.inputs.maker import Made
from conformance.ops.derived.task import Task
from conformance.reference.compiled import Array

# Sizes are measured near this, and then at steps of this factor while a call has fewer elements and operations.
SMALL, _STEP = 8, 8
_CHEAP_ELEMENTS, _CHEAP_OPERATIONS = 3_000_000, 6_000
_MOST_STEPS = 3
# `make` is never asked for a shape at which it might draw a tensor of more elements than this.
_MOST_DRAWN = 400_000_000
# A measured power counts as the next whole one from this fraction on, since whole pages and tiles hide some growth.
_NEXT_POWER = 0.4
_LARGEST_LOG = 60.0


@dataclass(frozen=True)
class Load:
    """What one shape asks for: the elements and the operations of the reference and of `make`, and their tensors."""

    elements: float
    operations: float
    made_elements: float
    made_operations: float
    inputs: float
    results: float
    largest: float
    largest_made: float


_PARTS = [part.name for part in fields(Load)]
_SUMMED = 6


@dataclass(frozen=True)
class Prices:
    """The work for each part of a load. They were fitted to timings of the kernels in `tests/kernels/swept.py`."""

    call: float
    element: float
    operation: float
    input: float
    result: float
    # How many times the memory of a forward pass it takes.
    memory: float = 1.0

    @staticmethod
    def of(has_products: bool, with_gradients: bool) -> "Prices":
        """Without a matmul, most results pass with no noisy run. A backward pass always needs those."""
        if with_gradients:
            operation = 85_000 if has_products else 40_000
            return Prices(call=400_000, element=4.5, operation=operation, input=4, result=4, memory=4)
        if has_products:
            return Prices(call=200_000, element=2, operation=14_000, input=1, result=5)
        return Prices(call=100_000, element=0.6, operation=8_000, input=1, result=3)

    def of_making(self, load: Load) -> float:
        return _A_MADE_ELEMENT * load.made_elements + _A_MADE_OPERATION * load.made_operations

    def work(self, load: Load) -> float:
        of_the_reference = self.element * load.elements + self.operation * load.operations
        return (
            self.call + self.of_making(load) + of_the_reference + self.input * load.inputs + self.result * load.results
        )

    def work_in_rows(self, load: Load) -> float:
        """If the reference runs whole only in its own types."""
        plain = _A_PLAIN_ELEMENT * load.elements + load.inputs + load.results
        # Fewer rows seldom take fewer operations, and they run once more to show that they come apart.
        of_the_rows = self.call + 1.5 * self.operation * load.operations
        return of_the_rows + self.of_making(load) + plain * (2 if self.memory > 1 else 1)

    def volume(self, load: Load) -> float:
        """The memory follows this, at about 10 bytes for each unit."""
        return max(self.memory * (load.elements + load.inputs), _A_WRONG_RESULT * load.results, load.largest_made)


_A_MADE_ELEMENT, _A_MADE_OPERATION = 0.3, 1_500
_A_PLAIN_ELEMENT = 0.4
# A wrong result needs all the estimates, and a diagnosis keeps those of one failure while it judges the next.
_A_WRONG_RESULT = 18


@dataclass(frozen=True)
class Measurement:
    """The load of one shape, as terms that each belong to one of its parts. `shapes` has a tensor's for some terms."""

    terms: Mapping[tuple[str, object], int]
    shapes: Mapping[tuple[str, object], Shape]
    has_products: bool

    @staticmethod
    def of(made: Made, task: Task) -> "Measurement":
        terms: Counter[tuple[str, object]] = Counter()
        shapes: dict[tuple[str, object], Shape] = {}
        for meter, parts in (
            (task.rehearsal.meter, ("elements", "operations", "largest")),
            (made.meter, ("made_elements", "made_operations", "largest_made")),
        ):
            for site, (peak, shape) in meter.peaks.items():
                counts = meter.elements[site], meter.operations[site], peak
                terms.update({(part, site): count for part, count in zip(parts, counts, strict=True)})
                shapes |= {(parts[0], site): shape, (parts[2], site): shape}
        tensors = [(("inputs", root_of(name)), tensor) for name, tensor in task.arguments.tensors.items()]
        tensors += [(("results", min(number, SMALL)), like) for number, like in enumerate(task.forward.expected)]  # type: ignore[misc]
        tensors += [(("inputs", None), held.tensor) for held in task.weights_in_use]  # type: ignore[misc]
        for key, tensor in tensors:
            terms[key] += tensor.numel()
            shapes[key] = tuple(tensor.shape)
        return Measurement(+terms, shapes, task.rehearsal.has_products)

    @property
    def load(self) -> Load:
        values = [[count for (own, _), count in self.terms.items() if own == part] for part in _PARTS]
        return Load(*(sum(counts) if at < _SUMMED else max(counts, default=0) for at, counts in enumerate(values)))


# Measures a shape. None if it is too costly for that.
Measure = Callable[[Shape], Measurement | None]
# A shape that `make` takes, as near as can be to this one and with about its size at this place. None if there is none.
Near = Callable[[Shape, int], Shape | None]


class WorkModel:
    """Extrapolates from `base` along each axis in turn."""

    def __init__(self, axes: Sequence[Axis], base: Shape, at_base: Measurement, measure: Measure, near: Near) -> None:
        self._axes = axes
        self._base = base
        self._at_base = at_base
        self._keys = list(at_base.terms)
        self._parts = np.array([[key[0] == part for key in self._keys] for part in _PARTS], float)
        self._logs = np.log([at_base.terms[key] for key in self._keys])
        self.has_products = at_base.has_products
        # For each axis and each size that was measured, the logarithm of each term's growth.
        self._growth: list[dict[int, Array]] = [{size: np.zeros(len(self._keys))} for size in base]
        self._grown = cache(self._grown_at)
        self.load = cache(self._load_at)

        # A size that `make` takes only along with others comes last, when the growth with those is known.
        def moves_others(place: int) -> bool:
            larger = resized(base, place, axes[place].at_least(base[place] * _STEP))
            return self.load(larger).largest_made <= _MOST_DRAWN and near(larger, place) != larger

        for place in sorted(range(len(axes)), key=moves_others):
            self._measure_along(place, measure, near)

    def _measure_along(self, place: int, measure: Measure, near: Near) -> None:
        axis, size = self._axes[place], self._base[place]
        if axis.labels:
            for label in set(axis.sizes) - {size}:
                self._add(place, near(resized(self._base, place, label), place), measure)
            return
        if (least := axis.at_least(1)) < size:
            self._add(place, near(resized(self._base, place, least), place), measure)
        for step in range(_MOST_STEPS):
            larger = axis.at_least(max(size, 1) * _STEP) if axis.is_a_range else _next_listed(axis, size)
            load = self.load(resized(self._base, place, larger))
            is_cheap = load.elements + load.made_elements < _CHEAP_ELEMENTS and load.operations < _CHEAP_OPERATIONS
            if larger <= size or load.largest_made > _MOST_DRAWN or not (is_cheap or step == 0):
                return
            size = larger
            self._add(place, near(resized(self._base, place, size), place), measure)

    def _add(self, place: int, shape: Shape | None, measure: Measure) -> None:
        if shape is None or shape[place] in self._growth[place]:
            return
        found = measure(shape)
        if found is not None:
            self.has_products |= found.has_products
            others = sum(self._grown(at, size) for at, size in enumerate(shape) if at != place and self._is_known(at))
            self._growth[place][shape[place]] = self._logs_of(found) - self._logs - others
        elif self._axes[place].labels:
            self._growth[place][shape[place]] = np.full(len(self._keys), _LARGEST_LOG)
        self._grown.cache_clear()
        self.load.cache_clear()

    def _is_known(self, place: int) -> bool:
        return len(self._growth[place]) > 1

    def _logs_of(self, found: Measurement) -> Array:
        """A shape may take another branch, with other terms. Those are spread over the terms of the same part."""
        counts = np.array([found.terms.get(key, 0) for key in self._keys], float)
        before = np.exp(self._logs)
        for at, (members, total) in enumerate(zip(self._parts.astype(bool), astuple(found.load), strict=True)):
            gone = members & (counts == 0)
            takers = gone if gone.any() else members
            if at < _SUMMED and takers.any():
                counts[takers] += (total - counts[members].sum()) * before[takers] / before[takers].sum()
            elif gone.any():
                counts[gone] = total * before[gone] / before[members].max()
        return np.asarray(np.log(np.maximum(counts, 0.5)))

    def _guessed_powers(self, place: int) -> Array:
        """With one size measured, each axis of a tensor that is a multiple of it is taken to grow with it."""
        size = max(self._base[place], 1)
        shapes = [self._at_base.shapes.get(key, ()) for key in self._keys]
        return np.array(
            [min(sum(length % size == 0 for length in shape), 1 if size < SMALL else 2) for shape in shapes]
        )

    def _grown_at(self, place: int, size: int) -> Array:
        growth = self._growth[place]
        if size in growth or self._axes[place].labels:
            return growth.get(size, growth[self._base[place]])
        measured = sorted(growth)
        size = max(size, 1)
        if len(measured) == 1:
            return np.asarray(self._guessed_powers(place) * math.log(size / max(measured[0], 1)))
        above = min(max(sum(known < size for known in measured), 1), len(measured) - 1)
        low, high = measured[above - 1], measured[above]
        powers = ((growth[high] - growth[low]) / math.log(max(high, 2) / max(low, 1))).clip(0)
        if size > high:
            return np.asarray(growth[high] + np.floor(powers + 1 - _NEXT_POWER) * math.log(size / max(high, 1)))
        return np.asarray(growth[low] + powers * math.log(size / max(low, 1)))

    def _load_at(self, shape: Shape) -> Load:
        logs = self._logs + sum(self._grown(place, size) for place, size in enumerate(shape))
        terms = self._parts * np.exp(logs.clip(0, _LARGEST_LOG))
        return Load(*terms[:_SUMMED].sum(1).tolist(), *terms[_SUMMED:].max(1, initial=0).tolist())


def _next_listed(axis: Axis, size: int) -> int:
    """The largest within one step of this size, or else the next."""
    return max(axis.at_most(size * _STEP), axis.at_least(size + 1))
