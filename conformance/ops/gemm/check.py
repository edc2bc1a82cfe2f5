"""What the checks of a single matrix product share."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from conformance.catalogue.gemm import BFLOAT16_CODES, OF_PRODUCTS
from conformance.core.formats import Format
from conformance.core.sizes import Shape
from conformance.engine.check import GRID_LIMIT, Check, LargeShapes, Returned, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs
from conformance.engine.diagnose.experiments import Description, Laboratory
from conformance.engine.diagnose.shrink import windows
from conformance.engine.samples import Data, Operand, Pool, Sample
from conformance.ops.gemm.diagnose.known_faults import GemmDiagnosis, Product
from conformance.ops.gemm.diagnose.measure import Bench, Undo
from conformance.ops.gemm.inputs.sweep import Intervals
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.large_results import Whole, fits_in_memory
from conformance.ops.gemm.judge.regions import Facts
from conformance.ops.gemm.judge.result import Result
from conformance.reference.compiled import Array
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.reference.rounding import encode, values_of
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import round_output

# One tile of 128 columns and part of another, in the multiples of 16 that a scaled GEMM needs.
_LARGE_N = 144
# The dense probe holds 4096 and 1 in one sum.
_DENSE_PROBE_BITS = 13
# Of layouts and scalars in the sweep.
_VARIANTS = 3
_ENOUGH_OUTPUTS, _FEW_OUTPUTS_TRIALS = 16, 4


@dataclass(kw_only=True)
class GemmCheck(Check):
    """`accepts.multiple_of` is for (M, N, K)."""

    large_shapes = LargeShapes(((_LARGE_N, GRID_LIMIT),), index_on_cpu=False)

    out: Format
    allowance: Allowance
    _pools: dict[tuple[str, int, int], Sample] = field(default_factory=dict, init=False, repr=False, compare=False)
    _intervals: dict[object, dict[str, Intervals]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def tiled_operands(self) -> tuple[str, ...]:
        return "a", "scale_a"

    def indexed_elements(self, period: Sample) -> int:
        return math.prod(self.returns(period)[0].shape)

    def caveats(self) -> list[str]:
        return [self.allowance.caveat] if self.allowance.caveat else []

    @abstractmethod
    def coded(self, sample: Sample) -> CodedGemm: ...

    def gemm(self, sample: Sample) -> Gemm:
        return self.coded(sample).decoded()

    def sizes_of(self, sample: Sample) -> dict[str, int]:
        return dict(zip("mnk", self.shape_of(sample), strict=True))

    def shape_of(self, sample: Sample) -> Shape:
        return sample["a"].shape[0], sample["b"].shape[1], sample["a"].shape[1]

    def pool(self, fill: str, k: int, variant: int) -> Sample:
        """A small sample whose rows and columns the sweep repeats. The last variant is unaligned or padded."""
        raise NotImplementedError

    def repeated(self, pool: Sample, m: int, n: int, salt: int = 0) -> Sample:
        """The pool's rows and columns, repeated up to these sizes."""
        raise NotImplementedError

    def kept_pool(self, fill: str, k: int, turn: int) -> Sample:
        if (key := (fill, k, turn % _VARIANTS)) not in self._pools:
            self._pools[key] = self.pool(*key)
        return self._pools[key]

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        m, n, k = shape
        for number, fill in enumerate(("normal", "sparse")):
            sample = self.repeated(self.kept_pool(fill, k, turn + number), m, n)
            yield replace(sample, name=f"{fill} {m}x{n}x{k}, from the sweep")

    def fitted(self, sample: Sample) -> Iterable[Sample]:
        m, n, _ = self.accepts.nearest(shape := self.shape_of(sample))
        if (m, n) == shape[:2]:
            return [sample]
        sample = self.repeated(sample, m, n)
        # A small one is judged in full, so that the statistics apply.
        return [replace(sample, pool=None) if fits_in_memory(m, n, shape[2]) else sample]

    def screen(self, pool: Pool, sample: Sample, outputs: Outputs, terms: Terms) -> list[Comparison] | None:
        got, data = Operand(outputs[0], self.out), pool.sample.data
        if terms.override and not data.is_exact and (terms.override[1].factor or 0) < 1:
            return None
        if (key := _values_digest(pool.sample)) not in self._intervals:
            gemm = partial(self.gemm, pool.sample)
            self._intervals[key] = {name: Intervals(gemm, each, data) for name, each in self.allowance.ladder().items()}
        for name, intervals in self._intervals[key].items():
            if data is Data.ROUNDED_ONCE and not intervals.allowance.sums_in_float32:
                break
            if intervals.hold(got, pool.rows, pool.cols):
                accumulation = name if data.is_random else ""
                return [Comparison.all_right("probes" if data.is_exact else "bound", got, accumulation)]
        return None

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
        whole = Whole(self.coded(sample), self.allowance, outputs[0], sample.data, terms.override)
        has_bias = any(len(sample[name].shape) == 1 for name in ("c", "bias") if name in sample.operands)
        for result, comparison in whole.judged():
            yield replace(comparison, regions=OF_PRODUCTS, facts=Facts(result, has_bias))

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        def probes() -> list[Product]:
            if observe is None or self.accepts.shapes:
                return []
            found = [self._product(observe(sample)) for sample in self.accumulator_probes()]
            return [replace(each, wrong=each.got != round_output(each.gemm.exact, self.out)) for each in found]

        if any(one.misses and one.partly_excused for one in observations):
            return None  # two faults in one output
        if all(one.misses_only_in(BFLOAT16_CODES) for one in observations):
            return "writes bfloat16 codes into a float16 result"
        products = [self._product(one) for one in observations if one.comparisons[0].facts and not one.partly_excused]
        return GemmDiagnosis(self.allowance, products, probes).cause()

    def _product(self, observation: Observation) -> Product:
        """Of a large result, the part that was found wrong."""
        chosen = (observation.misses or observation.comparisons)[0]
        assert isinstance(chosen.facts, Facts)
        result = chosen.facts.result
        same = [
            each for each in observation.comparisons if isinstance(each.facts, Facts) and each.facts.result is result
        ]
        wrong = np.logical_or.reduce([each.wrong for each in same])
        origin = (self.coded(observation.sample).codes, chosen.part.rows, chosen.part.cols) if chosen.part else None
        return Product(result.gemm, result.values, result.data, wrong, origin)

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterator[Sample]:
        m, n, k = shape
        # Few outputs can all round an error away, so they get several sets of values.
        for salt in range(seed, seed + (1 if m * n >= _ENOUGH_OUTPUTS else _FEW_OUTPUTS_TRIALS)):
            # Each repeats its pool in another order, since a wrong index can land on an equal row by chance.
            for number, fill in enumerate(("sparse", "normal")):
                yield self.repeated(self.kept_pool(fill, k, turn), m, n, 2 * salt + number)

    def describe(self, lab: Laboratory) -> Description | None:
        # Whatever is judged here is judged whole, so large inputs are left out.
        failing = [each for each in lab.failing if fits_in_memory(*self.shape_of(each.sample))]
        shapes = [shape for shape in [*lab.shapes(3), *lab.shapes(1, 300, 256)] if fits_in_memory(*shape)]
        fresh = [lab.observe(sample) for seed, shape in enumerate(shapes) for sample in lab.trials(shape, 20 + seed)]
        if not any(each.misses for each in fresh):
            return None
        for shape in dict.fromkeys([*lab.shapes(1, 300, 256), lab.base]):
            for clause, undo in Bench(lab, next(lab.trials(shape)), self.gemm, self.out).findings():
                if all(self._explains(undo, each) for each in fresh):
                    return Description(clause, sum(self._explains(undo, each) for each in failing), len(failing))
        return None

    def _explains(self, undo: Undo, observation: Observation) -> bool:
        gemm, got = undo(self.gemm(observation.sample), values_of(observation.outputs[0], self.out))
        return not next(judge(Result(gemm, self.allowance, encode(got, self.out), Data.DIRECTED))).wrong.any()

    def whereabouts(self, failing: Sequence[Sample]) -> list[str]:
        depths = sorted({sample["a"].shape[1] for sample in failing})
        places = [f"at K = {depths[0]:,}" if len(depths) == 1 else f"at K from {depths[0]:,} to {depths[-1]:,}"]
        if all(map(_has_nonfinite_operand, failing)):
            places.append("each with Inf or NaN among the operands")
        return places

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


def _has_nonfinite_operand(sample: Sample) -> bool:
    operands = (sample[name] for name in "ab")
    return any(not np.isfinite(values_of(np.unique(each.bits), each.fmt)).all() for each in operands if each.fmt)


def pooled(pool: Sample, rows: Array, cols: Array, **operands: Operand) -> Sample:
    # Repeated rows are not independent, as the sharp statistics need.
    data = Data.GIVEN if pool.data.is_random else pool.data
    return replace(pool.with_operands(**operands), data=data, pool=Pool(pool, rows, cols))


def turned(operand: Operand) -> Operand:
    """The same memory with its last two axes swapped, as weights of [N, K] are."""
    layout = replace(operand.layout, transposed=not operand.layout.transposed)
    return replace(operand, bits=operand.bits.swapaxes(-1, -2), layout=layout)


def _values_digest(sample: Sample) -> object:
    """The same for any layout."""
    checksums = [(each.shape, each.checksum) for each in sample.operands.values()]
    return *checksums, *sample.scalars.values(), sample.data
