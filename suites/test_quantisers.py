"""torchao's NVFP4 and blockwise fp8 casts."""

import conformance as cf
from conformance.catalogue import Case
from conformance.plugin.suite import each_case, scope
from conformance.subjects import torchao_ops


@each_case("nvfp4-cast")
def test_nvfp4(case: Case) -> None:
    quantize = torchao_ops.nvfp4(case.params["global_scale"])
    cf.check_quantize(
        quantize, element="e2m1", block=(1, 16), scale_dtype="e4m3", contiguous_only=True, **case.params, **scope(case)
    )


@each_case("blockwise-cast")
def test_blockwise(case: Case) -> None:
    quantize = torchao_ops.blockwise(case.params["block"])
    cf.check_quantize(quantize, multiple_of=(1, 128), contiguous_only=True, **case.params, **scope(case))
