"""The check of any kernel against a reference function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import torch
from pydantic import Field

from conformance.core.errors import InputError
from conformance.core.formats import BF16, FP16, FP32
from conformance.core.records import CaseRecord, Tolerance
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Observation, Outputs, Terms, Unjudged
from conformance.engine.harness import Call
from conformance.engine.parts import Inputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Data, Sample
from conformance.ops.derived.compare import Judged, comparisons, has_finite_values, left_out, not_empty, wholly_wrong
from conformance.ops.derived.diagnose.describe import ErrorDescription
from conformance.ops.derived.diagnose.diagnoser import ResultDiagnoser, SweepDiagnoser
from conformance.ops.derived.exact_run import Formula
from conformance.ops.derived.inputs.builder import MadeInputs
from conformance.ops.derived.kernel_call import KernelCall
from conformance.ops.derived.outputs import operand_of, outputs_of
from conformance.ops.derived.task import Task
from conformance.ops.derived.witness import GivenKey, key_of
from conformance.ops.gemm.flags import Flags, flags_in_force, tf32_in_cudnn
from conformance.ops.shared.zeros import NOTHING_FINITE


class _NoInputs(Inputs):
    def fixed(self, depth: str) -> list[Sample]:
        return []


@dataclass(kw_only=True)
class DerivedCheck(Check):
    """Compares any kernel with its reference function. The source of each sample is an `AnswerKey`.

    `own_inputs` holds functions, so a witness leaves it out. With `is_swept`, an input on which no error could show
    is left out, since there are others. Otherwise that is a failure, unless `allow_zeros`.
    """

    kind = "any-kernel"

    allow_zeros: bool = False
    may_overwrite: bool = False
    is_swept: bool = False
    seed: int = 0
    # The precision flags of torch by which the kernel is judged, and under which it therefore runs.
    flags: Flags | None = None
    own_inputs: Annotated[Any, Field(exclude=True)] = None

    @property
    def inputs(self) -> Inputs:
        inputs: Inputs = self.own_inputs or _NoInputs()
        return inputs

    @property
    def parts(self) -> Parts:
        inputs = self.own_inputs
        if isinstance(inputs, MadeInputs):
            return Parts(
                sweep=inputs,
                settings=self._settings,
                diagnoser=self._diagnoser,
                annotate=self._say_what_was_tried,
            )
        return Parts(settings=self._settings, diagnoser=self._diagnoser, annotate=self._say_what_was_tried)

    @contextmanager
    def _settings(self) -> Iterator[list[str]]:
        if self.flags is None:
            yield []
            return
        with flags_in_force(self.flags, (BF16, FP16, FP32)) as lines, tf32_in_cudnn(bool(self.flags.tf32)) as line:
            yield [*lines, line]

    @cached_property
    def _diagnoser(self) -> ResultDiagnoser:
        inputs = self.own_inputs
        return SweepDiagnoser(inputs) if isinstance(inputs, MadeInputs) else ResultDiagnoser(inputs)

    def _say_what_was_tried(self, record: CaseRecord, observations: Sequence[Observation], is_compared: bool) -> None:
        if self.own_inputs:
            tried = self.own_inputs.tried
            formula = self.own_inputs.setup.formula
            record.coverage = " ".join(filter(None, [record.coverage, *tried.sentences(), formula.finding]))
            record.warnings += (*tried.warnings, *filter(None, [formula.difference]))

    def call(self, sample: Sample, terms: Terms) -> Call:
        key = key_of(sample)
        if key.signature.call is None:
            raise InputError(
                "this witness holds a result and its tolerance, but no inputs; replay it without a function"
            )
        operands = {name: sample[name] for name in key.signature.inputs}
        return KernelCall(operands, {}, sample, key.signature, key.task, self.may_overwrite, self.seed)

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned(name.as_object, None, tuple(shape)) for name, shape in key_of(sample).signature.results]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        """The forward results come first, and then the gradients."""
        key = key_of(sample)
        task = key.task
        if key.signature.is_exact:
            yield from self._compared_exactly(sample, outputs)
            return
        yield from not_empty(key.signature, outputs)
        # An override scales the tolerance, so it needs the real one.
        for results in key.judged(sample, outputs, needs_figures=terms.override is not None):
            for judged in results:
                label = f" of {judged.name.as_object}" if len(key.signature.results) > 1 else ""
                for comparison in self._compared(judged, results, task, terms):
                    if task and (task.is_harder or task.is_expanded) and comparison.tolerance:
                        # The sizes of these errors say nothing about the user's own values.
                        comparison.tolerance = Tolerance(rule=judged.rule, used=comparison.tolerance.used)
                    if self.own_inputs and comparison.judged:
                        self.own_inputs.tried.note(sample)
                    yield replace(comparison, ends_if_wrong=True, label=label)

    def _compared_exactly(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        """No override applies. A difference is only noted, unless the caller or a diagnosis has asked for it."""
        key = key_of(sample)
        formula = key.task.setup.formula if key.task else Formula(is_required=True)
        results = (judged for group in key.judged(sample, outputs, False) for judged in group) if outputs else ()
        for judged in results:
            judgement = judged.judgement
            if judgement.passed:
                formula.closeness = max(formula.closeness, judgement.largest_share_of_its_size)
                yield from [Comparison.all_right("bound", operand_of(judged.result))] * formula.is_required
                continue
            if formula.doubt:
                formula.obstacle = formula.doubt
                if formula.is_required:
                    yield wholly_wrong(judged, f"cannot be compared without rounding, because {formula.doubt}.")
            elif formula.is_required or formula.is_measuring:
                yield from (replace(each, ends_if_wrong=True) for each in comparisons(judged, None, allow_zeros=True))
            else:
                formula.difference = _difference(sample, judged)
            return
        formula.agreed += bool(outputs) and not formula.is_measuring

    def _compared(
        self, judged: Judged, results: Sequence[Judged], task: Task | None, terms: Terms
    ) -> Iterator[Comparison]:
        judgement = judged.judgement
        if judged.wrong_form:
            yield wholly_wrong(judged, f"{judged.wrong_form}{task.where if task else ''}")
        elif judged.overflowed and judgement.passed and not has_finite_values(judgement.estimate):
            yield left_out(judged, Unjudged.OVERFLOW)
        elif self.allow_zeros or not judgement.passed:
            yield from comparisons(judged, terms.override, self.allow_zeros)
        elif not _says_something(judged, results):
            yield left_out(judged, Unjudged.NOT_FINITE) if self.is_swept else wholly_wrong(judged, NOTHING_FINITE)
        elif (self.is_swept or (task and task.is_expanded)) and judgement.would_pass_zeros:
            yield left_out(judged, Unjudged.ZEROS_PASS)
        else:
            yield from comparisons(judged, terms.override, self.allow_zeros)


def _difference(sample: Sample, judged: Judged) -> str:
    where = f" at {sample.name}" if sample.shape[:-1] else f", {sample.name}" if sample.name.startswith("with ") else ""
    words = f"{judged.name.as_subject} {ErrorDescription(judged.judgement, in_real_units=True)}"
    return (
        f"The formula differs from the reference's, by less than rounding can hide. Run without rounding{where}, "
        f"{words[0].lower()}{words[1:]} If that is no deliberate approximation, exact=True makes it a failure."
    )


def _says_something(judged: Judged, results: Sequence[Judged]) -> bool:
    """One result among others may rightly be all Inf, as the log-sum-exp of a row with no keys is, or be unwritten."""
    estimate = judged.judgement.estimate
    if has_finite_values(estimate):
        return True
    return not estimate.exact.isnan().any() and any(has_finite_values(other.judgement.estimate) for other in results)


def given(task: Task, actual: Sequence[torch.Tensor | None]) -> tuple[Sample, Outputs]:
    """Results that the caller already has, as a sample and its outputs."""
    return Sample("the given inputs", {}, data=Data.GIVEN, source=GivenKey(task)), outputs_of(actual)
