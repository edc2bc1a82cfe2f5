"""The quick ways of building and watching an input agree with the plain ones."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conformance.core.formats import BF16
from conformance.engine import guards
from conformance.engine.gathered import Gathered
from conformance.engine.samples import Layout, Operand

LAYOUTS = st.builds(
    Layout, st.booleans(), st.integers(0, 3), st.integers(0, 3), st.integers(1, 2), broadcast=st.booleans()
)
INDICES = st.none() | st.lists(st.integers(0, 4), max_size=9).map(lambda each: np.array(each, int))


@given(LAYOUTS, INDICES, INDICES, st.booleans())
def test_a_gathered_operand_fills_memory_as_its_plain_copy_does(layout, rows, cols, is_turned):
    pool = Operand(np.arange(35, dtype=np.uint16).reshape(5, 7), BF16).laid_out(layout)
    quick = Gathered(pool, rows, cols)
    plain = pool.with_bits(pool.bits[slice(None) if rows is None else rows][:, slice(None) if cols is None else cols])
    quick, plain = (each.turned() if is_turned else each for each in (quick, plain))
    assert torch.equal(*(guards.guarded_input(each, "cpu", True).memory for each in (quick, plain)))
    assert quick.shape == plain.shape and np.array_equal(quick.bits, plain.bits)


def test_a_change_to_a_gathered_operand_reaches_the_kernel():
    operand = Gathered(Operand(np.ones((2, 2), np.uint16), BF16), np.array([0, 1, 1]), None)
    operand.bits[2] = 0
    assert not guards.guarded_input(operand.turned(), "cpu", True).tensor[:, 2].any()


@pytest.mark.parametrize("sizes", [(3,), (0, 100_001), (50_000, 7, 262_144)])
def test_the_fingerprints_of_one_transfer_are_those_of_the_host(sizes):
    codes = np.random.default_rng(0).integers(0, 1 << 16, max(sizes), np.uint16)
    inputs = [guards.guarded_input(Operand(codes[:size], BF16), "cpu", False) for size in sizes]
    before = guards.fingerprints(inputs)
    assert guards.in_one_transfer([each.memory for each in inputs]) == before
    inputs[-1].memory[9000] ^= 1
    assert [now == was for now, was in zip(guards.fingerprints(inputs), before, strict=True)][::-1] == [False] + [
        True
    ] * (len(sizes) - 1)
