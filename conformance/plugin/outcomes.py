"""Turns the verdicts of one test, and the way that it ended, into one record."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from unittest import SkipTest

import pytest

from conformance.core.records import CaseRecord, ExpectationResult, Mismatch
from conformance.engine.tally import loosest, merged_tolerance
from conformance.skus.loading import shipped_registry


def combined(case_id: str, records: Sequence[CaseRecord]) -> CaseRecord:
    """A user's test may call several checks."""
    return CaseRecord(
        id=case_id,
        outcome="passed",
        checked=sum(each.checked for each in records),
        mismatched=sum(each.mismatched for each in records),
        layers=tuple(dict.fromkeys(layer for each in records for layer in each.layers)),
        policies={key: value for each in records for key, value in (each.policies or {}).items()} or None,
        tolerance=merged_tolerance(each.tolerance for each in records),
        errors=tuple(point for each in records for point in each.errors),
        expectations=_expectations(result for each in records for result in each.expectations),
        failure=next((each.failure for each in records if each.failure), None),
        warnings=tuple(dict.fromkeys(warning for each in records for warning in each.warnings)),
        inputs_digest=_digest([each.inputs_digest for each in records]),
        outputs_digest=_digest([each.outputs_digest for each in records]),
        cast_map=records[0].cast_map if len(records) == 1 else "",
        accumulation=loosest(each.accumulation for each in records),
        coverage=" ".join(dict.fromkeys(each.coverage for each in records if each.coverage)),
    )


def _digest(parts: list[str]) -> str:
    return "".join(parts) if len(parts) < 2 else hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def _expectations(results: Iterable[ExpectationResult]) -> tuple[ExpectationResult, ...]:
    merged: dict[str, ExpectationResult] = {}
    for result in results:
        other = merged.get(result.id, result.model_copy(update={"excused": 0}))
        leading = max(other, result, key=lambda each: (each.confirmed, each.witness != "none"))
        merged[result.id] = leading.model_copy(update={"excused": other.excused + result.excused})
    return tuple(merged.values())


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def class_names(error: BaseException) -> tuple[str, ...]:
    """From its own class up. `pytest.fail` counts as a failed assertion, and a crash in a check as what it raised."""
    if isinstance(error, Mismatch) and error.verdict._record.raised:
        return error.verdict._record.raised
    names = tuple(each.__name__ for each in type(error).__mro__[:-1])
    return (*names, "AssertionError") if isinstance(error, pytest.fail.Exception) and not _timed_out(error) else names


def checks_behind(error: BaseException) -> Iterator[Mismatch]:
    """The failed checks that were being handled when this error was raised."""
    seen, earlier = {id(error)}, error.__context__
    while earlier is not None and id(earlier) not in seen:
        if isinstance(earlier, Mismatch):
            yield earlier
        seen.add(id(earlier))
        earlier = earlier.__context__


def _timed_out(error: BaseException) -> bool:
    return isinstance(error, pytest.fail.Exception) and str(error).startswith("Timeout")


def finished(
    case_id: str, records: Sequence[CaseRecord], error: BaseException | None, whole: CaseRecord | None = None
) -> CaseRecord:
    """`whole` holds the results of the entries that speak of the test as a whole."""
    # A failed verdict in a test that passed is on record as swallowed, and adds no figures.
    record = combined(case_id, [each for each in records if error or not each.failure])
    record.expectations = _expectations([*record.expectations, *(whole.expectations if whole else ())])
    if error is None:
        return _passed(record)
    if isinstance(error, pytest.skip.Exception | SkipTest):
        return CaseRecord(id=case_id, outcome="unsupported", reason=str(error).partition("\n")[0])
    record.raised = class_names(error)
    if isinstance(error, Mismatch):
        own = error.verdict._record
        return record.model_copy(update={"outcome": own.outcome, "failure": own.failure})
    crashed = "AssertionError" not in record.raised or any(each.outcome == "crashed" for each in records)
    return record.model_copy(update={"outcome": "crashed" if crashed else "failed", "reason": headline(error)})


def _passed(record: CaseRecord) -> CaseRecord:
    if stale := [each.id for each in record.expectations if each.strict and not each.confirmed]:
        reason = f"XPASS: the witness of {', '.join(stale)} no longer fails. Narrow its `when`, or remove the entry."
        return record.model_copy(update={"outcome": "xpassed", "reason": reason})
    for each in record.expectations:
        if each.evidence == "measured" and each.witness == "passed":
            is_ours = each.id in shipped_registry().file.expected_failures
            record.warnings += (f"{'fixed upstream: ' if is_ours else ''}the fault {each.id} no longer shows",)
    if seen := [each for each in record.expectations if each.confirmed or each.excused]:
        return record.model_copy(update={"outcome": "xfailed", "reason": ", ".join(each.id for each in seen)})
    return record
