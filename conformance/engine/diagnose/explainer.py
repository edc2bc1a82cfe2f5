"""Turns failing observations into a diagnosis, a listing, a witness and a snippet."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from conformance.core.records import Failure
from conformance.engine.call import Caller, SubjectFault
from conformance.engine.comparison import Observation, Outputs
from conformance.engine.diagnose import measure, registry_entry, snippet, where
from conformance.engine.samples import PLAIN, Sample
from conformance.engine.tally import Tally
from conformance.engine.witness import Recording, Witness, keep
from conformance.skus.context import Context

# Shrinking stops after this many calls, or this many input elements, which take a few seconds to judge.
_SHRINK_CALLS, _SHRINK_ELEMENTS = 80, 1 << 27
_LISTED = 5


@dataclass(frozen=True)
class Explainer:
    """`call` is None where the outputs were handed to us, so that nothing can be run again."""

    tally: Tally
    observations: list[Observation]
    call: Caller | None
    now: Context
    device: str

    def fault(self, fault: SubjectFault) -> tuple[Failure, Witness]:
        diagnosis = f"The subject {fault.what.rstrip('.')}, on {fault.sample.name!r} ({fault.sample})."
        hint = "If the kernel does not take such inputs, say so with contiguous_only, multiple_of or finite_only."
        return self._failure(diagnosis, f"{fault.details}\n{hint}" if fault.crashed else "", fault.sample, (), "")

    def mismatch(self) -> tuple[Failure, Witness]:
        failing = [each for each in self.observations if each.misses]
        smallest = min(failing, key=lambda each: each.sample.size)
        trigger: dict[str, str] = {}
        if unsteady := self._unsteadiness(failing):
            diagnosis = f"The subject {unsteady}."
        else:
            smallest = self._shrunk(smallest)
            diagnosis, trigger = self._diagnosis(failing, smallest)
        details = "\n".join(self._details(failing, smallest))
        failure, witness = self._failure(diagnosis, details, smallest.sample, smallest.outputs, _expectation(smallest))
        failure.regions, failure.trigger = registry_entry.covering_regions(failing), trigger
        if self.now.case_id:
            failure.extent = registry_entry.narrowest_region([*self.observations, smallest], trigger)
            repeated = (
                None
                if unsteady
                else registry_entry.witness_for(
                    self.tally.check, [*failing, smallest], self._fails if self.call else None
                )
            )
            failure.entry = registry_entry.entry_text(
                self.now, self.now.environment_of(self.device), failure.extent, repeated
            )
        return failure, witness

    def replayed(self, recording: Recording | None) -> tuple[Failure, Witness]:
        """One small input fits many causes, so a replay never guesses one."""
        (observation,) = self.observations
        diagnosis = "The subject is wrong on the saved input. One input cannot show the cause; run the check for that."
        if recording and _same_outputs(observation, recording.outputs):
            diagnosis = recording.diagnosis
        elif recording:
            diagnosis = "The subject is wrong on the saved input, but not as in the run that saved it, which said: "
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
        with suppress(SubjectFault):
            if self.call and failing[0].sample.repeats == 1:
                return measure.unsteadiness(self.call, self.tally, failing)
        return None

    def _diagnosis(self, failing: list[Observation], smallest: Observation) -> tuple[str, dict[str, str]]:
        """With the condition on each size, where one was measured."""
        check, evidence = self.tally.check, list(self.observations)
        if failing[0].sample.repeats > 1:
            return f"The subject is {where.first_wrong_row(check, failing[0])}.", {}
        if self.call and not any(smallest is each for each in evidence):
            evidence.append(smallest)
        with suppress(SubjectFault):
            if views := self._only_on_views([*failing, smallest]):
                return f"The subject is wrong only on {views} views: contiguous copies of the same values pass.", {}
            if cause := check.cause(evidence, self._observe if self.call else None, self.tally.terms):
                return f"The subject {cause}.", {}
        found = measure.measure(self.call, self.tally, self.observations, smallest) if self.call else measure.Measured()
        sentences = found.sentences or [where.describe(check, self.observations)]
        return " ".join(["No known fault explains every output.", *sentences]), found.trigger

    def _only_on_views(self, failing: list[Observation]) -> str | None:
        samples = [each.sample for each in failing]
        traits = [{trait for each in sample.operands.values() for trait in each.layout.traits} for sample in samples]
        if not self.call or not all(traits) or not self.tally.check.takes_plain_copies:
            return None
        for sample in samples:
            plain = {name: operand.laid_out(PLAIN) for name, operand in sample.operands.items()}
            if self._observe(sample.with_operands(**plain)).misses:
                return None
        return " and ".join(sorted(set.intersection(*traits))) or " or ".join(sorted(set.union(*traits)))

    def _shrunk(self, current: Observation) -> Observation:
        if self.call is None:
            parts = (self.tally.judge(*part) for part in self.tally.check.parts(current))
            return next((part for part in parts if part.misses), current)
        if current.sample.repeats > 1:
            return current
        candidates = self._candidates(current)
        budget = _SHRINK_ELEMENTS
        for _ in range(_SHRINK_CALLS):
            if (candidate := next(candidates, None)) is None or (budget := budget - candidate.size) < 0:
                break
            if smaller := self._still_fails(candidate):
                current, candidates = smaller, self._candidates(smaller)
        return current

    def _candidates(self, failing: Observation) -> Iterator[Sample]:
        miss = failing.misses[0]
        check = self.tally.check
        smaller = check.smaller(failing.sample, miss.position(miss.plainest_miss(miss.wrong)))
        return (each for each in smaller if check.accepts.nearest(check.shape_of(each)) == check.shape_of(each))

    def _still_fails(self, candidate: Sample) -> Observation | None:
        try:
            observation = self._observe(replace(candidate, name=candidate.name.removesuffix(", shrunk") + ", shrunk"))
        except SubjectFault:
            return None
        return observation if observation.misses else None

    def _details(self, failing: list[Observation], smallest: Observation) -> Iterator[str]:
        for layer, wrong in (+self.tally.mismatched).items():
            checked = self.tally.checked[layer]
            yield (f"{layer}: {wrong:,} of {checked:,} differ" if checked else f"{layer}: {wrong:,} samples fail")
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


def _same_outputs(observation: Observation, outputs: Outputs) -> bool:
    return len(outputs) == len(observation.outputs) and all(map(np.array_equal, observation.outputs, outputs))


def _expectation(observation: Observation) -> str:
    miss = observation.misses[0]
    return f"{miss.layer} {miss.show(miss.plainest_miss(miss.wrong))}"
