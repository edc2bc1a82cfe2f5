"""The side of the plugin that runs `sku` tests. Under xdist it lives in each worker."""

import faulthandler
import os
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from conformance import context
from conformance.catalogue import EMULATED_OPERATIONS, USER_PREFIX, Case
from conformance.engine.calling import require_live_device
from conformance.errors import DeviceLost, InputError, Unsupported
from conformance.plugin import outcomes
from conformance.plugin.messages import Message, Refusal, report_folder
from conformance.records import CaseRecord, Environment, Mismatch
from conformance.reporting.terminal import header_lines
from conformance.skus import detection
from conformance.skus.loading import load_registry
from conformance.skus.support import why_unsupported
from conformance.subjects import trials

_STDERR = 2
_CASE = pytest.StashKey[Case]()
_CONTEXT = pytest.StashKey[context.Context]()


def case_of(item: pytest.Item) -> Case | None:
    """A user's id is `user/<module>/<test>`, or `user/<case>`; unlike a node id, no root directory moves it."""
    if not (marks := list(item.iter_markers("sku"))):
        return None
    if marks[0].args and isinstance(marks[0].args[0], Case):
        return marks[0].args[0]
    if any(mark.args or mark.kwargs.keys() - {"requires", "case"} for mark in marks):
        raise InputError(f"{item.nodeid}: the sku marker takes only the keywords `requires` and `case`")
    needs = [mark.kwargs.get("requires", ()) for mark in marks]
    requires = tuple(name for need in needs for name in ([need] if isinstance(need, str) else need))
    if name := next((mark.kwargs["case"] for mark in marks if mark.kwargs.get("case")), None):
        name = name.removeprefix(USER_PREFIX) + "".join(item.name.partition("[")[1:])
    else:
        module = getattr(getattr(item, "module", None), "__name__", item.path.stem)
        name = "/".join([module, *item.nodeid.split("::", 1)[-1].split("::")])
    return Case(USER_PREFIX + name, requires=requires)


@contextmanager
def _watchdog(seconds: float | None) -> Iterator[None]:
    """Ends a process that hangs while it holds the GIL, which no Python thread can do."""
    if seconds is None:
        yield
        return
    faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.options = config, config.option
        self.refusal: Refusal | None = None
        self.selected, self.sku_run, self.device_lost = 0, False, False
        self.environment = Environment(origin="measured", sku="cpu", device="cpu", name="")
        try:
            self.registry = load_registry([Path(path).expanduser() for path in self.options.sku_file])
            self._find_environment()
        except InputError as error:
            self._refuse(str(error), pytest.ExitCode.USAGE_ERROR)

    def _find_environment(self) -> None:
        options = self.options
        if options.sku_emulate and options.sku_device not in (None, "cpu"):
            raise InputError("an emulated run is on the CPU; drop the device")
        if options.sku_emulate:
            self.environment = detection.emulated(self.registry, options.sku_emulate)
        else:
            self.environment = detection.detect(self.registry, options.sku_device)
        if options.sku_require:
            wanted = [self.registry.sku_id(name) for name in options.sku_require.split(",")]
            if self.environment.sku not in wanted or options.sku_emulate:
                found = "; ".join([self.environment.title, *self.environment.notices])
                self._refuse(
                    f"SKU {' or '.join(wanted)} is required, but this is {found}", pytest.ExitCode.TESTS_FAILED
                )

    def _refuse(self, reason: str, status: pytest.ExitCode) -> None:
        """A worker cannot end the run cleanly, so it skips its tests and tells the controller why."""
        if hasattr(self.config, "workerinput"):
            self.refusal = Refusal(reason=reason, status=int(status))
        elif status == pytest.ExitCode.USAGE_ERROR:
            raise pytest.UsageError(reason)
        else:
            pytest.exit(reason, status)

    def select(self, items: list[pytest.Item]) -> None:
        """Built-in cases beyond the depth, or without a model in an emulated run, are not part of the run."""
        kept: list[pytest.Item] = []
        dropped: list[pytest.Item] = []
        for item in items:
            try:
                case = case_of(item)
            except InputError as error:
                case = Case(USER_PREFIX)
                self._refuse(str(error), pytest.ExitCode.USAGE_ERROR)
            if case:
                item.stash[_CASE] = case
            emulable = (
                not case
                or case.operation == "user"
                or (case.operation in EMULATED_OPERATIONS and not case.compiled and case.size == "corpus")
            )
            runs = (not case or case.runs_at(self.options.sku_depth)) and (emulable or not self.options.sku_emulate)
            (kept if runs else dropped).append(item)
        if dropped:
            self.config.hook.pytest_deselected(items=dropped)
        items[:] = kept
        ids = Counter(item.stash[_CASE].id for item in items if _CASE in item.stash)
        if repeated := [case_id for case_id, count in ids.items() if count > 1]:
            self._refuse(
                f"several tests have the case id {repeated[0]}; give each its own `case`", pytest.ExitCode.USAGE_ERROR
            )
        self.selected = len(ids)
        self.sku_run = ids.total() == len(items) or "sku" in self.options.markexpr

    def pytest_report_collectionfinish(self) -> list[str]:
        return header_lines(self.environment, self.options.sku_depth) if self.selected else []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if _CASE not in item.stash or self.refusal:
            return (yield)
        item.stash[_CONTEXT] = context.Context(
            self.registry,
            self.environment,
            item.stash[_CASE].id,
            self.options.sku_depth,
            report_folder(self.config) / "witnesses",
            self._uncaptured,
        )
        with context.activated(item.stash[_CONTEXT]), _watchdog(self.options.sku_exit_after):
            result = yield
        if self.device_lost and hasattr(self.config, "workerinput"):
            os._exit(1)  # only a new process gets a working device, and xdist starts one
        if self.device_lost:
            item.session.shouldfail = "the device is lost; `conformance run` would go on in a fresh process"
        return result

    def _uncaptured(self) -> AbstractContextManager[object]:
        capture: Any = self.config.pluginmanager.get_plugin("capturemanager")
        return capture.global_and_fixture_disabled() if capture else nullcontext()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _CASE in item.stash and self.refusal:
            pytest.skip("the run was refused")
        if _CASE in item.stash and item.stash[_CASE].operation == "user":
            self._require_support(item.stash[_CASE])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if _CASE not in item.stash:
            return (yield)
        # Not in setup: the case is on record by now, in case a trial call crashes.
        if item.stash[_CASE].operation != "user":
            self._require_support(item.stash[_CASE])
        try:
            return (yield)
        except Unsupported as reason:
            pytest.skip(str(reason))

    def _require_support(self, case: Case) -> None:
        __tracebackhide__ = True
        device = self.environment.device
        reason = why_unsupported(self.registry, self.environment, case.requires, partial(trials.feature, device))
        if case.operation == "user" and self.environment.origin == "emulated":
            reason = "an emulated run cannot run your own kernel"
        if not reason and case.trial and device != "cpu":
            reason = trials.scaled_mm_variant(device, case.params, case.operation)
        if reason:
            pytest.skip(reason)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _CASE in item.stash and (call.when != "teardown" or call.excinfo):
            ended = (call.when == "call" or call.excinfo) and not self.refusal
            ran_on = [] if self.refusal else list(item.stash[_CONTEXT].ran_on.values())
            message = Message(
                case_id=item.stash[_CASE].id,
                environment=ran_on[0] if len(ran_on) == 1 else self.environment,
                selected=self.selected,
                sku_run=self.sku_run,
                refusal=self.refusal,
                record=self._record(item, call, report) if ended else None,
            )
            report.conformance = message.model_dump_json()  # type: ignore[attr-defined]
        return report

    def _record(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> CaseRecord:
        """Also brings pytest's own report into line with the record."""
        case, error = item.stash[_CASE], call.excinfo.value if call.excinfo else None
        if error and not isinstance(error, DeviceLost):
            try:
                require_live_device(self.environment.device, case.id)
            except DeviceLost as lost:
                error = lost
        self.device_lost |= isinstance(error, DeviceLost)
        record = outcomes.finished(case.id, item.stash[_CONTEXT].records, error)
        if len(devices := item.stash[_CONTEXT].ran_on) > 1:
            record.warnings += (f"its checks ran on several devices: {', '.join(devices)}",)

        if record.outcome in ("crashed", "xpassed"):
            vars(report).pop("wasxfail", None)
            report.outcome, report.longrepr = "failed", report.longrepr if error else record.reason
        elif record.outcome == "xfailed":
            report.outcome, report.wasxfail = "skipped", record.reason
        elif report.skipped and hasattr(report, "wasxfail"):
            record = record.model_copy(update={"outcome": "xfailed", "reason": f"pytest xfail: {report.wasxfail}"})
        elif isinstance(report.longrepr, tuple):  # a skip belongs to the test's line, not to ours
            report.longrepr = str(item.path), (item.location[1] or 0) + 1, report.longrepr[2]
        elif report.failed and not error:
            record = record.model_copy(update={"outcome": "xpassed", "reason": str(report.longrepr)})
        if isinstance(error, Mismatch) and case.operation != "user":
            report.longrepr = f"{case.id}: {error}"
        return record
