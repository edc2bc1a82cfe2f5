"""Joins the results that still count into one run for each device, and finds the cases of any shard that is missing."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from conformance.core.records import RED, CaseRecord
from conformance.reporting.standing import Standing, clearing_run, standing
from conformance.reporting.steps import Step
from conformance.reporting.store import Stored, read_report, read_reports

# Where no CI run is recorded, shards start within this time of each other. The runs of two nights do not.
_ONE_RUN = timedelta(hours=12)


@dataclass
class _Run:
    """Steps that are shown as one run. `cases` has the project of each case id that counts."""

    steps: list[Step] = field(default_factory=list)
    cases: dict[str, str] = field(default_factory=dict)


def read_runs(paths: Iterable[Path], ci_run: str = "") -> Iterator[Stored]:
    """Each file is read twice, so that a year of reports need not be in memory at once."""
    return _runs(list(map(Step.of, read_reports(paths))), ci_run)


def read_nights(paths: Iterable[Path]) -> Iterator[Stored]:
    """As `read_runs`, but for each CI run on its own, so that no night replaces another."""
    for batch in _batches(list(map(Step.of, read_reports(paths)))):
        yield from _runs(batch)


def _batches(steps: Sequence[Step]) -> list[list[Step]]:
    """The steps of each CI run on each model of GPU."""
    groups: dict[Hashable, list[list[Step]]] = defaultdict(list)
    for step in sorted(steps, key=lambda each: each.head.order):
        head = step.head
        batches = groups[step.model, head.commit, head.ci_run]
        if batches and (head.ci_run or step.started - batches[-1][0].started < _ONE_RUN):
            batches[-1].append(step)
        else:
            batches.append([step])
    return [batch for batches in groups.values() for batch in batches]


def _runs(steps: Sequence[Step], ci_run: str = "") -> Iterator[Stored]:
    stands, batches = standing(steps, ci_run), _batches(steps)
    awaited = _awaited(batches)
    batch_of = {step: number for number, batch in enumerate(batches) for step in batch}
    groups: dict[Hashable, list[_Run]] = defaultdict(list)
    for run in _of_each_device(stands):
        groups[batch_of[run.steps[-1]], run.steps[-1].head.depth].append(run)
    for group in groups.values():
        for run in _with_their_shards(group):
            yield _joined(sorted(run.steps, key=lambda step: step.head.order), stands, awaited)


def _awaited(batches: Sequence[Sequence[Step]]) -> dict[Step, set[str]]:
    """The results of an earlier commit or CI run do not stand in for a shard. Those of a later one do."""
    found: dict[Step, set[str]] = {}
    for batch in batches:
        delivered = {case for step in batch for case in set(step.tests.values()).difference(step.head.awaited)}
        found |= {step: set(step.head.awaited) - delivered for step in batch}
    for step, cases in found.items():
        for other in found if cases else ():
            if other.head.order > step.head.order and other.place == step.place:
                cases.difference_update(other.tests.values())
    return found


def _of_each_device(stands: Mapping[Step, Standing]) -> list[_Run]:
    """The steps of one folder and device are one run, unless two projects use the same case id."""
    places: dict[Hashable, list[_Run]] = defaultdict(list)
    for step in filter(stands.__getitem__, stands):
        project, runs = step.head.project or str(step.path), places[step.place]
        cases = {
            step.tests[test]: project if "::" in test or not step.head.project else "" for test in stands[step].tests
        }
        run = next((run for run in runs if all(run.cases.get(case, of) == of for case, of in cases.items())), None)
        if run is None or not step.head.project:
            runs.append(run := _Run())
        run.steps.append(step)
        run.cases |= cases
    return [run for runs in places.values() for run in runs]


def _with_their_shards(group: Sequence[_Run]) -> list[_Run]:
    """Two that have the same case stay two runs, such as those of two GPUs in one host."""
    runs: list[_Run] = []
    for shard in sorted(group, key=lambda each: each.steps[-1].head.environment.uuid or ""):
        run = next((run for run in reversed(runs) if run.cases.keys().isdisjoint(shard.cases)), None)
        if run is None:
            runs.append(run := _Run())
        run.steps += shard.steps
        run.cases |= shard.cases
    return runs


def _joined(steps: Sequence[Step], stands: Mapping[Step, Standing], awaited: Mapping[Step, set[str]]) -> Stored:
    newest, heads = steps[-1], [step.head for step in steps]
    results: dict[str, tuple[CaseRecord, Step]] = {}
    for step in steps:
        has_later = any(other.head.order > step.head.order and other.place == step.place for other in steps)
        is_carried = has_later and not (step.head.ci_run and step.head.ci_run == newest.head.ci_run)
        for record in read_report(step.path).cases:
            if record.test in stands[step].tests and _takes_the_place_of(record, results.get(record.id)):
                record.carried_from = record.carried_from or (step.head.created if is_carried else "")
                results[record.id] = record, step
    unfinished = [step.head for step in steps if stands[step].is_unfinished]
    selections = [step.head.selection for step in steps if step.head.selection and not _is_covered(step, steps)]
    joined = {
        # Whichever shard started first, the run keeps one name from night to night.
        "environment": min((head.environment for head in reversed(heads)), key=lambda each: each.device),
        "cases": [results[case][0] for case in (sorted(results) if steps[1:] else results)],
        "complete": not unfinished,
        "selection": "; ".join(dict.fromkeys(selections)),
        "problems": list(dict.fromkeys(problem for head in unfinished for problem in head.problems)),
        "planned": sorted({*results, *(case for head in unfinished for case in head.planned)}),
        "awaited": sorted({case for step in steps for case in awaited[step]}),
    }
    elsewhere = {case: step.path for case, (_, step) in results.items() if step is not newest}
    commits = frozenset(step.head.commit for record, step in results.values() if record.executed)
    cleared_by = {
        case: clearing_run(step, record.test) for case, (record, step) in results.items() if record.test in step.failed
    }
    cleared_by[""] = "; and ".join(dict.fromkeys(clearing_run(step) for step in steps if stands[step].is_unfinished))
    return Stored(newest.path, newest.head.model_copy(update=joined), elsewhere, commits, cleared_by)


def _is_covered(part: Step, steps: Sequence[Step]) -> bool:
    """Whether a step with no filter ran all that this one chose from."""
    unfiltered = [step for step in steps if not step.head.selection and step.is_of_the_project_of(part)]
    return any(all(map(step.searched, part.head.paths)) for step in unfiltered)


def _takes_the_place_of(record: CaseRecord, earlier: tuple[CaseRecord, Step] | None) -> bool:
    """Where two results of one case count, as within a CI run, the worse is shown."""

    def badness(each: CaseRecord) -> tuple[bool, bool, bool]:
        return each.outcome in RED, bool(each.swallowed), bool(each.reruns)

    return earlier is None or badness(record) >= badness(earlier[0])
