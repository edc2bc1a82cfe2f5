import pytest
import torch
from kernels import tiled_addmm, to_e4m3

import conformance as cf


@pytest.mark.sku(case="to-e4m3")
def test_cast():
    cf.check_cast(to_e4m3, overflow="saturate")


@pytest.mark.sku
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_addmm(dtype):
    cf.check_addmm(tiled_addmm, dtype=dtype, reduced_reduction=False, multiple_of=(1, 1, 64))


@pytest.mark.sku
def test_on_my_own_tensors(device):
    c, a, b = (torch.randn(shape, device=device).bfloat16() for shape in [(96,), (80, 512), (512, 96)])
    cf.assert_gemm_close(tiled_addmm(c, a, b, beta=1, alpha=0.5), a, b, c=c, alpha=0.5, reduced_reduction=False)


@pytest.mark.sku(requires="mxfp8_gemm")
def test_mxfp8_gemm():
    cf.check_scaled_mm(torch._scaled_mm, scaling="mx", contiguous_only=True)
