"""`torch.addmm` under each precision flag and BLAS back end, and two tests from PyTorch's own suite."""

import torch

import conformance as cf
from conformance.catalogue import Case
from conformance.core.formats import FP16
from conformance.ops.gemm.flags import Flags
from conformance.ops.gemm.pytorch_tests import SplitKDetector, UpstreamAddmmCheck
from conformance.plugin.suite import each_case, run, scope, subject
from conformance.skus import context
from conformance.subjects import torch_ops


@each_case("addmm")
def test_addmm(case: Case, device: torch.device) -> None:
    flags = dict(case.params)
    backend, dtype = flags.pop("backend"), flags.pop("dtype")
    with torch_ops.blas_backend(backend, device):
        cf.check_addmm(subject(case, torch_ops.addmm(backend, **flags)), dtype=dtype, **flags, **scope(case))


@each_case("addmm-upstream")
def test_upstream_reduced_precision(case: Case, device: torch.device, sku: str) -> None:
    shape = dict(case.params)
    backend, dtype = shape.pop("backend"), shape.pop("dtype")
    flags = Flags(reduced_reduction=True, fp16_accumulation=False)
    allowance = flags.allowance(context.current().sku(sku), dtype, dtype)
    with torch_ops.blas_backend(backend, device):
        run(
            case,
            UpstreamAddmmCheck(out=dtype, allowance=allowance, flags=flags, **shape),
            torch_ops.addmm(backend, torch_ops.is_reported_to_miss_upstream()),
        )


@each_case("split-k-detector")
def test_no_fp16_partials_with_the_flag_off(case: Case, device: torch.device, sku: str) -> None:
    backend, flags = case.params["backend"], Flags(reduced_reduction=False, fp16_accumulation=False)
    allowance = flags.allowance(context.current().sku(sku), FP16, FP16)
    with torch_ops.blas_backend(backend, device):
        run(
            case,
            SplitKDetector(out=FP16, allowance=allowance, flags=flags, side=case.params["side"]),
            torch_ops.addmm(backend),
        )
