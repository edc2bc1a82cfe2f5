"""torch's casts to and from every fp8 type."""

import conformance as cf
from conformance.catalogue import Case
from conformance.plugin.suite import each_case, scope, subject
from conformance.subjects import torch_ops


@each_case("cast")
def test_cast(case: Case) -> None:
    cf.check_cast(subject(case, torch_ops.cast(case.params["target"])), **case.params, **scope(case))
