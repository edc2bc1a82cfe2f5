"""What is checked about a call, apart from its values."""

import numpy as np
import pytest
import torch

import conformance as cf
from conformance.core.formats import FP32
from conformance.engine.call import Caller, CallFault
from conformance.engine.guards import _COPY_LIMIT
from conformance.engine.samples import Operand, Sample
from tests.helpers import check_of
from tests.kernels.casts import e4m3

CAST = check_of(cf.check_cast)


def ones(count):
    return Sample("ones", {"x": Operand.of(np.ones(count), FP32)})


def test_the_allocator_is_given_junk_of_each_output_s_size_before_a_call(monkeypatch):
    events, full = [], torch.full
    monkeypatch.setattr(
        torch, "full", lambda size, value, **options: events.append((size, value)) or full(size, value, **options)
    )
    Caller(CAST, lambda x: events.append("call") or e4m3(x), "cpu")(ones(1000))
    assert events == [((1000,), 0x44), "call"]


@pytest.mark.parametrize("count", [_COPY_LIMIT // 8, _COPY_LIMIT // 4, _COPY_LIMIT // 4 + 3])
@pytest.mark.parametrize("place", [0, _COPY_LIMIT // 16, -1])
def test_a_change_to_one_input_is_seen_on_either_side_of_the_size_that_is_copied(count, place):
    def changes_one(x):
        x[place] += 2**-23
        return e4m3(x)

    with pytest.raises(CallFault, match="changed its input x"):
        Caller(CAST, changes_one, "cpu")(ones(count))
