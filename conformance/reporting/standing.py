"""Decides which results of several runs still count. It is a pure function of what the runs recorded.

1. Within one CI run, a failure or an unfinished step stands, unless the same job was retried.
2. Otherwise a later result replaces an earlier one of the same test, on the same device and in the same folder.
3. A later run that finished, and selected nothing, replaces all that its project recorded for the same paths.
"""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath

from conformance.catalogue import DEPTHS
from conformance.core.records import RED, Environment, Report
from conformance.reporting.store import Stored, time_of


def device_of(environment: Environment) -> Hashable:
    """One device, with one set of libraries."""
    versions = frozenset(item for item in environment.versions.items() if item[0] != "conformance")
    return environment.origin, environment.sku, environment.name, environment.device, environment.uuid, versions


def model_of(environment: Environment) -> Hashable:
    """Shards and retries run on any host of a pool, so the GPU's number, the driver and the kind of CPU may differ."""
    libraries = frozenset(item for item in environment.versions.items() if item[0] != "driver")
    return environment.origin, environment.sku, "" if environment.device == "cpu" else environment.name, libraries


@dataclass(frozen=True, eq=False)
class Step:
    """One run of pytest on one device. `head` is its report without the cases.

    `tests` has the case id of each test, by its node id, or for a built-in case by that id. `failed` holds the tests
    that were red or hid a failure.
    """

    path: Path
    started: tuple[datetime, int]
    head: Report
    tests: Mapping[str, str]
    failed: frozenset[str]

    @staticmethod
    def of(stored: Stored) -> "Step":
        report = stored.report
        tests = {sys.intern(each.test): sys.intern(each.id) for each in report.cases}
        failed = frozenset(each.test for each in report.cases if each.outcome in RED or each.swallowed or each.reruns)
        head = report.model_copy(update={"cases": [], "planned": [] if report.complete else report.planned})
        return Step(stored.path, (time_of(report.created, stored.path), report.order), head, tests, failed)

    @property
    def place(self) -> Hashable:
        return self.path.resolve().parent, device_of(self.head.environment)

    @property
    def is_whole(self) -> bool:
        return self.head.complete and not self.head.selection

    def searched(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(each) for each in self.head.paths)


@dataclass(frozen=True)
class Standing:
    """What still counts of a step. `vouches` is true while it is the latest word on which tests its paths hold."""

    tests: frozenset[str]
    is_unfinished: bool
    vouches: bool

    def __bool__(self) -> bool:
        return bool(self.tests) or self.is_unfinished or self.vouches


def standing(steps: Sequence[Step]) -> dict[Step, Standing]:
    """The steps in the order in which they started, each with what still counts of it."""
    ordered = sorted(steps, key=lambda step: (step.started, step.path))
    in_place: dict[Hashable, list[Step]] = defaultdict(list)
    in_job: dict[Hashable, list[Step]] = defaultdict(list)
    found = {}
    for step in reversed(ordered):
        head = step.head
        later, of_the_job = in_place[step.place], in_job[head.ci_run, head.job, model_of(head.environment)]
        beside = [each for each in later if head.ci_run and each.head.ci_run == head.ci_run]
        retries = [each for each in of_the_job if head.ci_run and each.head.attempt > head.attempt]
        found[step] = _what_stands(step, [each for each in later if each not in beside], beside, retries)
        # A report of release 0.2 or earlier names no project. It held all that counted when it was written.
        if head.project:
            later.append(step)
            of_the_job.append(step)
    return {step: found[step] for step in ordered}


def dispensable(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps of which nothing counts, and without which no replaced result would count again."""
    stands = standing(steps)
    for step in [each for each in stands if not stands[each]]:
        without = standing([each for each in stands if each is not step])
        if all(
            (now.tests, now.is_unfinished) == (stands[each].tests, stands[each].is_unfinished)
            for each, now in without.items()
        ):
            del stands[step]
            yield step


def _what_stands(step: Step, later: Sequence[Step], beside: Sequence[Step], retries: Sequence[Step]) -> Standing:
    """`beside` are the later steps of its own CI run, and `later` those of any other."""
    sweeping = [each for each in later if each.is_whole and _is_of_its_project(each, step) and _is_as_deep(each, step)]
    tests = set(step.tests)
    for other in (*later, *retries):
        tests -= _run_again(step, other)
    for other in beside:
        tests -= _run_again(step, other) - step.failed
    for other in sweeping:
        awaited = set(other.head.awaited)
        tests = {test for test in tests if step.tests[test] in awaited or not _would_have_run(other, step, test)}
    is_redone = any(_searched_as_much(other, step) for other in sweeping)
    if not step.head.project:
        return Standing(frozenset(tests), not step.head.complete and bool(tests or not sweeping), not (later or beside))
    is_unfinished = not (step.head.complete or is_redone or _is_made_up_for(step, [*later, *retries]))
    is_latest = not (later or beside or retries)
    vouches = step.is_whole and not is_redone and not any(_is_the_same_command(step, other) for other in retries)
    return Standing(frozenset(tests), is_unfinished, vouches or is_latest)


def _is_of_its_project(later: Step, step: Step) -> bool:
    return step.head.project in ("", later.head.project)


def _is_as_deep(later: Step, step: Step) -> bool:
    """Only the built-in cases differ between depths."""
    has_built_in_cases = any(test == case for test, case in step.tests.items())
    deeper = DEPTHS[DEPTHS.index(later.head.depth) + 1 :] if later.head.depth in DEPTHS else ()
    return not has_built_in_cases or step.head.depth not in deeper


def _run_again(step: Step, later: Step) -> set[str]:
    """A built-in case is the same test in every project."""
    shared = step.tests.keys() & later.tests.keys()
    return shared if _is_of_its_project(later, step) else {test for test in shared if "::" not in test}


def _would_have_run(later: Step, step: Step, test: str) -> bool:
    return later.searched(test.partition("::")[0]) if "::" in test else _searched_as_much(later, step)


def _searched_as_much(later: Step, step: Step) -> bool:
    return bool(step.head.paths) and all(map(later.searched, step.head.paths))


def _is_the_same_command(step: Step, later: Step) -> bool:
    """Shards differ in what they leave to each other."""
    ours, theirs = (
        (head.project, head.paths, head.selection, head.depth, head.awaited) for head in (step.head, later.head)
    )
    return ours == theirs


def _is_made_up_for(step: Step, others: Sequence[Step]) -> bool:
    """Whether later steps did what an unfinished one left undone."""
    unreached = set(step.head.planned).difference(step.tests.values())
    reached = {case for other in others if _is_of_its_project(other, step) for case in other.tests.values()}
    if unreached and unreached <= reached and not step.head.problems:
        return True
    return any(_is_the_same_command(step, other) and set(step.head.planned) <= _planned(other) for other in others)


def _planned(step: Step) -> set[str]:
    return {*step.head.planned, *step.tests.values()}
