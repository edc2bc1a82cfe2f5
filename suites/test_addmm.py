"""`torch.addmm` under each precision flag and BLAS back end, and two tests from PyTorch's own suite."""

import torch

import conformance as cf
from conformance.api.gemm import plain_spec
from conformance.catalogue import Case
from conformance.core.formats import FP16
from conformance.ops.gemm.pytorch_tests import SplitKDetector, UpstreamAddmmCheck
from conformance.plugin.suite import each_case, run, scope, subject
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
    spec = plain_spec({"sku": sku, "reduced_reduction": True}, dtype, None, signature="addmm")
    with torch_ops.blas_backend(backend, device):
        run(
            case,
            UpstreamAddmmCheck(spec=spec, **shape),
            torch_ops.addmm(backend, torch_ops.is_reported_to_miss_upstream()),
        )


@each_case("split-k-detector")
def test_no_fp16_partials_with_the_flag_off(case: Case, device: torch.device, sku: str) -> None:
    backend, spec = case.params["backend"], plain_spec({"sku": sku}, FP16, None, signature="addmm")
    with torch_ops.blas_backend(backend, device):
        run(
            case,
            SplitKDetector(spec=spec, side=case.params["side"]),
            torch_ops.addmm(backend),
        )
