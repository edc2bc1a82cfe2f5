"""Nothing assumes eight bits, or a NaN."""

import numpy as np
import pytest
import torch

import conformance as cf
from conformance.core.formats import BF16, E4M3, Format
from conformance.core.scaling import MX, Scaling
from conformance.reference.rounding import encode, values_of
from conformance.skus.loading import shipped_registry
from conformance.tensorcore.allowance import Allowance
from tests.helpers import overlay, running

FOUR_BITS, SIX_BITS = Format("e2m1", 2, 1, 1, "none"), Format("e2m3", 2, 3, 1, "none")


def test_a_format_without_nan_has_no_code_for_it():
    with pytest.raises(cf.InputError, match="has no NaN"):
        FOUR_BITS.nan_code  # noqa: B018
    assert values_of(encode([np.nan, -np.inf, 2.5], FOUR_BITS), FOUR_BITS).tolist() == [6, -6, 2]


def test_sizes_follow_the_packing():
    assert [fmt.size_in_bytes(5) for fmt in (FOUR_BITS, SIX_BITS, E4M3, BF16)] == [3, 5, 5, 10]


def test_a_format_with_no_known_adder_is_refused():
    with pytest.raises(cf.Unsupported, match="e2m1 operands"):
        Allowance.of(shipped_registry().sku("b200"), FOUR_BITS, BF16)


def test_a_gpu_whose_entry_lacks_an_adder_says_what_stands_in(tmp_path):
    a = torch.eye(4).bfloat16()
    with running("user/mine", overlay(tmp_path, 'skus: {next: {capabilities: ["13.0"]}}')):
        assert "names no bfloat16 adder" in cf.assert_gemm_close(a, a, a, sku="next").warnings[0]
        assert cf.assert_gemm_close(a, a, a, sku="cpu").warnings == ()


def test_a_block_of_32_is_mx_only_with_e8m0_scales():
    b200 = shipped_registry().sku("b200")
    native, in_software = (Allowance.of(b200, E4M3, BF16, scaling=each) for each in (MX, Scaling((1, 32))))
    assert (native.native_mx, native.promotion) == (True, None)
    assert (in_software.native_mx, in_software.promotion) == (False, 32)
