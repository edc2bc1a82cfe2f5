"""The verdict on 16-bit GEMMs at LLM shapes, as recorded on an H200 with torch 2.11.0 and CUDA 13.0."""

from functools import cache
from pathlib import Path

import pytest
import torch

import conformance as cf
from tests.tensorcore.llm_gemms import GEMMS, Gemm, recorded

ONE_ROW = Gemm("bfloat16", "linear", (1, 4096, 4096), False)
SPLIT_IN_BF16 = Gemm("bfloat16", "linear", (64, 1026, 14_338), True)


@cache
def outputs():
    return recorded(Path(__file__).parent / "recordings" / "h200.npz")


def verdict(gemm, got, reduced_reduction):
    a, b, bias = gemm.kept_operands()
    return cf.assert_gemm_close(got, a, b, bias=bias, sku="h200", reduced_reduction=reduced_reduction, raises=False)


@pytest.mark.integration
def test_every_recorded_gemm_passes_under_the_flag_that_it_ran_with():
    by_shape = sorted(GEMMS, key=lambda gemm: gemm.shape)  # those of one shape share their draws
    failed = [str(gemm) for gemm in by_shape if not verdict(gemm, outputs()[gemm], gemm.reduced_reduction).passed]
    assert len(GEMMS) == 168 and failed == []


@pytest.mark.integration
def test_real_partial_sums_in_bf16_need_their_flag():
    assert verdict(SPLIT_IN_BF16, outputs()[SPLIT_IN_BF16], reduced_reduction=True).passed
    assert "reduced_reduction=True" in str(verdict(SPLIT_IN_BF16, outputs()[SPLIT_IN_BF16], reduced_reduction=False))


def test_one_real_output_fails_once_it_is_moved_by_two_steps():
    got = outputs()[ONE_ROW].clone()
    assert verdict(ONE_ROW, got, reduced_reduction=False).passed
    got.view(torch.int16)[0, got.abs().argmax()] += 2
    assert not verdict(ONE_ROW, got, reduced_reduction=False).passed
