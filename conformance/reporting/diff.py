"""Did an upgrade change the numerics?"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from conformance.core.cast_map import CastMap, Run
from conformance.core.errors import InputError
from conformance.core.records import ACCUMULATIONS, RED, CaseRecord, Environment
from conformance.reporting.document import Block, Grid, Heading, Listing
from conformance.reporting.store import Stored
from conformance.reporting.summary import Device, some, without_figures

# Another summation order moves the error by some percent. This much is another kind of arithmetic.
GROWTH_LIMIT = 1.5
_RANGES_SHOWN, _CASES_SHOWN = 6, 8


@dataclass(frozen=True)
class Change:
    case: str
    kind: str
    regression: bool
    detail: str


@dataclass(frozen=True)
class Diff:
    old: str
    new: str
    versions: dict[str, tuple[str, str]]
    changes: list[Change]
    compared: int

    @property
    def regressions(self) -> int:
        return sum(each.regression for each in self.changes)

    def blocks(self) -> Iterator[Block]:
        yield Heading(f"{self.old} -> {self.new}", 1)
        differing = [f"{name} {old} -> {new}" for name, (old, new) in self.versions.items()]
        yield Listing(f"What differs: {'; '.join(differing)}" if differing else "No version differs.")
        if self.changes:
            rows = [
                (
                    "error" if same[0].regression else "note",
                    some([each.case for each in same], _CASES_SHOWN),
                    same[0].kind,
                    same[0].detail,
                )
                for same in by_cause(self.changes)
            ]
            yield Grid(["", "cases", "change", "detail"], rows)
        yield Listing(f"{self.compared} cases compared, {len(self.changes)} changes, {self.regressions} regressions.")


def by_cause(changes: Sequence[Change]) -> list[list[Change]]:
    """Changes that differ only in their figures have one cause. Regressions come first, and the widest of each."""
    groups: dict[Hashable, list[Change]] = defaultdict(list)
    for each in changes:
        groups[each.regression, each.kind, without_figures(each.detail.partition("; ")[0])].append(each)
    return sorted(groups.values(), key=lambda same: (not same[0].regression, -len(same)))


def diff_all(old: Sequence[Stored], new: Sequence[Stored]) -> list[Diff]:
    pairs, gone, added = _paired(old, new)
    diffs = [diff_reports(*pair) for pair in pairs]
    diffs += [
        Diff(Device(each).label, "no report", {}, [Change("all", "missing", True, "this device has no new report")], 0)
        for each in gone
    ]
    diffs += [
        Diff("no report", Device(each).label, {}, [Change("all", "added", False, "this device has no old report")], 0)
        for each in added
    ]
    if not any(each.compared or each.regressions for each in diffs):
        raise InputError("nothing could be compared: the reports share no executed case with the same inputs")
    return sorted(diffs, key=lambda each: not each.regressions)


def _paired(
    old: Sequence[Stored], new: Sequence[Stored]
) -> tuple[list[tuple[Stored, Stored]], list[Stored], list[Stored]]:
    """Two lone reports are a pair. Otherwise by device, and where a device has several, by torch version too."""
    if len(old) == len(new) == 1:
        if old[0].environment.origin != new[0].environment.origin:
            raise InputError(f"{old[0].path} and {new[0].path}: one is measured and one emulated")
        return [(old[0], new[0])], [], []
    keys: list[Callable[[Environment], Hashable]] = [
        lambda each: (each.origin, each.sku, each.name, each.device, each.uuid, each.version_line),
        lambda each: (each.origin, each.sku, each.name, each.device, each.version_line),
        lambda each: (each.origin, each.sku, each.name, each.device, each.versions.get("torch")),
        lambda each: (each.origin, each.sku, each.name, each.device, each.uuid),
        lambda each: (each.origin, each.sku, each.name, each.device),
        lambda each: (each.origin, each.sku),
    ]
    pairs, left = [], [list(old), list(new)]
    for key in keys:
        groups: dict[Hashable, tuple[list[Stored], list[Stored]]] = defaultdict(lambda: ([], []))
        for side, reports in enumerate(left):
            for each in reports:
                groups[key(each.environment)][side].append(each)
        for before, after in groups.values():
            if len(before) == len(after) == 1:
                pairs.append((before[0], after[0]))
                left[0].remove(before[0])
                left[1].remove(after[0])
            elif before and after and key is keys[-1]:
                paths = ", ".join(str(each.path) for each in before + after)
                raise InputError(f"cannot tell which of {paths} to compare; name two files")
    return pairs, left[0], left[1]


def _facts(stored: Stored) -> dict[str, str]:
    environment = stored.environment
    return (
        environment.versions
        | environment.settings
        | {"SKU": environment.sku, "device": environment.name, "depth": stored.report.depth}
    )


def moved(old: Stored, new: Stored) -> dict[str, tuple[str, str]]:
    was, now = _facts(old), _facts(new)
    return {key: (was.get(key, "absent"), now.get(key, "absent")) for key in was | now if was.get(key) != now.get(key)}


def diff_reports(old: Stored, new: Stored) -> Diff:
    versions = moved(old, new)
    before, after = ({each.id: each for each in side.report.cases} for side in (old, new))
    changes = [
        change for case in sorted(before | after) for change in _changes(case, before.get(case), after.get(case))
    ]
    if not new.report.complete:
        changes.append(Change("all", "incomplete", True, "the new run did not finish"))
    if new.report.awaited:
        changes.append(Change("all", "incomplete", True, f"a shard is missing, with {some(new.report.awaited)}"))
    compared = sum(_comparable(record, after[case]) for case, record in before.items() if case in after)
    changes.sort(key=lambda each: not each.regression)
    return Diff(Device(old).label, Device(new).label, versions, changes, compared)


def _comparable(old: CaseRecord, new: CaseRecord) -> bool:
    return old.executed and new.executed and old.inputs_digest == new.inputs_digest


def _changes(case: str, old: CaseRecord | None, new: CaseRecord | None) -> Iterator[Change]:
    if old is None or new is None:
        if new and new.executed:
            yield Change(case, "added", new.outcome in RED, f"{new.outcome}. {new.explanation}".strip())
        if old and old.executed:
            yield Change(case, "missing", True, f"was {old.outcome}, and is not in the new report")
        return
    if old.outcome != new.outcome:
        yield Change(case, "outcome", _is_worse(old, new), f"{old.outcome} -> {new.outcome}. {new.explanation}".strip())
    if not (old.executed and new.executed) or "crashed" in (old.outcome, new.outcome):
        return
    if not _comparable(old, new):
        yield Change(case, "not compared", False, "its inputs differ between the two runs")
        return
    was, now = old.policies or {}, new.policies or {}
    policies = [f"{key} policy {was[key]} -> {now[key]}" for key in was if now.get(key, was[key]) != was[key]]
    if old.accumulation and new.accumulation and old.accumulation != new.accumulation:
        looser = ACCUMULATIONS.index(new.accumulation) > ACCUMULATIONS.index(old.accumulation)
        yield Change(case, "accumulation", looser, f"{old.accumulation} -> {new.accumulation}")
    if grown := _growth(old, new):
        yield Change(case, "error grew", True, grown)
    elif old.outputs_digest != new.outputs_digest or policies:
        # A GEMM may change its bits at will. A cast has one right answer, so a change reaches users.
        exact = old.tolerance is None and new.tolerance is None
        fixed = new.mismatched + _excused(new) < old.mismatched + _excused(old)
        detail = "; ".join([*policies, *_ranges(old, new)]) or (
            "outputs differ" if exact else "outputs differ; the error did not grow"
        )
        yield Change(case, "bits changed", exact and not fixed, detail)


def _excused(record: CaseRecord) -> int:
    return sum(each.excused for each in record.expectations)


def _is_worse(old: CaseRecord, new: CaseRecord) -> bool:
    """XPASS is red in a run because the registry needs an edit, but the numerics have improved."""
    rank = {"passed": 0, "xpassed": 0, "xfailed": 1, "failed": 2, "crashed": 3}
    if not old.executed or not new.executed:
        return old.executed or rank[new.outcome] > 1
    return rank[new.outcome] > rank[old.outcome]


def _growth(old: CaseRecord, new: CaseRecord) -> str:
    # Below a tenth of a float32 rounding an error is noise, whatever its ratio to the last one.
    pairs = [
        (now.rms / max(was.rms, 2.0**-24 / 10), was, now) for was, now in zip(old.errors, new.errors, strict=False)
    ]
    ratio, was, now = max(pairs, key=lambda pair: pair[0], default=(0.0, None, None))
    if was is None or now is None or ratio <= GROWTH_LIMIT:
        return ""
    within = "" if new.outcome in RED else ", still within tolerance"
    return f"rms error {was.rms:.2e} -> {now.rms:.2e} at K = {now.k:,} on {now.inputs} inputs{within}"


def _ranges(old: CaseRecord, new: CaseRecord) -> Iterator[str]:
    if not (old.cast_map and new.cast_map):
        return
    try:
        before, after = CastMap.parse(old.cast_map), CastMap.parse(new.cast_map)
        changes = list(before.changes(after))
        lines = [_range(before, run, output) for run, output in changes[:_RANGES_SHOWN]]
    except (ValueError, OverflowError):
        raise InputError(f"damaged report: the cast_map of {old.id} cannot be read") from None
    if changes:
        yield f"{sum(run.count for run, _ in changes):,} of {sum(run.count for run in before.runs):,} inputs changed"
        yield from lines
    if len(changes) > _RANGES_SHOWN:
        yield f"and {len(changes) - _RANGES_SHOWN} more ranges"


def _range(cast: CastMap, run: Run, output: int) -> str:
    first, last = cast.source.value(run.first), cast.source.value(run.last)
    inputs = repr(first) if run.count == 1 or math.isnan(first) else f"{first!r} to {last!r}"
    return f"{inputs} ({run.count:,}): {cast.target.show(run.output)} -> {cast.target.show(output)}"
