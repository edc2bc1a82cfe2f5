"""Faults behind a value range, a position, a layout, a stray access or the call history, for every public check."""

import pytest

from tests.kernels.triggered_faults import judged

pytestmark = pytest.mark.usefixtures("no_diagnosis")


# The last five ignore a stride of 0 or an offset in one operand of a GEMM.
@pytest.mark.parametrize("seed", [*range(6), 8, 9, 10, 11, 16, 39, 45, 59, 78])
@pytest.mark.whole_sweep
def test_a_random_fault_is_caught(seed):
    *what, verdict = judged(seed)
    assert not verdict.passed, what


@pytest.mark.parametrize("seed", range(10))
def test_its_corrected_twin_passes(seed):
    *what, verdict = judged(seed, active=False)
    assert verdict.passed and verdict.checked > 10_000, (what, str(verdict))
