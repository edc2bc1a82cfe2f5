"""The side of the plugin that writes reports. Under xdist it lives in the controller."""

from collections.abc import Generator
from typing import Any

import pytest

from conformance.plugin.messages import Message, Refusal, report_folder
from conformance.records import CaseRecord
from conformance.reporting import terminal
from conformance.reporting.store import ReportWriter, file_name

_DIED = "the process ended while this case was running"


class Collector:
    """A case is on disk as crashed from the moment it begins, so that no way of dying can lose or hide it."""

    def __init__(self, config: pytest.Config, show_header: bool) -> None:
        self.config, self.show_header = config, show_header
        self.writers: dict[str, ReportWriter] = {}
        self.running: dict[str, tuple[ReportWriter, str]] = {}
        self.last: Message | None = None
        self.refusal: Refusal | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "conformance"):
            if report.failed and report.nodeid in self.running:  # xdist's word that the worker died
                del self.running[report.nodeid]
            return
        self.last = message = Message.model_validate_json(report.conformance)
        self.refusal = self.refusal or message.refusal
        if self.refusal:
            return
        writer = self._writer(message)
        if began := self.running.pop(report.nodeid, None):
            began[0].discard(began[1])  # its checks may have chosen another device than the run's
        writer.add(message.record or CaseRecord(id=message.case_id, outcome="crashed", reason=_DIED))
        if not message.record:
            self.running[report.nodeid] = writer, message.case_id
        self._save(writer, complete=False)

    def _writer(self, message: Message) -> ReportWriter:
        name, depth = file_name(message.environment), self.config.option.sku_depth
        key = f"{name} {message.environment.uuid}"
        if key not in self.writers:
            # Workers on several hosts may each have a cuda:0 of one model.
            twins = sum(each.startswith(f"{name} ") for each in self.writers)
            path = report_folder(self.config) / f"{name}{f'-{twins + 1}' if twins else ''}.json"
            self.writers[key] = ReportWriter(path, message.environment, depth)
            reporter: Any = self.config.pluginmanager.get_plugin("terminalreporter")
            if self.show_header and reporter:
                for line in terminal.header_lines(message.environment, depth):
                    reporter.write_line(line)
        return self.writers[key]

    def _save(self, writer: ReportWriter, complete: bool) -> None:
        try:
            writer.save(complete)
        except OSError as error:
            reason = f"cannot write {writer.path}: {error.strerror}"
            self.refusal = Refusal(reason=reason, status=pytest.ExitCode.USAGE_ERROR)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        # Ctrl-C is not the fault of the case that it interrupted.
        for writer, case_id in self.running.values():
            writer.discard(case_id)
        records = [record for writer in self.writers.values() for record in writer.records.values()]
        for writer in self.writers.values():
            self._save(writer, complete=self.last is not None and len(records) >= self.last.selected)
        if not self.refusal and self.last and self.last.sku_run and not any(each.executed for each in records):
            self.refusal = Refusal(reason="no check was executed", status=pytest.ExitCode.TESTS_FAILED)
        if self.refusal and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            session.exitstatus = self.refusal.status

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for writer in self.writers.values():
            terminalreporter.section(terminal.printable(writer.environment.title))
            for line in terminal.closing_lines(list(writer.records.values())):
                terminalreporter.write_line(line)
            terminalreporter.write_line(f"report: {writer.path}")
        if self.refusal:
            terminalreporter.write_line(f"ERROR: {terminal.printable(self.refusal.reason)}", red=True, bold=True)
