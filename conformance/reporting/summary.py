"""What the terminal, Markdown and HTML views all show, worked out once."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from conformance.catalogue import EMULATED_OPERATIONS, cases, runs_in_the_emulator
from conformance.core.records import ACCUMULATIONS, RED, CaseRecord, Environment, ExpectationResult
from conformance.reporting.store import Stored
from conformance.skus.expectations import covers
from conformance.skus.loading import shipped_registry
from conformance.skus.registry import Registry
from conformance.skus.schema import ExpectedFailure

_WORST_FIRST = ("crashed", "failed", "xpassed", "xfailed", "passed", "unsupported")
_NEAREST, _SUMMARY_LENGTH = 8, 160
_ENTRIES_HEADING = "expected_failures:\n"
_NOT_REACHED, _SHARD_IS_MISSING = "the run ended before them", "their shard is missing"
# How a diagnosis quotes a line that rounds, and how the emulator lists one that accesses memory wrongly.
_COSTLY_LINE = re.compile(r"from (\S+\.py:\d+) \(`([^`]+)`\)")
_FAULTY_LINE = re.compile(r"^(?:.*/)?([^/\n]+\.py:\d+): (.+)$", re.MULTILINE)
_WITNESS_PATH = re.compile(r"(?<=')[^'\n]*?([\w.-]+\.npz)(?=')")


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


def where_it_is(record: CaseRecord) -> str:
    """The file and line of a user's test. Empty for a built-in case."""
    return record.node.partition("::")[0] + (f":{record.line}" if record.line else "")


def _subject(record: CaseRecord) -> str:
    """A user's test function, or else the operation."""
    return record.node.partition("::")[2].partition("[")[0] or record.operation


def by_operation(records: Iterable[CaseRecord]) -> dict[str, Cell]:
    groups = defaultdict(list)
    for record in records:
        groups[record.operation].append(record)
    return {operation: Cell(groups[operation]) for operation in sorted(groups)}


@dataclass(frozen=True)
class SeenFailure:
    result: ExpectationResult
    cases: list[str]
    excused: int


def expected_failures(records: Iterable[CaseRecord]) -> list[SeenFailure]:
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
        SeenFailure(pairs[0][1], [case for case, _ in pairs], sum(result.excused for _, result in pairs))
        for pairs in seen.values()
    ]


@dataclass(frozen=True)
class Device:
    """One report, arranged for reading. `registry` is today's. `distinction` sets it apart from others of its label."""

    stored: Stored
    registry: Registry | None = None
    distinction: str = ""

    @property
    def environment(self) -> Environment:
        return self.stored.environment

    @property
    def records(self) -> list[CaseRecord]:
        return self.stored.report.cases

    @property
    def gpu_name(self) -> str:
        """The SKU, with the name by which people know it."""
        entry = shipped_registry().file.skus.get(self.environment.sku)
        return f"{self.environment.sku} ({entry.usual_name})" if entry and entry.usual_name else self.environment.sku

    @property
    def short_label(self) -> str:
        return f"emulated {self.environment.sku}" if self.environment.origin == "emulated" else self.environment.sku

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
        outcomes = Counter(each.outcome for each in self.records)
        red = f"{len(self.failures)} red"
        if newer := sum(bool(self.newer_entries(each)) for each in self.failures):
            red += f" (the registry has since gained entries for {newer} of them)"
        parts = [f"{outcomes['passed']} passed"]
        parts += [f"{outcomes['xfailed']} with an expected failure"] if outcomes["xfailed"] else []
        totals = f"{counted(len(self.records) - outcomes['unsupported'], 'case')} ran: {', '.join([*parts, red])}."
        if hidden := sum(bool(each.swallowed) for each in self.records):
            totals += f" In {counted(hidden, 'test')}, a check failed and the test did not."
        if not_run := sum(map(len, self.not_run.values())):
            totals += f" {not_run:,} did not run."
        if selection := self.stored.report.selection:
            totals += f" This is only a selection of the tests: {selection}"
        return totals

    def newer_entries(self, record: CaseRecord) -> dict[str, ExpectedFailure]:
        """The expected failures that apply to this case today, and that its run did not have."""
        if self.registry is None or self.environment.origin == "emulated":
            return {}
        entries = self.registry.applying("expected_failures", self.environment, record.id, record.node)
        # An entry that the run knew of and did not apply was switched off on purpose.
        had = {*(each.id for each in record.expectations), *self.stored.report.built_in_entries}
        return {name: entry for name, entry in entries.items() if name not in had}

    def is_covered(self, record: CaseRecord) -> bool:
        """A report names only the regions that its release knew, so False does not rule it out."""
        return any(covers(entry, record) for entry in self.newer_entries(record).values())

    @cached_property
    def _unreached(self) -> list[str]:
        report, reached = self.stored.report, {each.id for each in self.records}
        return [] if report.complete else sorted(set(report.planned) - reached - set(report.awaited))

    def unreached_in(self, operation: str) -> list[str]:
        """Lines for the cases of an operation that have no record."""
        groups = {_NOT_REACHED: self._unreached, _SHARD_IS_MISSING: self.stored.report.awaited}
        counts = {why: sum(case.startswith(f"{operation}/") for case in cases) for why, cases in groups.items()}
        return [f"{count} not run: {why}" for why, count in counts.items() if count]

    @property
    def planned_operations(self) -> set[str]:
        return {*self.operations, *(case.partition("/")[0] for case in [*self._unreached, *self.stored.report.awaited])}

    def why_absent(self, case: str) -> str:
        """Why the report lacks a case that another device ran."""
        report = self.stored.report
        is_emulable = case.partition("/")[0] in EMULATED_OPERATIONS or runs_in_the_emulator(case)
        if self.environment.origin == "emulated" and not is_emulable and case in cases():
            return "only the built-in GEMMs and Triton kernels are emulated"
        if case in report.awaited:
            return _SHARD_IS_MISSING
        if case in self._unreached:
            return _NOT_REACHED
        return "not selected" if report.selection else "not among this run's tests"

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
            "settings": ", ".join(f"{name}={value}" for name, value in environment.settings.items()),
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
    def expected_failures(self) -> list[SeenFailure]:
        return expected_failures(self.records)

    @cached_property
    def not_run(self) -> dict[str, list[str]]:
        """The cases of the run that did not run, by the reason."""
        groups = defaultdict(list, {_NOT_REACHED: self._unreached, _SHARD_IS_MISSING: self.stored.report.awaited})
        for record in self.records:
            if not record.executed:
                groups[record.reason].append(record.id)
        return {why: cases for why, cases in groups.items() if cases}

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

    def summary_on(self, device: Device) -> str:
        """It names the user's test or the operation, for a link."""
        records = [record for each, record in self.found if each is device]
        operations = ", ".join(dict.fromkeys(map(_subject, records)))
        words = textwrap.shorten(records[0].explanation, _SUMMARY_LENGTH, placeholder=" ...") or records[0].outcome
        return (
            f"{operations}: {words}" if len(records) == 1 else f"{operations}, {len(records)} cases, such as: {words}"
        )

    @property
    def place(self) -> str:
        return where_it_is(self.first)

    @property
    def source_lines(self) -> list[tuple[str, str]]:
        """Pairs of (place, text), for the lines of the kernel that the failure blames."""
        failure = self.first.failure
        return [*_COSTLY_LINE.findall(failure.diagnosis), *_FAULTY_LINE.findall(failure.details)] if failure else []

    @property
    def newer_entries(self) -> dict[str, ExpectedFailure]:
        return {name: entry for device, record in self.found for name, entry in device.newer_entries(record).items()}

    @property
    def others(self) -> list[tuple[str, str, str]]:
        """Rows of (case, device, what it says where its figures differ from the first's)."""
        return [
            (
                record.id,
                device.label,
                "the same" if record.explanation == self.first.explanation else record.explanation,
            )
            for device, record in self.found[1:]
        ]

    @property
    def cover(self) -> str:
        """A sentence, if today's registry expects any of these."""
        names = ", ".join(self.newer_entries)
        if all(device.is_covered(record) for device, record in self.found):
            return f"Today's registry expects this failure, under {names}."
        return (
            names
            and f"Since this run, the registry has gained {names} for such cases. Run again to see if that covers it."
        )

    @property
    def listing(self) -> str:
        """The snippet names the witness where it lies now, beside the report."""
        record, stored = self.first, self.found[0][0].stored
        if not record.failure:
            return ""
        snippet = record.failure.snippet
        if named := _WITNESS_PATH.search(snippet):
            witness = stored.elsewhere.get(record.id, stored.path).resolve().parent / "witnesses" / named[1]
            if witness.is_file():
                snippet = re.sub(f"'{re.escape(named[0])}'", lambda _: repr(str(witness)), snippet)
            else:
                snippet = f"# The witness {named[1]} is not beside this report. Run the case again to get it."
        return "\n".join(filter(None, [record.failure.details, snippet]))


@dataclass(frozen=True)
class Fleet:
    devices: list[Device]

    @staticmethod
    def of(reports: Iterable[Stored], registry: Registry | None = None) -> "Fleet":
        devices = [Device(each, registry) for each in reports]
        devices.sort(key=lambda each: (each.environment.origin != "measured", each.label))
        return Fleet([replace(each, distinction=_distinction(each, devices)) for each in devices])

    @property
    def is_red(self) -> bool:
        return any(each.failures or each.gaps for each in self.devices)

    @property
    def headline(self) -> str:
        """It names the devices, since a report cannot know of one that sent nothing."""
        red = [each for each in self.devices if each.failures or each.gaps]
        skus = some(list(dict.fromkeys(each.short_label for each in red or self.devices)), 8)
        if not red:
            return f"No case is red in {counted(len(self.devices), 'run')}, on {skus}."
        cases, runs = sum(len(each.failures) for each in red), sum(bool(each.gaps) for each in red)
        parts = [f"{counted(cases, 'case')} went wrong"] if cases else []
        parts += [f"{counted(runs, 'run')} with results missing"] if runs else []
        newer = sum(bool(each.newer_entries(record)) for each in red for record in each.failures)
        since = f" The registry has since gained entries for {newer} of those cases." if newer else ""
        return f"RED: {' and '.join(parts)}, on {skus}.{since}"

    @property
    def scope(self) -> str:
        """A sentence on what was checked."""
        executed = [each for device in self.devices for each in device.records if each.executed]
        cases, operations = len({each.id for each in executed}), sorted({each.operation for each in executed})
        operations = ["your own tests" if name == "user" else name for name in operations]
        origins = Counter(each.environment.origin for each in self.devices)
        runs = " and ".join(counted(count, f"{origin} run") for origin, count in origins.items())
        return f"{counted(cases, 'case')} checked in {runs}: {', '.join(operations) or 'none'}."

    @cached_property
    def causes(self) -> list[Cause]:
        """The red cases of all devices, grouped by cause. The commonest is first."""
        groups: dict[tuple[str, ...], list[tuple[Device, CaseRecord]]] = defaultdict(list)
        for device in self.devices:
            for record in device.failures:
                # Two of a user's kernels can fail in the same words for different reasons.
                function = record.node.partition("[")[0]
                groups[
                    record.outcome, function, without_figures(record.explanation.replace(device.environment.sku, ""))
                ].append((device, record))
        return [Cause(number, found) for number, found in enumerate(sorted(groups.values(), key=len, reverse=True), 1)]

    def causes_on(self, device: Device) -> list[Cause]:
        return [cause for cause in self.causes if any(each is device for each, _ in cause.found)]

    def cause_of(self, record: CaseRecord) -> Cause:
        return next(cause for cause in self.causes if any(each is record for _, each in cause.found))

    @property
    def entries(self) -> str:
        """The registry entries that the failures suggest, as one text. Each starts with a comment and a heading."""
        found = [record for cause in self.causes for device, record in cause.found if not device.newer_entries(record)]
        texts = [record.failure.entry for record in found if record.failure]
        bodies = [text.partition(_ENTRIES_HEADING)[2] for text in texts]
        by_name = {body.partition("\n")[0]: body for body in bodies if body}
        return _ENTRIES_HEADING + "\n".join(by_name.values()) if by_name else ""

    @property
    def operations(self) -> list[str]:
        return sorted({operation for device in self.devices for operation in device.planned_operations})

    def absence(self, device: Device, operation: str) -> str:
        """What to say of an operation that only other devices have."""
        if unreached := device.unreached_in(operation):
            return "; ".join(unreached)
        cases = sorted({each.id for other in self.devices for each in other.records if each.operation == operation})
        return f"not run: {device.why_absent(cases[0] if cases else operation)}"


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
