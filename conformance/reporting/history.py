"""When each case went bad, in a series of nightly runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance.core.records import RED
from conformance.reporting.diff import diff_reports, moved
from conformance.reporting.document import Block, Grid, Listing
from conformance.reporting.store import Stored
from conformance.reporting.summary import some


@dataclass
class Onset:
    """`last_good` is empty for a case that was red in its first run, and `mended` while it is still bad."""

    device: str
    case: str
    first_bad: str
    last_good: str
    versions: dict[str, tuple[str, str]]
    what: str
    mended: str = ""


def onsets(reports: Sequence[Stored]) -> list[Onset]:
    series: dict[str, list[Stored]] = defaultdict(list)
    for stored in sorted(reports, key=lambda each: (each.report.created, each.path)):
        where = stored.environment
        series[f"{where.sku} ({where.origin}, {where.name}, {where.device})"].append(stored)
    return [onset for device, nights in series.items() for onset in _of_one_device(device, nights)]


def _of_one_device(device: str, nights: Sequence[Stored]) -> Iterator[Onset]:
    """A case is held against the last night on which it ran, so that a night that broke off hides nothing."""
    last_run: dict[str, Stored] = {}
    last_date: dict[str, str] = {}
    still_red: dict[str, Onset] = {}
    for night in nights:
        worse: dict[int, dict[str, str]] = {}
        for record in night.report.cases:
            # A result that was carried over counts once. It may be that of an earlier shard of the same night.
            if not record.executed or (record.carried_from and record.carried_from <= last_date.get(record.id, "")):
                continue
            last_date[record.id] = record.carried_from or night.report.created
            before, last_run[record.id] = last_run.get(record.id), night
            if record.id in still_red:
                if record.outcome not in RED:
                    still_red.pop(record.id).mended = night.report.created
                continue
            if before and id(before) not in worse:
                changes = diff_reports(before, night).changes
                worse[id(before)] = {
                    each.case: f"{each.kind}: {each.detail}" for each in changes[::-1] if each.regression
                }
            what = (
                f"{record.outcome}: {record.explanation}"
                if record.outcome in RED
                else worse.get(id(before), {}).get(record.id)
            )
            if what:
                onset = Onset(
                    device,
                    record.id,
                    night.report.created,
                    before.report.created if before else "",
                    moved(before or night, night),
                    what,
                )
                if record.outcome in RED:
                    still_red[record.id] = onset
                yield onset


def blocks(found: Sequence[Onset], reports: int) -> Iterator[Block]:
    groups: dict[tuple[str, ...], list[Onset]] = defaultdict(list)
    for each in found:
        versions = "; ".join(f"{name} {old} -> {new}" for name, (old, new) in each.versions.items())
        groups[
            each.device, each.first_bad, each.last_good or "never", versions or "no version", each.mended or "no"
        ].append(each)
    if groups:
        rows = [(*key, some([each.case for each in same], 8), same[0].what) for key, same in groups.items()]
        yield Grid(["device", "first bad", "last good", "what changed", "fixed", "cases", "the first of them"], rows)
    yield Listing(f"{reports} reports read; a case went bad {len(found)} times.")
