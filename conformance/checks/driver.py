"""The way of one check: find the policies, run the corpus, the witnesses and Hypothesis, then explain."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from random import Random

import hypothesis
import numpy as np
from hypothesis.errors import Flaky, NoSuchExample

from conformance import context
from conformance.cases.samples import Sample
from conformance.catalogue import DEPTHS, LARGE_SIZES
from conformance.checks import exhaustive, large
from conformance.checks.base import Check, Observation
from conformance.checks.calling import Caller, Subject, SubjectFault
from conformance.checks.explaining import Explainer
from conformance.checks.tally import Tally
from conformance.checks.witness import Witness
from conformance.errors import InputError, Unsupported, one_of, unknown
from conformance.records import Failure, Mismatch, Verdict
from conformance.reference.compiled import Array
from conformance.skus.detection import resolve_device
from conformance.skus.expectations import Expectation
from conformance.skus.registry import Registry
from conformance.skus.schema import parse_number

_EXAMPLES = {"quick": 10, "full": 100, "exhaustive": 100}


def device_for(device: object) -> str:
    environment = context.current().environment
    return environment.device if device is None and environment else resolve_device(device)


def run(
    check: Check,
    subject: Subject,
    *,
    device: object = None,
    depth: str | None = None,
    sizes: Sequence[str] | None = None,
    raises: bool = True,
    only: Sample | None = None,
) -> Verdict:
    __tracebackhide__ = True
    if not callable(subject):
        raise InputError(f"the subject must be a function, got {type(subject).__name__}")
    depth = one_of("depth", depth or context.current().depth, DEPTHS)
    if sizes is None:
        sizes = ["corpus", *(LARGE_SIZES if depth == "full" else ())]
    sizes = [one_of("size", size, ["corpus", *LARGE_SIZES]) for size in ([sizes] if isinstance(sizes, str) else sizes)]
    if not sizes:
        raise InputError("sizes is empty, so nothing would be checked")
    device = device_for(device)
    # Overflow and NaN are what the corpus is for, whatever the caller has told NumPy to do about them.
    with context.activated(context.current().on(device)), check.settings(), np.errstate(all="ignore"):
        inspection = _Inspection(check, subject, device, depth)
        try:
            if only:
                inspection.sample(only)
            else:
                inspection.everything(sizes)
            explained = inspection.explainer.mismatch() if inspection.failed else None
        except SubjectFault as fault:
            return _conclude(inspection.tally, inspection.explainer.fault(fault), raises, crashed=fault.crashed)
    return _conclude(inspection.tally, explained, raises, cast_map=inspection.cast_map())


def judge_given(check: Check, sample: Sample, output: Array, device: object, raises: bool) -> Verdict:
    """For a result that the caller already has."""
    __tracebackhide__ = True
    with context.activated(context.current().on(device_for(device))) as now, np.errstate(all="ignore"):
        tally = Tally(check, now.claims.expectations)
        explainer, observation = (
            Explainer(tally, None, device_for(device)),
            tally.measure(tally.count(tally.judge(sample, [output]))),
        )
        explainer.observations.append(observation)
        return _conclude(tally, explainer.mismatch() if observation.misses else None, raises)


def judge_recorded(witness: Witness, registry: Registry | None, raises: bool) -> Verdict:
    """Under the claims of the run that saved the outputs, or those that `registry` makes for its machine."""
    __tracebackhide__ = True
    recording, name = witness._recording, witness.path or "the witness"
    if recording is None:
        raise InputError(f"{name} is from a release that stored no outputs; pass the function to replay it on")
    if not recording.outputs:
        raise InputError(f"{name} holds no outputs, so pass the function to replay it on. {recording.diagnosis}")
    there = context.Context(registry or context.current().registry, recording.environment, recording.case_id)
    if registry is None:
        there.claims = recording.claims
    with context.activated(there), np.errstate(all="ignore"):
        tally = Tally(witness._check, there.claims.expectations)
        # Of a large input, the outputs are those of the first wrong period.
        observation = tally.measure(tally.count(tally.judge(replace(witness._sample, repeats=1), recording.outputs)))
        failure = Explainer(tally, None, "cpu").recorded(observation, recording.diagnosis)
        return _conclude(tally, (failure, witness) if observation.misses else None, raises)


def _conclude(
    tally: Tally, explained: tuple[Failure, object] | None, raises: bool, crashed: bool = False, cast_map: str = ""
) -> Verdict:
    __tracebackhide__ = True
    failure, witness = explained or (None, None)
    outcome = "crashed" if crashed else "failed" if failure else "passed"
    record = tally.record().model_copy(update={"outcome": outcome, "failure": failure, "cast_map": cast_map})
    context.current().records.append(record)
    excused = sum(each.excused for each in record.expectations)
    summary = f"All {record.checked:,} values are right ({', '.join(record.layers)})"
    summary += f", but for {excused:,} that expected failures excuse." if excused else "."
    verdict = Verdict(
        passed=failure is None,
        checked=record.checked,
        mismatched=record.mismatched,
        diagnosis=failure.diagnosis if failure else summary,
        witness=witness,
        layers=record.layers,
        policies=record.policies or {},
        warnings=record.warnings,
        _record=record,
    )
    if failure and raises:
        raise Mismatch(verdict)
    return verdict


class _Abort(BaseException):
    """Carries an error past Hypothesis, which would take even a timeout for a failure and run it again."""


class _Inspection:
    def __init__(self, check: Check, subject: Subject, device: str, depth: str) -> None:
        self.check, self.depth, self.claims = check, depth, context.current().claims
        self.call = Caller(check, subject, device)
        self.tally = Tally(check, self.claims.expectations)
        self.explainer = Explainer(self.tally, self.call, device)
        self.observations = self.explainer.observations

    @property
    def failed(self) -> bool:
        return any(each.misses for each in self.observations)

    def everything(self, sizes: Sequence[str]) -> None:
        self._find_policies()
        for sample in self.check.directed(self.depth) if "corpus" in sizes else ():
            self.sample(sample)
        for sample in self.check.supplement(self.depth) if "corpus" in sizes else ():
            self.observations.append(self.tally.count(self._observe(sample)))
        for expectation in self.claims.expectations:
            self._witness(expectation)
        if "corpus" in sizes and not self.failed:
            self._generated()
        if "corpus" in sizes and self.depth == "exhaustive" and not self.failed:
            self.observations += exhaustive.sweep(self.call, self.tally)
        for size in [size for size in LARGE_SIZES if size in sizes]:
            try:
                for sample in large.samples(self.call, size, alone=len(sizes) == 1) if not self.failed else ():
                    self.sample(sample)
            except Unsupported as reason:
                if len(sizes) == 1:
                    raise
                self.tally.warnings.append(f"not run {LARGE_SIZES[size].replace('-', ' ')}: {reason}")

    def sample(self, sample: Sample) -> None:
        if sample.repeats > 1:
            self.observations += large.judge(self.call, self.tally, sample)
        else:
            self.observations.append(self.tally.measure(self.tally.count(self._observe(sample))))

    def cast_map(self) -> str:
        return self.check.cast_map(self.observations[0]) if self.observations else ""

    def _observe(self, sample: Sample) -> Observation:
        return self.tally.judge(sample, self.call(sample))

    def _find_policies(self) -> None:
        """Of the policies that nobody named, takes those with the fewest misses on a sample that parts them."""
        freedoms = self.check.freedoms()
        named = {key: value for key, value in self.claims.policies.items() if key in freedoms} | self.check.policies
        options = [[named[key]] if key in named else candidates for key, candidates in freedoms.items()]
        choices = [dict(zip(freedoms, choice, strict=True)) for choice in product(*options)]
        self.check.policies, self.check.required_policies = choices[0], tuple(key for key in freedoms if key in named)
        if len(choices) > 1:
            sample = self.check.policy_sample()
            outputs = self.call(sample)

            def misses(choice: dict[str, str]) -> int:
                self.check.policies = choice
                return sum(int(np.count_nonzero(each.wrong)) for each in self.tally.judge(sample, outputs).misses)

            self.check.policies = min(choices, key=misses)

    def _witness(self, expectation: Expectation) -> None:
        if (entry := expectation.entry.witness) is None:
            return
        if entry.values:
            sample = self.check.from_values([parse_number(text) for text in entry.values])
        else:
            sample = next((each for each in self.check.directed("quick") if each.name == entry.sample), None)
        if sample is None:
            names = [each.name for each in self.check.directed("quick")]
            problem = unknown("sample", entry.sample, names) if entry.sample else "it needs a `sample` here"
            self.tally.warnings.append(f"the witness of {expectation.id} did not run: {problem}")
            return
        observation = self._observe(replace(sample, name=f"witness of {expectation.id}"))
        result, excused = (self.tally.results[expectation.id], self.tally.excused_by(expectation.id, observation))
        result.witness = "failed" if excused else "passed"
        for comparison, mask in excused[:1]:
            result.example = f"{comparison.layer} {comparison.show(comparison.plainest_miss(mask))}"
        if observation.misses:
            self.observations.append(self.tally.count(observation))

    def _generated(self) -> None:
        if (strategy := self.check.generated()) is None:
            return
        failures: list[Observation | SubjectFault] = []

        def fails(sample: Sample) -> bool:
            try:
                observation = self._observe(sample)
            except SubjectFault as fault:
                failures.append(fault)
                return True
            except BaseException as error:
                raise _Abort(error) from None
            if observation.misses:
                failures.append(observation)
            elif not failures:
                self.tally.count(observation)
            return bool(observation.misses)

        # Set here in full, so that neither a profile nor CI variables change what runs.
        settings = hypothesis.settings(
            max_examples=_EXAMPLES[self.depth],
            deadline=None,
            database=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        try:
            with suppress(NoSuchExample, Flaky):
                hypothesis.find(
                    strategy, fails, settings=settings, random=Random(zlib.crc32(repr(self.check).encode()))
                )
        except _Abort as abort:
            raise abort.args[0] from None
        for smallest in failures[-1:]:
            if isinstance(smallest, SubjectFault):
                raise smallest
            self.observations.append(self.tally.count(smallest))
