"""Ordinary tests under the registry, and a report that always agrees with pytest."""

import pytest
import yaml

from tests.plugin.project import Project

pytestmark = pytest.mark.integration


@pytest.fixture
def project(tmp_path, cli):
    return Project(tmp_path, cli)


ORDINARY = """
@pytest.mark.parametrize("size", [64, 128])
def test_fp8(size):
    torch.testing.assert_close(wrong if size == 128 else right, right)
def test_mended():
    pass
def test_reported():
    pass
def test_other_error():
    raise KeyError("x")
def test_elsewhere():
    assert False
def test_unnamed():
    pass
def test_attention():
    cf.assert_close(right + 0.25, right, atol=0.1, rtol=0)
@pytest.mark.sku
def test_marked():
    assert False
@pytest.mark.sku
@pytest.mark.xfail(reason="ours", raises=KeyError)
def test_own_xfail():
    raise KeyError("x")
class TestOld(unittest.TestCase):
    def test_raises(self):
        raise NotImplementedError("no kernel")
    def test_unsupported(self):
        raise cf.Unsupported("not here")
"""
ENTRIES = """
expected_failures:
  fp8: &entry {tests: "test_it.py::test_fp8[*128]", reason: r, link: T-1, evidence: measured, review_by: 2030-01-01}
  mended: {<<: *entry, tests: test_it.py::test_mended}
  reported: {<<: *entry, tests: test_it.py::test_reported, evidence: reported}
  other: {<<: *entry, tests: test_it.py::test_other_error}
  elsewhere: {<<: *entry, tests: test_it.py::test_elsewhere, when: {skus: [h100]}}
  old: {<<: *entry, tests: test_it.py::TestOld, raises: RuntimeError}
  marked: {cases: user/test_it/test_marked, region: everywhere, reason: r, link: T-1, evidence: reported,
    review_by: 2030-01-01}
overrides:
  attention: {tests: "*::test_attention", factor: 5, reason: r}
"""


@pytest.mark.parametrize("workers", [(), ("-n", "1")])
def test_an_entry_xfails_any_test_with_no_edit_to_it(project, workers):
    project.write("test_it.py", ORDINARY)
    project.write("mine.yaml", ENTRIES)
    project.write("pytest.ini", "[pytest]\nsku_files = mine.yaml\n")
    assert "3 failed, 4 passed, 1 skipped, 4 xfailed" in project.run(*workers).stdout
    assert project.outcomes == {
        "test_fp8[128]": "xfailed",
        "test_mended": "xpassed",
        "test_reported": "passed",
        "test_other_error": "crashed",
        "test_elsewhere": "failed",
        "test_attention": "passed",
        "test_marked": "xfailed",
        "test_own_xfail": "xfailed",
        "TestOld/test_raises": "xfailed",
        "TestOld/test_unsupported": "unsupported",
    }
    tolerance = project.records["test_attention"].tolerance
    assert (tolerance.used, tolerance.override_used) == (2.5, 0.5) and tolerance.needed[1] == 0.00781
    assert 0.25 <= tolerance.needed[0] + 32 * tolerance.needed[1] < 0.251
    assert "rtol 0.00781, 50.0% used" in project.cli("report", project.folder / "reports")[1]

    found = project.audit("--skus", project.folder / "mine.yaml")
    errors = {key for key, row in found.items() if row["severity"] == "error"}
    uncovered = {("uncovered-failure", name) for name in ("test_other_error", "test_elsewhere")}
    assert errors == {("stale", "mended"), ("stale", "reported"), ("red-outcome", "test_mended"), *uncovered}
    # Its suggestion loads as it stands, and covers the failure.
    suggested = found["uncovered-failure", "test_other_error"]["entries"]
    project.write("more.yaml", yaml.safe_dump({"expected_failures": suggested}))
    after = project.audit("--skus", project.folder / "mine.yaml", "--skus", project.folder / "more.yaml")
    assert ("uncovered-failure", "test_other_error") not in after
    assert {kind for kind, subject in after.keys() - found.keys()} == {"missing-reason", "missing-link", "red-outcome"}


HIDING = """
pytestmark = pytest.mark.sku
@pytest.fixture
def breaks_in_teardown():
    yield
    raise RuntimeError("caf\\udce9")
def test_teardown(breaks_in_teardown):
    cf.assert_gemm_close(right, a, a)
@pytest.mark.xfail
def test_bare_xfail():
    cf.assert_gemm_close(wrong, a, a)
def test_swallowed():
    try:
        cf.assert_gemm_close(wrong, a, a)
    except AssertionError:
        pass
def test_ignored():
    cf.assert_gemm_close(wrong, a, a, raises=False)
@pytest.mark.sku(expects_mismatch=True)
def test_on_purpose():
    assert not cf.assert_gemm_close(wrong, a, a, raises=False)
class TestSub(unittest.TestCase):
    def test_subtests(self):
        for out in (wrong, right):
            with self.subTest():
                cf.assert_gemm_close(out, a, a)
attempts = []
def test_rerun():
    attempts.append(1)
    cf.assert_gemm_close(wrong if len(attempts) == 1 else right, a, a)
"""
RERUNS = """
from _pytest.runner import runtestprotocol
def pytest_runtest_protocol(item, nextitem):
    if item.name == "test_rerun":
        runtestprotocol(item, log=False, nextitem=nextitem)
"""


def test_no_failure_is_hidden(project):
    project.write("test_it.py", HIDING)
    project.write("conftest.py", RERUNS)
    assert project.run().returncode == 1
    red = {name: outcome for name, outcome in project.outcomes.items() if outcome != "passed"}
    assert red == {"test_teardown": "crashed", "test_bare_xfail": "xfailed", "TestSub/test_subtests": "failed"}
    assert project.audit().keys() == {
        ("uncovered-failure", "test_teardown"),
        ("uncovered-failure", "TestSub/test_subtests"),
        ("hidden-failure", "test_bare_xfail"),
        ("hidden-failure", "test_swallowed"),
        ("ignored-verdict", "test_ignored"),
        ("passed-on-rerun", "test_rerun"),
    }


@pytest.mark.parametrize(("fixture", "workers"), [("os._exit(9); yield", ()), ("yield; os._exit(9)", ("-n", "1"))])
def test_a_death_in_a_fixture_is_on_record(project, fixture, workers):
    project.write(
        "test_it.py", f"@pytest.fixture\ndef dies():\n    {fixture}\n@pytest.mark.sku\ndef test_a(dies):\n    pass\n"
    )
    assert project.run(*workers).returncode and project.outcomes == {"test_a": "crashed"}


TWO = """
pytestmark = pytest.mark.sku
def test_good():
    cf.assert_gemm_close(right, a, a)
def test_bad():
    cf.assert_gemm_close(wrong, a, a)
"""


def test_a_run_erases_only_what_it_replaces(project):
    project.write("test_it.py", TWO)
    project.run()
    assert project.run("-k", "good").returncode == 0
    assert project.outcomes == {"test_good": "passed", "test_bad": "failed"} and project.report.complete
    assert [bool(each.carried_from) for each in project.report.cases] == [True, False]

    project.write("test_it.py", TWO + "import a_kernel_that_no_longer_builds")
    assert project.run("-m", "sku").returncode == 2
    assert "a_kernel_that_no_longer_builds" in next(
        row["message"] for key, row in project.audit().items() if key[0] == "incomplete-run"
    )

    project.write("test_it.py", TWO.partition("def test_bad")[0])
    assert project.run().returncode == 0 and project.outcomes == {"test_good": "passed"} and not project.audit()


def test_the_entry_that_a_failure_prints_makes_it_an_xfail_and_hides_no_other_fault(project):
    test = """
@pytest.mark.sku
def test_cast():
    cf.check_cast(lambda x: torch.where((x.abs() > 3) & (x.abs() < 5) {}, 0, x)
        .clamp(-448, 448).to(torch.float8_e4m3fn))
@pytest.mark.sku
def test_matmul():
    cf.check_matmul(lambda a, b: a @ b * (1 + (len(a) == 32)), dtype="float32")
"""
    project.write("test_it.py", test.format(""))
    printed = project.run().stdout
    entries = [each.failure.entry.partition("expected_failures:")[2] for each in project.report.cases]
    assert "region: {magnitude: '>3.0,<5.0'}" in printed and "shape: {m: ==32}" in printed
    project.write("mine.yaml", "expected_failures:" + "".join(entries))
    assert "2 xfailed" in project.run("--sku-file=mine.yaml").stdout
    assert {kind for kind, _ in project.audit("--skus", project.folder / "mine.yaml")} == {
        "missing-reason",
        "missing-link",
    }
    project.write("test_it.py", test.format("| (x == 2)"))
    assert project.run("--sku-file=mine.yaml", "-k", "cast").returncode == 1
