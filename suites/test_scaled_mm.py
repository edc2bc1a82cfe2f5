"""`torch._scaled_mm` with tensor, row, block and MX scales."""

import conformance as cf
from conformance.catalogue import Case
from conformance.plugin.suite import each_case, scope, subject
from conformance.subjects import torch_ops


@each_case("scaled-mm")
def test_scaled_mm(case: Case) -> None:
    accepts = torch_ops.scaled_mm_accepts(case.params["scaling"])
    cf.check_scaled_mm(subject(case, torch_ops.scaled_mm()), **case.params, **accepts | scope(case))
