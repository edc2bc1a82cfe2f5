"""The error that each output may have: what the allowed plans really make on this data, with a margin.

The worst-case bound is a multiple of the sum of |a||b|, which at K = 4096 is 40 times a typical output. Real
errors scale with `Gemm.size`. So the model runs on the most suspect outputs, one plan after another, until the
result is explained or no plan is left. docs/method.md has the derivation.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from conformance.core.sizes import ceil_div
from conformance.ops.shared.peaks import deviations
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm, crossing
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.bounds import other_errors, relative_bound
from conformance.tensorcore.plans import unrounded

# Structured data gives one output a large error under one plan. A neighbouring plan may give this many times that.
PEAK_MARGIN = 3
# The model runs where the rows and columns of this many suspects cross, with others added up to this many outputs.
_SUSPECTS, _MODELLED_OUTPUTS = 16, 512
# Each row or column costs K terms to prepare, which is all the cost of a thin result.
_LONGEST_SIDE = 96
# Under this many outputs, one k order says little about another.
_FEW_OUTPUTS, _SHUFFLES_OF_FEW, _SHUFFLES = 64, 8, 2
_SHUFFLED_PLANS = 3


class Envelope:
    """It starts from the plan that is least accurate on ordinary data, and only widens."""

    def __init__(self, gemm: Gemm, allowance: Allowance, outputs: int) -> None:
        self.gemm, self.outputs = gemm, outputs
        self._finite = np.isfinite(gemm.exact)
        self._other = other_errors(gemm, allowance)
        self._worst_case = relative_bound(gemm, allowance) * gemm.magnitude
        # `other_errors` has the early cast already.
        self.allowance = replace(allowance, rounds_product=False)
        # A model can be exact by luck, where another order is not.
        self.sigma = (2.0 ** -(allowance.precision + 1) if allowance.sums_in_float32 else gemm.out.unit_roundoff) / 2
        self._peak = np.zeros(gemm.shape)

    @property
    def rate(self) -> float:
        """What any output may err by, as a share of its size, unless the worst-case bound is less."""
        return deviations(self.outputs) * self.sigma

    @property
    def allowed(self) -> Array:
        """Before the final cast."""
        modelled = np.maximum(self.rate * self.gemm.size, PEAK_MARGIN * self._peak)
        return np.where(self._finite, np.minimum(modelled, self._worst_case) + self._other, 0.0)

    @property
    def bound(self) -> Array:
        return np.where(self._finite, self._worst_case + self._other, 0.0)

    def started(self) -> "Envelope":
        """Under the first plan alone, with no result in view."""
        next(self._widenings(*_with_others(np.empty(0, int), self.gemm.shape)), None)
        return self

    def fitted(self, excess: Array, misses: Callable[[Array], Array]) -> "Envelope":
        """Widens until `misses(allowed)` is empty, or holds an output that no plan explains."""
        shares = np.nan_to_num(excess / self.gemm.size)
        hopeless, suspects = misses(self.bound), shares
        while True:
            rows, cols = _with_others(_largest(suspects, _SUSPECTS), self.gemm.shape)
            left = hopeless
            for _ in self._widenings(rows, cols):
                if not crossing(left := misses(self.allowed) & ~hopeless, rows, cols).any():
                    break
            if not left.any() or crossing(left, rows, cols).any():
                return self
            suspects = np.where(left, 1 + shares, 0)

    def _widenings(self, rows: Array, cols: Array) -> Iterator[None]:
        part, place = self.gemm.select(rows, cols), np.ix_(rows, cols)
        exact, size = self.gemm.exact[place], self.gemm.size[place]
        for values in _model_runs(part, self.allowance):
            errors = np.abs(values - exact)
            usable = np.isfinite(errors) & (size > 0)
            if usable.any():
                self._peak[place] = np.maximum(self._peak[place], np.where(usable, errors, 0))
                # Underflow is allowed for on its own. As a share of a tiny output it would widen all the others.
                shares = np.maximum(errors - self._other[place], 0)[usable] / size[usable]
                self.sigma = max(self.sigma, float(np.sqrt(np.mean(shares**2))))
            yield


def _model_runs(gemm: Gemm, allowance: Allowance) -> Iterator[Array]:
    for plan in allowance.stand_ins(gemm.k):
        yield unrounded(gemm, plan)
    rng = np.random.default_rng(0)
    for _ in range(_SHUFFLES_OF_FEW if math.prod(gemm.shape) < _FEW_OUTPUTS else _SHUFFLES):
        reordered = gemm.reordered(rng)
        for plan in islice(allowance.stand_ins(gemm.k), _SHUFFLED_PLANS):
            yield unrounded(reordered, plan)


def _largest(scores: Array, count: int) -> Array:
    flat = scores.ravel()
    places = np.argpartition(-flat, count)[:count] if flat.size > count else np.arange(flat.size)
    return places[flat[places] > 0]


def sides(shape: tuple[int, int], area: int, longest: int) -> tuple[int, int]:
    """How many rows and columns to take, so that they cross in about `area` outputs however thin the result is."""
    m, n = shape
    rows = min(m, max(math.isqrt(area), ceil_div(area, max(n, 1))), longest)
    return rows, min(n, ceil_div(area, max(rows, 1)), longest)


def padded(chosen: Array, count: int, size: int) -> Array:
    """`chosen`, and other indices below `size` at random until there are `count`, in order."""
    chosen = np.unique(chosen)
    others = np.random.default_rng(size).choice(size, min(size, count), replace=False)
    return np.union1d(chosen, others[~np.isin(others, chosen)][: max(count - len(chosen), 0)])


def _with_others(places: Array, shape: tuple[int, int]) -> tuple[Array, Array]:
    rows, cols = np.divmod(places, max(shape[1], 1))
    down, across = sides(shape, _MODELLED_OUTPUTS, _LONGEST_SIDE)
    return padded(rows, down, shape[0]), padded(cols, across, shape[1])
