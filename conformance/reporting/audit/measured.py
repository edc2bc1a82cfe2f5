"""Findings from the registry held against measured reports."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from conformance import catalogue
from conformance.catalogue import runs_in_the_emulator
from conformance.reporting.audit.evidence import Evidence, Red, Sighting, Sightings
from conformance.reporting.audit.findings import Finding
from conformance.reporting.audit.narrowing import narrowed, upper_bound
from conformance.reporting.audit.runs import place_of, what_clears
from conformance.reporting.audit.static import is_users
from conformance.reporting.summary import counted, percent, some
from conformance.skus.registry import Registry
from conformance.skus.schema import RULE_SECTIONS, ExpectedFailure, FindingKind
from conformance.skus.source import Place
from conformance.skus.suggesting import Entries, suggested_entry


def audit_reports(registry: Registry, evidence: Evidence) -> Iterator[Finding]:
    for name, entry in registry.file.expected_failures.items():
        for kind, message, fix in _judge_entry(registry, entry, evidence.entries[name]):
            yield Finding(kind, name, registry.source.place("expected_failures", name), message, fix)
    yield from _skips(registry, evidence)
    yield from _uncovered(evidence)
    yield from _still_red(evidence)
    yield from evidence.of_runs
    yield from _overrides(registry, evidence)
    yield from _dead_patterns(registry, evidence)
    yield from _never_ran(registry, evidence)


def _skips(registry: Registry, evidence: Evidence) -> Iterator[Finding]:
    for name in registry.file.skips:
        seen, place = evidence.skips[name], registry.source.place("skips", name)
        if seen.passed:
            message = f"{_cases(seen.passed)} ran and passed on {_where(seen.passed)}, where it would be skipped"
            yield Finding("too-broad" if seen.failed else "stale", name, place, message, "narrow or remove the entry")
        elif not seen.failed:
            fix = "run its tests on a machine that it applies to"
            yield Finding("unconfirmed", name, place, "no measured run falls under it", fix)


def _overrides(registry: Registry, evidence: Evidence) -> Iterator[Finding]:
    for name in registry.file.overrides:
        place, used = registry.source.place("overrides", name), evidence.override_used.get(name)
        if used is None and name in evidence.idle_overrides:
            message = f"it has no effect: {evidence.idle_overrides[name].id} makes no comparison with a tolerance"
            fix = "call conformance.assert_close in place of torch's, or remove the override"
            yield Finding("unused-override", name, place, message, fix, details=("no effect",))
        elif used is not None and used * registry.file.audit_policy.slack_factor < 1:
            message = f"no measured result used more than {percent(used)} of it"
            yield Finding("slack-override", name, place, message, "tighten or remove the override", details=("slack",))


def _dead_patterns(registry: Registry, evidence: Evidence) -> Iterator[Finding]:
    """A run reports every test that an entry names, whatever the entry's `when` says."""
    own = {case: node for case, node in evidence.nodes.items() if case.startswith(catalogue.USER_PREFIX)}
    live = {pattern for node in own.values() for pattern in registry.test_patterns.naming(node)}
    for section in RULE_SECTIONS:
        for name, rule in registry.rules(section).items():
            dead = [("tests", i) for i, pattern in enumerate(rule.tests) if pattern not in live]
            for i, pattern in enumerate(rule.cases):
                if is_users(pattern) and not any(catalogue.matches([pattern], case) for case in own):
                    dead.append(("cases", i))
            for key, i in dead:
                place, fix = registry.source.place(section, name, key, i), "correct or remove this pattern"
                message = f"{getattr(rule, key)[i]!r} names no test in these reports"
                yield Finding("matches-no-test", name, place, message, fix)


def _still_red(evidence: Evidence) -> Iterator[Finding]:
    for each in evidence.red.values():
        record, skus = each.record, sorted(each.skus)
        fix = "an entry now covers it; run the test again to get a green report"
        if record.outcome == "xpassed":
            fix = "narrow or remove the expected failure, and run the test again"
        elif each.stored.environment.origin == "emulated" and not runs_in_the_emulator(record.id):
            fix = "no entry applies to the model of a GEMM; check any override, and any SKU that you have changed"
        message = f"{record.outcome} on {', '.join(skus)}: {record.explanation}"
        details = tuple(f"{record.outcome} on {sku}" for sku in skus)
        fix += what_clears(*each.cleared_by)
        yield Finding("red-outcome", record.id, place_of(record, each.stored), message, fix, details=details)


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
    for each in evidence.uncovered.values():
        record, skus = each.record, sorted(each.skus)
        entries = _entry_for(each)
        fix = "fix the kernel; no entry can excuse a crash or a fault that no check located"
        if entries:
            fix = "fix the kernel, or add the entry below"
        what = "failed under an entry that no longer applies" if record.outcome == "xfailed" else record.outcome
        place, message = place_of(record, each.stored), f"{what} on {', '.join(skus)}: {record.explanation}"
        details = tuple(f"{record.outcome} on {sku}" for sku in skus)
        fix += what_clears(*each.cleared_by)
        yield Finding("uncovered-failure", record.id, place, message, fix, entries=entries, details=details)


def _entry_for(uncovered: Red) -> Entries:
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
    return suggested_entry(record.id, uncovered.stored.environment, skus, keys)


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
            record = evidence.unsupported.get(case)
            groups[record.reason.partition(":")[0] if record else "in no report"].append(case)
    for why, cases in groups.items():
        feature, first = why.removeprefix("needs "), evidence.unsupported.get(cases[0])
        place, fix = registry.source.place("features", feature), "run them on some machine"
        if feature in registry.file.features:
            fix = f"add a machine with {feature} to the fleet"
        if first and first.skipped_by in registry.file.skips:
            place = registry.source.place("skips", first.skipped_by)
        elif first and first.node:
            place = Place(first.node.partition("::")[0], first.line or 1)
        message = f"ran on no machine ({why}): {some(cases)}"
        yield Finding("never-ran", counted(len(cases), "case"), place, message, fix, tuple(cases), details=(why,))
