"""No failure disappears from a folder of reports, except by the rules in docs/ci.md. Every report here is made up."""

import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from conformance.core.records import RED, CaseRecord
from conformance.reporting.shards import read_nights, read_runs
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


def run(folder, command, outcomes, left=(), killed_after=None, **about):
    """`outcomes` is by node id, and `left` has the tests of other shards. A kill leaves the next test as crashed."""
    about |= {key: getattr(command, key) for key in ("project", "selection", "ci_run", "job", "attempt")}
    about |= {"paths": [command.path], "planned": [f"user/{node}" for node in outcomes]}
    about["awaited"] = [f"user/{node}" for node in left]
    with ExitStack() as locks:
        writer = ReportWriter(claim(folder, gpu(), locks), gpu(), "quick", **about)
        for number, (node, outcome) in enumerate(outcomes.items()):
            mark = f"{command.project} {writer.head.order}"
            writer.begin(CaseRecord(id=f"user/{node}", node=node, outcome="crashed", reason=mark))
            if number == killed_after:
                return
            writer.add(CaseRecord(id=f"user/{node}", node=node, outcome=outcome, reason=mark))
        writer.save(complete=True)
        writer.tidy(locks)


def red_in(folder):
    runs = [stored.report for stored in read_runs([folder])]
    red = {(each.reason.split()[0], each.node) for report in runs for each in report.cases if each.outcome in RED}
    return red, all(report.complete for report in runs)


class Folder(RuleBasedStateMachine):
    """The model is a list of the failures that must show, each with the command that found it."""

    def __init__(self):
        super().__init__()
        self.folder, self.failures, self.unfinished = Path(tempfile.mkdtemp()), [], []
        self.ci_runs, self.ci_run, self.attempts = 0, "", {}

    def teardown(self):
        shutil.rmtree(self.folder)

    @rule(in_ci=st.booleans())
    def start_another_run(self, in_ci):
        self.ci_runs += 1
        self.ci_run, self.attempts = str(self.ci_runs) if in_ci else "", {}

    @rule(job=st.sampled_from(["test", "other"]))
    def retry(self, job):
        self.attempts[job] = self.attempts.get(job, 1) + 1

    @rule(
        project=st.sampled_from(["../one", "../two"]),
        path=st.sampled_from([".", "a", "b"]),
        job=st.sampled_from(["test", "other"]),
        outcomes=st.dictionaries(st.sampled_from(TESTS), st.sampled_from(["passed", "failed", "unsupported"])),
        the_rest=st.sampled_from(["are gone", "are not selected", "are left to a shard"]),
        killed_after=st.sampled_from([None, None, 0, 1]),
    )
    def step(self, project, path, job, outcomes, the_rest, killed_after):
        inside = [node for node in TESTS if path in (".", node[0])]
        outcomes = {node: outcome for node, outcome in outcomes.items() if node in inside}
        left = [node for node in inside if node not in outcomes and the_rest == "are left to a shard"]
        selection = "-k some" if the_rest == "are not selected" else ""
        command = Command(project, path, selection, self.ci_run, job, self.attempts.get(job, 1))
        run(self.folder, command, outcomes, left, killed_after)
        is_killed = killed_after is not None and killed_after < len(outcomes)
        if is_killed:
            outcomes = dict(list(outcomes.items())[:killed_after]) | {list(outcomes)[killed_after]: "crashed"}
        swept = [] if is_killed or selection else [node for node in inside if node not in left]

        def is_replaced(earlier, node):
            if earlier.project != project:
                return False
            if earlier.ci_run and earlier.ci_run == self.ci_run:
                return earlier.job == job and earlier.attempt < command.attempt and node in outcomes
            return node in outcomes or node in swept

        self.failures = [each for each in self.failures if not is_replaced(*each)]
        self.failures += [(command, node) for node, outcome in outcomes.items() if outcome in RED]
        self.unfinished += [command] if is_killed else []

    @invariant()
    def shows_just_the_failures_that_stand(self):
        if any(self.folder.glob("*.json")):
            red, is_complete = red_in(self.folder)
            assert red == {(command.project, node) for command, node in self.failures}
            now = [each for each in self.unfinished if each.ci_run and each.ci_run == self.ci_run]
            assert not (is_complete and any(each.attempt == self.attempts.get(each.job, 1) for each in now))


TestFolder = Folder.TestCase
TestFolder.settings = settings(
    max_examples=120, stateful_step_count=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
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
