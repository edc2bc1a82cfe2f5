"""`torch._scaled_mm` with tensor, row, block and MX scales."""

import conformance as cf
from conformance.catalogue import Case
from conformance.plugin.suite import each_case, scope, subject
from conformance.subjects import torch_ops

# cuBLASLt wants whole tiles, and for 128x128 a scale stride of a multiple of 16 bytes.
_MULTIPLES = {"1x128": (16, 128, 128), "128x128": (16, 128, 512)}


@each_case("scaled-mm")
def test_scaled_mm(case: Case) -> None:
    # torch's CUTLASS kernels take no padded rows.
    accepts = {
        "multiple_of": _MULTIPLES.get(case.params["scaling"], 1),
        "contiguous_only": case.params["scaling"] != "tensor",
    }
    cf.check_scaled_mm(subject(case, torch_ops.scaled_mm()), **case.params, **accepts | scope(case))
