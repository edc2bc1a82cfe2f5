"""torchao's real Triton casts, in an emulated run. This is no GPU run."""

import pytest

from tests.helpers import only_report, python


@pytest.mark.integration
def test_the_real_kernels_show_only_their_known_faults(tmp_path):
    pytest.importorskip("triton")
    arguments = "suites/test_mx.py", "-k", "triton and bfloat16", "--sku-emulate=b200", f"--sku-report={tmp_path}"
    result = python("-m", "pytest", "-m", "sku", *arguments)
    assert result.returncode == 0, result.stdout
    records = only_report(tmp_path).cases
    assert len(records) == 4
    for each in records:
        assert each.outcome == "xfailed" and each.checked > 100_000 and "2 ran" in each.coverage
        assert ("torchao-kernels-lose-nan" in each.reason) == ("floor" in each.id)
