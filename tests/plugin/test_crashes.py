"""A crashing subject loses nothing. The float64 cases have an expected failure, which must not excuse it."""

import signal
import subprocess
import sys

import pytest

from conformance.cli import running
from tests.helpers import ROOT, child_environment, only_report, outcomes_of

pytestmark = pytest.mark.integration

TARGETS = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu", "bfloat16", "float16"]


def sabotaged(folder, deaths, *command):
    environment = child_environment(SABOTAGE=deaths, PYTHONPATH=str(ROOT))
    arguments = [sys.executable, "-m", *command, "-p", "tests.plugin.sabotage", "-k", "cast/float64"]
    result = subprocess.run(
        arguments,
        cwd=ROOT,
        env=environment,
        capture_output=True,
        timeout=300,
        start_new_session=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    report = only_report(folder)
    return result.returncode, report, [outcomes_of(report).get(f"cast/float64/{target}") for target in TARGETS]


def test_the_run_goes_on_in_a_fresh_process_after_each_kind_of_death(tmp_path):
    deaths = "e5m2=exit,e4m3fnuz=segfault,e5m2fnuz=hang,bfloat16=sticky"
    status, report, outcomes = sabotaged(
        tmp_path, deaths, "conformance", "run", "--timeout=15", f"--report={tmp_path}", "--"
    )
    assert outcomes == ["xfailed", "crashed", "crashed", "crashed", "xfailed", "crashed", "xfailed"]
    assert status == 1 and report.complete
    assert "illegal memory access" in next(each.reason for each in report.cases if each.id.endswith("bfloat16"))


@pytest.mark.parametrize(("death", "running_case"), [("ctrl-c", None), ("kill", "crashed")])
def test_a_stopped_run_leaves_a_valid_incomplete_report(tmp_path, death, running_case):
    status, report, outcomes = sabotaged(
        tmp_path, f"e4m3fnuz={death}", "conformance", "run", f"--report={tmp_path}", "--", "-n1"
    )
    assert status != 0 and not report.complete
    # The signal may come before the controller has heard that the case began.
    assert outcomes[0] == "xfailed" and outcomes[2] in (None, running_case) and outcomes[3:] == [None] * 4


@pytest.mark.parametrize("death", ["segfault", "sticky"])
def test_without_xdist_the_crash_is_still_on_record(tmp_path, death):
    status, report, outcomes = sabotaged(tmp_path, f"e5m2={death}", "pytest", "-m", "sku", f"--sku-report={tmp_path}")
    assert status != 0 and not report.complete and outcomes == ["xfailed", "crashed"] + [None] * 5


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--device", "all"], ["--sku-device=cuda:0", "--sku-device=cuda:1"]),
        (["--emulate", "ALL"], [f"--sku-emulate={sku}" for sku in running.load_registry().gpu_skus]),
    ],
)
def test_all_runs_once_on_each_and_one_failure_is_the_result(cli, monkeypatch, arguments, expected):
    started = []
    monkeypatch.setattr("conformance.skus.detection.cuda_devices", lambda: ["cuda:0", "cuda:1"])
    monkeypatch.setattr("conformance.plugin.workers.uuid_of", lambda device: None)
    monkeypatch.setattr(running.subprocess, "Popen", lambda command, env: started.append(command[-1]))
    monkeypatch.setattr(running, "_wait", lambda process: int(len(started) == 1))
    assert cli("run", *arguments)[0] == 1 and started == expected
