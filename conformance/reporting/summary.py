"""What the terminal, Markdown and HTML views all show, worked out once."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from conformance.catalogue import EMULATED_OPERATIONS
from conformance.core.records import ACCUMULATIONS, RED, CaseRecord, Environment, ExpectationResult
from conformance.reporting.store import Stored
from conformance.skus.loading import shipped_registry

_WORST_FIRST = ("crashed", "failed", "xpassed", "xfailed", "passed", "unsupported")
_NEAREST, _SUMMARY_LENGTH = 8, 160
_ENTRIES_HEADING = "expected_failures:\n"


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
        parts = [f"{self.counts[outcome]} {outcome}" for outcome in _WORST_FIRST[:-1] if self.counts[outcome]]
        if warned := sum(bool(each.warnings) for each in self.records):
            parts.append(f"{warned} with warnings")
        return ", ".join(parts)

    @property
    def first_red(self) -> CaseRecord | None:
        return next((each for each in self.records if each.outcome in RED), None)

    @property
    def not_run(self) -> list[str]:
        reasons = Counter(short_reason(each) for each in self.records if not each.executed)
        return [f"{count} not run: {reason}" for reason, count in reasons.most_common()]

    def __str__(self) -> str:
        used = "" if self.used is None else f"{percent(self.used)} of tolerance"
        return "; ".join(filter(None, [self.tally, used, *self.not_run]))


def short_reason(record: CaseRecord) -> str:
    """Why a case was not run, without the explanation that follows a colon."""
    return record.reason.partition(": ")[0] or "no reason was given"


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
    def is_whole(self) -> bool:
        return self.stored.report.complete and not self.stored.report.awaited

    @property
    def gaps(self) -> list[str]:
        """What makes the run itself red, apart from its cases."""
        report = self.stored.report
        gaps = {
            "; ".join(["the run did not finish", *report.problems]): not report.complete,
            f"a shard with {counted(len(report.awaited), 'case')} is missing": bool(report.awaited),
            "it checked nothing": report.checked_nothing,
        }
        return [text for text, applies in gaps.items() if applies]

    @property
    def totals(self) -> str:
        executed, known = sum(each.executed for each in self.records), len(self.known_faults)
        parts = [f"{counted(executed, 'case')} ran", f"{len(self.failures)} red"]
        parts += [counted(known, "known fault")] if known else []
        parts += [f"{len(self.records) - executed} not run"] if executed < len(self.records) else []
        return ", ".join(parts)

    def why_absent(self, case: str) -> str:
        """Why the report lacks a case that another device ran."""
        report = self.stored.report
        if self.environment.origin == "emulated" and case.partition("/")[0] not in EMULATED_OPERATIONS:
            return "only the built-in GEMMs are emulated"
        if case in report.awaited:
            return "its shard is missing"
        if not report.complete:
            return "the run did not finish"
        return f"the run took only {report.selection}" if report.selection else "not among this run's tests"

    @property
    def label(self) -> str:
        origin = "EMULATED" if self.environment.origin == "emulated" else "measured"
        state = "" if self.is_whole else "INCOMPLETE"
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
            "commit": report.commit,
            "CI run": report.ci_run,
            "selection": report.selection,
            "problems": "; ".join(report.problems),
            "from earlier runs": some([each.id for each in self.records if each.carried_from]),
            "notices": "; ".join(environment.notices),
            "file": some([each.name for each in dict.fromkeys([self.stored.path, *self.stored.elsewhere.values()])]),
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
class Cause:
    """Red cases with the same explanation, each with its device. The first stands for them all."""

    number: int
    found: list[tuple[Device, CaseRecord]]

    @property
    def first(self) -> CaseRecord:
        return self.found[0][1]

    @property
    def summary(self) -> str:
        return textwrap.shorten(self.first.explanation, _SUMMARY_LENGTH, placeholder=" ...") or self.first.outcome

    @property
    def listing(self) -> str:
        failure = self.first.failure
        return "\n".join(filter(None, [failure.details, failure.snippet])) if failure else ""


@dataclass(frozen=True)
class Fleet:
    devices: list[Device]

    @staticmethod
    def of(reports: Iterable[Stored]) -> "Fleet":
        devices = sorted(map(Device, reports), key=lambda each: (each.environment.origin != "measured", each.label))
        return Fleet([replace(each, distinction=_distinction(each, devices)) for each in devices])

    @property
    def is_red(self) -> bool:
        return any(each.failures or each.gaps for each in self.devices)

    @property
    def headline(self) -> str:
        """It names the devices, since a report cannot know of one that sent nothing."""
        red = [each for each in self.devices if each.failures or each.gaps]
        skus = some(list(dict.fromkeys(each.environment.sku for each in red or self.devices)), 8)
        if not red:
            return f"No case is red in {counted(len(self.devices), 'run')}, on {skus}."
        cases, runs = sum(len(each.failures) for each in red), sum(bool(each.gaps) for each in red)
        parts = [f"{counted(cases, 'case')} went wrong"] if cases else []
        parts += [f"{counted(runs, 'run')} with results missing"] if runs else []
        return f"RED: {' and '.join(parts)}, on {skus}."

    @property
    def scope(self) -> str:
        """A sentence on what was checked."""
        executed = [each for device in self.devices for each in device.records if each.executed]
        cases, operations = len({each.id for each in executed}), sorted({each.operation for each in executed})
        origins = Counter(each.environment.origin for each in self.devices)
        runs = " and ".join(counted(count, f"{origin} run") for origin, count in origins.items())
        return f"{counted(cases, 'case')} checked in {runs}: {', '.join(operations) or 'none'}."

    @cached_property
    def causes(self) -> list[Cause]:
        """The red cases of all devices, grouped by cause. The commonest is first."""
        groups: dict[tuple[str, str], list[tuple[Device, CaseRecord]]] = defaultdict(list)
        for device in self.devices:
            for record in device.failures:
                groups[record.outcome, without_figures(record.explanation)].append((device, record))
        return [Cause(number, found) for number, found in enumerate(sorted(groups.values(), key=len, reverse=True), 1)]

    def causes_on(self, device: Device) -> list[Cause]:
        return [cause for cause in self.causes if any(each is device for each, _ in cause.found)]

    def cause_of(self, record: CaseRecord) -> Cause:
        return next(cause for cause in self.causes if any(each is record for _, each in cause.found))

    @property
    def entries(self) -> str:
        """The registry entries that the failures suggest, as one text. Each starts with a comment and a heading."""
        texts = [each.failure.entry for cause in self.causes for _, each in cause.found if each.failure]
        bodies = [text.partition(_ENTRIES_HEADING)[2] for text in texts]
        by_name = {body.partition("\n")[0]: body for body in bodies if body}
        return _ENTRIES_HEADING + "\n".join(by_name.values()) if by_name else ""

    @property
    def operations(self) -> list[str]:
        return sorted({operation for device in self.devices for operation in device.operations})

    def absence(self, device: Device, operation: str) -> str:
        """What to say of an operation that only other devices have."""
        cases = sorted({each.id for other in self.devices for each in other.records if each.operation == operation})
        return f"{len(cases)} not run: {device.why_absent(cases[0])}"


def without_figures(text: str) -> str:
    """Two explanations that differ only in their numbers have one cause."""
    return re.sub(r"0x\w+|\d[\d.,e+-]*", "", text)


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


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
