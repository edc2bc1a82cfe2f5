"""Turns failing observations into a diagnosis, a listing, a witness and a snippet."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from conformance.catalogue import cases
from conformance.core.records import Failure
from conformance.engine.call import BitsDiffer, Caller
from conformance.engine.comparison import Observation, Outputs
from conformance.engine.diagnose import measure, registry_entry, snippet, where
from conformance.engine.parts import VIEWS, Form
from conformance.engine.returned import CallFault
from conformance.engine.samples import Sample
from conformance.engine.tally import Tally
from conformance.engine.witness import Recording, Witness, keep
from conformance.skus.context import Context

# Shrinking stops after this many calls, or this many input elements, which take a few seconds to judge.
_SHRINK_CALLS, _SHRINK_ELEMENTS = 80, 1 << 27
_LISTED = 5


@dataclass(frozen=True)
class Explainer:
    """Writes the failure of one check. `call` is None where the outputs were given, so nothing can be run again."""

    tally: Tally
    observations: list[Observation]
    call: Caller | None
    now: Context
    device: str
    deadline: float = math.inf

    @property
    def _kernel(self) -> str:
        return "The kernel" if self.now.case_id in cases() else "Your kernel"

    def fault(self, fault: CallFault) -> tuple[Failure, Witness]:
        """Explains a call that went wrong."""
        diagnosis = f"{self._kernel} {fault.what.rstrip('.')}, on {fault.sample.name!r} ({fault.sample})."
        details = fault.details
        if fault.crashed:
            details += "\nIf the kernel does not take such inputs, say so with multiple_of, shapes or finite_only."
        if not isinstance(fault, BitsDiffer) and (form := self._form_to_blame([fault.sample])):
            diagnosis += _declaration(form)
        return self._failure(diagnosis, details, fault.sample, (), "")

    def mismatch(self) -> tuple[Failure, Witness]:
        """Explains wrong values."""
        failing = [each for each in self.observations if each.misses]
        smallest = min(failing, key=lambda each: each.sample.size)
        trigger: dict[str, str] = {}
        unsteady = self._unsteadiness(failing)
        if unsteady:
            diagnosis = f"{self._kernel} {unsteady}."
        elif smallest.misses[0].problem:
            diagnosis = smallest.misses[0].problem
        else:
            smallest = self._shrunk(smallest)
            diagnosis, trigger = self._diagnosis(failing, smallest)
            diagnosis += self._advice(failing, smallest)
        details = "\n".join(self._details(failing, smallest))
        failure, witness = self._failure(
            diagnosis, details, smallest.saved_sample, smallest.outputs, _expectation(smallest)
        )
        failure.regions, failure.trigger = registry_entry.covering_regions(failing), trigger
        if self.now.case_id:
            region = registry_entry.narrowest_region([*self.observations, smallest], trigger)
            fails, repeatable = self._fails if self.call else None, None
            if not unsteady:
                repeatable = registry_entry.witness_for(self.tally.check, [*failing, smallest], fails)
            environment = self.now.environment_of(self.device)
            failure.extent = str(region)
            failure.entry = registry_entry.entry_text(self.now, environment, region, repeatable)
        return failure, witness

    def replayed(self, recording: Recording | None) -> tuple[Failure, Witness]:
        """One small input fits many causes, so a replay never guesses one."""
        (observation,) = self.observations
        diagnosis = "The kernel is wrong on the saved input. One input cannot show the cause; run the check for that."
        if recording and _same_outputs(observation, recording.outputs):
            diagnosis = recording.diagnosis
        elif recording:
            diagnosis = "The kernel is wrong on the saved input, but not as in the run that saved it, which said: "
            diagnosis += recording.diagnosis
        details = "\n".join(self._details(self.observations, observation))
        failure, witness = self._failure(
            diagnosis, details, observation.sample, observation.outputs, _expectation(observation)
        )
        failure.regions = registry_entry.covering_regions(self.observations)
        return failure, witness

    def recorded(self, diagnosis: str) -> Failure:
        details = "\n".join(self._details(self.observations, self.observations[0]))
        return Failure(diagnosis=diagnosis, details=details, regions=registry_entry.covering_regions(self.observations))

    def _failure(
        self, diagnosis: str, details: str, sample: Sample, outputs: Outputs, expectation: str
    ) -> tuple[Failure, Witness]:
        now, check, environment = self.now, self.tally.check, self.now.environment_of(self.device)
        recording = Recording(environment, now.case_id, now.claims, diagnosis, outputs)
        terms = replace(self.tally.terms, override=None)
        witness = Witness(check, sample, self.call.device if self.call else "cpu", None, recording, terms)
        witness = keep(witness, now.witness_folder)
        program = snippet.reproduction(check, sample, self.call, witness.path, environment, expectation)
        return Failure(diagnosis=diagnosis, details=details, snippet=program), witness

    def _observe(self, sample: Sample) -> Observation:
        assert self.call
        return self.tally.judge(sample, self.call(sample))

    def _fails(self, sample: Sample) -> bool:
        return self._still_fails(sample) is not None

    def _unsteadiness(self, failing: list[Observation]) -> str | None:
        with suppress(CallFault):
            if self.call and failing[0].sample.repeats == 1:
                return measure.unsteadiness(self.call, self.tally, failing)
        return None

    def _diagnosis(self, failing: list[Observation], smallest: Observation) -> tuple[str, dict[str, str]]:
        """Returns what is wrong, and the condition on each size under which it is, where one was measured."""
        check, evidence = self.tally.check, list(self.observations)
        if failing[0].sample.repeats > 1:
            return f"{self._kernel} is {where.first_wrong_row(check, failing[0])}.", {}
        if self.call and not any(smallest is each for each in evidence):
            evidence.append(smallest)
        with suppress(CallFault):
            if circumstance := self._circumstance([each.sample for each in (*failing, smallest)]):
                return f"{self._kernel} {circumstance}.", {}
            if cause := check.parts.diagnoser.cause(evidence, self._observe if self.call else None, self.tally.terms):
                return f"{self._kernel} {cause}.", {}
        found = measure.Measured()
        if self.call:
            found = measure.measure(self.call, self.tally, self.observations, smallest, self.deadline)
        if opening := check.parts.diagnoser.opening(smallest):
            return " ".join([opening, *found.sentences]), found.trigger
        wrong, checked = self.tally.mismatched.total(), self.tally.checked.total()
        opening = f"{wrong:,} of {checked:,} values {'is' if wrong == 1 else 'are'} wrong."
        return " ".join([opening, *(found.sentences or [where.describe(check, self.observations)])]), found.trigger

    def _circumstance(self, samples: list[Sample]) -> str | None:
        """How the kernel is wrong, as a phrase, if the same values pass in other memory."""
        if not self.call:
            return None
        last = samples[-1]
        if last.conditions.reused and not self._fails(last.under(reused=False)):
            return "is wrong after an in-place update of its inputs: the same values pass in new tensors"
        form = self._form_to_blame(samples)
        if form and form.name == VIEWS:
            return f"is wrong only on {self._kinds_of_view(samples)} views: contiguous copies of the same values pass"
        if self._depends_on_the_guards(last):
            return "reads outside its inputs, or memory that it never wrote: the result changes with the bytes there"
        return None

    def _depends_on_the_guards(self, sample: Sample) -> bool:
        """Whether one filling of the memory around the tensors fails every time, and the other passes every time."""
        other = sample.under(nan_guards=not sample.conditions.nan_guards)
        return all(self._fails(sample) and not self._fails(other) for _ in range(2))

    def _kinds_of_view(self, samples: list[Sample]) -> str:
        usual = self.tally.check.inputs.plain_layouts
        traits = []
        for sample in samples:
            layouts = [(sample[name].layout, usual[name]) for name in usual if name in sample.operands]
            found = {trait for layout, plain in layouts for trait in set(layout.traits) ^ set(plain.traits)}
            traits.append(found | {"strided"} if sample.conditions.strided_out else found)
        return " and ".join(sorted(set.intersection(*traits))) or " or ".join(sorted(set.union(*traits)))

    def _form_to_blame(self, samples: list[Sample]) -> Form | None:
        """The unusual form that all these failing inputs have, if each of them passes without it."""
        if not self.call or samples[0].repeats > 1:
            return None
        forms = [{form.name: form for form in self.tally.check.inputs.forms(sample)} for sample in samples]
        for name, form in forms[-1].items():
            if all(name in found for found in forms) and all(self._passes_without(found[name]) for found in forms):
                return form
        return None

    def _passes_without(self, form: Form) -> bool:
        try:
            return form.plain is None or not self._observe(form.plain()).misses
        except CallFault:
            return False

    def _advice(self, failing: list[Observation], smallest: Observation) -> str:
        """A sentence with the keyword that makes the check accept this behaviour, if there is one."""
        if keyword := self.tally.check.parts.diagnoser.accepting_keyword(failing, self.tally.terms):
            return f" If that is intended, pass {keyword}."
        form = self._form_to_blame([each.sample for each in (*failing, smallest)])
        return _declaration(form) if form else ""

    def _shrunk(self, current: Observation) -> Observation:
        if self.call is None:
            pieces = (self.tally.judge(*piece) for piece in self.tally.check.parts.diagnoser.pieces(current))
            return next((piece for piece in pieces if piece.misses), current)
        if current.sample.repeats > 1:
            return current
        candidates = self._candidates(current)
        budget = _SHRINK_ELEMENTS
        for _ in range(_SHRINK_CALLS):
            candidate = next(candidates, None)
            if candidate is None or candidate.size > budget or time.monotonic() > self.deadline:
                break
            budget -= candidate.size
            if smaller := self._still_fails(candidate):
                current, candidates = smaller, self._candidates(smaller)
        return current

    def _candidates(self, failing: Observation) -> Iterator[Sample]:
        """Simpler inputs to try: with one operand in its usual layout, and then smaller ones."""
        check, sample, miss = self.tally.check, failing.sample, failing.misses[0]
        for name, layout in check.inputs.plain_layouts.items():
            operand = sample.operands.get(name)
            if operand and replace(operand.layout, batched=False) != layout:
                yield sample.with_operands(**{name: operand.laid_out(replace(layout, batched=operand.layout.batched))})
        for smaller in check.parts.diagnoser.smaller(sample, miss.position(miss.plainest_miss(miss.wrong))):
            if check.accepts.nearest(check.shape_of(smaller)) == check.shape_of(smaller):
                yield replace(smaller, conditions=sample.conditions)

    def _still_fails(self, candidate: Sample) -> Observation | None:
        try:
            observation = self._observe(replace(candidate, name=candidate.name.removesuffix(", shrunk") + ", shrunk"))
        except CallFault:
            return None
        return observation if observation.misses else None

    def _details(self, failing: list[Observation], smallest: Observation) -> Iterator[str]:
        for layer, wrong in (+self.tally.mismatched).items():
            checked = self.tally.checked[layer]
            yield (f"{layer}: {wrong:,} of {checked:,} differ" if checked else f"{layer}: {wrong:,} wrong")
        if policies := self.tally.terms.policies:
            yield "policies: " + ", ".join(f"{key}={value}" for key, value in policies.items())
        shown = [smallest, *(each for each in failing if each is not smallest)]
        for observation, label in zip(shown, ["smallest failing input", "also"], strict=False):
            yield f"{label}: {observation.sample.name} ({observation.sample})"
            for miss in observation.misses:
                if miss.note:
                    yield f"  {miss.note}"
                first = miss.plainest_miss(miss.wrong)
                others = (tuple(map(int, index)) for index in np.argwhere(miss.wrong))
                for index in islice(dict.fromkeys([first, *islice(others, _LISTED)]), _LISTED):
                    yield f"  {miss.layer} {miss.show(index)}"


def _declaration(form: Form) -> str:
    return f" If it is not meant to take {form.name}, pass {form.keyword}."


def _same_outputs(observation: Observation, outputs: Outputs) -> bool:
    return len(outputs) == len(observation.outputs) and all(map(np.array_equal, observation.outputs, outputs))


def _expectation(observation: Observation) -> str:
    miss = observation.misses[0]
    return miss.example(miss.wrong)
