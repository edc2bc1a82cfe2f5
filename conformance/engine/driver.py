"""The ways to a verdict: on a subject, on one saved input, or on outputs that already exist."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.catalogue import DEPTHS, LARGE_SIZES, cases
from conformance.core.errors import ConformanceWarning, InputError, one_of
from conformance.core.records import Failure, Mismatch, Swallowed, Verdict
from conformance.engine.call import Caller, Subject, SubjectFault
from conformance.engine.check import Check, Terms
from conformance.engine.comparison import Outputs
from conformance.engine.diagnose.explainer import Explainer
from conformance.engine.samples import Sample
from conformance.engine.stages import Inspection
from conformance.engine.tally import Tally
from conformance.engine.witness import Witness
from conformance.skus.context import Context
from conformance.skus.registry import Registry

_SIZES = ["corpus", *LARGE_SIZES]


def run(
    check: Check,
    subject: Subject,
    now: Context,
    *,
    device: object = None,
    depth: str | None = None,
    sizes: Sequence[str] | None = None,
    time_limit: float | None = None,
    raises: bool = True,
) -> Verdict:
    __tracebackhide__ = True
    depth = one_of("depth", depth or now.depth, DEPTHS)
    if sizes is None:
        sizes = _SIZES if depth == "full" else ["corpus"]
    chosen = [one_of("size", size, _SIZES) for size in ([sizes] if isinstance(sizes, str) else sizes)]
    if not chosen:
        raise InputError("sizes is empty, so nothing would be checked")
    if time_limit is not None and not (isinstance(time_limit, int | float) and time_limit >= 0):
        raise InputError(f"time_limit takes a number of seconds, got {time_limit!r}")
    return _inspect(check, subject, now, device, Terms(), lambda it: it.everything(depth, chosen, time_limit), raises)


def rerun(witness: Witness, subject: Subject, now: Context, device: object, raises: bool) -> Verdict:
    __tracebackhide__ = True
    check, terms = witness._check, witness._terms
    return _inspect(check, subject, now, device, terms, lambda each: each.sample(witness._sample), raises, witness)


def _inspect(
    check: Check,
    subject: Subject,
    now: Context,
    device: object,
    terms: Terms,
    work: Callable[[Inspection], None],
    raises: bool,
    replaying: Witness | None = None,
) -> Verdict:
    __tracebackhide__ = True
    if not callable(subject):
        raise InputError(f"the subject must be a function, got {type(subject).__name__}")
    call = Caller(check, subject, now.device_for(device))
    now = now.on(call.device)
    inspection = Inspection(call, now, terms)
    tally = inspection.tally
    explainer = Explainer(tally, inspection.observations, call, now, call.device)
    # Overflow and NaN are what the corpus is for, whatever the caller has told NumPy to do about them.
    with check.settings(), np.errstate(all="ignore"):
        try:
            work(inspection)
            explained = None
            if inspection.failed:
                explained = explainer.replayed(replaying._recording) if replaying else explainer.mismatch()
        except SubjectFault as fault:
            return _conclude(tally, now, explainer.fault(fault), raises, crashed=fault.crashed)
    return _conclude(tally, now, explained, raises, cast_map=inspection.cast_map())


@dataclass(frozen=True)
class Given:
    """Outputs that the caller already has. Where the inputs can be read in several ways, each comes with a warning."""

    readings: Sequence[tuple[Sample, str]]
    outputs: Outputs


def judge_given(check: Check, results: Sequence[Given], now: Context, device: object, raises: bool) -> Verdict:
    """Takes the reading that fits each result best, and stops at the first result that is wrong."""
    __tracebackhide__ = True
    where = now.device_for(device)
    now = now.on(where)
    tally, explained = Tally(check, Terms(override=now.claims.override), now.claims.expectations), None
    with np.errstate(all="ignore"):
        tally.find_policies([(each.readings[0][0], each.outputs) for each in results], now.claims.policies)
        for result in results:
            judged = [(tally.judge(sample, result.outputs), warning) for sample, warning in result.readings]
            observation, warning = min(judged, key=lambda pair: sum(miss.count for miss in pair[0].misses))
            tally.measure(tally.count(observation))
            if warning:
                tally.warnings.append(warning)
            if observation.misses:
                explained = Explainer(tally, [observation], None, now, where).mismatch()
                break
    return _conclude(tally, now, explained, raises)


def judge_recorded(witness: Witness, registry: Registry | None, now: Context, raises: bool) -> Verdict:
    """Under the claims of the run that saved the outputs, or those that `registry` makes for its machine."""
    __tracebackhide__ = True
    recording, name = witness._recording, witness.path or "the witness"
    if recording is None:
        raise InputError(f"{name} is from a release that stored no outputs; pass the function to replay it on")
    if not recording.outputs:
        raise InputError(f"{name} holds no outputs, so pass the function to replay it on. {recording.diagnosis}")
    there = Context(registry or now.registry, recording.environment, recording.case_id)
    claims = there.claims if registry else recording.claims
    tally = Tally(witness._check, replace(witness._terms, override=claims.override), claims.expectations)
    with np.errstate(all="ignore"):
        # Of a large input, the outputs are those of the first wrong period.
        observation = tally.measure(tally.count(tally.judge(replace(witness._sample, repeats=1), recording.outputs)))
        failure = Explainer(tally, [observation], None, there, "cpu").recorded(recording.diagnosis)
    return _conclude(tally, there, (failure, witness) if observation.misses else None, raises)


def _conclude(
    tally: Tally,
    now: Context,
    explained: tuple[Failure, object] | None,
    raises: bool,
    crashed: bool = False,
    cast_map: str = "",
) -> Verdict:
    __tracebackhide__ = True
    failure, witness = explained or (None, None)
    outcome = "passed"
    if failure:
        outcome = "crashed" if crashed else "failed"
    record = tally.record().model_copy(update={"outcome": outcome, "failure": failure, "cast_map": cast_map})
    now.records.append(record)
    if failure:
        now.failures.append(Swallowed(diagnosis=failure.diagnosis, raised=raises))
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
    # A built-in case has its warnings in the report.
    if not failure and now.case_id not in cases():
        for warning in record.warnings:
            warnings.warn(warning, ConformanceWarning, stacklevel=_frames_to_the_caller())
    return verdict


def _frames_to_the_caller() -> int:
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("conformance."):
        frame, level = frame.f_back, level + 1
    return level
