"""Programs that run together give what they give one at a time, and what plain Python gives."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import conformance as cf
from tests.kernels import in_triton, swept


@pytest.fixture(params=["together", "one at a time"])
def either_way(request, monkeypatch, h100):
    if request.param == "one at a time":
        monkeypatch.setattr("conformance.triton_emulator.launch.BATCH_ELEMENTS", 1)


def test_usual_kernels_give_the_same_bits_either_way(h100, monkeypatch):
    torch.manual_seed(0)
    paged = swept.paged_inputs(5, 70, 2, 1, 32, 16, torch.bfloat16)
    x, qkv = torch.randn(9, 384).bfloat16(), torch.randn(3, 2, 150, 32).half()

    def results():
        codes, scales = in_triton.quantize_groups(x)
        others = in_triton.rms_norm(x, x[0]), in_triton.attention(*qkv), in_triton.paged_attention(*paged)
        return codes.view(torch.uint8), scales, *others

    together = results()
    monkeypatch.setattr("conformance.triton_emulator.launch.BATCH_ELEMENTS", 1)
    assert all(map(torch.equal, together, results()))
    cf.assert_matches(together[-1], swept.paged_attention, *paged)


@triton.jit(noinline=True)
def _tripled(n):
    return 3 * n + 1


@triton.jit
def _wandering(starts, out):
    me = tl.program_id(0)
    n = tl.load(starts + me)
    if n % 7 == 0:
        return
    total = tl.zeros((4,), tl.int32)
    while n > 1:
        if n % 2 == 0:
            n //= 2
        else:
            n = _tripled(n)
        for turn in range(n % 5, 0, -2):
            total += turn * tl.arange(0, 4) + me
    tl.store(out + me * 4 + tl.arange(0, 4), total)


def wandering(me, n):
    total = [0] * 4
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        for turn in range(n % 5, 0, -2):
            total = [value + turn * lane + me for lane, value in enumerate(total)]
    return total


def test_programs_that_branch_loop_call_and_return_apart(either_way):
    starts, out = torch.arange(1, 25, dtype=torch.int32), torch.full((24, 4), -1, dtype=torch.int32)
    _wandering[(24,)](starts, out)
    assert out.tolist() == [wandering(me, n) if n % 7 else [-1] * 4 for me, n in enumerate(starts.tolist())]


@triton.jit
def _affine(first_gain, first_sum, gain, value):
    return first_gain * gain, first_sum * gain + value


@triton.jit
def _scans(x, out):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    row = tl.load(x + at)
    _, decayed = tl.associative_scan((tl.full((16,), 2, tl.int32), row), 0, _affine)
    tl.store(out + at * 4, decayed)
    tl.store(out + at * 4 + 1, tl.cumsum(row, 0, reverse=True))
    tl.store(out + at * 4 + 2, tl.sort(row) + 100 * tl.argmax(row, 0))
    tl.store(out + at * 4 + 3, tl.gather(tl.histogram(row, 16), row, 0))


def test_scans_and_reductions(either_way):
    x = torch.randint(16, (3, 16), dtype=torch.int32, generator=torch.Generator("cuda").manual_seed(0))
    _scans[(3,)](x, out := torch.empty(3, 16, 4, dtype=torch.int32))
    powers = (2.0 ** (torch.arange(16) - torch.arange(16)[:, None])).triu()
    sorted_rows, repeats = x.sort().values + 100 * x.argmax(1, keepdim=True), (x[..., None] == x[:, None]).sum(-1)
    assert torch.equal(
        out.float(), torch.stack([x.float() @ powers, x.flip(1).cumsum(1).flip(1), sorted_rows, repeats], -1)
    )


@triton.jit
def _atomics(counts, tickets, halves, lock, total):
    me, lanes = tl.program_id(0), tl.arange(0, 4)
    tl.store(tickets + me * 4 + lanes, tl.atomic_add(counts + lanes % 2, 1))
    tl.atomic_add(halves, 1.0)
    if lock is not None:
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(total, tl.load(total) + me)
        tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("locks", [False, True])
def test_atomics_take_turns_and_locks_work(either_way, locks):
    counts, tickets, lock, total = (torch.zeros(size, dtype=torch.int32) for size in (2, 40, 1, 1))
    halves = torch.tensor([2044.0]).half()
    _atomics[(10,)](counts, tickets, halves, lock if locks else None, total)
    assert counts.tolist() == [20, 20] and tickets[::2].tolist() == list(range(20)) and total == 45 * locks
    assert halves == 2048  # each sum is rounded


@triton.jit
def _through_descriptors(source, out, rows):
    own = tl.make_tensor_descriptor(out, [rows, 24], [24, 1], [8, 16])
    corner = [tl.program_id(0) * 8, tl.program_id(1) * 16]
    own.store(corner, source.load(corner) + tl.sum(source.load([8, 16])))


@pytest.mark.parametrize("sku", ["h100", "l40s"])
def test_descriptors_pad_their_loads_and_cut_their_stores(sku):
    x = torch.arange(240.0).view(10, 24)
    with cf.emulate.gpu(sku):
        _through_descriptors[2, 2](TensorDescriptor.from_tensor(x, [8, 16]), out := torch.empty_like(x), 10)
    assert torch.equal(out, x + x[8:, 16:].sum())


@triton.jit
def _by_address(table, out):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(tl.load(table + at // 2).to(tl.pointer_type(tl.float32)) + at % 2))


def test_a_table_of_addresses(h100):
    first, second, out = torch.tensor([1.0, 2]), torch.tensor([3.0, 4]), torch.empty(4)
    _by_address[(1,)](torch.tensor([first.data_ptr(), second.data_ptr()]), out)
    assert out.tolist() == [1, 2, 3, 4]
