"""The side of the plugin that writes reports. Under xdist it lives in the controller."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import pytest

from conformance.core.records import CaseRecord, Environment
from conformance.plugin import project
from conformance.plugin.messages import Message, Refusal, report_folder
from conformance.reporting import terminal
from conformance.reporting.closing import closing_lines
from conformance.reporting.writer import Job, ReportWriter, claim, identity

_DIED = "the process ended while this case was running"


class Collector:
    """A case is on disk as crashed from the moment it begins, so that no way of dying can lose or hide it."""

    def __init__(self, config: pytest.Config, problems: list[str], show_header: bool) -> None:
        self.config, self.problems, self.show_header = config, problems, show_header
        self.writers: dict[str, ReportWriter] = {}
        self.running: dict[str, tuple[ReportWriter, str]] = {}
        self.last: Message | None = None
        self.refusal: Refusal | None = None
        self.job = Job(project.commit(config.invocation_params.dir), project.ci_run())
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
        if message.left_to_other_shards:
            self.job = replace(self.job, left_to_other_shards=frozenset(message.left_to_other_shards))
        with self._writing():
            writer = self._open_report(message.environment)
            if began := self.running.pop(report.nodeid, None):
                began[0].discard(began[1])  # its checks may have chosen another device than the run's
            if message.record:
                writer.add(message.record)
            else:
                writer.begin(CaseRecord(id=message.case_id, node=message.node, outcome="crashed", reason=_DIED))
                self.running[report.nodeid] = writer, message.case_id

    def open_empty_report(self, environment: Environment) -> None:
        with self._writing():
            self._open_report(environment)

    def _open_report(self, environment: Environment) -> ReportWriter:
        if (key := identity(environment)) not in self.writers:
            depth = self.config.option.sku_depth
            path, *absorbed = claim(report_folder(self.config), environment, self.locks)
            self.writers[key] = ReportWriter(path, environment, depth, self.job, absorbed)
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

    def _selection(self) -> str:
        """How this run narrowed the tests that its paths hold."""
        options = vars(self.config.option)
        parts = [argument for argument in self.config.args if "::" in argument]
        for flag, key in (
            ("-k", "keyword"),
            ("--deselect", "deselect"),
            ("--ignore", "ignore"),
            ("--ignore-glob", "ignore_glob"),
        ):
            if options.get(key):
                parts.append(f"{flag} {options[key]}")
        if options["markexpr"].strip() not in ("", "sku"):
            parts.append(f"-m {options['markexpr']}")
        if options.get("lf") or options.get("stepwise"):
            parts.append("the last failures")
        return " ".join(parts)

    def _is_gone(self, record: CaseRecord) -> bool:
        """Whether this run would have run the test of an earlier result, if that test were still there."""
        path = self.config.rootpath / record.node.partition("::")[0]
        searched = [(self.config.invocation_params.dir / argument).resolve() for argument in self.config.args]
        return record.operation == "user" and any(map(path.resolve().is_relative_to, searched))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        records = [record for writer in self.writers.values() for record in writer.records.values()]
        complete = self.last is not None and len(records) >= self.last.selected and not self.problems
        selection = self._selection()
        for writer in self.writers.values():
            # Ctrl-C is not the fault of the case that it interrupted.
            writer.begun.clear()
            if complete and not selection:
                writer.forget(self._is_gone)
            with self._writing():
                writer.save(complete, selection, list(dict.fromkeys(self.problems)))
        if not self.refusal and self.last and self.last.sku_run and not any(each.executed for each in records):
            self.refusal = Refusal(reason="no check was executed", status=pytest.ExitCode.TESTS_FAILED)
        if self.refusal and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            session.exitstatus = self.refusal.status

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for writer in self.writers.values():
            terminalreporter.section(terminal.printable(writer.environment.title))
            is_emulated = writer.environment.origin == "emulated"
            for line in closing_lines(list(writer.records.values()), writer.path, is_emulated):
                terminalreporter.write_line(line)
        if self.refusal:
            terminalreporter.write_line(f"ERROR: {terminal.printable(self.refusal.reason)}", red=True, bold=True)
