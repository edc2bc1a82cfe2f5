"""Turns failing observations into a diagnosis, a listing, a witness and a snippet."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from conformance.core.records import Failure
from conformance.engine.call import REFUSALS, BitsDiffer, Caller, OutOfTime, is_refusal
from conformance.engine.check import check_from, options_of
from conformance.engine.comparison import Observation, Outputs
from conformance.engine.diagnose import forms, measure, registry_entry, snippet, tuning, where
from conformance.engine.diagnose.experiments import MOST_VALUES, Laboratory
from conformance.engine.parts import Form
from conformance.engine.returned import CallFault
from conformance.engine.samples import Sample
from conformance.engine.tally import Tally
from conformance.engine.witness import Recording, Witness, keep
from conformance.skus.context import Context

# Shrinking stops after this many calls, or this many input elements, which take a few seconds to judge.
_SHRINK_CALLS, _SHRINK_ELEMENTS = 80, 1 << 27
# Where a diagnosis has a budget of work, each of its steps gets a share.
_FOR_REPEATS, _FOR_SHRINKING, _FOR_CIRCUMSTANCES, _FOR_THE_TRIGGER, _FOR_THE_ENTRY = 0.05, 0.25, 0.15, 0.5, 0.05
_LISTED = 5
_UNWRITTEN_INPUTS = 3


Pieces = Callable[[Observation], Iterable[tuple[Sample, Outputs]]]


@dataclass(frozen=True)
class Explainer:
    """Writes the failure of one check. `call` is None where the outputs were given, so nothing can be run again."""

    tally: Tally
    observations: list[Observation]
    call: Caller | None
    now: Context
    device: str
    # For given outputs: pieces of an input with their own outputs, the smallest first.
    pieces: Pieces = lambda observation: ()

    @property
    def _kernel(self) -> str:
        return "The kernel" if self.now.is_built_in else "Your kernel"

    def fault(self, fault: CallFault) -> tuple[Failure, Witness]:
        """Explains a call that went wrong."""
        diagnosis, form = f"{self._kernel} {_what_and_where(fault)}", None
        self._allow(_FOR_CIRCUMSTANCES)
        with suppress(OutOfTime):
            form = None if isinstance(fault, BitsDiffer) else self._form_to_blame([fault.sample])
        if fault.error is None or is_refusal(fault):
            diagnosis += (
                forms.declaration(form) if form else self.tally.check.call(fault.sample, self.tally.terms).advice(fault)
            )
        elif form and not form.may_refuse:
            diagnosis += forms.declaration(form)
        elif form:
            diagnosis += f" That is a crash on {form.name}. To refuse them, raise {' or '.join(REFUSALS[1:3])}."
        return self._failure(diagnosis + self._tuning(fault.sample), fault.details, fault.sample, (), "")

    def mismatch(self, also: CallFault | None = None) -> tuple[Failure, Witness]:
        """Explains wrong values. `also` is a later call that went wrong."""
        failing = [each for each in self.observations if each.misses]
        smallest = min(failing, key=lambda each: (each.sample.size, each.sample.shape))
        trigger: dict[str, str] = {}
        self._allow(_FOR_REPEATS)
        unsteady = self._unsteadiness(failing)
        if unsteady:
            diagnosis = f"{self._kernel} {unsteady}."
        elif smallest.misses[0].problem:
            diagnosis = smallest.misses[0].problem
        else:
            self._allow(_FOR_SHRINKING)
            smallest = self._shrunk(smallest)
            diagnosis, trigger = self._diagnosis(failing, smallest)
        diagnosis += self._tuning(smallest.sample)
        if self.call and self.call.ran_out_of_time:
            diagnosis += " The time limit ran out, so the search for the cause was cut short."
        details = "\n".join(self._details(failing, smallest))
        if also:
            diagnosis, details = f"{diagnosis} It also {_what_and_where(also)}", f"{details}\n{also.details}".strip()
        failure, witness = self._failure(diagnosis, details, smallest.sample, smallest.outputs, _expectation(smallest))
        failure.regions, failure.trigger = registry_entry.covering_regions(failing), trigger
        if self.now.case_id and not also:
            self._add_entry(failure, failing, smallest, is_steady=not unsteady)
        return failure, witness

    def _tuning(self, sample: Sample) -> str:
        if self.call and self.call.launches.offered and sample.repeats == 1:
            self._allow(_FOR_CIRCUMSTANCES)
            with suppress(OutOfTime):
                return tuning.explanation(self.call.launches, sample, self._observe)
        return ""

    def _add_entry(self, failure: Failure, failing: list[Observation], smallest: Observation, is_steady: bool) -> None:
        region = registry_entry.narrowest_region([*self.observations, smallest], failure.trigger)
        fails, repeatable = self._fails if self.call else None, None
        self._allow(_FOR_THE_ENTRY)
        with suppress(OutOfTime):
            if is_steady:
                repeatable = registry_entry.witness_for(self.tally.check, [*failing, smallest], fails)
        failure.extent = str(region)
        environment, bound = self.now.environment_of(self.device), registry_entry.error_bound([*failing, smallest])
        failure.entry = registry_entry.entry_text(self.now, environment, region, bound, repeatable)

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
        sample = sample.source.saved(sample, outputs)
        recording = Recording(environment, now.case_id, now.claims, diagnosis, outputs)
        terms = replace(self.tally.terms, override=None, regions_seen=frozenset())
        # A check may hold the user's functions and all its inputs, which a verdict must not keep alive.
        stored = check_from(check.kind, options_of(check))
        witness = Witness(stored, sample, self.call.device if self.call else "cpu", None, recording, terms)
        witness = keep(witness, now.witness_folder)
        program = snippet.reproduction(check, sample, self.call, witness.path, environment, expectation)
        return Failure(diagnosis=diagnosis, details=details, snippet=program), witness

    def _observe(self, sample: Sample) -> Observation:
        assert self.call
        return self.call.judged(self.tally.judge(sample, self.call(sample)))

    def _fails(self, sample: Sample) -> bool:
        return self._still_fails(sample) is not None

    def _unsteadiness(self, failing: list[Observation]) -> str | None:
        with suppress(CallFault, OutOfTime):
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
        lab = measure.laboratory(self.call, self.tally, self.observations, smallest) if self.call else None
        samples = [each.sample for each in (*failing, smallest)]
        opening = check.parts.diagnoser.opening(failing, smallest)
        circumstance, unwritten, advice = None, "", ""
        self._allow(_FOR_CIRCUMSTANCES)
        with suppress(CallFault, OutOfTime):
            form = self._form_to_blame(samples)
            advice = forms.declaration(form) if form else ""
            circumstance = self._circumstance(samples, form)
            if circumstance and not opening:
                return f"{self._kernel} {circumstance}.{advice}", {}
            if cause := self._confirmed_cause(evidence, lab):
                return f"{self._kernel} {cause}.{advice}", {}
            unwritten = "" if circumstance else self._unwritten(failing)
        self._allow(_FOR_THE_TRIGGER)
        found = measure.measure(check, lab, asks_what=not unwritten) if lab else measure.Measured()
        wrong, checked = self.tally.mismatched.total(), self.tally.checked.total()
        sentences = [f"{wrong:,} of {checked:,} values {'is' if wrong == 1 else 'are'} wrong.", *found.sentences]
        if opening := f"{self._kernel} {unwritten}." if unwritten else opening:
            sentences[0] = f"{opening} It {circumstance}." if circumstance else opening
        elif not found.sentences:
            sentences.append(where.describe(self.observations))
        return " ".join(sentences) + advice, found.trigger

    def _allow(self, share: float) -> None:
        if self.call:
            self.call.allow(share)

    def _confirmed_cause(self, evidence: list[Observation], lab: Laboratory | None) -> str | None:
        """A known behaviour that explains the outputs so far, and then predicts those of fresh inputs."""
        observe = self._observe if self.call else None
        find = partial(self.tally.check.parts.diagnoser.cause, observe=observe, terms=self.tally.terms)
        cause = find(evidence)
        if cause and lab and (fresh := measure.fresh_observations(lab)):
            return cause if find([*evidence, *fresh]) == cause else None
        return cause

    def _unwritten(self, failing: list[Observation]) -> str:
        """How the kernel is wrong, as a phrase, if wrong outputs still hold what their memory held before."""
        if not self.call:
            return ""
        small = [each for each in failing if each.sample.size <= MOST_VALUES]
        chosen = sorted(small, key=lambda each: -each.sample.size)[:_UNWRITTEN_INPUTS]
        calls = []
        for observation in chosen:
            finite, nan = (self._observe(observation.sample.under(nan_guards=nan)) for nan in (False, True))
            # Outputs that need not be written, such as padding, are the same in a call that passes.
            pairs = zip(finite.misses, nan.misses, strict=False)
            if not any(
                (first.got.bits != second.got.bits)[first.wrong].any()
                for first, second in pairs
                if first.wrong.shape == second.wrong.shape
            ):
                return ""
            calls.append((finite.outputs, nan.outputs))
        names = [spec.name for spec in self.tally.check.returns(chosen[0].sample)] if chosen else []
        return where.never_written([name.replace("a result", "its result") for name in names], calls)

    def _circumstance(self, samples: list[Sample], form: Form | None) -> str | None:
        """How the kernel is wrong, as a phrase, if the same values pass in other memory."""
        if not self.call:
            return None
        last = samples[-1]
        if last.conditions.reused and not self._fails(last.under(reused=False)):
            return "is wrong after an in-place update of its inputs: the same values pass in new tensors"
        if form and form.only:
            return f"is wrong {form.only}"
        if self._depends_on_the_guards(last):
            return "reads outside its inputs, or memory that it never wrote: the result changes with the bytes there"
        return None

    def _depends_on_the_guards(self, sample: Sample) -> bool:
        """Whether one filling of the memory around the tensors fails every time, and the other passes every time."""
        other = sample.under(nan_guards=not sample.conditions.nan_guards)
        return all(self._fails(sample) and not self._fails(other) for _ in range(2))

    def _form_to_blame(self, samples: list[Sample]) -> Form | None:
        if not self.call or samples[0].repeats > 1:
            return None
        return forms.to_blame(self.tally.check.inputs, samples, self._observe)

    def _shrunk(self, current: Observation) -> Observation:
        if self.call is None:
            pieces = (self.tally.judge(*piece) for piece in self.pieces(current))
            return next((piece for piece in pieces if piece.misses), current)
        if current.sample.repeats > 1:
            return current
        candidates = self._candidates(current)
        budget = _SHRINK_ELEMENTS if self.call.pricing is None else math.inf
        for _ in range(_SHRINK_CALLS):
            candidate = next(candidates, None)
            if candidate is None or candidate.size > budget:
                break
            budget -= candidate.size
            try:
                smaller = self._still_fails(candidate)
            except OutOfTime:
                break
            if smaller:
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
            if check.accepts.nearest(smaller.shape) == smaller.shape:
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


def _what_and_where(fault: CallFault) -> str:
    return f"{fault.what.rstrip('.')}, on {fault.sample.name!r} ({fault.sample})."


def _same_outputs(observation: Observation, outputs: Outputs) -> bool:
    return len(outputs) == len(observation.outputs) and all(map(np.array_equal, observation.outputs, outputs))


def _expectation(observation: Observation) -> str:
    miss = observation.misses[0]
    return miss.example(miss.wrong)
