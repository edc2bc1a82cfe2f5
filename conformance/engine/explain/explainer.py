"""Turns failing observations into a diagnosis, a listing, a witness and a snippet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from conformance.catalogue import REGIONS
from conformance.context import Context
from conformance.engine.calling import Caller, SubjectFault
from conformance.engine.comparison import Observation, Outputs
from conformance.engine.explain import locating, snippets
from conformance.engine.samples import PLAIN, Sample
from conformance.engine.tally import Tally
from conformance.engine.witness import Recording, Witness, keep
from conformance.records import Failure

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
        return self._failure(diagnosis, f"{fault.details}\n{hint}" if fault.crashed else "", fault.sample, (), [])

    def mismatch(self) -> tuple[Failure, Witness]:
        failing = [each for each in self.observations if each.misses]
        smallest = self._shrunk(min(failing, key=lambda each: each.sample.size))
        details, diagnosis = "\n".join(self._details(failing, smallest)), self._diagnosis(failing, smallest)
        return self._failure(diagnosis, details, smallest.sample, smallest.outputs, _regions(failing))

    def recorded(self, diagnosis: str) -> Failure:
        """One small input fits many causes, so a stored result keeps the diagnosis of the run that saved it."""
        details = "\n".join(self._details(self.observations, self.observations[0]))
        return Failure(diagnosis=diagnosis, details=details, regions=_regions(self.observations))

    def _failure(
        self, diagnosis: str, details: str, sample: Sample, outputs: Outputs, regions: list[str]
    ) -> tuple[Failure, Witness]:
        now, check = self.now, self.tally.check
        recording = Recording(now.environment_of(self.device), now.case_id, now.claims, diagnosis, outputs)
        terms = replace(self.tally.terms, override=None)
        witness = Witness(check, sample, self.call.device if self.call else "cpu", None, recording, terms)
        witness = keep(witness, now.witness_folder)
        snippet = snippets.reproduction(check, sample, self.call, witness.path)
        return Failure(diagnosis=diagnosis, details=details, snippet=snippet, regions=regions), witness

    def _observe(self, sample: Sample) -> Observation:
        assert self.call
        return self.tally.judge(sample, self.call(sample))

    def _diagnosis(self, failing: list[Observation], smallest: Observation) -> str:
        check, evidence = self.tally.check, list(self.observations)
        if failing[0].sample.repeats > 1:
            return f"The subject is {locating.first_wrong_row(check, failing[0])}."
        if self.call and not any(smallest is each for each in evidence):
            evidence.append(smallest)
        try:
            if views := self._only_on_views([*failing, smallest]):
                return f"The subject is wrong only on {views} views: contiguous copies of the same values pass."
            cause = check.cause(evidence, self._observe if self.call else None, self.tally.terms)
        except SubjectFault:
            cause = None
        if cause:
            return f"The subject {cause}."
        return f"No known fault explains every output. {locating.describe(check, self.observations)}"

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


def _regions(failing: list[Observation]) -> list[str]:
    return [name for name, region in REGIONS.items() if all(each.misses_only_in(region) for each in failing)]
