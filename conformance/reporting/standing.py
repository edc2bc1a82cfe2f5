"""Decides which results of several runs still count. It is a pure function of what the runs recorded.

A failure stands until a later run gives evidence against it; docs/ci.md states the rule. Any other result gives way
to the next one of the same test on the same device.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from conformance.reporting.steps import Step


@dataclass(frozen=True)
class Standing:
    """What still counts of a step. `vouches` is true while it is the latest word on which tests its paths hold.

    `answered_by` are the later steps without which more of it would count.
    """

    tests: frozenset[str]
    is_unfinished: bool
    vouches: bool
    answered_by: frozenset[Step]

    def __bool__(self) -> bool:
        return bool(self.tests) or self.is_unfinished or self.vouches


def standing(steps: Sequence[Step], ci_run: str = "") -> dict[Step, Standing]:
    """The steps in the order in which they started, each with what still counts of it.

    `ci_run` is the CI run that asks. No other run answers its failures for it.
    """
    ordered = sorted(steps, key=lambda step: (step.head.order, step.path))
    later, jobs, found = _Later(), _Jobs(ordered), {}
    for step in reversed(ordered):
        is_asking = bool(ci_run) and step.head.ci_run == ci_run
        found[step] = _what_stands(step, later, jobs, is_asking)
        later.add(step)
    return {step: found[step] for step in ordered}


def dispensable(steps: Sequence[Step]) -> list[Step]:
    """The steps of which nothing counts, and which answer no step that is kept. Those of CI runs are all kept."""
    needed: set[Step] = set()
    for step, stands in standing(steps).items():
        if stands or step.head.ci_run or step in needed:
            needed |= {step, *stands.answered_by}
    return [step for step in steps if step not in needed]


def clearing_run(step: Step, test: str = "") -> str:
    """In words, the run that would clear a step's failure of this test, or without a test, its being unfinished."""
    head = step.head
    device = head.environment.sku
    if not step.has_started:
        device = f"{head.asked_for}, asked for by that name" if head.asked_for else "any device"
    if head.environment.origin == "emulated":
        device = f"emulated {device}"
    what = f"executes {test}" if test else f"finishes {' '.join(head.paths) or 'the tests'}"
    later = f"a later run that {what} on {device}, at depth {head.depth} or deeper, and reports to {step.path.parent}"
    if not head.ci_run:
        return later
    retry = f"a retry of the job {head.job}" if head.attempt else "a retry, once the job is named with --sku-job"
    return f"{later}; within CI run {head.ci_run}, only {retry}"


class _Later:
    """The steps that started after the one in hand, newest first, filed so that no question reads them all."""

    def __init__(self) -> None:
        self.in_folder: dict[Hashable, list[Step]] = defaultdict(list)
        self.places: set[Hashable] = set()
        self._by_test: dict[Hashable, dict[Hashable, Step]] = defaultdict(dict)
        self._by_path: dict[Hashable, list[Step]] = defaultdict(list)

    def add(self, step: Step) -> None:
        head = step.head
        if not head.project:
            return  # it may be of another project
        self.in_folder[step.folder].append(step)
        self.places.add(step.place)
        traits = step.place, head.project, head.root, head.depth, head.ci_run
        for test in step.tests:
            self._by_test[step.place, test].setdefault((head.project, head.root), step)
        for test in step.executed:
            self._by_test[step.folder, step.kind, test].setdefault(traits, step)
        for path in head.paths if step.is_whole else ():
            self._by_path[step.folder, step.kind, path].append(step)

    def that_have(self, step: Step, test: str) -> Iterator[Step]:
        """On the very device, with the same libraries."""
        others = self._by_test.get((step.place, test), {}).values()
        return (other for other in others if other.shares_the_test(step, test))

    def that_executed(self, step: Step, test: str) -> Iterator[Step]:
        others = self._by_test.get((step.folder, step.kind, test), {}).values()
        return (other for other in others if other.shares_the_test(step, test) and other.may_answer(step))

    def that_searched(self, step: Step, paths: Sequence[str]) -> Iterator[Step]:
        """The whole runs of its project, in other CI runs, that collected all of these paths at least as deeply."""
        for start in Step.starts_that_reach(paths[0]) if paths else ():
            for other in self._by_path.get((step.folder, step.kind, start), ()):
                if other.may_answer(step) and other.is_of_the_project_of(step) and all(map(other.searched, paths)):
                    yield other

    def that_lost(self, step: Step, test: str) -> Iterator[Step]:
        """Those that would have collected the test, and no longer have it."""
        paths = [test.partition("::")[0]] if "::" in test else step.head.paths
        others = self.that_searched(step, paths)
        return (other for other in others if test not in other.tests and step.tests[test] not in other.awaited)


class _Jobs:
    """The attempts of each job of each CI run."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._attempts: dict[Hashable, dict[int, list[Step]]] = defaultdict(lambda: defaultdict(list))
        for step in steps:
            if step.head.ci_run and step.head.attempt:
                self._attempts[step.job][step.head.attempt].append(step)

    def retries(self, step: Step) -> list[list[Step]]:
        """For each later attempt, its steps on the same kind of device."""
        attempts = self._attempts.get(step.job, {}) if step.head.attempt else {}
        later = [steps for number, steps in attempts.items() if number > step.head.attempt]
        return [[each for each in steps if each.kind == step.kind or not step.has_started] for steps in later]

    def that_executed(self, step: Step, test: str) -> Iterator[Step]:
        """Where several steps of a job ran one test, a retry that ran it less often may have missed the failing one."""
        for steps in self.retries(step):
            again = [each for each in steps if _executed_as_deeply(each, step, test)]
            own = self._attempts[step.job][step.head.attempt]
            if len(again) >= sum(_executed_as_deeply(each, step, test) for each in own):
                yield from again

    def that_finished(self, step: Step) -> Iterator[Step]:
        for steps in self.retries(step):
            own = self._attempts[step.job][step.head.attempt]
            if len(steps) >= sum(each.kind == step.kind or not step.has_started for each in own):
                yield from _making_up_for(step, [each for each in steps if each.is_as_deep_as(step)])


def _executed_as_deeply(other: Step, step: Step, test: str) -> bool:
    is_alike = other.kind == step.kind and other.shares_the_test(step, test)
    return is_alike and test in other.executed and other.is_as_deep_as(step)


def _what_stands(step: Step, later: _Later, jobs: _Jobs, is_asking: bool) -> Standing:
    retries = [each for steps in jobs.retries(step) for each in steps]
    answers: dict[str, Step] = {}
    for test in step.tests:
        if test in step.failed:
            found = _clearing(step, test, later, jobs, is_asking)
        else:
            found = _replacing(step, test, later, retries)
        if answer := next(found, None):
            answers[test] = answer
    tests = frozenset(step.tests.keys() - answers.keys())
    finishing = [] if step.head.complete else _finishing(step, later, jobs, is_asking)
    answered_by = frozenset([*answers.values(), *finishing])
    is_unfinished = not (step.head.complete or finishing)

    is_latest = step.place not in later.places and not retries
    if is_latest and answered_by and not tests & step.executed:
        # A run with other libraries has answered all that it had to say.
        return Standing(frozenset(), is_unfinished, False, answered_by)
    is_redone = any(other.place == step.place for other in later.that_searched(step, step.head.paths))
    vouches = (
        step.is_whole and bool(step.head.paths) and not is_redone and not any(map(step.is_the_same_command, retries))
    )
    return Standing(tests, is_unfinished, vouches or is_latest, answered_by)


def _clearing(step: Step, test: str, later: _Later, jobs: _Jobs, is_asking: bool) -> Iterator[Step]:
    """The steps that are evidence against a failure."""
    yield from jobs.that_executed(step, test)
    if not is_asking:
        yield from later.that_executed(step, test)
        yield from later.that_lost(step, test)


def _replacing(step: Step, test: str, later: _Later, retries: Sequence[Step]) -> Iterator[Step]:
    """The steps that supersede a result that is no failure. Other libraries give results of their own."""
    yield from later.that_have(step, test)
    yield from (other for other in later.that_lost(step, test) if other.place == step.place)
    for other in retries:
        if other.model == step.model and test in other.tests and other.shares_the_test(step, test):
            yield other


def _finishing(step: Step, later: _Later, jobs: _Jobs, is_asking: bool) -> list[Step]:
    """The steps that together did what an unfinished one left undone."""
    if (retried := list(jobs.that_finished(step))) or is_asking:
        return retried
    if whole := next(later.that_searched(step, step.head.paths), None):
        return [whole]
    return _making_up_for(step, [other for other in later.in_folder[step.folder] if other.may_answer(step)])


def _making_up_for(step: Step, others: Sequence[Step]) -> list[Step]:
    others = [other for other in others if other.is_of_the_project_of(step)]
    if not step.has_started:
        finished = [
            other for other in others if other.head.complete and step.head.asked_for in ("", other.head.asked_for)
        ]
        return [other for other in finished if all(map(other.searched, step.head.paths))][:1]
    if not step.head.paths:
        return [other for other in others if other.is_whole][:1]
    for other in others:
        if step.is_the_same_command(other) and set(step.head.planned) <= {*other.head.planned, *other.tests.values()}:
            return [other]
    unreached = set(step.head.planned).difference(step.tests.values())
    reached = {other.tests[test]: other for other in reversed(others) for test in other.executed}
    return [reached[case] for case in unreached] if unreached <= reached.keys() and not step.head.problems else []
