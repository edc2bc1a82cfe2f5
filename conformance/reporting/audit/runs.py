"""Findings about a run itself: its age, what it left out, and failures that its tests hid."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

from conformance.core.records import OWN_XFAIL, CaseRecord
from conformance.reporting.audit.findings import Finding
from conformance.reporting.store import Stored, time_of
from conformance.reporting.summary import counted, some
from conformance.skus.schema import FindingKind
from conformance.skus.source import Place


def audit_run(stored: Stored) -> Iterator[Finding]:
    report, place, name = stored.report, Place(str(stored.path), 1), stored.path.name
    if not report.complete:
        why = "; ".join(report.problems) or "it ended before its last case"
        fix = "run it again, to the end" + what_clears(stored.cleared_by.get(""))
        yield Finding("incomplete-run", name, place, f"the run did not finish: {why}", fix)
    if report.awaited:
        message = (
            f"no report holds {counted(len(report.awaited), 'case')} that this run left out: {some(report.awaited)}"
        )
        fix = "add the reports of the other shards. To leave tests out on purpose, use `skips:`, -m, -k or --deselect"
        yield Finding("missing-shard", name, place, message, fix)
    if report.checked_nothing and stored.environment.device:
        yield Finding(
            "nothing-checked", name, place, "no case was executed", "run on a machine that supports the cases"
        )
    if report.selection:
        yield Finding("partial-run", name, place, f"it holds only {report.selection}", "run all the tests")
    for record in report.cases:
        for kind, message, fix in _hidden(record):
            sku, fix = stored.environment.sku, fix + what_clears(stored.cleared_by.get(record.id))
            yield Finding(kind, record.id, place_of(record, stored), f"on {sku}, {message}", fix, details=(sku,))


def what_clears(*runs: str | None) -> str:
    """The end of a finding's advice."""
    named = "; and ".join(dict.fromkeys(filter(None, runs)))
    return f". It is cleared by {named}" if named else ""


def place_of(record: CaseRecord, stored: Stored) -> Place:
    """The user's own test, or for a built-in case, its line in the report."""
    if record.node:
        return Place(record.node.partition("::")[0], record.line or 1)
    path = stored.elsewhere.get(record.id, stored.path)
    with path.open("rb") as lines:
        quoted = json.dumps(record.id, ensure_ascii=False).encode(errors="backslashreplace")
        return Place(str(path), next((number for number, line in enumerate(lines, 1) if quoted in line), 1))


@dataclass(frozen=True)
class Seen:
    """A run that executed something: when it started, the date of its oldest result, and their commits."""

    started: datetime
    oldest: datetime
    path: Path
    commits: frozenset[str] = frozenset()

    @staticmethod
    def of(stored: Stored) -> "Seen":
        report, path = stored.report, stored.path
        dates = {each.carried_from or report.created for each in report.cases if each.executed}
        return Seen(time_of(report.created, path), min(time_of(each, path) for each in dates), path, stored.commits)


def missing_runs(
    wanted: Iterable[str], seen: Mapping[str, Sequence[Seen]], today: date, max_age_days: int, commit: str
) -> Iterator[Finding]:
    """Each required SKU needs a recent run. In CI it must be of `commit`. Older runs beside it do no harm."""
    for sku in dict.fromkeys(wanted):
        if not seen.get(sku):
            message = "it is required, and no measured run executed a test on it"
            yield Finding("missing-sku", sku, Place("--require", 1), message, f"add the report of a {sku} machine")
            continue
        current = [each for each in seen[sku] if not commit or each.commits <= {"", commit}]
        if not current:
            newest = max(seen[sku], key=lambda each: each.started)
            others = some(sorted(newest.commits - {"", commit}))
            message = f"it is required at commit {commit}, and its newest run has results of commit {others}"
            fix = "run all its tests at this commit, or delete the old reports"
            yield Finding("old-run", sku, Place(str(newest.path), 1), message, fix)
            continue
        newest = max(current, key=lambda each: (each.started, each.oldest))
        if (age := (today - newest.oldest.date()).days) > max_age_days:
            what = "its newest run" if newest.oldest == newest.started else "a result that its newest run carried over"
            message = f"it is required, and {what} is {age} days old, where {max_age_days} are allowed"
            fix = "run all its tests again, or raise `audit_policy.max_age_days`"
            yield Finding("old-run", sku, Place(str(newest.path), 1), message, fix)


def _hidden(record: CaseRecord) -> Iterator[tuple[FindingKind, str, str]]:
    on_purpose = "if it is meant to fail, mark the test sku(expects_mismatch=True)"
    if record.reason.startswith(OWN_XFAIL):
        move = "move the xfail into the registry, where it has a reason, a link, a scope and a review date"
        if record.swallowed:
            yield "hidden-failure", f"the test's own xfail hid a failed check: {record.swallowed[0].diagnosis}", move
        elif record.reason == OWN_XFAIL:
            yield "missing-reason", "the test's own xfail gives no reason", move
    elif raised := [each for each in record.swallowed if each.raised]:
        yield "hidden-failure", f"the test caught a failed check: {raised[0].diagnosis}", f"let it raise; {on_purpose}"
    elif record.swallowed:
        message = f"the test passed with a failed verdict: {record.swallowed[0].diagnosis}"
        yield "ignored-verdict", message, f"assert the verdict; {on_purpose}"
    if record.reruns and record.outcome == "passed":
        yield "passed-on-rerun", f"it passed only at attempt {record.reruns + 1}", "find out why it is not repeatable"
