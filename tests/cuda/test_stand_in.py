"""The CUDA path, on a device that lives in host memory. None of this is a run on a GPU."""

import pytest

from tests.helpers import ROOT, only_report, outcomes_of, python

pytestmark = pytest.mark.integration


def test_every_public_check_runs_on_the_device(stand_in):
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/cuda/on_the_device.py", env=stand_in)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]


def test_the_suites_the_report_and_the_audit_run_as_an_h100(stand_in, tmp_path):
    cases = "cast/bfloat16/e5m2fnuz or cast/float16/e4m3fnuz or mx-cast/bfloat16/e4m3fn/rceil/eager"
    reports = tmp_path / "reports"
    selection = "-m", "sku", "-k", f"({cases}) and not compiled", "--sku-require=h100", f"--sku-report={reports}"
    done = python("-m", "pytest", "-q", "-n", "2", "-p", "no:cacheprovider", "suites", *selection, env=stand_in)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    report = only_report(reports)
    environment = report.environment
    assert (environment.sku, environment.device, environment.versions["driver"]) == ("hopper", "cuda:0", "580.126.09")
    assert len(report.cases) > 1 and set(outcomes_of(report).values()) <= {"passed", "xfailed"}
    assert python("-m", "conformance", "report", reports, "--html", tmp_path / "page.html").returncode == 0
    assert "NVIDIA H100" in (tmp_path / "page.html").read_text()
    audit = python("-m", "conformance", "audit", reports, "--require", "h100", cwd=ROOT)
    assert audit.returncode == 0 and "partial-run" in audit.stdout, audit.stdout + audit.stderr
