"""The examples run as their own projects."""

import pytest

from tests.helpers import ROOT, only_report, outcomes_of, python


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "tests"),
    [("triton-gemms", 4), ("fused-quantisers", 2), ("any-kernel", 3), ("serving", 4), ("training", 3)],
)
def test_an_example_passes(name, tests, tmp_path):
    if "triton" in name:
        pytest.importorskip("triton")
    result = python("-m", "pytest", ROOT / "examples" / name, f"--sku-report={tmp_path}", "-p", "no:cacheprovider")
    assert result.returncode == 0, result.stdout
    assert list(outcomes_of(only_report(tmp_path)).values()) == ["passed"] * tests


@pytest.mark.integration
def test_the_example_of_two_emulated_gpus_leaves_a_report_for_each(tmp_path):
    pytest.importorskip("triton")
    example = ROOT / "examples" / "emulated-gpus"
    result = python("-m", "pytest", example, f"--sku-report={tmp_path}", "-p", "no:cacheprovider")
    assert result.returncode == 0, result.stdout
    assert {path.stem for path in tmp_path.glob("*.json")} == {"hopper-emulated", "blackwell-datacenter-emulated"}
