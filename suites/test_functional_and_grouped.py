"""`F.scaled_mm` with fp8 and fp4, `torch.bmm`, and the grouped GEMMs."""

import torch

import conformance as cf
from conformance.catalogue import Case
from conformance.plugin.suite import each_case, scope
from conformance.subjects import torch_gemms, trials
from conformance.subjects.torch_ops import blas_backend, scaled_mm_accepts


@each_case("functional-scaled-mm")
def test_functional_scaled_mm(case: Case) -> None:
    scaling = case.params["scaling"]
    cf.check_scaled_mm(
        torch_gemms.functional_scaled_mm(scaling), **case.params, **scaled_mm_accepts(scaling), **scope(case)
    )


@each_case("bmm")
def test_bmm(case: Case, device: torch.device) -> None:
    multiple_of = (1, 1, 2) if trials.lacks_bmm_of_one_term(str(device)) else 1
    # Only cuBLASLt's batched call reads the flag that forbids 16-bit partial sums.
    with blas_backend("cublaslt", device):
        cf.check_matmul(torch_gemms.bmm(), batched=True, multiple_of=multiple_of, **case.params, **scope(case))


@each_case("grouped-mm")
def test_grouped_mm(case: Case) -> None:
    cf.check_grouped_mm(torch_gemms.grouped_mm(), **case.params, **scope(case))


@each_case("scaled-grouped-mm")
def test_scaled_grouped_mm(case: Case) -> None:
    cf.check_grouped_mm(torch_gemms.scaled_grouped_mm(case.params["scaling"]), **case.params, **scope(case))
