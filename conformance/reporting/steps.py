"""One run of pytest on one device, and how it relates to another."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PurePosixPath

from conformance.catalogue import DEPTHS
from conformance.core.records import NOT_IMPORTED, RED, Environment, Report
from conformance.reporting.store import Stored, time_of


def device_of(environment: Environment) -> Hashable:
    """One device, with one set of libraries."""
    versions = frozenset(item for item in environment.versions.items() if item[0] != "conformance")
    return environment.origin, environment.sku, environment.name, environment.device, environment.uuid, versions


def kind_of(environment: Environment) -> Hashable:
    """Shards and retries run on any host of a pool, so the GPU's number and the kind of CPU may differ."""
    return environment.origin, environment.sku, "" if environment.device == "cpu" else environment.name


@dataclass(frozen=True, eq=False)
class Step:
    """One run of pytest on one device. `head` is its report without the cases.

    `tests` has the case id of each test, by its node id, or for a built-in case by that id. `failed` holds the tests
    that were red or hid a failure.
    """

    path: Path
    started: datetime
    head: Report
    tests: Mapping[str, str]
    executed: frozenset[str]
    failed: frozenset[str]

    @staticmethod
    def of(stored: Stored) -> "Step":
        report = stored.report
        tests = {sys.intern(each.test): sys.intern(each.id) for each in report.cases}
        executed = frozenset(sys.intern(each.test) for each in report.cases if each.executed)
        failed = frozenset(each.test for each in report.cases if each.outcome in RED or each.swallowed or each.reruns)
        head = report.model_copy(update={"cases": [], "planned": [] if report.complete else report.planned})
        return Step(stored.path, time_of(report.created, stored.path), head, tests, executed, failed)

    @cached_property
    def folder(self) -> Path:
        return self.path.resolve().parent

    @cached_property
    def place(self) -> Hashable:
        return self.folder, device_of(self.head.environment)

    @cached_property
    def kind(self) -> Hashable:
        return kind_of(self.head.environment)

    @cached_property
    def model(self) -> Hashable:
        """Its kind of device, with its libraries."""
        return self.kind, frozenset(item for item in self.head.environment.versions.items() if item[0] != "driver")

    @cached_property
    def awaited(self) -> frozenset[str]:
        return frozenset(self.head.awaited)

    @property
    def job(self) -> Hashable:
        return self.head.ci_run, self.head.job

    @property
    def has_started(self) -> bool:
        """False if it ended before it knew its device."""
        return bool(self.head.environment.device)

    @property
    def is_whole(self) -> bool:
        """Whether it ran every test that it collected, but for those of other shards."""
        return self.head.complete and (not self.head.selection or bool(self.head.ignored))

    @staticmethod
    def starts_that_reach(path: str) -> list[str]:
        return [path, *map(str, PurePosixPath(path).parents)]

    def searched(self, path: str) -> bool:
        starts = self.starts_that_reach(path)
        is_skipped = any(f"{start}::{NOT_IMPORTED}" in self.tests for start in starts)
        is_ignored = any(fnmatch(start, pattern) for start in starts for pattern in self.head.ignored)
        return any(start in self.head.paths for start in starts) and not is_skipped and not is_ignored

    def is_of_the_project_of(self, earlier: "Step") -> bool:
        """A project that had no name yet was known by its folder, or not at all."""
        return earlier.head.project in ("", self.head.project, self.head.root)

    def shares_the_test(self, earlier: "Step", test: str) -> bool:
        """A built-in case is the same test in every project."""
        return "::" not in test or self.is_of_the_project_of(earlier)

    def is_as_deep_as(self, earlier: "Step") -> bool:
        ours, theirs = self.head.depth, earlier.head.depth
        return ours == theirs or (ours in DEPTHS and theirs in DEPTHS[: DEPTHS.index(ours)])

    def may_answer(self, earlier: "Step") -> bool:
        """Whether this step, which started later in the same folder, can speak to the failures of that one."""
        ours, theirs = self.head, earlier.head
        if ours.ci_run and ours.ci_run == theirs.ci_run:
            return False
        # CI systems count their runs, which is better evidence than the clocks of two hosts.
        if ours.ci_run.isdecimal() and theirs.ci_run.isdecimal() and int(ours.ci_run) < int(theirs.ci_run):
            return False
        # Outside CI, another number is another GPU of the same host, which says nothing about the first.
        is_the_device = self.kind == earlier.kind and (
            bool(ours.ci_run) or ours.environment.device == theirs.environment.device
        )
        return (is_the_device or not earlier.has_started) and self.is_as_deep_as(earlier)

    def is_the_same_command(self, other: "Step") -> bool:
        """Shards differ in what they leave to each other."""
        ours, theirs = ((head.paths, head.selection, head.depth, head.awaited) for head in (self.head, other.head))
        return ours == theirs and other.is_of_the_project_of(self)
