"""Findings about a run itself: what it left out, and failures that its tests hid."""

from collections.abc import Iterator

from conformance.core.records import OWN_XFAIL, CaseRecord
from conformance.reporting.audit.findings import Finding
from conformance.reporting.store import Stored
from conformance.skus.schema import FindingKind
from conformance.skus.source import Place


def audit_run(stored: Stored) -> Iterator[Finding]:
    report, place, name = stored.report, Place(str(stored.path), 1), stored.path.name
    if not report.complete:
        why = "; ".join(report.problems) or "it ended before its last case"
        yield Finding("incomplete-run", name, place, f"the run did not finish: {why}", "run it again, to the end")
    if not any(each.executed for each in report.cases):
        yield Finding(
            "nothing-checked", name, place, "no case was executed", "run on a machine that supports the cases"
        )
    if report.selection:
        yield Finding("partial-run", name, place, f"it holds only {report.selection}", "run all the tests")
    for record in report.cases:
        for kind, message, fix in _hidden(record):
            yield Finding(kind, record.id, place, f"on {stored.environment.sku}, {message}", fix)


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
