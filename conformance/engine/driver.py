"""The ways to a verdict: on a kernel, on one saved input, or on outputs that already exist."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.catalogue import COMPARED, DEPTHS, LARGE_SIZES, matches
from conformance.core import launches
from conformance.core.errors import ConformanceWarning, InputError, one_of
from conformance.core.records import CaseRecord, Failure, Mismatch, Swallowed, Verdict
from conformance.engine import compiled
from conformance.engine.call import SKIPS, Caller
from conformance.engine.check import Check
from conformance.engine.comparison import Observation, Outputs, Terms
from conformance.engine.diagnose.explainer import Explainer, Pieces
from conformance.engine.harness import Kernel
from conformance.engine.returned import CallFault
from conformance.engine.samples import Sample
from conformance.engine.stages import DryRun, LastInputs, Stages
from conformance.engine.tally import Tally
from conformance.engine.torch_state import torch_left_as_it_was
from conformance.engine.witness import Witness
from conformance.skus.context import Context
from conformance.skus.registry import Registry

_SIZES = ["corpus", *LARGE_SIZES]
_INTERRUPTIONS = (*SKIPS, InputError)


@dataclass(frozen=True)
class RunOptions:
    """Where and how deeply to run a check. `api.keywords.Options` explains each field."""

    device: object = None
    depth: str | None = None
    large: Sequence[str] | str | None = None
    time_limit: float | None = None
    raises: bool = True
    # Only `check_kernel` has this, since only its caller says how large a size may get.
    dry_run: DryRun | None = None
    last: LastInputs | None = None


def run(check: Check, kernel: Kernel, now: Context, options: RunOptions) -> Verdict:
    """Runs every stage of a check on a kernel."""
    __tracebackhide__ = True
    depth, sizes = one_of("depth", options.depth or now.depth, DEPTHS), options.large
    if sizes is None:
        sizes = _SIZES if depth == "full" else ["corpus"]
    chosen = [one_of("size", size, _SIZES) for size in ([sizes] if isinstance(sizes, str) else sizes)]
    if not chosen:
        raise InputError("large is empty, so nothing would be checked")
    if options.time_limit is not None and not options.time_limit >= 0:
        raise InputError(f"time_limit takes a number of seconds, got {options.time_limit!r}")
    sweep = check.parts.sweep
    if check.accepts.batch_invariant and not (sweep and sweep.first_rows):
        raise InputError("batch_invariant does not apply here, since a row's result depends on the other rows")
    return _run(
        check, kernel, now, options, lambda stages: stages.everything(depth, chosen, options.dry_run, options.last)
    )


def rerun(witness: Witness, kernel: Kernel, now: Context, options: RunOptions) -> Verdict:
    """Runs a kernel on one saved input."""
    __tracebackhide__ = True
    return _run(witness._check, kernel, now, options, lambda stages: stages.replay(witness._sample), witness)


def _run(
    check: Check,
    kernel: Kernel,
    now: Context,
    options: RunOptions,
    work: Callable[[Stages], None],
    replaying: Witness | None = None,
) -> Verdict:
    __tracebackhide__ = True
    if not callable(kernel):
        raise InputError(f"the kernel must be a function, got {type(kernel).__name__}")
    call = Caller(check, kernel, now.device_for(options.device))
    now = now.on(call.device)
    call.is_emulated = now.is_emulated
    compiled.forget_earlier_limits()
    stages = Stages(call, now, replaying._terms if replaying else Terms(), options.time_limit)
    tally = stages.tally
    # Overflow and NaN are what the inputs are for, whatever the caller has told NumPy to do about them.
    with torch_left_as_it_was(), check.parts.settings(), np.errstate(all="ignore"):
        fault = _fault_in(stages, work)
        explained = _explained(stages, fault, replaying) if fault or stages.failed else _nothing_judged(tally)
    if stages.predicted and explained:
        explained[0].diagnosis += f" There is a second fault. {stages.predicted.diagnosis}"
    elif stages.predicted:
        explained = stages.predicted, None
    if now.is_emulated and not (now.is_built_in or call.launches.emulated):
        tally.coverage.append("It launched no Triton kernel, so it ran with the CPU's own arithmetic.")
    if launches.emulated and compiled.is_compiled(kernel):
        tally.warnings.append("torch.compile is off on an emulated GPU, so the kernel was checked as eager code.")
    if fault:
        return _conclude(tally, now, explained, options.raises, error=fault.error)
    return _conclude(tally, now, explained, options.raises, observations=stages.observations)


def _fault_in(stages: Stages, work: Callable[[Stages], None]) -> CallFault | None:
    """Runs the stages. Once a result is known to be wrong, no later skip or error in the check's call hides that."""
    __tracebackhide__ = True
    try:
        work(stages)
    except CallFault as fault:
        return fault
    except _INTERRUPTIONS:
        if not stages.failed:
            raise
    return None


def _explained(stages: Stages, fault: CallFault | None, replaying: Witness | None) -> tuple[Failure, Witness]:
    def explain(explainer: Explainer) -> tuple[Failure, Witness]:
        if fault and not stages.failed:
            return explainer.fault(fault)
        # Wrong values that were seen before a fault must not be lost behind it.
        return explainer.replayed(replaying._recording) if replaying and not fault else explainer.mismatch(also=fault)

    explainer = Explainer(stages.tally, stages.observations, stages.call, stages.now, stages.call.device)
    try:
        return explain(explainer)
    except _INTERRUPTIONS:  # on another input, which only the diagnosis tried
        return explain(replace(explainer, call=None))


def _nothing_judged(tally: Tally) -> tuple[Failure, None] | None:
    """A failure, if some result could not have been found wrong."""
    for label, reason in tally.never_judged.items():
        return Failure(diagnosis=f"No output{label} could be checked, because {reason.value}."), None
    if not tally.checked.total():
        return Failure(diagnosis="Nothing was checked, because no input gave a result with any values."), None
    return None


def judge_given(
    check: Check,
    results: Iterable[tuple[Sample, Outputs]],
    now: Context,
    device: object,
    raises: bool,
    smaller: Pieces = lambda observation: (),
) -> Verdict:
    """Judges outputs that the caller already has, piece by piece, and stops at the first piece that is wrong.

    `smaller` cuts a wrong piece into smaller ones, for the witness.
    """
    __tracebackhide__ = True
    where = now.device_for(device)
    now = now.on(where)
    tally, explained = Tally(check, Terms(override=now.claims.override), now.claims.expectations), None
    # The pieces from which the policies were found. A later one may show a policy that the first could not.
    evidence: list[tuple[Sample, Outputs]] = []
    with np.errstate(all="ignore"):
        for result in results:
            observation = tally.judge(*result) if evidence else None
            if observation is None or (observation.misses and check.parts.policies):
                evidence.append(result)
                tally.find_policies(evidence, now.claims.policies)
                judged = [tally.judge(*piece) for piece in evidence]
                observation = next((piece for piece in judged if piece.misses), judged[-1])
            tally.measure(tally.count(observation))
            if observation.misses:
                explained = Explainer(tally, [observation], None, now, where, smaller).mismatch()
                break
    return _conclude(tally, now, explained or (_nothing_judged(tally) if tally.never_judged else None), raises)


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
    error: BaseException | None = None,
    observations: Sequence[Observation] = (),
) -> Verdict:
    __tracebackhide__ = True
    failure, witness = explained or (None, None)
    outcome, origin = "passed", ""
    if now.environment and now.is_emulated and not now.is_built_in:
        origin = f" The GPU was emulated, as {now.environment.sku}."
        tally.coverage.append(origin.strip())
    if failure:
        failure.diagnosis += "" if failure.diagnosis.endswith(origin) else origin
        outcome = "failed" if error is None else "crashed"
    raised = () if error is None else tuple(each.__name__ for each in type(error).__mro__[:-1])
    record = tally.record().model_copy(update={"outcome": outcome, "failure": failure, "raised": raised})
    tally.check.parts.annotate(record, observations, now.is_reported and matches(COMPARED, now.case_id))
    now.records.append(record)
    if failure:
        now.failures.append(Swallowed(diagnosis=failure.diagnosis, raised=raises))
    verdict = Verdict(
        passed=failure is None,
        checked=record.checked,
        mismatched=record.mismatched,
        diagnosis=failure.diagnosis if failure else _summary(record) + origin,
        witness=witness,
        layers=record.layers,
        policies=record.policies or {},
        warnings=record.warnings,
        _record=record,
    )
    if failure and raises:
        raise Mismatch(verdict)
    # A built-in case has its warnings in the report.
    if not failure and not now.is_built_in:
        for warning in record.warnings:
            warnings.warn(warning, ConformanceWarning, stacklevel=_frames_to_the_caller())
    return verdict


def _summary(record: CaseRecord) -> str:
    """What a pass means."""
    excused = sum(each.excused for each in record.expectations)
    ending = f", but for {excused:,} that expected failures excuse." if excused else "."
    tolerance = record.tolerance
    if not (tolerance and tolerance.detects):
        return f"All {record.checked:,} values are right ({', '.join(record.layers)}){ending}"
    summary = f"All {record.checked:,} values are within the tolerance{ending}"
    if tolerance.override:
        return f"{summary} The override {tolerance.override} allows up to {tolerance.overridden:.2g} in one value."
    percent = float(f"{100 * tolerance.detects:.2g}")
    in_one = f", and one of {tolerance.derived:.2g} in any single value" if tolerance.derived else ""
    return f"{summary} It would show an error of about {percent:g}% across a result{in_one}. Smaller errors can pass."


def _frames_to_the_caller() -> int:
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("conformance."):
        frame, level = frame.f_back, level + 1
    return level
