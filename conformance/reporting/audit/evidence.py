"""What stored reports say about the registry's entries."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from conformance.core.records import RED, CaseRecord, Environment, ExpectationResult
from conformance.reporting.audit.findings import Finding
from conformance.reporting.audit.runs import Seen, audit_run
from conformance.reporting.store import Stored
from conformance.skus.expectations import covers, is_past_our_evidence, on_final_releases
from conformance.skus.registry import VERSION_KEYS, Registry
from conformance.skus.schema import RULE_SECTIONS, ExpectedFailure


class Setting(NamedTuple):
    """All that an entry's `when` can tell apart."""

    sku: str
    gpu_name: str
    sm_count: int | None
    versions: tuple[str | None, ...]  # in the order of VERSION_KEYS

    @staticmethod
    def of(environment: Environment) -> "Setting":
        versions = tuple(environment.versions.get(key) for key in VERSION_KEYS)
        return Setting(environment.sku, environment.name, environment.sm_count, versions)

    def __str__(self) -> str:
        return f"{self.sku} (torch {self.versions[0]})"


Sighting = tuple[str, Setting]  # a case id, and where it ran


@dataclass
class Sightings:
    failed: set[Sighting] = field(default_factory=set)
    passed: set[Sighting] = field(default_factory=set)
    # Passes of a shipped entry on a version or a device where we never measured it.
    unmeasured: set[Sighting] = field(default_factory=set)


@dataclass
class Red:
    """A red case: its first result, and the SKUs on which it had that outcome."""

    record: CaseRecord
    stored: Stored
    skus: set[str] = field(default_factory=set)
    cleared_by: list[str] = field(default_factory=list)


class Evidence:
    """An emulated report is no evidence for or against an entry, but a red case in it is still red."""

    def __init__(self, registry: Registry, runs: Iterable[Stored]) -> None:
        self.registry, self.measured, self.emulated = registry, 0, 0
        self.entries: dict[str, Sightings] = defaultdict(Sightings)
        # For a skip, `failed` holds the tests that it skipped.
        self.skips: dict[str, Sightings] = defaultdict(Sightings)
        # By case and outcome: the failures that no entry covers, and the other red cases.
        self.uncovered: dict[tuple[str, str], Red] = {}
        self.red: dict[tuple[str, str], Red] = {}
        self.override_used: dict[str, float] = {}
        # The overrides that were in force for a passing case in which no check took them up.
        self.idle_overrides: dict[str, CaseRecord] = {}
        self.executed: set[str] = set()
        self.unsupported: dict[str, CaseRecord] = {}
        self.nodes: dict[str, str] = {}
        self.depths: set[str] = set()
        self.of_runs: list[Finding] = []
        self.seen: dict[str, list[Seen]] = defaultdict(list)
        self._naming = cache(registry.naming)
        for stored in runs:
            if stored.environment.origin == "emulated":
                self.emulated += 1
                for record in (each for each in stored.report.cases if each.outcome in RED):
                    _add(self.red, record, stored)
            else:
                self.measured += 1
                self._read(stored)
                self.of_runs += audit_run(stored)

    def _read(self, stored: Stored) -> None:
        environment, setting = stored.environment, Setting.of(stored.environment)
        in_scope = {
            (section, name)
            for section in RULE_SECTIONS
            for name, rule in self.registry.rules(section).items()
            if self.registry.in_scope(rule.when, environment)
        }
        self.depths.add(stored.report.depth)
        if any(each.executed for each in stored.report.cases):
            self.seen[environment.sku].append(Seen.of(stored))
        for record in stored.report.cases:
            self.nodes[record.id] = record.node
            entries, skips, overrides = (
                [name for name in self._naming(section, record.id, record.node) if (section, name) in in_scope]
                for section in ("expected_failures", "skips", "overrides")
            )
            for name in skips:
                seen = self.skips[name]
                (seen.passed if record.outcome == "passed" else seen.failed).add((record.node or record.id, setting))
            if record.executed:
                self.executed.add(record.id)
                self._read_outcome(record, stored, setting, entries)
                self._read_overrides(record, overrides)
            else:
                self.unsupported.setdefault(record.id, record)

    def _read_outcome(self, record: CaseRecord, stored: Stored, setting: Setting, applying: list[str]) -> None:
        entries, covered = self.registry.file.expected_failures, False
        for name in applying:
            seen, sighting = self.entries[name], (record.node if entries[name].tests else record.id, setting)
            if _shows_the_fault(record, name, entries[name]):
                seen.failed.add(sighting)
                covered |= covers(entries[name], record)
            # A nightly that passes may already hold a fix which the release of that number lacks.
            elif record.outcome not in ("failed", "crashed") and on_final_releases(entries[name], stored.environment):
                is_past = is_past_our_evidence(self.registry, name, stored.environment)
                (seen.unmeasured if is_past else seen.passed).add(sighting)
        # An xfail whose entry has since been removed or narrowed is a failure again.
        orphaned = record.outcome == "xfailed" and not all(
            any(self._still_excuses(name, each) for name in applying) for each in record.expectations if each.confirmed
        )
        if orphaned or (record.outcome in ("crashed", "failed") and not covered):
            _add(self.uncovered, record, stored)
        elif record.outcome in RED:
            _add(self.red, record, stored)

    def _still_excuses(self, name: str, result: ExpectationResult) -> bool:
        """A release may give a built-in entry a narrower region for the same fault. Older reports must stay green."""
        is_same_fault = result.id == name and self.registry.is_shipped(name, "region")
        return is_same_fault or self.registry.file.expected_failures[name].excuses in (result.region, "everywhere")

    def _read_overrides(self, record: CaseRecord, applying: list[str]) -> None:
        if (tolerance := record.tolerance) and tolerance.override and tolerance.override_used is not None:
            before = self.override_used.get(tolerance.override, 0)
            self.override_used[tolerance.override] = max(before, tolerance.override_used)
        elif not tolerance and record.outcome == "passed":
            self.idle_overrides |= dict.fromkeys(applying, record)


def _add(found: dict[tuple[str, str], Red], record: CaseRecord, stored: Stored) -> None:
    red = found.setdefault((record.id, record.outcome), Red(record, stored))
    red.skus.add(stored.environment.sku)
    red.cleared_by.append(stored.cleared_by.get(record.id, ""))


def _shows_the_fault(record: CaseRecord, name: str, entry: ExpectedFailure) -> bool:
    """The report may be older than the entry, or than its present name."""
    for result in record.expectations:
        if (result.id == name or entry.excuses in (result.region, "everywhere")) and (
            result.confirmed or result.excused
        ):
            return True
    return record.outcome in ("failed", "crashed") and covers(entry, record)
