"""The plugin as users meet it: in a project of their own, in a new process."""

import json
import shutil

import pytest

from tests.helpers import ROOT, only_report, outcomes_of, python

pytestmark = pytest.mark.integration

USER_TESTS = """
import pytest, torch
import conformance as cf

pytestmark = pytest.mark.sku
right = lambda x: x.to(torch.float8_e5m2)
twice = lambda x: x.half().to(torch.float8_e5m2)

def test_fixtures(sku, device):
    assert (sku, device) == ("cpu", torch.device("cpu"))
    cf.check_cast(right, target="e5m2")

@pytest.mark.parametrize("source", ["float32"])
def test_wrong(source):
    cf.check_cast(twice, source=source, target="e5m2")

class TestGroup:
    def test_asked_for_the_failure(self):
        assert not cf.check_cast(twice, target="e5m2", raises=False)

@pytest.mark.sku(requires="mxfp8_gemm")
def test_gated():
    raise AssertionError

@pytest.mark.sku(case="known")
def test_known():
    cf.check_cast(right, source="float16", target="e5m2")
    cf.check_cast(twice, target="e5m2")

@pytest.mark.sku(case="mended")
def test_mended():
    cf.check_cast(right, target="e5m2")

@pytest.mark.xfail
def test_crash_under_an_xfail_mark():
    cf.check_cast(lambda x: 1 / 0)

def test_plain_assert():
    assert 1 == 2
"""
USER_REGISTRY = """
expected_failures:
  twice: {cases: [user/known, user/mended], region: everywhere, evidence: measured, witness: {values: "0x1.200002p0"}}
"""
EXPECTED = {
    "user/test_mine/test_fixtures": "passed",
    "user/test_mine/test_wrong[float32]": "failed",
    "user/test_mine/TestGroup/test_asked_for_the_failure": "passed",
    "user/test_mine/test_gated": "unsupported",
    "user/known": "xfailed",
    "user/mended": "xpassed",
    "user/test_mine/test_crash_under_an_xfail_mark": "xfailed",
    "user/test_mine/test_plain_assert": "failed",
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "test_mine.py").write_text(USER_TESTS)
    (tmp_path / "mine.yaml").write_text(USER_REGISTRY)
    return tmp_path


def run(folder, *arguments):
    return python("-m", "pytest", "-p", "no:cacheprovider", *arguments, cwd=folder)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_user_tests_get_fixtures_expectations_and_a_place_in_the_report(project, workers):
    result = run(project, "-m", "sku", "--sku-file=mine.yaml", "-n", workers)
    report = only_report(project / "reports")
    assert result.returncode == 1 and report.complete and outcomes_of(report) == EXPECTED
    assert "3 failed, 2 passed, 1 skipped, 2 xfailed" in result.stdout
    for text in (
        "conformance: SKU cpu, measured on",
        "conformance: torch 2.",
        "rounds twice, through fp16",
        "XPASS",
        "tolerance used",
    ):
        assert text in result.stdout
    assert len(list((project / "reports" / "witnesses").iterdir())) == 3


def test_a_run_in_which_no_check_executed_fails(project):
    result = run(project, "-k", "gated")
    assert result.returncode == 1 and "no check was executed" in result.stdout


def test_one_gated_test_does_not_fail_an_ordinary_run(project):
    (project / "test_other.py").write_text("def test_ordinary(): assert 1 + 1 == 2")
    assert run(project, "-k", "gated or ordinary").returncode == 0


def test_without_a_sku_test_the_plugin_is_silent_and_light(tmp_path):
    test = "import sys\ndef test_light(): assert not {'torch', 'numba', 'pydantic'} & set(sys.modules)"
    (tmp_path / "test_light.py").write_text(test)
    result = run(tmp_path, "-q", "--sku-depth=full")
    assert result.returncode == 0 and "conformance" not in result.stdout and not (tmp_path / "reports").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--sku-require=H100"], 1, "SKU hopper is required, but this is SKU cpu"),
        (["--sku-file=absent.yaml"], 4, "absent.yaml: No such file"),
        (["--sku-device=cuda:3", "-n", "1"], 4, "cannot use cuda:3"),
        (["--sku-report=mine.yaml", "-k", "fixtures"], 4, "cannot write"),
    ],
)
def test_a_refused_run_says_why_and_records_no_result(project, arguments, status, message):
    result = run(project, *arguments)
    assert result.returncode == status and message in result.stdout + result.stderr
    assert "Traceback" not in result.stdout + result.stderr and not list(project.glob("reports/cpu*"))


def test_an_emulated_run_takes_only_gemm_suites_and_is_marked(tmp_path):
    selection = "cast or mx/e4m3fn-e4m3fn/float32/slow or 1x128/e4m3fn-e4m3fn/bfloat16/fast or cublaslt/tf32"
    result = run(ROOT, "-m", "sku", "--sku-emulate=B200", f"--sku-report={tmp_path}", "-k", selection)
    report = only_report(tmp_path)
    assert result.returncode == 0 and "EMULATED" in result.stdout
    assert (report.environment.origin, report.environment.sku) == ("emulated", "blackwell-datacenter")
    assert list(outcomes_of(report).values()) == ["passed", "unsupported", "passed"]


def test_a_library_that_fails_to_import_is_red_with_the_reason(tmp_path):
    (tmp_path / "fbgemm_gpu.py").write_text("raise OSError('undefined symbol: frobnicate')")
    arguments = (
        "-m",
        "pytest",
        "-m",
        "sku",
        f"--sku-report={tmp_path}",
        "-k",
        "hfp8-decode/e4-bias7 or cast/e5m2/float32",
    )
    assert python(*arguments, env={"PYTHONPATH": str(tmp_path)}).returncode == 1
    broken = only_report(tmp_path).cases[1]
    assert broken.outcome == "crashed" and "does not import: OSError: undefined symbol: frobnicate" in broken.reason


def test_the_example_project(tmp_path, cli):
    folder = shutil.copytree(
        ROOT / "examples" / "own-kernel", tmp_path / "example", ignore=shutil.ignore_patterns("reports")
    )
    result = run(folder, "-m", "sku")
    assert result.returncode == 0 and "3 passed, 1 skipped, 1 xfailed" in result.stdout
    status, out, _ = cli("audit", folder / "reports", "--skus", folder / "skus.yaml", "--today", "2027-01-01", "--json")
    assert status == 0 and "to-e4m3-flushes-subnormals" not in [each["subject"] for each in json.loads(out)["findings"]]
