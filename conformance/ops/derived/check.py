"""The check of a kernel's results against a reference function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.engine.check import Call, Check
from conformance.engine.comparison import Comparison, Observation, Outputs, Terms
from conformance.engine.parts import Diagnoser, Inputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Data, Operand, Sample
from conformance.ops.derived import stored
from conformance.ops.derived.causes import measured_cause
from conformance.ops.derived.comparing import Judged, comparisons, has_finite_values, proves_nothing
from conformance.ops.derived.judge import Judgement
from conformance.ops.derived.problem import Problem, as_values


class _NoInputs(Inputs):
    def fixed(self, depth: str) -> list[Sample]:
        return []


class _Diagnoser(Diagnoser):
    def opening(self, smallest: Observation) -> str:
        judged, problem = smallest.misses[0].facts, smallest.sample.source
        assert isinstance(judged, Judged)
        if not isinstance(problem, Problem):
            return judged.sentences
        actual = stored.as_results(smallest.outputs)
        return judged.sentences + measured_cause(problem, actual, judged.number, judged.judgement)


@dataclass(kw_only=True)
class DerivedCheck(Check):
    """A sample's `source` is the reference with its inputs. In a witness, the estimates of the results stand for it."""

    kind = "any-kernel"

    allow_zeros: bool = False

    @property
    def inputs(self) -> Inputs:
        return _NoInputs()

    @property
    def parts(self) -> Parts:
        return Parts(diagnoser=_Diagnoser())

    def call(self, sample: Sample, terms: Terms) -> Call:
        raise InputError("this witness holds a result and its tolerance, but no inputs; replay it without a function")

    def returns(self, sample: Sample) -> list[Returned]:
        return [
            Returned(each["name"], None, sample[f"exact {each['number']}"].shape) for each in sample.about["results"]
        ]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        """It stops at the first result that is wrong."""
        actual, problem = stored.as_results(outputs), sample.source
        if isinstance(problem, Problem):
            results, rule = _judged(problem, actual), problem.rule(actual)
        else:
            results, rule = list(_judged_again(sample, actual)), sample.about["rule"]
        saved = partial(_with_estimates, sample, actual, results)
        for judged in results:
            found = list(self._compared(judged, results, sample, rule, terms))
            yield from (replace(comparison, saved=saved) for comparison in found)
            if any(comparison.wrong.any() for comparison in found):
                return

    def _compared(
        self, judged: Judged, results: Sequence[Judged], sample: Sample, rule: str, terms: Terms
    ) -> Iterator[Comparison]:
        if isinstance(sample.source, Problem):
            too_coarse = sample.source.why_too_coarse(judged.number, judged.result.dtype)
        else:
            too_coarse = sample.about.get("too coarse", {}).get(f"{judged.number} {judged.result.dtype}")
        if too_coarse:
            yield replace(proves_nothing(judged), problem=f"{judged.name} {too_coarse}")
        elif self.allow_zeros or not judged.judgement.passed or _says_something(judged, results):
            yield from comparisons(judged, rule, terms.override, self.allow_zeros)
        else:
            yield proves_nothing(judged)


def _says_something(judged: Judged, results: Sequence[Judged]) -> bool:
    """One result among others may rightly be all Inf, as the log-sum-exp of a row with no keys is, or be unwritten."""
    estimate = judged.judgement.estimate
    if has_finite_values(estimate):
        return True
    return not estimate.exact.isnan().any() and any(has_finite_values(other.judgement.estimate) for other in results)


def _judged(problem: Problem, actual: Sequence[torch.Tensor]) -> list[Judged]:
    names = problem.names
    return [
        Judged(number, names[number], problem.decoded(actual, number), judgement)
        for number, judgement in problem.judge(actual).items()
    ]


def _judged_again(sample: Sample, actual: Sequence[torch.Tensor]) -> Iterator[Judged]:
    for entry in sample.about["results"]:
        estimate, result = stored.estimate_in(sample, entry["number"], entry["format"]), actual[entry["number"]]
        if estimate.fmt and estimate.fmt.narrow and not result.is_floating_point():
            result = result.view(tensors.torch_dtype(estimate.fmt.dtype))
        yield Judged(entry["number"], entry["name"], result, Judgement(estimate, as_values(result)))


def _with_estimates(sample: Sample, actual: Sequence[torch.Tensor], judged_results: Sequence[Judged]) -> Sample:
    """The sample as a witness stores it, which can be judged without the reference."""
    problem = sample.source
    if not isinstance(problem, Problem):
        return sample
    operands: dict[str, Operand] = {}
    results, too_coarse = [], {}
    for judged in judged_results:
        estimate = problem.estimator_of(actual, judged.number).completed(judged.number, judged.judgement.estimate)
        dtype = judged.result.dtype
        operands |= stored.estimate_operands(judged.number, estimate)
        results.append({"number": judged.number, "name": judged.name, "format": estimate.fmt and estimate.fmt.name})
        too_coarse[f"{judged.number} {dtype}"] = problem.why_too_coarse(judged.number, dtype)
    about = {**sample.about, "rule": problem.rule(actual), "results": results, "too coarse": too_coarse}
    return replace(sample.with_operands(**operands), about=about, source=None)


def given(problem: Problem, actual: Sequence[torch.Tensor]) -> tuple[Sample, Outputs]:
    """A result that the caller already has, as a sample and its outputs."""
    sample = Sample("the given inputs", {}, data=Data.GIVEN, about={"checksum": problem.checksum}, source=problem)
    return sample, [tensors.shared_bits(words) for words in stored.as_words(actual)]
