"""The check of any kernel against a reference function."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from pydantic import Field

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.records import Tolerance
from conformance.engine.check import Call, Check
from conformance.engine.comparison import Comparison, Outputs, Terms
from conformance.engine.parts import Inputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Data, Sample
from conformance.ops.derived.compare import Judged, comparisons, has_finite_values, judged_in, left_out, wholly_wrong
from conformance.ops.derived.diagnose.diagnoser import ResultDiagnoser, SweepDiagnoser
from conformance.ops.derived.inputs.builder import MadeInputs
from conformance.ops.derived.kernel_call import KernelHarness
from conformance.ops.derived.outputs import as_words
from conformance.ops.derived.task import Task
from conformance.ops.derived.witness import judged_again, saved_sample
from conformance.ops.shared.zeros import NOTHING_FINITE


class _NoInputs(Inputs):
    def fixed(self, depth: str) -> list[Sample]:
        return []


@dataclass(kw_only=True)
class DerivedCheck(Check):
    """A sample's `source` is its `Task`. In a witness, the estimates of the results stand for the reference.

    `own_inputs` holds functions, so a witness leaves it out. With `is_swept`, an input on which no error could show
    is left out, since there are others. Otherwise that is a failure, unless `allow_zeros`.
    """

    kind = "any-kernel"

    allow_zeros: bool = False
    may_overwrite: bool = False
    is_swept: bool = False
    own_inputs: Annotated[Any, Field(exclude=True)] = None

    @property
    def inputs(self) -> Inputs:
        inputs: Inputs = self.own_inputs or _NoInputs()
        return inputs

    @property
    def parts(self) -> Parts:
        if isinstance(self.own_inputs, MadeInputs):
            return Parts(sweep=self.own_inputs, diagnoser=SweepDiagnoser(self.own_inputs))
        return Parts(diagnoser=ResultDiagnoser())

    def call(self, sample: Sample, terms: Terms) -> Call:
        if "call" not in sample.about:
            raise InputError(
                "this witness holds a result and its tolerance, but no inputs; replay it without a function"
            )
        operands = {name: sample[name] for name in sample.about["inputs"]}
        return Call(operands, {}, KernelHarness(sample, self.may_overwrite))

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned(_as_an_object(name), None, tuple(shape)) for name, shape in sample.about["results"]]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        """The forward results come first, and then the gradients."""
        task = sample.source
        groups: Iterable[list[Judged]]
        if isinstance(task, Task):
            # An override scales the tolerance, so it needs the real one.
            groups = judged_in(task, outputs, task.is_measured or terms.override is not None)
        else:
            groups = [list(judged_again(sample, outputs))]
        for results in groups:
            for judged in results:
                label = f" of {_as_an_object(judged.name)}" if len(sample.about["results"]) > 1 else ""
                for comparison in self._compared(judged, results, sample, terms):
                    if isinstance(task, Task) and (task.is_harder or task.is_expanded) and comparison.tolerance:
                        # The sizes of these errors say nothing about the user's own values.
                        comparison.tolerance = Tolerance(rule=judged.rule, used=comparison.tolerance.used)
                    yield replace(comparison, ends_if_wrong=True, label=label)

    def _compared(
        self, judged: Judged, results: Sequence[Judged], sample: Sample, terms: Terms
    ) -> Iterator[Comparison]:
        task, judgement = sample.source, judged.judgement
        if judged.wrong_form:
            yield wholly_wrong(judged, f"{judged.wrong_form}{task.where if isinstance(task, Task) else ''}")
        elif isinstance(task, Task) and task.is_harder and not judgement.passed and _is_ill_posed(judged):
            yield left_out(judged, "the reference overflows on them or is too unsteady")
        elif self.allow_zeros or not judgement.passed:
            yield from comparisons(judged, terms.override, self.allow_zeros)
        elif not _says_something(judged, results):
            yield (
                left_out(judged, "no expected value is finite")
                if self.is_swept
                else wholly_wrong(judged, NOTHING_FINITE)
            )
        elif (self.is_swept or (isinstance(task, Task) and task.is_expanded)) and judgement.would_pass_zeros:
            yield left_out(judged, "their tolerance would pass zeros too")
        else:
            yield from comparisons(judged, terms.override, self.allow_zeros)


def _as_an_object(name: str) -> str:
    """The name of a result in the middle of a sentence."""
    name = (
        name.replace("Your kernel's", "its").replace(" of your kernel", "").removeprefix("What your kernel writes to ")
    )
    return name.replace("Result", "result").replace("The ", "the ")


def _is_ill_posed(judged: Judged) -> bool:
    return judged.judgement.estimate.is_erratic or (judged.oracle is not None and judged.oracle.overflows)


def _says_something(judged: Judged, results: Sequence[Judged]) -> bool:
    """One result among others may rightly be all Inf, as the log-sum-exp of a row with no keys is, or be unwritten."""
    estimate = judged.judgement.estimate
    if has_finite_values(estimate):
        return True
    return not estimate.exact.isnan().any() and any(has_finite_values(other.judgement.estimate) for other in results)


def given(task: Task, actual: Sequence[torch.Tensor]) -> tuple[Sample, Outputs]:
    """Results that the caller already has, as a sample and its outputs. The inputs join it only in a witness."""
    about = {"results": task.about["results"], "checksum": task.checksum}
    sample = Sample("the given inputs", {}, data=Data.GIVEN, about=about, source=task, saving=saved_sample)
    return sample, [tensors.shared_bits(words) for words in as_words(actual)]
