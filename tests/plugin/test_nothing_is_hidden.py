"""An entry excuses only its own fault, and a test that did not run shows as that."""

import resource
import signal
import subprocess
import sys

import pytest

from tests.helpers import child_environment, python
from tests.plugin.project import Project

pytestmark = pytest.mark.integration
ENTRY = "expected_failures:\n  e:\n    tests: ['test_it.py::test_{}']\n    raises: {}\n    evidence: reported\n"
PASSING = "@pytest.mark.sku\ndef test_good():\n    pass\n"


@pytest.fixture
def project(tmp_path, cli):
    return Project(tmp_path, cli)


def test_what_did_not_run_shows_and_a_teardown_takes_nothing_back(project):
    project.write("test_kernels.py", 'pytest.importorskip("not_built")\n' + PASSING)
    project.write("test_plain.py", 'pytest.importorskip("not_built")\n')
    project.write(
        "test_it.py",
        """
pytestmark = pytest.mark.sku
@pytest.mark.xfail(run=False, reason="segfaults")
def test_not_run():
    pass
@pytest.fixture
def skips_at_the_end():
    yield
    pytest.skip("late")
def test_teardown(skips_at_the_end):
    assert 0
""",
    )
    project.run()
    assert project.outcomes == {
        "test_not_run": "unsupported",
        "test_teardown": "failed",
        "user/test_kernels/not_imported": "unsupported",
    }
    assert "not_built" in project.records["user/test_kernels/not_imported"].reason


def test_an_entry_excuses_only_its_own_exception(project):
    project.write(
        "test_it.py",
        """
pytestmark = pytest.mark.sku
def crashing(x):
    raise RuntimeError("no kernel image")
def test_crash():
    cf.check_cast(crashing)
def test_asserted_crash():
    assert cf.check_cast(crashing, raises=False)
def test_expected_crash():
    cf.check_cast(crashing)
def test_behind():
    try:
        cf.assert_gemm_close(wrong, a, a)
    finally:
        raise RuntimeError("out of shared memory")
def test_before():
    with pytest.raises(AssertionError):
        cf.assert_gemm_close(wrong, a, a)
    raise RuntimeError("out of shared memory")
""",
    )
    expected = dict.fromkeys(["crash", "asserted_crash"], "AssertionError")
    expected |= dict.fromkeys(["expected_crash", "behind", "before"], "RuntimeError")
    project.write(
        "mine.yaml", "".join(ENTRY.format(*each).replace("  e:", f"  {each[0]}:") for each in expected.items())
    )
    project.run("--sku-file=mine.yaml")
    assert {name for name, outcome in project.outcomes.items() if outcome == "xfailed"} == {
        "test_expected_crash",
        "test_before",
    }
    assert ("hidden-failure", "test_before") in project.audit("--skus", project.folder / "mine.yaml")


def test_the_printed_entry_bounds_the_error(project):
    project.write(
        "test_it.py",
        """
@pytest.mark.sku
@pytest.mark.parametrize("factor", [1.05, 2, torch.nan])
def test_it(factor):
    x = torch.randn(8, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    out = x.softmax(-1)
    out[7] *= factor
    cf.assert_matches(out, lambda x: x.softmax(-1), x)
""",
    )
    project.run("-k", "1.05")
    project.write("mine.yaml", project.records["test_it[1.05]"].failure.entry.replace("[1.05]", "*"))
    project.run("--sku-file=mine.yaml")
    assert project.outcomes == {"test_it[1.05]": "xfailed", "test_it[2]": "failed", "test_it[nan]": "failed"}


def test_a_report_of_another_commit_does_not_do_for_this_one(project):
    project.write("test_it.py", PASSING)
    python("-m", "pytest", cwd=project.folder, env={"GITHUB_RUN_ID": "6", "GITHUB_SHA": "aaa"})
    for commit, status in (("aaa", 0), ("bbb", 1)):
        now = {"GITHUB_RUN_ID": "7", "GITHUB_SHA": commit}
        audit = python("-m", "conformance", "audit", "reports", "--require=cpu", cwd=project.folder, env=now)
        assert audit.returncode == status


def test_a_full_disk_leaves_every_report_readable(project):
    def little_space():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    project.write("test_bad.py", PASSING.replace("pass\n", "assert 0\n"))
    project.write("test_it.py", "".join(PASSING.replace("good", str(number)) for number in range(40)))
    project.run("test_bad.py")
    command, environment = [sys.executable, "-B", "-m", "pytest", "test_it.py"], child_environment()
    done = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, preexec_fn=little_space)
    assert done.returncode and b"cannot write" in done.stdout and b"It did not reach" in done.stdout
    assert project.outcomes["user/test_bad/test_good"] == "failed" and not project.report.complete
