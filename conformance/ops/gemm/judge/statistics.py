"""Tests whether the error is as small as that of the least accurate plan allowed.

The envelope leaves each output a wide margin, so a small error that is everywhere shows only in the norm. There are
two tests: a sharp one for our own random inputs, and a guarded one for data that we know nothing about.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from conformance.core.formats import FP32
from conformance.engine.samples import Data
from conformance.ops.gemm.judge.envelope import sides
from conformance.ops.gemm.judge.result import Result
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.bounds import flushing_error
from conformance.tensorcore.plans import compute

# The norm of n independent errors varies by about 1 / sqrt(2 n) of itself, which at this count is 1%.
SHARP_OUTPUTS = 4096
# A shorter sum has too few roundings for its error to be like another order's.
SHARP_K = 64
# Where one final rounding makes nearly all the error, every plan has the same norm. A second one gives 1.41.
NARROW_LIMIT = 1.10
# The ratio of two such norms varies by 1 / sqrt(n). Where few outputs carry the error, allow this many times that.
NARROW_DEVIATIONS = 3.5
# Where the sum's own roundings make the error, its size depends on the order, by up to about a factor of two.
WIDE_LIMIT = 2.5
# On unknown data the errors need not be independent, and a few orders have to stand for all.
GUARDED_LIMIT = 4.0
FEWEST_EFFECTIVE_OUTPUTS = 256
# A thin result has fewer to offer, but its sample is not ranked by error. The ratio of two norms of this many
# errors passes 4 by chance about once in 10^12 times.
FEWEST_IN_A_THIN_RESULT = 32
# In unit roundoffs. Truncation drifts toward zero by about 0.7, and rounding to nearest not at all.
BIAS_LIMIT = -0.25
# The guarded test looks at this many outputs, in at most this many rows or columns.
_AREA, _LONGEST_SIDE = 128 * 128, 512
# A row with fewer outputs than this can have the largest errors by chance, so such rows are not ranked.
_FEWEST_TO_RANK = 16
# It tries this many plans in this many other k orders.
_SHUFFLED_PLANS, _SHUFFLES = 4, 4


@dataclass(frozen=True)
class Statistic:
    """`ratio` is the error's norm over the model's. `bias` is the drift away from zero beyond the model's."""

    ratio: float
    limit: float
    bias: float = 0.0

    @property
    def used(self) -> float:
        return max((self.ratio - 1) / (self.limit - 1), self.bias / BIAS_LIMIT, 0)

    def __str__(self) -> str:
        text = f"the error is {self.ratio:.3g} times that of the least accurate allowed plan (limit {self.limit:.3g})"
        if self.bias < BIAS_LIMIT:
            text += f", with a bias of {self.bias:.2f} roundoffs (limit {BIAS_LIMIT})"
        return text


def relative_errors(gemm: Gemm, values: Array) -> Array:
    """As shares of the sum of magnitudes, so that uneven rows weigh alike. Overflow is the bound's business."""
    usable = np.isfinite(values) & (np.abs(gemm.exact) <= gemm.out.max) & (gemm.magnitude > 0)
    return np.where(usable, (values - gemm.exact) / gemm.magnitude, 0.0)


def _errors_beyond_flushing(gemm: Gemm, values: Array, allowance: Allowance) -> Array:
    """As `relative_errors`, less what flushing subnormals can do, since no model run does that."""
    errors = relative_errors(gemm, values)
    if not allowance.flushes:
        return errors
    flushed = np.nan_to_num(flushing_error(gemm) / gemm.magnitude)
    return np.asarray(errors - np.clip(errors, -flushed, flushed))


def statistic(result: Result, factor: float = 1) -> Statistic | None:
    """None where neither test is valid. `factor` is that of an override."""
    if _suits_the_sharp_test(result):
        return _most_lenient(_sharp(result, factor))
    if result.data is Data.GIVEN:
        return _most_lenient(_guarded(result, factor))
    return None


def _suits_the_sharp_test(result: Result) -> bool:
    if not result.data.is_random or result.codes.size < SHARP_OUTPUTS or result.gemm.k < SHARP_K:
        return False
    # 16-bit sums of one sign round the same way at every step, by an amount that no model run predicts.
    return result.allowance.sums_in_float32 or result.data is Data.NORMAL


def _most_lenient(statistics: Iterable[Statistic]) -> Statistic | None:
    """It stops at the first plan that explains the result, which for a right one is nearly always the first."""
    best = None
    for found in statistics:
        if best is None or found.used < best.used:
            best = found
        if best.used <= 1:
            break
    return best


def _sharp(result: Result, factor: float) -> Iterator[Statistic]:
    gemm, allowance = result.gemm, result.allowance
    errors, signal = _errors_beyond_flushing(gemm, result.values, allowance), _signal(gemm)
    rounds_again = allowance.fp16_accumulation or allowance.rounds_twice or allowance.widens
    rounds_once = gemm.out != FP32 and not rounds_again
    for model in _model_errors(gemm, allowance):
        squares = model**2 if model.any() else _luck_floor(signal) ** 2
        limit = WIDE_LIMIT
        if rounds_once and not allowance.output_partials:
            limit = max(NARROW_LIMIT, 1 + NARROW_DEVIATIONS / max(_effective_count(squares), 1) ** 0.5)
        ratio = _norm_ratio(errors, max(squares.sum(), (_luck_floor(signal) ** 2).sum()))
        bias = _drift(errors - model, signal) / gemm.out.unit_roundoff if rounds_once else 0.0
        yield Statistic(ratio / factor, limit, bias / factor)


def _guarded(result: Result, factor: float) -> Iterator[Statistic]:
    rows, cols = suspects(result.gemm, result.values)
    gemm, got, allowance = result.gemm.select(rows, cols), result.values[rows][:, cols], result.allowance
    fewest = FEWEST_EFFECTIVE_OUTPUTS if min(result.codes.shape) >= _FEWEST_TO_RANK else FEWEST_IN_A_THIN_RESULT
    if got.size < fewest:
        return
    errors, signal = _errors_beyond_flushing(gemm, got, allowance), _signal(gemm)
    floor = np.maximum(_luck_floor(signal), np.abs(signal) * 2.0**-allowance.precision)
    for run, model in enumerate(_model_errors(gemm, allowance, _SHUFFLES)):
        squares = np.maximum(model**2, floor**2)
        if run == 0 and _effective_count(squares) < fewest:
            return
        yield Statistic(_norm_ratio(errors, squares.sum()) / factor, GUARDED_LIMIT)


def _signal(gemm: Gemm) -> Array:
    """The exact result, on the scale of the errors."""
    return -relative_errors(gemm, np.zeros(gemm.shape))


def _luck_floor(signal: Array) -> Array:
    """A model can be exact by luck, where another order is not."""
    return np.where(signal != 0, FP32.unit_roundoff / 2, 0.0)


def _effective_count(squares: Array) -> float:
    """How many equal terms would make a sum as steady as this one."""
    return float(squares.sum() ** 2 / ((squares**2).sum() or 1))


def _norm_ratio(errors: Array, model_squares: float) -> float:
    return float(np.sqrt((errors**2).sum() / max(model_squares, 1e-300)))


def _drift(errors: Array, signal: Array) -> float:
    """The share of itself by which the result is too large."""
    return float((errors * signal).sum() / ((signal**2).sum() or 1))


def _model_errors(gemm: Gemm, allowance: Allowance, shuffles: int = 0) -> Iterator[Array]:
    plans = allowance.worst_plans(gemm.k)
    for plan in dict.fromkeys([*plans, *allowance.stand_ins(gemm.k)]) if shuffles else plans:
        yield relative_errors(gemm, compute(gemm, plan))
    rng = np.random.default_rng(0)
    for _ in range(shuffles):
        reordered = gemm.reordered(rng)
        for plan in islice(allowance.worst_plans(gemm.k), _SHUFFLED_PLANS):
            yield relative_errors(gemm, compute(reordered, plan))


def suspects(gemm: Gemm, got: Array) -> tuple[Array, Array]:
    """The distinct rows and columns with the largest errors. Repeats would pose as independent evidence."""
    squares = relative_errors(gemm, got) ** 2

    def worst(vectors: Array, errors: Array, count: int) -> Array:
        if errors.shape[1] >= _FEWEST_TO_RANK:
            order = np.argsort(-errors.sum(axis=1), kind="stable")
        else:
            order = np.random.default_rng(0).permutation(len(errors))
        distinct: dict[bytes, int] = {}
        for index in order:
            distinct.setdefault(vectors[index].tobytes(), index)
            if len(distinct) == count:
                break
        return np.array(sorted(distinct.values()), int)

    rows, cols = sides(gemm.shape, _AREA, _LONGEST_SIDE)
    return worst(gemm.a, squares, rows), worst(gemm.b.T, squares.T, cols)
