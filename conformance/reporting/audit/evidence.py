"""What stored reports say about the registry's entries. Reports are read once and not kept."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.core.records import CaseRecord, Environment
from conformance.reporting.audit.findings import Finding
from conformance.reporting.audit.runs import audit_run
from conformance.reporting.store import Stored
from conformance.skus.expectations import is_past_our_evidence, on_final_releases
from conformance.skus.registry import VERSION_KEYS, Registry, names
from conformance.skus.schema import ExpectedFailure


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
class Uncovered:
    stored_path: str
    record: CaseRecord
    environment: Environment
    skus: set[str]


class Evidence:
    """Emulated reports are counted, and otherwise ignored."""

    def __init__(self, registry: Registry, reports: Iterable[Stored]) -> None:
        self.registry, self.measured, self.emulated = registry, 0, 0
        self.entries: dict[str, Sightings] = defaultdict(Sightings)
        self.uncovered: dict[str, Uncovered] = {}
        self.override_used: dict[str, float] = {}
        self.executed: set[str] = set()
        self.unsupported: dict[str, str] = {}
        self.depths: set[str] = set()
        self.of_runs: list[Finding] = []
        self.skus: set[str] = set()
        self._naming: dict[tuple[str, str], list[str]] = {}
        for stored in reports:
            if stored.environment.origin == "emulated":
                self.emulated += 1
            else:
                self.measured += 1
                self._read(stored)
                self.of_runs += audit_run(stored)

    def _entries_naming(self, record: CaseRecord) -> list[str]:
        if (key := (record.id, record.node)) not in self._naming:
            entries = self.registry.file.expected_failures
            self._naming[key] = [name for name, entry in entries.items() if names(entry, *key)]
        return self._naming[key]

    def _read(self, stored: Stored) -> None:
        environment, entries = stored.environment, self.registry.file.expected_failures
        setting = Setting.of(environment)
        in_scope = {name for name, entry in entries.items() if self.registry.in_scope(entry.when, environment)}
        # A nightly that passes may already hold a fix which the release of that number lacks.
        conclusive = {name for name in in_scope if on_final_releases(entries[name], environment)}
        past_our_evidence = {name for name in in_scope if is_past_our_evidence(self.registry, name, environment)}
        self.depths.add(stored.report.depth)
        for record in stored.report.cases:
            if not record.executed:
                self.unsupported.setdefault(record.id, record.reason)
                continue
            self.executed.add(record.id)
            self.skus.add(setting.sku)
            applying = [name for name in self._entries_naming(record) if name in in_scope]
            covered = False
            for name in applying:
                sighting = record.node if entries[name].tests else record.id, setting
                if _shows_the_fault(record, name, entries[name]):
                    self.entries[name].failed.add(sighting)
                    covered |= _covers(record, entries[name])
                elif record.outcome in ("passed", "xpassed", "xfailed") and name in conclusive:
                    seen = self.entries[name]
                    (seen.unmeasured if name in past_our_evidence else seen.passed).add(sighting)
            # An xfail whose entry has since been removed or narrowed is a failure again.
            orphaned = record.outcome == "xfailed" and not all(
                any(entries[name].excuses in (each.region, "everywhere") for name in applying)
                for each in record.expectations
                if each.confirmed
            )
            if orphaned or (record.outcome in ("crashed", "failed") and not covered):
                self.uncovered.setdefault(record.id, Uncovered(str(stored.path), record, environment, set())).skus.add(
                    setting.sku
                )
            if (tolerance := record.tolerance) and tolerance.override and tolerance.override_used is not None:
                self.override_used[tolerance.override] = max(
                    self.override_used.get(tolerance.override, 0), tolerance.override_used
                )


def _covers(record: CaseRecord, entry: ExpectedFailure) -> bool:
    if entry.tests:
        return entry.raises.rpartition(".")[2] in record.raised
    return (
        record.outcome == "failed"
        and record.failure is not None
        and entry.excuses in (*record.failure.regions, record.failure.extent)
    )


def _shows_the_fault(record: CaseRecord, name: str, entry: ExpectedFailure) -> bool:
    """The report may be older than the entry, or than its present name."""
    for result in record.expectations:
        if (result.id == name or entry.excuses in (result.region, "everywhere")) and (
            result.confirmed or result.excused
        ):
            return True
    return record.outcome in ("failed", "crashed") and _covers(record, entry)
