"""Follows one test through its phases, subtests and reruns, and keeps its record and pytest's report in agreement."""

import time

import pytest

from conformance.core.errors import DeviceLost
from conformance.core.records import OWN_XFAIL, RED, CaseRecord, ExpectationResult, Mismatch, Swallowed
from conformance.plugin import outcomes
from conformance.skus.context import Context
from conformance.skus.expectations import Expectation, skip_for


class Attempts:
    def __init__(self, item: pytest.Item, now: Context, expects_mismatch: bool) -> None:
        self.item, self.now, self.expects_mismatch = item, now, expects_mismatch
        self.inside_the_call, self.reruns = False, 0
        self.record: CaseRecord | None = None
        self._started = time.monotonic()
        self._subtest_errors: list[BaseException] = []
        self._excused: dict[str, str] = {}
        # The checks that failed before an error that an entry excused.
        self._hidden: list[Swallowed] = []
        assert now.environment
        self._skipped_by, self._why_skipped = skip_for(now.registry, now.environment, now.case_id, now.node)

    def begin(self) -> None:
        """Starts an attempt, unless the registry skips the test.

        A plugin may run the test again. Only its last attempt stands, with a count of those that failed before.
        """
        self.reruns += bool(self.record and self.record.outcome in RED)
        for state in (self.now.records, self.now.failures, self._subtest_errors, self._excused, self._hidden):
            state.clear()
        self.record = None
        if self._skipped_by:
            pytest.skip(self._why_skipped)

    def take(self, report: pytest.TestReport, error: BaseException | None) -> None:
        if self.record and report.when == "teardown" and report.skipped and not isinstance(error, DeviceLost):
            # The test is over, so neither a skip nor an xfail can take back its result.
            self.record.warnings += (f"its teardown ended with {outcomes.headline(error) if error else 'a skip'}",)
            return
        if error and report.failed and report.when != "teardown" and (entry := self._entry_for(error)):
            self._excused[entry.id], self._hidden = outcomes.headline(error), self._failures_before(error)
            report.outcome, report.wasxfail, error = "skipped", entry.id, None
        elif report.when != "call" and not error:
            return
        if not self.inside_the_call:
            self.record = self._finished(report, error)
        elif error and report.failed:
            self._subtest_errors.append(error)

    def _entry_for(self, error: BaseException) -> Expectation | None:
        claims = self.now.claims
        if isinstance(error, DeviceLost) or not self.now.node:
            return None
        # A check has applied its own regions already. Any other assertion has none but "everywhere".
        whole = [
            each
            for each in claims.expectations
            if each.entry.region == "everywhere" and each.entry.max_error is None and not isinstance(error, Mismatch)
        ]
        # One entry has to expect the error, any failed check that it arose from, and any crash inside a check.
        errors = [outcomes.class_names(each) for each in (error, *outcomes.checks_behind(error))]
        errors += [each.raised for each in self.now.records if each.raised and not self.expects_mismatch]
        for each in (*claims.of_the_test, *whole):
            if all(each.entry.raises.rpartition(".")[2] in names for names in errors):
                return each
        return None

    def _failures_before(self, error: BaseException) -> list[Swallowed]:
        """The last failed check is the error itself, if it raised that or its verdict was asserted."""
        failures = list(self.now.failures)
        is_asserted = bool(failures) and not failures[-1].raised and "AssertionError" in outcomes.class_names(error)
        return failures[:-1] if isinstance(error, Mismatch) or is_asserted else failures

    def _results(self) -> CaseRecord:
        """What the test's ending says of each entry that speaks of it as a whole."""
        claims = self.now.claims
        entries = [*claims.of_the_test, *(each for each in claims.expectations if each.id in self._excused)]
        results = [
            ExpectationResult.of(
                each.id, each.entry.excuses, each.measured, each.strict, each.entry.reason, each.entry.link
            )
            for each in entries
        ]
        for result in results:
            result.witness = "failed" if result.id in self._excused else "passed"
            result.example = self._excused.get(result.id, "")
            # A test ends with one exception, which leaves its other entries unproven.
            result.strict &= not self._excused or result.id in self._excused
        return CaseRecord(id="", outcome="passed", expectations=tuple(results))

    def _finished(self, report: pytest.TestReport, error: BaseException | None) -> CaseRecord:
        now, own_error = self.now, error
        if self._subtest_errors and not report.failed:
            error = self._subtest_errors[0]
        # What an entry excused still shows its error in the report.
        records = [
            each.model_copy(update={"failure": None}) if self._excused and not error else each for each in now.records
        ]
        record = outcomes.finished(now.case_id, records, error, self._results())
        record.node, record.reruns, record.skipped_by = now.node, self.reruns, self._skipped_by
        if now.node:
            record.line = (self.item.location[1] or 0) + 1
        if len(now.ran_on) > 1:
            record.warnings += (f"its checks ran on several devices: {', '.join(now.ran_on)}",)
        if error is own_error:
            self._reconcile(record, report, error)
        if record.outcome not in RED and not self.expects_mismatch:
            record.swallowed = tuple(self._hidden if self._excused else now.failures)
        record.seconds = round(time.monotonic() - self._started, 2)
        return record

    def _reconcile(self, record: CaseRecord, report: pytest.TestReport, error: BaseException | None) -> None:
        own_xfail = report.skipped and hasattr(report, "wasxfail") and not self._excused
        if own_xfail and not isinstance(error, DeviceLost):
            never_ran = report.when == "setup" and isinstance(error, pytest.xfail.Exception)
            record.outcome, record.reason = "unsupported" if never_ran else "xfailed", f"{OWN_XFAIL}{report.wasxfail}"
        elif report.failed and not error:  # a strict xfail of the test's own
            record.outcome, record.reason = "xpassed", str(report.longrepr)
        elif record.outcome in ("crashed", "xpassed"):
            vars(report).pop("wasxfail", None)
            report.outcome, report.longrepr = "failed", report.longrepr if error else record.reason
        elif record.outcome == "xfailed":
            report.outcome, report.wasxfail = "skipped", record.reason
        elif isinstance(report.longrepr, tuple):  # a skip belongs to the test's line, not to ours
            report.longrepr = str(self.item.path), (self.item.location[1] or 0) + 1, report.longrepr[2]
        if isinstance(error, Mismatch) and not self.now.node:
            report.longrepr = f"{record.id}: {error}"
