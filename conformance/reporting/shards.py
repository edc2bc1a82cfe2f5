"""Joins the reports of one device's shards into one run, and finds the cases of any shard that is missing."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

from conformance.core.errors import InputError
from conformance.core.records import Report
from conformance.reporting.store import Stored, read_reports

# Where no CI run is recorded, shards start within this time of each other. The runs of two nights do not.
_ONE_RUN = timedelta(hours=12)


@dataclass(frozen=True)
class _Shard:
    """What is needed to tell which reports belong together. `own` leaves out the cases that were carried over."""

    path: Path
    started: datetime
    ci_run: str
    uuid: str
    own: frozenset[str]
    delivered: frozenset[str]

    @staticmethod
    def of(stored: Stored) -> "_Shard":
        report = stored.report
        own = frozenset(sys.intern(each.id) for each in report.cases if not each.carried_from)
        delivered = frozenset(sys.intern(each.id) for each in report.cases).difference(report.awaited)
        started = time_of(report.created, stored.path)
        return _Shard(stored.path, started, report.ci_run, report.environment.uuid or "", own, delivered)


def read_runs(paths: Iterable[Path]) -> Iterator[Stored]:
    """Each file is read twice, so that a year of reports need not be in memory at once."""
    groups: dict[Hashable, list[_Shard]] = defaultdict(list)
    for stored in read_reports(paths):
        groups[_shared_by_shards(stored.report)].append(_Shard.of(stored))
    for group in groups.values():
        for batch in _batches(group):
            yield from _runs(batch)


def time_of(text: str, path: Path) -> datetime:
    try:
        time = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise InputError(f"{path}: {text!r} is not a date and time") from None
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _shared_by_shards(report: Report) -> Hashable:
    """Shards run on any host of a pool, so the GPU's number and UUID, the driver and the kind of CPU may differ."""
    where = report.environment
    libraries = frozenset((name, version) for name, version in where.versions.items() if name != "driver")
    model = "" if where.device == "cpu" else where.name
    return where.origin, where.sku, model, libraries, report.depth, report.commit, report.ci_run


def _batches(group: Sequence[_Shard]) -> list[list[_Shard]]:
    batches: list[list[_Shard]] = []
    for shard in sorted(group, key=lambda each: each.started):
        if batches and (shard.ci_run or shard.started - batches[-1][0].started < _ONE_RUN):
            batches[-1].append(shard)
        else:
            batches.append([shard])
    return batches


def _runs(batch: Sequence[_Shard]) -> Iterator[Stored]:
    """Two reports that ran the same case are two runs, such as those of two GPUs in one host."""
    delivered = {case for shard in batch for case in shard.delivered}
    runs: list[list[_Shard]] = []
    for shard in sorted(batch, key=lambda each: each.uuid):
        run = next((run for run in reversed(runs) if all(shard.own.isdisjoint(other.own) for other in run)), None)
        if run is None:
            runs.append([shard])
        else:
            run.append(shard)
    for run in runs:
        yield _joined(list(read_reports(shard.path for shard in sorted(run, key=lambda each: each.started))), delivered)


def _joined(shards: Sequence[Stored], delivered: set[str]) -> Stored:
    first, reports = shards[0], [each.report for each in shards]
    results = [(record, stored) for stored in shards for record in stored.report.cases]
    # A result of this run replaces one that another shard carried over from an earlier run.
    results.sort(key=lambda pair: (not pair[0].carried_from, pair[0].carried_from))
    latest = {record.id: (record, stored.path) for record, stored in results}
    selections = [each.selection for each in reports]
    joined = {
        # Whichever shard started first, the run keeps one name from night to night.
        "environment": min((each.environment for each in reports), key=lambda each: each.device),
        "cases": [latest[case][0] for case in sorted(latest)] if shards[1:] else first.report.cases,
        "complete": all(each.complete for each in reports),
        "selection": "; ".join(dict.fromkeys(selections)) if all(selections) else "",
        "problems": list(dict.fromkeys(problem for each in reports for problem in each.problems)),
        "awaited": sorted({case for each in reports for case in each.awaited} - delivered),
    }
    elsewhere = {case: path for case, (_, path) in latest.items() if path != first.path}
    return Stored(first.path, first.report.model_copy(update=joined), elsewhere)
