"""Findings from the registry held against measured reports."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from conformance import catalogue
from conformance.reporting.audit.evidence import Evidence, Sighting, Sightings, Uncovered
from conformance.reporting.audit.findings import Finding
from conformance.reporting.audit.narrowing import narrowed, upper_bound
from conformance.reporting.summary import percent, some
from conformance.skus.registry import Registry
from conformance.skus.schema import ExpectedFailure, FindingKind
from conformance.skus.source import Place
from conformance.skus.suggesting import Entries, suggested_entry


def audit_reports(registry: Registry, evidence: Evidence) -> Iterator[Finding]:
    for name, entry in registry.file.expected_failures.items():
        for kind, message, fix in _judge_entry(registry, entry, evidence.entries[name]):
            yield Finding(kind, name, registry.source.place("expected_failures", name), message, fix)
    yield from _uncovered(evidence)
    yield from evidence.of_runs
    for name, used in evidence.override_used.items():
        if name in registry.file.overrides and used * registry.file.audit_policy.slack_factor < 1:
            message = f"no measured result used more than {percent(used)} of it"
            yield Finding(
                "slack-override",
                name,
                registry.source.place("overrides", name),
                message,
                "tighten or remove the override",
            )
    yield from _never_ran(registry, evidence)


def missing_runs(
    evidence: Evidence, wanted: Iterable[str], from_junit: set[str], paths: Sequence[Path]
) -> Iterator[Finding]:
    place = Place(str(paths[0]) if paths else "--require", 1)
    if paths and not evidence.measured:
        yield Finding(
            "nothing-checked", "reports", place, "every report is emulated, which is no evidence", "add a measured run"
        )
    for sku in dict.fromkeys(wanted):
        if sku not in evidence.skus | from_junit:
            yield Finding(
                "missing-sku",
                sku,
                place,
                "it is required, and no measured run executed a case on it",
                f"add the report of a {sku} machine",
            )


def _where(sightings: Iterable[Sighting]) -> str:
    return some(sorted({str(setting) for _, setting in sightings}))


def _cases(sightings: Iterable[Sighting]) -> str:
    return some(sorted({case for case, _ in sightings}))


def _judge_entry(registry: Registry, entry: ExpectedFailure, seen: Sightings) -> Iterator[tuple[FindingKind, str, str]]:
    if flaky := seen.failed & seen.passed:
        fix = "give it a witness that fails on every run, or set `evidence: reported`"
        yield "flaky", f"{_cases(flaky)} both fails and passes on {_where(flaky)}", fix
    passed = seen.passed - seen.failed
    if gone := seen.unmeasured - seen.failed:
        fix = narrowed(registry, entry, seen.failed, gone) or "nothing; the entry does no harm where it passes"
        yield "fixed-upstream", f"the fault does not show on {_where(gone)} for {_cases(gone)}", fix
    if not seen.failed and not passed and not gone:
        yield "unconfirmed", "no measured run falls under it", "run its cases on a machine that it applies to"
    elif passed and not seen.failed and not _untried(registry, entry, passed):
        bound = upper_bound(entry, passed)
        fix = f"remove the entry, or keep it for older versions with\n{bound}" if bound else "remove the entry"
        yield "stale", f"it passes wherever it applies: {_where(passed)}", fix
    elif passed:
        elsewhere = f"fails on {_where(seen.failed)}" if seen.failed else "has no measured run elsewhere"
        edit = narrowed(registry, entry, seen.failed, passed)
        fix = edit or "split the entry: no single `cases` and `when` part the failures from the passes"
        yield "too-broad", f"it passes on {_where(passed)} for {_cases(passed)}, and {elsewhere}", fix


def _untried(registry: Registry, entry: ExpectedFailure, passed: set[Sighting]) -> bool:
    """No data is not a pass: SKUs that the entry names, and its cases, must all have run."""
    named = registry.skus_in(entry.when) if entry.when.skus or entry.when.capability else []
    skus, cases = {setting.sku for _, setting in passed}, {case for case, _ in passed}
    return not skus.issuperset(named) or not cases.issuperset(catalogue.matching(entry.cases))


def _uncovered(evidence: Evidence) -> Iterator[Finding]:
    for case, each in evidence.uncovered.items():
        record, skus = each.record, ", ".join(sorted(each.skus))
        entries = _entry_for(each)
        fix = "fix the kernel; no entry can excuse a crash or a fault that no check located"
        if entries:
            fix = "fix the kernel, or add the entry below"
        what = "failed under an entry that no longer applies" if record.outcome == "xfailed" else record.outcome
        place = Place(each.stored_path, _line_of(Path(each.stored_path), case))
        yield Finding("uncovered-failure", case, place, f"{what} on {skus}: {record.explanation}", fix, entries=entries)


def _entry_for(uncovered: Uncovered) -> Entries:
    """An expected failure that covers the case. Empty if none can."""
    record, skus = uncovered.record, sorted(uncovered.skus)
    if record.failure and record.failure.entry:
        entries: Entries = yaml.safe_load(record.failure.entry)["expected_failures"]
        for entry in entries.values():
            entry["when"]["skus"] = skus
        return entries
    regions = [
        *(record.failure.regions if record.failure else ()),
        *(one.region for one in record.expectations if one.confirmed),
    ]
    raised = record.raised[0] if record.outcome == "crashed" and record.raised else "AssertionError"
    keys: dict[str, Any]
    if record.node and (record.raised or (regions and regions[-1].startswith("raises "))):
        raised = raised if record.raised else regions[-1].removeprefix("raises ")
        keys = {"tests": [record.node], "raises": raised, "evidence": "measured"}
    elif regions and record.outcome != "crashed":
        keys = {"cases": [record.id], "region": yaml.safe_load(regions[-1]), "evidence": "reported"}
    else:
        return {}
    return suggested_entry(record.id, uncovered.environment, skus, keys)


def _line_of(path: Path, case: str) -> int:
    with path.open("rb") as lines:
        return next((number for number, line in enumerate(lines, 1) if f'"{case}"'.encode() in line), 1)


def _never_ran(registry: Registry, evidence: Evidence) -> Iterator[Finding]:
    expected = [
        case.id
        for case in catalogue.cases().values()
        if any(map(case.runs_at, evidence.depths & set(catalogue.DEPTHS)))
    ]
    # A project that runs only its own cases is not asked about the built-in ones.
    built_in = any(case in catalogue.cases() for case in evidence.executed | evidence.unsupported.keys())
    if not built_in:
        expected = []
    groups = defaultdict(list)
    for case in dict.fromkeys([*evidence.unsupported, *expected]):
        if case not in evidence.executed:
            groups[evidence.unsupported.get(case, "in no report").partition(":")[0]].append(case)
    for why, cases in groups.items():
        feature = why.removeprefix("needs ")
        fix = (
            f"add a machine with {feature} to the fleet"
            if feature in registry.file.features
            else "run them on some machine"
        )
        subject = f"{len(cases)} cases" if len(cases) > 1 else "1 case"
        yield Finding(
            "never-ran",
            subject,
            registry.source.place("features", feature),
            f"ran on no machine ({why}): {some(cases)}",
            fix,
            tuple(cases),
        )
