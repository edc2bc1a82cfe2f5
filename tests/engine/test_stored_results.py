"""A failure on a GPU can be judged again, and mended, without that GPU."""

import pytest
import torch

import conformance as cf
from tests.helpers import ROOT, faked, overlay, running
from tests.kernels import addmm, casts


def test_the_stored_outputs_fail_as_they_did_and_name_their_machine():
    with running("user/mine", environment=faked("hopper", torch="2.11.0")):
        verdict = cf.check_addmm(addmm.drops_alpha, raises=False)
    again = cf.replay(verdict.witness.path, raises=False)
    assert not again and again.diagnosis == verdict.diagnosis and "got" in str(again)
    assert (again.witness.environment["sku"], again.witness.environment["versions"]["torch"]) == ("hopper", "2.11.0")
    with pytest.raises(cf.Mismatch):
        cf.replay(verdict.witness.path)


def test_a_new_entry_is_tried_on_the_stored_machine(tmp_path):
    with running("user/mine", environment=faked("ada")):
        path = cf.check_cast(casts.through_fp16, raises=False).witness.path
    for sku, passes in (("ada", True), ("hopper", False)):
        entry = f"{{cases: user/mine, when: {{skus: {sku}}}, region: everywhere, evidence: reported}}"
        overlay(tmp_path, f"expected_failures: {{mine: {entry}}}")
        assert cf.replay(path, skus=tmp_path / "mine.yaml", raises=False).passed == passes


def test_the_run_s_own_override_is_stored(tmp_path):
    a = torch.randn(8, 8).bfloat16()
    with running("user/mine", overlay(tmp_path, "overrides: {tight: {cases: user/mine, atol: 1.0e-9}}")):
        path = cf.assert_gemm_close(a @ a, a, a, raises=False).witness.path
    assert not cf.replay(path, raises=False) and cf.replay(path, skus=[])


@pytest.mark.slow
def test_a_large_input_keeps_the_outputs_of_its_wrong_period():
    def wrong_past_the_grid(x):
        return casts.e4m3(x if len(x) <= 65_535 else torch.cat([x[:65_535], 0 * x[65_535:]]))

    verdict = cf.check_cast(wrong_past_the_grid, source="bfloat16", large="grid", raises=False)
    assert cf.replay(verdict.witness.path, raises=False).mismatched == verdict.mismatched > 0


def test_without_outputs_it_asks_for_the_function():
    with pytest.raises(cf.InputError, match=r"holds no outputs.*raised ZeroDivisionError"):
        cf.replay(cf.check_cast(lambda x: 1 / 0, raises=False).witness.path)
    with pytest.raises(cf.InputError, match="stored no outputs"):
        cf.replay(ROOT / "tests" / "released" / "c2552ea" / "witnesses" / "cast.npz")
