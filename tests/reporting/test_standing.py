"""No failure disappears from a folder of reports, except by the rules in docs/ci.md. Every report here is made up."""

import os
import shutil
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from typer.testing import CliRunner

from conformance.cli import app
from conformance.core.records import NO_DEVICE, RED, CaseRecord
from conformance.reporting.shards import read_nights, read_runs
from conformance.reporting.store import read_report
from conformance.reporting.writer import ReportWriter, claim
from tests.helpers import gpu

TESTS = ("a/test_a.py::one", "a/test_a.py::two[x]", "a/test_a.py::two[y]", "b/test_b.py::one")


@dataclass(frozen=True)
class Command:
    project: str = ".."
    path: str = "."
    selection: str = ""
    ci_run: str = ""
    job: str = "test"
    attempt: int = 1
    depth: str = "quick"
    sku: str = "hopper"
    torch: str = "2.13.0"
    minutes_ahead: int = 0


def run(folder, command, outcomes, left=(), killed_after=None, **about):
    """`outcomes` is by node id, and `left` has the tests of other shards. A kill leaves the next test as crashed."""
    about |= {key: getattr(command, key) for key in ("project", "selection", "ci_run", "job", "attempt")}
    about |= {"paths": [command.path], "planned": [f"user/{node}" for node in outcomes], "root": "root"}
    about["awaited"] = [f"user/{node}" for node in left]
    device = gpu().model_copy(update={"sku": command.sku, "versions": {"torch": command.torch}})
    clock = mock.patch("time.time_ns", return_value=time.time_ns() + command.minutes_ahead * 60 * 10**9)
    with ExitStack() as locks, clock:
        writer = ReportWriter(claim(folder, device, locks), device, command.depth, **about)
        for number, (node, outcome) in enumerate(outcomes.items()):
            mark = f"{command.project} {writer.head.order}"
            writer.begin(CaseRecord(id=f"user/{node}", node=node, outcome="crashed", reason=mark))
            if number == killed_after:
                return
            writer.add(CaseRecord(id=f"user/{node}", node=node, outcome=outcome, reason=mark))
        writer.save(complete=True)
        writer.tidy(locks)


def die_early(folder, command, **about):
    about |= {key: getattr(command, key) for key in ("project", "ci_run", "job", "attempt")}
    with ExitStack() as locks:
        ReportWriter(claim(folder, NO_DEVICE, locks), NO_DEVICE, command.depth, **about).save(complete=False)


def red_in(folder, ci_run=""):
    runs = [stored.report for stored in read_runs([folder], ci_run)]
    red = {(each.reason.split()[0], each.node) for report in runs for each in report.cases if each.outcome in RED}
    return red, all(report.complete for report in runs)


@dataclass(frozen=True, eq=False)
class Event:
    """What one run of pytest did, as the oracle sees it. `gone` are the tests that it looked for and did not find."""

    folder: str
    command: Command
    outcomes: dict
    gone: list
    finished: bool

    def executed(self, node, like):
        ours, theirs = self.command, like.command
        is_deep_enough = (ours.depth, theirs.depth) != ("quick", "full")
        is_comparable = is_deep_enough and (ours.project, ours.sku) == (theirs.project, theirs.sku)
        return is_comparable and (node is None or self.outcomes.get(node, "unsupported") != "unsupported")


def is_cleared(history, failure, node, asking):
    """The rule of docs/ci.md, by brute force over everything that happened."""
    command = failure.command
    of_the_job = [each for each in history if (each.command.ci_run, each.command.job) == (command.ci_run, command.job)]
    times = Counter(each.command.attempt for each in of_the_job if each.executed(node, failure))
    if command.ci_run and any(number > command.attempt and times[number] >= times[command.attempt] for number in times):
        return True
    if asking and asking == command.ci_run:
        return False
    for later in history[history.index(failure) + 1 :]:
        if later.folder != failure.folder or (command.ci_run and later.command.ci_run == command.ci_run):
            continue
        if later.executed(node, failure) or (later.executed(None, failure) and node in later.gone):
            return True
    return False


class Folder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.history = Path(tempfile.mkdtemp()), []
        self.ci_runs, self.ci_run, self.attempts = 0, "", {}
        self.of_ci_runs = 0

    def teardown(self):
        shutil.rmtree(self.folder)

    @rule(in_ci=st.booleans())
    def start_another_run(self, in_ci):
        self.ci_runs += 1
        self.ci_run, self.attempts = str(self.ci_runs) if in_ci else "", {}

    @rule(job=st.sampled_from(["test", "other"]))
    def retry(self, job):
        self.attempts[job] = self.attempts.get(job, 1) + 1

    @rule(job=st.sampled_from(["test", "other"]))
    def die_in_conftest(self, job):
        command = Command("one", ci_run=self.ci_run, job=job, attempt=self.attempts.get(job, 1))
        die_early(self.folder / "x", command)
        self.history.append(Event("x", command, {}, [], False))

    @rule(
        folder=st.sampled_from("xxxy"),
        command=st.builds(
            Command,
            project=st.sampled_from(["one", "one", "two"]),
            path=st.sampled_from([".", ".", "a", "b"]),
            job=st.sampled_from(["test", "test", "other"]),
            depth=st.sampled_from(["quick", "quick", "full"]),
            sku=st.sampled_from(["hopper", "hopper", "hopper", "ada"]),
            torch=st.sampled_from(["2.13.0", "2.14.0"]),
            minutes_ahead=st.sampled_from([0, 0, 10]),
        ),
        outcomes=st.dictionaries(st.sampled_from(TESTS), st.sampled_from(["passed", "failed", "unsupported"])),
        the_rest=st.sampled_from(["are gone", "are not selected", "are left to a shard"]),
        killed_after=st.sampled_from([None, None, None, 0, 1]),
    )
    def step(self, folder, command, outcomes, the_rest, killed_after):
        inside = [node for node in TESTS if command.path in (".", node[0])]
        outcomes = {node: outcome for node, outcome in outcomes.items() if node in inside}
        rest = [node for node in inside if node not in outcomes]
        selection = "-k some" if the_rest == "are not selected" else ""
        command = replace(command, selection=selection, ci_run=self.ci_run, attempt=self.attempts.get(command.job, 1))
        run(self.folder / folder, command, outcomes, rest if the_rest == "are left to a shard" else [], killed_after)
        is_killed = killed_after is not None and killed_after < len(outcomes)
        if is_killed:
            outcomes = dict(list(outcomes.items())[:killed_after]) | {list(outcomes)[killed_after]: "crashed"}
        gone = rest if the_rest == "are gone" and not is_killed else []
        self.history.append(Event(folder, command, outcomes, gone, not is_killed))

    @invariant()
    def shows_just_the_failures_that_stand(self):
        for asking in {"", str(self.ci_runs), str(self.ci_runs - 1)} if self.history else ():
            red, is_complete = red_in(self.folder, asking)
            failures = [(each, node) for each in self.history for node in each.outcomes if each.outcomes[node] in RED]
            standing = [(each, node) for each, node in failures if not is_cleared(self.history, each, node, asking)]
            assert red == {(each.command.project, node) for each, node in standing}
            now = [each for each in self.history if self.ci_run and each.command.ci_run == self.ci_run]
            last_attempts = [each for each in now if each.command.attempt == self.attempts.get(each.command.job, 1)]
            assert not is_complete or all(each.finished for each in [*last_attempts, self.history[-1]])

    @invariant()
    def no_report_of_a_ci_run_is_deleted(self):
        kept = sum(bool(read_report(path).ci_run) for path in self.folder.rglob("*.json"))
        assert kept == sum(bool(each.command.ci_run) for each in self.history)


TestFolder = Folder.TestCase
TestFolder.settings = settings(
    max_examples=int(os.environ.get("CONFORMANCE_HISTORIES", 80)),
    stateful_step_count=12,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
)


def test_a_developer_s_folder_stays_small_and_keeps_the_plain_name(tmp_path):
    for _ in range(3):
        run(tmp_path, Command(), dict.fromkeys(TESTS, "passed"), killed_after=2)
        for _ in range(3):
            run(tmp_path, Command(selection="-k one"), {TESTS[0]: "failed"})
    assert len(list(tmp_path.glob("*.json"))) == 2 and red_in(tmp_path) == ({("..", TESTS[0]), ("..", TESTS[2])}, False)
    run(tmp_path, Command(), {TESTS[1]: "passed"})
    assert [each.name for each in tmp_path.iterdir()] == ["hopper-hopper-cuda0-torch-2.13.0.json"]
    assert red_in(tmp_path) == (set(), True)


def test_a_retry_on_another_host_replaces_its_job_s_failure(tmp_path):
    run(tmp_path / "1", Command(ci_run="7"), dict.fromkeys(TESTS, "failed"), killed_after=1)
    run(tmp_path / "2", Command(ci_run="7", job="other", attempt=2), dict.fromkeys(TESTS, "passed"))
    assert red_in(tmp_path) == ({("..", TESTS[0]), ("..", TESTS[1])}, False)
    run(tmp_path / "3", Command(ci_run="7", attempt=2), dict.fromkeys(TESTS, "passed"))
    assert red_in(tmp_path) == (set(), True)


def test_a_file_that_cannot_be_read_is_left_alone(tmp_path):
    (damaged := tmp_path / "hopper-hopper-cuda0-torch-2.13.0.json").write_text('{"format": "fp8-conf')
    run(tmp_path, Command(), {TESTS[0]: "passed"})
    assert damaged.read_text() == '{"format": "fp8-conf' and len(list(tmp_path.glob("*.json"))) == 2


def test_the_history_keeps_the_nights_of_one_folder_apart(tmp_path):
    for night, outcome in (("1", "failed"), ("2", "passed")):
        run(tmp_path / night, Command(ci_run=night), {TESTS[0]: outcome})
        next((tmp_path / night).glob("*.json")).rename(tmp_path / f"{night}.json")
    assert red_in(tmp_path) == (set(), True)
    assert [stored.report.cases[0].outcome for stored in read_nights([tmp_path])] == ["failed", "passed"]


def test_a_retry_of_one_of_two_steps_that_ran_a_test_clears_nothing(tmp_path):
    for outcome in ("passed", "failed"):
        run(tmp_path, Command(ci_run="7"), {TESTS[0]: outcome})
    for is_red in (True, False):
        run(tmp_path, Command(ci_run="7", attempt=2), {TESTS[0]: "passed"})
        assert bool(red_in(tmp_path)[0]) == is_red


def test_an_upgraded_library_clears_a_failure_and_leaves_no_empty_run(tmp_path):
    run(tmp_path, Command(ci_run="1"), {TESTS[0]: "failed", TESTS[1]: "unsupported"})
    run(tmp_path, Command(ci_run="2", torch="2.14.0"), {TESTS[0]: "passed"})
    assert [stored.environment.versions["torch"] for stored in read_runs([tmp_path])] == ["2.14.0"]


def test_an_older_ci_run_that_ends_later_clears_nothing(tmp_path):
    run(tmp_path, Command(ci_run="10"), {TESTS[0]: "failed"})
    run(tmp_path, Command(ci_run="9"), {TESTS[0]: "passed"})
    assert red_in(tmp_path)[0]


def test_ignoring_a_folder_or_skipping_a_file_does_not_count_as_deleting_its_tests(tmp_path):
    run(tmp_path, Command(), dict.fromkeys(TESTS[::3], "failed"))
    run(tmp_path, Command(selection="--ignore b"), {"a/test_a.py::not_imported": "unsupported"}, ignored=["b"])
    assert len(red_in(tmp_path)[0]) == 2
    run(tmp_path, Command(selection="--ignore b"), {TESTS[1]: "passed"}, ignored=["b"])
    assert red_in(tmp_path)[0] == {("..", TESTS[3])}


def test_a_run_that_died_early_is_made_up_for_only_on_the_device_that_it_asked_for(tmp_path):
    die_early(tmp_path, Command(), asked_for="h100", paths=["a"])
    run(tmp_path, Command(), {TESTS[0]: "passed"})
    run(tmp_path, Command(path="b"), {TESTS[3]: "passed"}, asked_for="h100")
    (unfinished,) = (stored for stored in read_runs([tmp_path]) if not stored.report.complete)
    assert unfinished.cleared_by[""].startswith("a later run that finishes a on h100")
    run(tmp_path, Command(), {TESTS[0]: "passed"}, asked_for="h100")
    assert red_in(tmp_path) == (set(), True) and not list(tmp_path.glob("not-started*"))


def test_the_empty_file_that_a_full_disk_leaves_is_an_unfinished_run(tmp_path):
    run(tmp_path, Command(minutes_ahead=-1), {TESTS[0]: "passed"})
    (tmp_path / "not-started-00.json").touch()
    assert red_in(tmp_path) == (set(), False)
    run(tmp_path, Command(minutes_ahead=1), {TESTS[0]: "passed"})
    assert red_in(tmp_path) == (set(), True)


def test_a_finding_names_the_run_that_would_clear_it(tmp_path):
    run(tmp_path, Command(ci_run="7", depth="full", attempt=0), {TESTS[0]: "failed"})
    printed = " ".join(CliRunner().invoke(app, ["audit", str(tmp_path), "--json"]).output.split())
    assert f"executes {TESTS[0]} on hopper, at depth full or deeper" in printed and "--sku-job" in printed


def test_a_filtered_run_keeps_its_notice_beside_a_run_of_other_tests(tmp_path):
    run(tmp_path, Command(path="a", selection="-k one"), {TESTS[0]: "passed"})
    run(tmp_path, Command(path="b"), {TESTS[3]: "passed"})
    assert [stored.report.selection for stored in read_runs([tmp_path])] == ["-k one"]
