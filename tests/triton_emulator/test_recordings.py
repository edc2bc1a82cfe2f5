"""Holds the emulator to what scripts/triton_kernels.py recorded on real GPUs."""

import pytest
import torch

import conformance as cf
from conformance.skus import context
from scripts.triton_kernels import compare
from tests.helpers import ROOT
from tests.kernels.recorded import COMPARED, against_the_emulator, record

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("path", sorted(ROOT.glob("reports/recordings/*.pt")), ids=lambda path: path.stem)
def test_the_emulator_is_no_further_from_the_gpu_than_it_was(path):
    recording = torch.load(path, weights_only=True)
    unequal, is_same_verdict = against_the_emulator(recording)
    assert is_same_verdict and unequal <= recording.get("unequal", 0)


@pytest.mark.parametrize("name", COMPARED)
def test_the_comparison_tells_one_emulated_gpu_from_another(name):
    with cf.emulate.gpu("h100"):
        recording = record(name, "h100", "cpu")
    assert against_the_emulator(recording) == (0, True) and recording["passes"] == (name != "fp8-unpromoted")
    if name == "fp8-unpromoted":
        unequal, is_same_verdict = against_the_emulator(recording | {"sku": "b200"})
        assert unequal > 500 and not is_same_verdict


def test_the_script_saves_a_small_recording_that_can_be_read_back(h100, tmp_path):
    assert compare("fp8-promoted", context.current().environment, tmp_path)
    path = tmp_path / "hopper-fp8-promoted.pt"
    assert torch.load(path, weights_only=True)["unequal"] == 0 and path.stat().st_size < 100_000
