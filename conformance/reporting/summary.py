"""What the terminal, Markdown and HTML views all show, worked out once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from conformance.core.records import ACCUMULATIONS, RED, CaseRecord, Environment, ExpectationResult
from conformance.reporting.store import Stored
from conformance.skus.loading import shipped_registry

_WORST_FIRST = ("crashed", "failed", "xpassed", "xfailed", "passed", "unsupported")
_NEAREST = 8


def percent(share: float | None) -> str:
    if share is None:
        return ""
    return "<0.1%" if 0 < share < 0.001 else ">1000%" if share > 10 else f"{share:.1%}"


def share_used(record: CaseRecord) -> float | None:
    """Under an override, of the overridden tolerance too."""
    if (tolerance := record.tolerance) and tolerance.needed and tolerance.override:
        return tolerance.override_used
    return max(tolerance.used, tolerance.override_used or 0) if tolerance else None


@dataclass(frozen=True)
class Cell:
    """One operation on one device."""

    records: Sequence[CaseRecord]

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(each.outcome for each in self.records)

    @property
    def outcome(self) -> str:
        return next(outcome for outcome in _WORST_FIRST if self.counts[outcome])

    @property
    def used(self) -> float | None:
        return max((share for each in self.records if (share := share_used(each)) is not None), default=None)

    @property
    def tally(self) -> str:
        parts = [f"{self.counts[outcome]} {outcome}" for outcome in _WORST_FIRST if self.counts[outcome]]
        if warned := sum(bool(each.warnings) for each in self.records):
            parts.append(f"{warned} with warnings")
        return ", ".join(parts)

    @property
    def first_red(self) -> CaseRecord | None:
        return next((each for each in self.records if each.outcome in RED), None)

    def __str__(self) -> str:
        return self.tally + ("" if self.used is None else f"; {percent(self.used)} of tolerance")


def by_operation(records: Iterable[CaseRecord]) -> dict[str, Cell]:
    groups = defaultdict(list)
    for record in records:
        groups[record.operation].append(record)
    return {operation: Cell(groups[operation]) for operation in sorted(groups)}


@dataclass(frozen=True)
class KnownFault:
    result: ExpectationResult
    cases: list[str]
    excused: int


def known_faults(records: Iterable[CaseRecord]) -> list[KnownFault]:
    seen: dict[str, list[tuple[str, ExpectationResult]]] = defaultdict(list)
    for record in records:
        for result in record.expectations:
            if result.confirmed or result.excused:
                seen[result.id].append((record.id, result))
        if record.outcome == "xfailed" and not record.expectations:
            marked = ExpectationResult(
                id=record.id, region="everywhere", evidence="reported", strict=False, reason=record.reason
            )
            seen[record.id].append((record.id, marked))
    return [
        KnownFault(pairs[0][1], [case for case, _ in pairs], sum(result.excused for _, result in pairs))
        for pairs in seen.values()
    ]


@dataclass(frozen=True)
class Device:
    """One report, arranged for reading. `distinction` sets it apart from others of the same label."""

    stored: Stored
    distinction: str = ""

    @property
    def environment(self) -> Environment:
        return self.stored.environment

    @property
    def records(self) -> list[CaseRecord]:
        return self.stored.report.cases

    @property
    def subtitle(self) -> str:
        environment = self.environment
        if environment.origin == "emulated":
            entry = shipped_registry().file.skus.get(environment.sku)
            parts = [entry.usual_name if entry else ""]
        else:
            parts = [
                "" if environment.device == "cpu" else environment.name,
                f"torch {environment.versions.get('torch', '?')}",
            ]
        return ", ".join(filter(None, [*parts, self.distinction]))

    @property
    def label(self) -> str:
        origin = "EMULATED" if self.environment.origin == "emulated" else "measured"
        state = "" if self.stored.report.complete else "INCOMPLETE"
        return f"{self.environment.sku} ({', '.join(filter(None, [origin, self.subtitle, state]))})"

    @property
    def facts(self) -> dict[str, str]:
        environment, report = self.environment, self.stored.report
        facts = {
            "origin": environment.origin,
            "device": f"{environment.name} ({environment.device}{', MIG' if environment.mig else ''})",
            "capability": environment.capability,
            "SMs": environment.sm_count,
            "versions": environment.version_line,
            "run": f"{report.created}, depth {report.depth}, {'complete' if report.complete else 'INCOMPLETE'}",
            "accumulation seen": "; ".join(f"{kind} in {some(ids)}" for kind, ids in self.accumulations.items()),
            "selection": report.selection,
            "problems": "; ".join(report.problems),
            "from earlier runs": some([each.id for each in self.records if each.carried_from]),
            "notices": "; ".join(environment.notices),
            "file": self.stored.path.name,
        }
        return {name: str(value) for name, value in facts.items() if value}

    @property
    def accumulations(self) -> dict[str, list[str]]:
        """The cases by the tightest accumulation that explains their results, the loosest kind first."""
        groups = {kind: [each.id for each in self.records if each.accumulation == kind] for kind in ACCUMULATIONS[::-1]}
        return {kind: ids for kind, ids in groups.items() if ids}

    @cached_property
    def operations(self) -> dict[str, Cell]:
        return by_operation(self.records)

    @property
    def failures(self) -> list[CaseRecord]:
        return [each for each in self.records if each.outcome in RED]

    @property
    def nearest(self) -> list[tuple[str, str, str, str]]:
        """Rows of (case, share used, override, rule). Overridden cases always show."""
        judged = sorted((each for each in self.records if each.tolerance), key=lambda each: -(share_used(each) or 0))
        rows = []
        for rank, record in enumerate(judged):
            if (tolerance := record.tolerance) and (rank < _NEAREST or tolerance.override):
                allowed = "none"
                if tolerance.override:
                    allowed = f"{tolerance.derived:.4g} derived; "
                    allowed += f"{tolerance.overridden or 0:.4g} under override {tolerance.override}"
                rows.append((record.id, percent(share_used(record)), allowed, tolerance.rule))
        return rows

    @property
    def known_faults(self) -> list[KnownFault]:
        return known_faults(self.records)

    @property
    def unsupported(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for record in self.records:
            if not record.executed:
                groups[record.reason].append(record.id)
        return groups

    @property
    def warnings(self) -> list[tuple[str, str]]:
        return [(record.id, warning) for record in self.records for warning in record.warnings]


@dataclass(frozen=True)
class Fleet:
    devices: list[Device]

    @staticmethod
    def of(reports: Iterable[Stored]) -> "Fleet":
        devices = sorted(map(Device, reports), key=lambda each: (each.environment.origin != "measured", each.label))
        return Fleet([replace(each, distinction=_distinction(each, devices)) for each in devices])

    @property
    def headline(self) -> str:
        red = sum(len(each.failures) for each in self.devices)
        unfinished = sum(not each.stored.report.complete for each in self.devices)
        idle = sum(not any(record.executed for record in each.records) for each in self.devices)
        counts = {"failed, crashed or unexpectedly passed": red}
        parts = [f"{count} {'case' if count == 1 else 'cases'} {what}" for what, count in counts.items() if count]
        runs = {"did not finish": unfinished, "checked nothing": idle}
        parts += [f"{count} {'run' if count == 1 else 'runs'} {what}" for what, count in runs.items() if count]
        return f"RED: {'; '.join(parts)}." if parts else "No case is red."

    @property
    def operations(self) -> list[str]:
        return sorted({operation for device in self.devices for operation in device.operations})


def _distinction(device: Device, devices: Sequence[Device]) -> str:
    twins = [each for each in devices if each.label == device.label]
    traits: list[Callable[[Device], str]] = [
        *(partial(_version, name) for name in device.environment.versions),
        lambda each: each.environment.device,
        lambda each: each.stored.report.created,
        lambda each: str(each.stored.path),
    ]
    return next((trait(device) for trait in traits if len(set(map(trait, twins))) == len(twins) > 1), "")


def _version(name: str, device: Device) -> str:
    return f"{name} {device.environment.versions.get(name, 'absent')}"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
