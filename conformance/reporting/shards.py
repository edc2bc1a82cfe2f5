"""Joins the reports of one device's shards into one run, and finds the cases of any shard that is missing."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path

from conformance.core.errors import InputError
from conformance.core.records import CaseRecord, Report
from conformance.reporting.store import Stored, read_reports

# Where no CI run is recorded, shards start within this time of each other. The runs of two nights do not.
_ONE_RUN = timedelta(hours=12)


def read_runs(paths: Iterable[Path]) -> list[Stored]:
    groups: dict[Hashable, list[Stored]] = defaultdict(list)
    for stored in read_reports(paths):
        groups[_shared_by_shards(stored.report)].append(stored)
    return [run for group in groups.values() for batch in _batches(group) for run in _runs(batch)]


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


def _started(stored: Stored) -> datetime:
    return time_of(stored.report.created, stored.path)


def _batches(group: Sequence[Stored]) -> list[list[Stored]]:
    batches: list[list[Stored]] = []
    for stored in sorted(group, key=_started):
        if batches and (stored.report.ci_run or _started(stored) - _started(batches[-1][0]) < _ONE_RUN):
            batches[-1].append(stored)
        else:
            batches.append([stored])
    return batches


def _runs(batch: Sequence[Stored]) -> Iterator[Stored]:
    """Two reports that ran the same case are two runs, such as those of two GPUs in one host."""
    delivered = {case for each in batch for case in _ids(each.report.cases).difference(each.report.awaited)}
    runs: list[tuple[list[Stored], set[str]]] = []
    for stored in sorted(batch, key=lambda each: each.environment.uuid or ""):
        own = _ids(each for each in stored.report.cases if not each.carried_from)
        run = next((run for run in reversed(runs) if run[1].isdisjoint(own)), None)
        if run is None:
            runs.append(run := ([], set()))
        run[0].append(stored)
        run[1].update(own)
    for shards, _ in runs:
        yield _joined(sorted(shards, key=_started), delivered)


def _ids(records: Iterable[CaseRecord]) -> set[str]:
    return {each.id for each in records}


def _joined(shards: Sequence[Stored], delivered: set[str]) -> Stored:
    first, reports = shards[0], [each.report for each in shards]
    results = [(record, stored) for stored in shards for record in stored.report.cases]
    # A result of this run replaces one that another shard carried over from an earlier run.
    results.sort(key=lambda pair: (not pair[0].carried_from, pair[0].carried_from))
    latest = {record.id: (record, stored.path) for record, stored in results}
    selections = [each.selection for each in reports]
    joined = {
        "cases": [latest[case][0] for case in sorted(latest)] if shards[1:] else first.report.cases,
        "complete": all(each.complete for each in reports),
        "selection": "; ".join(dict.fromkeys(selections)) if all(selections) else "",
        "problems": list(dict.fromkeys(problem for each in reports for problem in each.problems)),
        "awaited": sorted({case for each in reports for case in each.awaited} - delivered),
    }
    elsewhere = {case: path for case, (_, path) in latest.items() if path != first.path}
    return Stored(first.path, first.report.model_copy(update=joined), elsewhere)
