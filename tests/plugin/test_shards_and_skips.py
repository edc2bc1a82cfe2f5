"""Real pytest runs of a project that is sharded, and that keeps its skips in the registry."""

import json

import pytest

from conformance.reporting.shards import read_runs
from conformance.skus.suggesting import entries_text
from tests.helpers import python
from tests.plugin.project import Project

pytestmark = pytest.mark.integration
ENTRY = "reason: It kills the process., link: TRACKER-1, review_by: 2027-06-30"


@pytest.fixture
def project(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, cli)


def test_pytest_split_over_two_folders(project, monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", "abc123")
    monkeypatch.setenv("GITHUB_RUN_ID", "7")
    tests = "".join(f"def test_{name}(): assert {name != 'a'}\n" for name in ("a", "b", "c", "d", "slow"))
    project.write("test_it.py", f"pytestmark = pytest.mark.sku\n{tests}")
    shard = ("--splits=2", "-k", "not slow")
    assert project.run(*shard, "--group=2", "--sku-report=reports/2", "-n2").returncode == 0
    assert "2 cases" in next(row for (kind, _), row in project.audit().items() if kind == "missing-shard")["message"]
    assert project.run(*shard, "--group=1", "--sku-report=reports/1").returncode == 1
    found = project.audit("--require=cpu", "--today", "2026-01-01")
    assert {kind for kind, _ in found} == {"uncovered-failure", "partial-run"}
    assert (found["uncovered-failure", "test_a"]["file"], found["uncovered-failure", "test_a"]["line"]) == (
        "test_it.py",
        6,
    )
    (run,) = read_runs([project.folder / "reports"])
    assert (len(run.report.cases), run.report.commit, run.report.ci_run) == (4, "abc123", "7")


def test_a_skip_keeps_a_test_from_running_and_dead_patterns_are_named(project):
    project.write("pytest.ini", "[pytest]\nsku_files = ours.yaml\nfilterwarnings = error\n")
    project.write("test_it.py", "def test_a(): os._exit(9)\ndef test_b(): pass\n")
    project.write("test_broken.py", "import a_module_for_another_gpu\n")
    project.write(
        "ours.yaml",
        f"""
skips:
  here: {{tests: ["test_it.py::test_a", "test_it.py::test_gone"], when: {{skus: [cpu]}}, {ENTRY}}}
  whole-file: {{tests: [test_broken.py], when: {{skus: [cpu]}}, {ENTRY}}}
  elsewhere: {{tests: ["test_it.py::test_b"], when: {{skus: [h100]}}, {ENTRY}}}
overrides:
  idle: {{tests: ["test_it.py::test_b"], atol: 1, rtol: 1, reason: noisy}}
""",
    )
    run = project.run()
    assert run.returncode == 0 and "'test_it.py::test_gone' names no test" in run.stdout
    assert project.outcomes == {
        "test_a": "unsupported",
        "test_b": "passed",
        "user/test_broken/not_imported": "unsupported",
    }
    assert project.records["test_a"].skipped_by == "here"
    assert set(project.audit()) == {
        ("matches-no-test", "here"),
        ("unconfirmed", "elsewhere"),
        ("unused-override", "idle"),
        ("never-ran", "1 case"),
    }


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_the_wrong_device_fails_a_run_with_no_marked_test(project, workers):
    project.write("test_it.py", "def test_a(): pass\n")
    run = project.run("--sku-require=h100", workers)
    assert run.returncode == 1 and "SKU hopper is required" in run.stdout + run.stderr


def test_the_entries_printed_from_junit_files_do_what_the_conditions_did(project):
    def write(on_cpu):
        project.write(
            "test_it.py",
            f"""
class TestIt(unittest.TestCase):
    @unittest.skipIf({on_cpu}, "needs: a 'GPU'")
    def test_a(self): pass
    def test_b(self): pass
@pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.xfail({on_cpu}, reason="too wide"))])
def test_c(n): assert n == 1 or "GPU" in os.environ
""",
        )

    write('"GPU" not in os.environ')
    for sku, variables in (("cpu", {}), ("h100", {"GPU": "1"})):
        python("-m", "pytest", f"--junitxml={sku}.xml", cwd=project.folder, env=variables)
    files = ("--junit=cpu=cpu.xml", "--junit=h100=h100.xml")
    rows = json.loads(project.cli("audit", *files, "--json")[1])["findings"]
    assert {row["file"] for row in rows} == {"test_it.py"}
    project.write("ours.yaml", "\n".join(entries_text(row["entries"], row["section"]) for row in rows))
    write("False")
    assert project.run("--sku-file=ours.yaml", "--junitxml=cpu.xml").returncode == 0
    assert project.outcomes == {"TestIt/test_a": "unsupported", "test_c[2]": "xfailed"}
    assert "not-in-registry" not in project.cli("audit", *files, "--skus=ours.yaml")[1]
