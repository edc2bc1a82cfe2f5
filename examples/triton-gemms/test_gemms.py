"""Run with `pytest examples/triton-gemms`. Without a GPU, they run on an emulated H100."""

from functools import partial

import pytest
import torch
from kernels import grouped_mm, matmul

import conformance as cf

pytestmark = pytest.mark.sku
OPTIONS = {"dtype": "float16", "contiguous_only": True}
if not torch.cuda.is_available():
    # A few shapes keep the example short. Emulating the whole sweep takes a minute or two.
    OPTIONS["shapes"] = [(1, 72, 200), (70, 64, 512)]


def test_matmul():
    cf.check_matmul(matmul, **OPTIONS)


def test_grouped_mm():
    cf.check_grouped_mm(grouped_mm, **OPTIONS)


@pytest.mark.sku(expects_mismatch=True)
def test_a_missing_mask_is_caught():
    assert not cf.check_matmul(partial(matmul, mask_k=False), raises=False, **OPTIONS)


@pytest.mark.sku(expects_mismatch=True)
def test_a_wrong_offset_is_caught():
    assert not cf.check_grouped_mm(partial(grouped_mm, from_last_end=False), raises=False, **OPTIONS)
