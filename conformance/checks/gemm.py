"""What the checks of a single matrix product share."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance import context
from conformance.cases.samples import Sample, Shape
from conformance.checks.base import Check, Comparison, Observation, Observe, Outputs, Regions, Returned
from conformance.checks.gemm_causes import GemmDiagnosis, Product
from conformance.checks.gemm_layers import judge_gemm
from conformance.checks.shrinking import windows
from conformance.formats import BF16, FP16, Format
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import values_of
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import round_output


@dataclass(kw_only=True)
class GemmCheck(Check):
    """`accepts.multiple_of` is for (M, N, K)."""

    tiled_operands = ("a", "scale_a")

    out: Format
    allowance: Allowance

    @abstractmethod
    def gemm(self, sample: Sample) -> Gemm: ...

    def cropped(self, sample: Sample, rows: slice, cols: slice, terms: slice) -> Sample | None:
        return None

    def accumulator_probes(self) -> Iterable[Sample]:
        """Inputs on which each narrow accumulator leaves its own wrong bits."""
        return ()

    @property
    def dense_probe_is_exact(self) -> bool:
        return self.allowance.sums_in_float32 and self.allowance.precision >= 13

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.out, (sample["a"].shape[0], sample["b"].shape[1]))]

    def compare(self, sample: Sample, outputs: Outputs) -> Iterable[Comparison]:
        gemm = self.gemm(sample)
        vector = any(len(sample[name].shape) == 1 for name in ("c", "bias") if name in sample.operands)
        override = context.current().claims.override

        def right_for(problem: Gemm, allowance: Allowance = self.allowance) -> Array:
            """Where the outputs pass as the answer to another problem. A failed statistic excuses none."""
            layers = list(judge_gemm(problem, allowance, outputs[0], sample.kind, override))
            return np.asarray(~layers[0].wrong & (not any(each.wrong.any() for each in layers[1:])))

        def misused_scale_result() -> Array | bool:
            if gemm.scale_result in (0, 1):
                return False
            return right_for(replace(gemm, scale_result=1.0)) | right_for(
                replace(gemm, scale_result=1 / gemm.scale_result)
            )

        regions: Regions = {
            "scale-result": misused_scale_result,
            "fused-bias": lambda: (
                vector and gemm.beta == 1 and right_for(gemm, replace(self.allowance, rounds_product=True))
            ),
            "ignored-nan-addend": lambda: (
                gemm.addend is not None
                and gemm.beta == 0
                and ~np.isfinite(gemm.addend) & np.isnan(values_of(outputs[0], self.out))
            ),
            "bfloat16-codes": lambda: self.out == FP16 and right_for(replace(gemm, out=BF16)),
        }
        return judge_gemm(gemm, self.allowance, outputs[0], sample.kind, override, regions)

    def cause(self, observations: Sequence[Observation], observe: Observe | None) -> str | None:
        def product(observation: Observation, wrong: Array | None = None) -> Product:
            gemm, got = self.gemm(observation.sample), values_of(observation.outputs[0], self.out)
            wrong = got != round_output(gemm.exact, self.out) if wrong is None else wrong
            return Product(gemm, got, observation.sample.kind, wrong)

        def probes() -> list[Product]:
            return [product(observe(sample)) for sample in self.accumulator_probes()] if observe else []

        excused = [any(np.any(each.excused) for each in one.comparisons) for one in observations]
        if any(one.misses for one, partly in zip(observations, excused, strict=True) if partly):
            return None  # two faults in one output
        misses = [miss for one in observations for miss in one.misses]
        if all((miss.regions["bfloat16-codes"]() | ~miss.wrong).all() for miss in misses):
            return "writes bfloat16 codes into a float16 result"
        products = [
            product(one, np.logical_or.reduce([each.wrong for each in one.comparisons]))
            for one, partly in zip(observations, excused, strict=True)
            if not partly
        ]
        return GemmDiagnosis(self.allowance, products, probes).cause()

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
                # Without its ends the dense probe is no longer sure to be exact.
                yield (
                    replace(smaller, kind="directed") if crop[2] != everything and "dense" in sample.name else smaller
                )
