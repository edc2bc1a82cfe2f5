"""What the checks of a single matrix product share."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.catalogue.gemm import BFLOAT16_CODES, OF_PRODUCTS
from conformance.engine.check import GRID_LIMIT, Check, LargeShapes, Returned, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs
from conformance.engine.explain.shrinking import windows
from conformance.engine.samples import Data, Sample
from conformance.formats import Format
from conformance.ops.gemm.diagnosis import GemmDiagnosis, Product
from conformance.ops.gemm.layers import judge
from conformance.ops.gemm.regions import Facts
from conformance.ops.gemm.result import Result
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import values_of
from conformance.sizes import Shape
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import round_output

# One tile of 128 columns and part of another, in the multiples of 16 that a scaled GEMM needs.
_LARGE_N = 144
# The dense probe holds 4096 and 1 in one sum.
_DENSE_PROBE_BITS = 13


@dataclass(kw_only=True)
class GemmCheck(Check):
    """`accepts.multiple_of` is for (M, N, K)."""

    large_shapes = LargeShapes(((_LARGE_N, GRID_LIMIT),), index_on_cpu=False)

    out: Format
    allowance: Allowance

    @property
    def tiled_operands(self) -> tuple[str, ...]:
        return "a", "scale_a"

    def indexed_elements(self, period: Sample) -> int:
        return math.prod(self.returns(period)[0].shape)

    def caveats(self) -> list[str]:
        return [self.allowance.caveat] if self.allowance.caveat else []

    @abstractmethod
    def gemm(self, sample: Sample) -> Gemm: ...

    def cropped(self, sample: Sample, rows: slice, cols: slice, terms: slice) -> Sample | None:
        return None

    def accumulator_probes(self) -> Iterable[Sample]:
        """Inputs on which each narrow accumulator leaves its own wrong bits."""
        return ()

    @property
    def dense_probe_is_exact(self) -> bool:
        return self.allowance.sums_in_float32 and self.allowance.precision >= _DENSE_PROBE_BITS

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.out, (sample["a"].shape[0], sample["b"].shape[1]))]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        result = Result(self.gemm(sample), self.allowance, outputs[0], sample.data, terms.override)
        has_bias = any(len(sample[name].shape) == 1 for name in ("c", "bias") if name in sample.operands)
        for comparison in judge(result):
            yield replace(comparison, regions=OF_PRODUCTS, facts=Facts(result, has_bias))

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        def product(observation: Observation, wrong: Array | None = None) -> Product:
            gemm, got = self.gemm(observation.sample), values_of(observation.outputs[0], self.out)
            wrong = got != round_output(gemm.exact, self.out) if wrong is None else wrong
            return Product(gemm, got, observation.sample.data, wrong)

        def probes() -> list[Product]:
            return [product(observe(sample)) for sample in self.accumulator_probes()] if observe else []

        if any(one.misses and one.partly_excused for one in observations):
            return None  # two faults in one output
        if all(one.misses_only_in(BFLOAT16_CODES) for one in observations):
            return "writes bfloat16 codes into a float16 result"
        products = [
            product(one, np.logical_or.reduce([each.wrong for each in one.comparisons]))
            for one in observations
            if not one.partly_excused
        ]
        return GemmDiagnosis(self.allowance, products, probes).cause()

    def whereabouts(self, failing: Sequence[Sample]) -> list[str]:
        depths = sorted({sample["a"].shape[1] for sample in failing})
        return [f"at K = {depths[0]:,}" if len(depths) == 1 else f"at K from {depths[0]:,} to {depths[-1]:,}"]

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        (m, k), n, everything = sample["a"].shape, sample["b"].shape[1], slice(None)
        step_m, step_n, step_k = self.accepts.multiples(3)
        crops = [(window, everything, everything) for window in windows(m, position[0], step_m)]
        crops += [(everything, window, everything) for window in windows(n, position[1], step_n)]
        cuts = dict.fromkeys(cut // step_k * step_k for cut in (k - step_k, k // 2, k // 64 * 64, k // 8, step_k))
        terms = [part for cut in cuts if 0 < cut < k for part in (slice(cut, k), slice(0, cut))]
        crops += [(everything, everything, part) for part in sorted(terms, key=lambda part: part.stop - part.start)[:6]]
        for crop in crops:
            if smaller := self.cropped(sample, *crop):
                no_longer_exact = crop[2] != everything and sample.data is Data.EXACT_IF_WHOLE
                yield replace(smaller, data=Data.DIRECTED) if no_longer_exact else smaller
