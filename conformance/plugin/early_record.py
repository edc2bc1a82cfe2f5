"""The record that a run leaves before it loads conftest.py, so that no way of dying leaves an older report to speak."""

from contextlib import ExitStack, suppress

import pytest

from conformance.core.records import NO_DEVICE
from conformance.plugin import project
from conformance.plugin.messages import report_folder
from conformance.reporting.writer import ReportWriter, claim

_ENDED_EARLY = "it ended before its first test"


class EarlyRecord:
    def __init__(self, config: pytest.Config) -> None:
        options = config.known_args_namespace
        self.locks, self.writer = ExitStack(), None
        config.add_cleanup(self.locks.close)
        # If the folder cannot be written, the run fails for that reason at its first test.
        with suppress(OSError):
            path = claim(report_folder(config, options), NO_DEVICE, self.locks)
            self.writer = ReportWriter(path, NO_DEVICE, options.sku_depth, **project.before_collection(config, options))
            path.touch()  # a full disk still takes an empty file, which is read as such a record
            self.writer.save(complete=False, problems=[_ENDED_EARLY])

    def explain(self, problem: str) -> None:
        if self.writer:
            with suppress(OSError):
                self.writer.save(complete=False, problems=[problem])

    def discard(self) -> None:
        if self.writer:
            self.writer.path.unlink(missing_ok=True)
        self.writer = None
        self.locks.close()
