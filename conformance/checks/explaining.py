"""Turns failing observations into a diagnosis, a listing, a witness and a snippet."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from conformance import context
from conformance.cases.samples import PLAIN, Sample
from conformance.catalogue import REGIONS
from conformance.checks import locating, snippets
from conformance.checks.base import Observation, Outputs
from conformance.checks.calling import Caller, SubjectFault
from conformance.checks.tally import Tally, region_mask
from conformance.checks.witness import Recording, Witness, keep
from conformance.records import Failure

_SHRINK_CALLS, _LISTED = 80, 5


class Explainer:
    """`call` is None where the outputs were handed to us, so that nothing can be run again."""

    def __init__(self, tally: Tally, call: Caller | None, device: str) -> None:
        self.tally, self.check, self.call, self.device = tally, tally.check, call, device
        self.observations: list[Observation] = []

    def fault(self, fault: SubjectFault) -> tuple[Failure, Witness]:
        diagnosis = f"The subject {fault.what.rstrip('.')}, on {fault.sample.name!r} ({fault.sample})."
        hint = "If the kernel does not take such inputs, say so with contiguous_only, multiple_of or finite_only."
        return self._failure(diagnosis, f"{fault.details}\n{hint}" if fault.crashed else "", fault.sample, (), [])

    def mismatch(self) -> tuple[Failure, Witness]:
        failing = [each for each in self.observations if each.misses]
        smallest = self._shrunk(min(failing, key=lambda each: each.sample.size))
        details, diagnosis = "\n".join(self._details(failing, smallest)), self._diagnosis(failing, smallest)
        return self._failure(diagnosis, details, smallest.sample, smallest.outputs, _regions(failing))

    def recorded(self, observation: Observation, diagnosis: str) -> Failure:
        """One small input fits many causes, so a stored result keeps the diagnosis of the run that saved it."""
        details = "\n".join(self._details([observation], observation))
        return Failure(diagnosis=diagnosis, details=details, regions=_regions([observation]))

    def _failure(
        self, diagnosis: str, details: str, sample: Sample, outputs: Outputs, regions: list[str]
    ) -> tuple[Failure, Witness]:
        now = context.current()
        recording = Recording(now.environment_of(self.device), now.case_id, now.claims, diagnosis, outputs)
        witness = keep(self.check, sample, self.call.device if self.call else "cpu", recording)
        snippet = snippets.reproduction(self.check, sample, self.call, witness.path)
        return Failure(diagnosis=diagnosis, details=details, snippet=snippet, regions=regions), witness

    def _observe(self, sample: Sample) -> Observation:
        assert self.call
        return self.tally.judge(sample, self.call(sample))

    def _diagnosis(self, failing: list[Observation], smallest: Observation) -> str:
        if failing[0].sample.repeats > 1:
            return f"The subject is {locating.first_wrong_row(self.check, failing[0])}."
        try:
            if views := self._only_on_views([*failing, smallest]):
                return f"The subject is wrong only on {views} views: contiguous copies of the same values pass."
            evidence = self.observations + ([smallest] if smallest.sample.name.endswith("shrunk") else [])
            cause = self.check.cause(evidence, self._observe if self.call else None)
        except SubjectFault:
            cause = None
        if cause:
            return f"The subject {cause}."
        return f"No known fault explains every output. {locating.describe(self.observations)}"

    def _only_on_views(self, failing: list[Observation]) -> str | None:
        layouts = [{str(each.layout) for each in one.sample.operands.values()} - {str(PLAIN)} for one in failing]
        if not self.call or not all(layouts) or self.check.kind == "scaled-mm":
            return None
        for sample in (each.sample for each in failing):
            plain = {name: operand.laid_out(PLAIN) for name, operand in sample.operands.items()}
            if self._observe(sample.with_operands(**plain)).misses:
                return None
        traits = [{trait for layout in each for trait in layout.split(", ")} for each in layouts]
        return " and ".join(sorted(set.intersection(*traits))) or " or ".join(sorted(set.union(*traits)))

    def _shrunk(self, current: Observation) -> Observation:
        if self.call is None:
            parts = (self.tally.judge(*part) for part in self.check.parts(current))
            return next((part for part in parts if part.misses), current)
        calls = _SHRINK_CALLS if current.sample.repeats == 1 else 0
        while calls:
            miss = current.misses[0]
            for candidate in self.check.smaller(current.sample, miss.position(miss.plainest_miss(miss.wrong))):
                calls -= 1
                if (observation := self._still_fails(candidate)) is not None:
                    current = observation
                    break
                if not calls:
                    break
            else:
                break
        return current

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
        if self.check.policies:
            yield "policies: " + ", ".join(f"{key}={value}" for key, value in self.check.policies.items())
        shown = [smallest, *(each for each in failing if each is not smallest)]
        for observation, label in zip(shown, ["smallest failing input", "also"], strict=False):
            yield f"{label}: {observation.sample.name} ({observation.sample})"
            for miss in observation.misses:
                yield from [f"  {miss.note}"] if miss.note else []
                first = miss.plainest_miss(miss.wrong)
                others = (tuple(map(int, index)) for index in np.argwhere(miss.wrong))
                for index in islice(dict.fromkeys([first, *islice(others, _LISTED)]), _LISTED):
                    yield f"  {miss.layer} {miss.show(index)}"


def _regions(failing: list[Observation]) -> list[str]:
    return [
        region
        for region in REGIONS
        if not any(
            (miss.wrong & ~np.asarray(region_mask(region, each.sample, miss))).any()
            for each in failing
            for miss in each.misses
        )
    ]
