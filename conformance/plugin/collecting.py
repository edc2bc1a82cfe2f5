"""The side of the plugin that writes reports. Under xdist it lives in the controller."""

from collections.abc import Generator, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from conformance.core.records import CaseRecord, Environment
from conformance.plugin import project
from conformance.plugin.early_record import EarlyRecord
from conformance.plugin.messages import SHARED_PREFIX, Message, Refusal, report_folder
from conformance.reporting import terminal
from conformance.reporting.closing import closing_lines
from conformance.reporting.steps import device_of
from conformance.reporting.writer import ReportWriter, claim
from conformance.skus.loading import shipped_registry

_DIED = "the process ended while this case was running"


class Collector:
    """A case is on disk as crashed from the moment it begins, so that no way of dying can lose or hide it."""

    def __init__(
        self, config: pytest.Config, problems: list[str], show_header: bool, early: EarlyRecord | None
    ) -> None:
        self.early = early
        self.config, self.problems, self.show_header = config, problems, show_header
        self.writers: dict[Hashable, ReportWriter] = {}
        self.running: dict[str, tuple[ReportWriter, str]] = {}
        self.last: Message | None = None
        self.refusal: Refusal | None = None
        self.about = project.about_the_run(config) | {
            "built_in_entries": list(shipped_registry().file.expected_failures)
        }
        self.locks = ExitStack()
        config.add_cleanup(self.locks.close)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "conformance"):
            # xdist's word that the worker died comes in no phase.
            if report.when not in ("setup", "call", "teardown") and (began := self.running.pop(report.nodeid, None)):
                with self._writing():
                    began[0].add(began[0].begun[began[1]])
            return
        self.last = message = Message.model_validate_json(report.conformance)
        self.refusal = self.refusal or message.refusal
        if self.refusal:
            return
        if message.planned:
            self.about |= {"planned": message.planned, "awaited": message.left_to_other_shards}
        with self._writing():
            writer = self._open_report(message.environment)
            if began := self.running.pop(report.nodeid, None):
                began[0].discard(began[1])  # its checks may have chosen another device than the run's
            if message.record:
                writer.add(message.record)
            else:
                writer.begin(CaseRecord(id=message.case_id, node=message.node, outcome="crashed", reason=_DIED))
                self.running[report.nodeid] = writer, message.case_id
            self._discard_the_early_record()

    def _discard_the_early_record(self) -> None:
        if self.early:
            self.early.discard()

    def open_empty_report(self, environment: Environment) -> None:
        with self._writing():
            self._open_report(environment)

    def _open_report(self, environment: Environment) -> ReportWriter:
        if (key := device_of(environment)) not in self.writers:
            depth = self.config.option.sku_depth
            path = claim(report_folder(self.config), environment, self.locks)
            self.writers[key] = ReportWriter(path, environment, depth, **self.about)
            reporter: Any = self.config.pluginmanager.get_plugin("terminalreporter")
            if self.show_header and reporter:
                for line in terminal.header_lines(environment, depth):
                    reporter.write_line(line)
        return self.writers[key]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = f"cannot write {error.filename or report_folder(self.config)}: {error.strerror}"
            self.refusal = Refusal(reason=reason, status=pytest.ExitCode.USAGE_ERROR)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        records = [record for writer in self.writers.values() for record in writer.records.values()]
        complete = self.last is not None and len(records) >= self.last.selected and not self.problems
        for key, writer in list(self.writers.items()):
            if complete and records and not writer.records:
                # Every test chose another device or an emulated GPU, so this report would speak of nothing.
                self.writers.pop(key).path.unlink(missing_ok=True)
                continue
            # Ctrl-C is not the fault of the case that it interrupted.
            writer.begun.clear()
            with self._writing():
                writer.save(complete, list(dict.fromkeys(self.problems)))
                self._discard_the_early_record()
                writer.tidy(self.locks)
        if self.refusal and self.early:
            self.early.explain(self.refusal.reason)
        if workers := getattr(self.config.pluginmanager.get_plugin("dsession"), "nodemanager", None):
            for path in report_folder(self.config).glob(f"{SHARED_PREFIX}{workers.testrunuid}*"):
                path.unlink(missing_ok=True)
        if not self.refusal and self.last and self.last.sku_run and not any(each.executed for each in records):
            self.refusal = Refusal(reason="no check was executed", status=pytest.ExitCode.TESTS_FAILED)
        if self.refusal and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            session.exitstatus = self.refusal.status

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        reached = {case for writer in self.writers.values() for case in writer.records}
        for writer in self.writers.values():
            terminalreporter.section(terminal.printable(writer.environment.title))
            is_emulated = writer.environment.origin == "emulated"
            unreached = [case for case in writer.head.planned if case not in reached]
            for line in closing_lines(list(writer.records.values()), unreached, writer.path, is_emulated):
                terminalreporter.write_line(line)
        if self.refusal:
            terminalreporter.write_line(f"ERROR: {terminal.printable(self.refusal.reason)}", red=True, bold=True)
