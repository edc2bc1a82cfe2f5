"""Our adapters on torchao's real Triton kernels. The interpreter runs them, so this is no GPU run."""

import json

import pytest

from tests.helpers import python


@pytest.mark.integration
def test_the_real_kernels_pass_inside_their_outputs_and_the_guard_bands_show_a_stray_store():
    pytest.importorskip("triton")
    result = python("-m", "tests.suites.interpreted")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    unsafe = found.pop("multiples of 128")
    assert unsafe["stray bytes"] > 0 and unsafe["outcome"] == "failed"
    assert len(found) == 6
    for name, each in found.items():
        assert (each["outcome"], each["stray bytes"]) == ("xfailed", 0) and each["checked"] > 100_000, (name, each)
        assert ("torchao-kernels-lose-nan" in each["excused by"]) == ("floor" in name)
