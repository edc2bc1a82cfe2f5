"""The third layer: is the error as small as that of the least accurate plan allowed?

The worst-case bound grows like K and real errors like its square root, so at long K only this layer bites.
docs/tolerances.md gives the limits and when each is valid.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from conformance.cases.fills import RANDOM
from conformance.formats import FP32
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import compute

SHARP_OUTPUTS, SHARP_K = 4096, 64
FEWEST_EFFECTIVE_OUTPUTS = 256
_NARROW_LIMIT, _WIDE_LIMIT, _GUARDED_LIMIT, _BIAS_LIMIT = 1.10, 2.5, 4.0, -0.25
_SIDE, _SHUFFLES = 128, 4


@dataclass(frozen=True)
class Statistic:
    """`ratio` is the error's norm over the model's. `bias` is the drift toward zero beyond the model's."""

    ratio: float
    limit: float
    bias: float

    @property
    def used(self) -> float:
        return max((self.ratio - 1) / (self.limit - 1), self.bias / _BIAS_LIMIT, 0)

    def __str__(self) -> str:
        text = f"the error is {self.ratio:.3g} times that of the least accurate allowed plan (limit {self.limit:.3g})"
        return text + (
            f", with a bias of {self.bias:.2f} roundoffs (limit {_BIAS_LIMIT})" if self.bias < _BIAS_LIMIT else ""
        )


def relative_errors(gemm: Gemm, values: Array) -> Array:
    """As shares of the sum of magnitudes, so that uneven rows weigh alike. Overflow is the bound's business."""
    usable = np.isfinite(values) & (np.abs(gemm.exact) <= gemm.out.max) & (gemm.magnitude > 0)
    return np.where(usable, (values - gemm.exact) / gemm.magnitude, 0.0)


def statistic(gemm: Gemm, allowance: Allowance, got: Array, kind: str, factor: float = 1) -> Statistic | None:
    """None where the layer is not valid. `kind` is "given" for a user's own tensors."""
    sharp = kind in RANDOM and got.size >= SHARP_OUTPUTS and gemm.k >= SHARP_K
    # 16-bit sums of one sign round the same way at every step, by an amount that no model run predicts.
    sharp &= allowance.sums_in_float32 or kind == "normal"
    if not sharp and kind != "given":
        return None
    if not sharp:
        rows, cols = suspects(gemm, got)
        gemm, got = gemm.select(rows, cols), got[rows][:, cols]
    if got.size < FEWEST_EFFECTIVE_OUTPUTS:
        return None

    errors, signal = relative_errors(gemm, got), relative_errors(gemm, np.zeros(gemm.shape))
    # A model can be exact by luck, where another order is not.
    floor = FP32.unit_roundoff / 2 * (signal != 0)
    if not sharp:
        floor = np.maximum(floor, np.abs(signal) * 2.0**-allowance.precision)
    drift = (errors * signal).sum() / ((signal**2).sum() * gemm.out.unit_roundoff or 1)
    one_rounding = gemm.out != FP32 and not (
        allowance.fp16_accumulation or allowance.rounds_twice or allowance.rounds_product
    )

    best = None
    for model in _model_errors(gemm, allowance, shuffled=not sharp):
        squares = np.maximum(model**2, floor**2) if not sharp or not model.any() else model**2
        effective = squares.sum() ** 2 / ((squares**2).sum() or 1)
        if best is None and effective < FEWEST_EFFECTIVE_OUTPUTS and not sharp:
            return None
        limit = _WIDE_LIMIT if sharp else _GUARDED_LIMIT
        if sharp and one_rounding and not allowance.output_partials:
            limit = max(_NARROW_LIMIT, 1 + 3.5 / max(effective, 1) ** 0.5)
        model_drift = (model * signal).sum() / ((signal**2).sum() * gemm.out.unit_roundoff or 1)
        found = Statistic(
            float(np.sqrt((errors**2).sum() / max(squares.sum(), (floor**2).sum(), 1e-300))) / factor,
            limit,
            float(model_drift - drift) / factor if sharp and one_rounding else 0.0,
        )
        best = min(best or found, found, key=lambda each: each.used)
        if best.used <= 1:
            break
    return best


def _model_errors(gemm: Gemm, allowance: Allowance, shuffled: bool) -> Iterator[Array]:
    """Lazily, since a right result is nearly always within the first."""
    for plan in allowance.worst_plans(gemm.k):
        yield relative_errors(gemm, compute(gemm, plan))
    rng = np.random.default_rng(0)
    for _ in range(_SHUFFLES if shuffled else 0):
        reordered = gemm.reordered(rng)
        for plan in islice(allowance.worst_plans(gemm.k), 4):
            yield relative_errors(gemm, compute(reordered, plan))


def suspects(gemm: Gemm, got: Array) -> tuple[Array, Array]:
    """The distinct rows and columns with the largest errors. Repeats would pose as independent evidence."""
    squares = relative_errors(gemm, got) ** 2

    def worst(vectors: Array, weights: Array) -> Array:
        distinct: dict[bytes, int] = {}
        for index in np.argsort(-weights, kind="stable"):
            distinct.setdefault(vectors[index].tobytes(), index)
            if len(distinct) == _SIDE:
                break
        return np.array(sorted(distinct.values()), int)

    return worst(gemm.a, squares.sum(axis=1)), worst(gemm.b.T, squares.sum(axis=0))
