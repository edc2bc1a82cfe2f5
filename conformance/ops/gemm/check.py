"""The check of a single matrix product, with or without scales and an addend."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from conformance.catalogue.gemm import OF_PRODUCTS, ROUNDED_FIRST
from conformance.core.formats import FP64
from conformance.core.records import CaseRecord
from conformance.engine import guards
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Observation, Outputs, Part, Terms
from conformance.engine.harness import Call
from conformance.engine.parts import GRID_LIMIT, LargeInputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Data, Layout, Operand, Sample
from conformance.ops.gemm.advice import usual_pair
from conformance.ops.gemm.diagnose.diagnoser import GemmDiagnoser
from conformance.ops.gemm.flags import flags_in_force
from conformance.ops.gemm.inputs.single import GemmInputs
from conformance.ops.gemm.judge.compare import failed_if_zeros_pass
from conformance.ops.gemm.judge.large_results import Whole
from conformance.ops.gemm.judge.regions import Facts
from conformance.ops.gemm.judge.screen import screened
from conformance.ops.gemm.spec import SIZES, GemmSpec
from conformance.ops.shared.zeros import NOTHING_FINITE
from conformance.reference.compiled import Array
from conformance.reference.gemm import CodedGemm

# One tile of 128 columns and part of another, in the multiples of 16 that a scaled GEMM needs.
LARGE_N = 144


@dataclass(kw_only=True)
class GemmCheck(Check):
    """The kernel must return the product that `spec` describes. `accepts` is for (M, N, K).

    With `rejects_zeros`, a result fails if its tolerance is so wide that zeros would pass too. `rejects_nonfinite` is
    for a result with no finite value at all, which fails even if it is right.
    """

    kind = "gemm"

    spec: GemmSpec
    rejects_zeros: bool = False
    rejects_nonfinite: bool = False

    def __post_init__(self) -> None:
        spec = self.spec
        pairs = self.accepts.also(1, 1, 2 if spec.a.packed or spec.b.packed else 1)
        self.accepts = pairs.with_blocks(*map(math.lcm, spec.whole_blocks(), self.accepts.whole or (1, 1, 1)))

    @cached_property
    def inputs(self) -> GemmInputs:
        return GemmInputs(self.spec, self.accepts)

    @property
    def diagnoser(self) -> GemmDiagnoser:
        return GemmDiagnoser(self.spec, self.inputs)

    @cached_property
    def parts(self) -> Parts:
        tiled = ("a", "scale_a", "c") if self.spec.addend_ranks == (2,) else ("a", "scale_a")
        return Parts(
            sweep=self.inputs,
            large=LargeInputs(self.inputs.period, tiled, ((LARGE_N, GRID_LIMIT),), is_product=True),
            diagnoser=self.diagnoser,
            settings=partial(flags_in_force, self.spec.flags, (self.spec.a,)),
            annotate=self._advise,
        )

    def _advise(self, record: CaseRecord, observations: Sequence[Observation], is_compared: bool) -> None:
        """The advice takes about a second, so it is worked out only where a report will show it."""
        if is_compared and record.tolerance and record.errors:
            record.tolerance.advised = usual_pair(self.spec)

    def call(self, sample: Sample, terms: Terms) -> Call:
        return self.spec.call(sample)

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.spec.out, sample.shape[:2])]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        spec, caveat = self.spec, self.spec.allowance.caveat
        addend = sample.operands.get(spec.addend)
        rank = len(addend.shape) if addend else 0
        if sample.pool and (
            cleared := screened(spec, sample.pool, outputs[0], terms, _may_round_first(sample, rank, terms))
        ):
            yield cleared
            return
        is_strided = any(sample[name].layout.pad or sample[name].layout.broadcast for name in "ab")
        whole = Whole(spec.coded(sample), spec.allowance, outputs[0], sample.data, terms.override)
        for result, comparison in whole.judged():
            if self.rejects_zeros:
                comparison = failed_if_zeros_pass(result, comparison, whole.would_pass_zeros)
            if self.rejects_nonfinite and not comparison.wrong.any() and _expects_nothing_finite(comparison):
                comparison = replace(comparison, wrong=~comparison.wrong, problem=f"This result {NOTHING_FINITE}")
            warning = "; ".join(filter(None, [caveat, comparison.warning]))
            facts = Facts(result, rank, partial(_misread, sample, comparison.part) if is_strided else None)
            yield replace(comparison, regions=OF_PRODUCTS, facts=facts, warning=warning)


def _may_round_first(sample: Sample, rank: int, terms: Terms) -> bool:
    """Whether an expected failure that has shown already excuses that, so that no output need be judged in full."""
    limits = [ROUNDED_FIRST[name] for name in terms.regions_seen if name in ROUNDED_FIRST]
    return sample.scalars.get("beta", 1) == 1 and any(rank == own and sample.shape[2] >= k for own, k in limits)


def _misread(sample: Sample, part: Part | None) -> tuple[Array, Array]:
    a, b = (
        guards.read_without_strides(each, sample.conditions.nan_guards, Layout(transposed=each.layout.transposed))
        for each in (sample["a"], sample["b"])
    )
    if part:
        a, b = a.with_bits(a.bits[part.rows]), b.with_bits(b.bits[:, part.cols])
    return a.values, b.values


def _expects_nothing_finite(comparison: Comparison) -> bool:
    return not np.isfinite(comparison.expected.values).any()


def given_sample(coded: CodedGemm, name: str) -> Sample:
    """A product that the caller has already run, as a sample of a check whose signature is "given"."""
    gemm = coded.codes
    operands = {"a": Operand(gemm.a, gemm.a_format), "b": Operand(gemm.b, gemm.b_format)}
    if gemm.addend is not None:
        operands["c"] = Operand(gemm.addend, coded.addend_format)
    if gemm.scale_a is not None and gemm.scale_b is not None:
        operands |= {"scale_a": Operand.of(gemm.scale_a, FP64), "scale_b": Operand.of(gemm.scale_b, FP64)}
    scalars = {"alpha": gemm.alpha, "beta": gemm.beta, "scale_result": gemm.scale_result}
    return Sample(name, operands, scalars, Data.GIVEN, axes=SIZES)
