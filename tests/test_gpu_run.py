"""The script for anyone with a GPU, run on the CPU with a few of its tests."""

import pytest

from tests.helpers import ROOT, only_report, outcomes_of, python

pytestmark = pytest.mark.integration
SCRIPT = ROOT / "scripts" / "gpu_run.py"


def test_it_runs_every_step_and_leaves_a_baseline(tmp_path):
    folders = f"--out={tmp_path / 'out'}", f"--baselines={tmp_path / 'baselines'}"
    done = python(
        SCRIPT, *folders, "--largest-k=1200", "-k", "(test_casts and cast/bfloat16/e5m2fnuz) or (FLASH and default)"
    )
    assert done.returncode == 0 and done.stdout.count("exit status 0") == 5, done.stdout + done.stderr
    assert set(outcomes_of(only_report(tmp_path / "baselines")).values()) == {"passed"}
    assert "terms lost at 0 of" in (tmp_path / "out" / "lost-tail.log").read_text()


def test_it_keeps_to_its_time(tmp_path):
    done = python(SCRIPT, f"--out={tmp_path}", f"--baselines={tmp_path / 'baselines'}", "--seconds=32", timeout=32)
    assert done.returncode == 1 and "quick: cut short" in done.stdout and not (tmp_path / "baselines").exists()
