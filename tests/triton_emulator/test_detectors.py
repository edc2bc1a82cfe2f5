"""A fault for each detector, beside the same kernel without it."""

import inspect
import re
from contextlib import suppress
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import conformance as cf
from conformance.core.launches import LaunchFault
from tests.kernels import in_triton

pytestmark = pytest.mark.usefixtures("h100")


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(getattr(kernel, "base_fn", kernel.fn))
    return f"test_detectors.py:{first + next(at for at, line in enumerate(lines) if text in line)}"


def check(kernel, reference=torch.neg, sizes=(5, 70), **options):
    options = {"sizes": {"n": list(sizes)}, "contiguous_only": True, "vary_values": False, "raises": False} | options
    return cf.check_kernel(kernel, reference, lambda n: torch.randn(n, device="cuda"), **options)


@triton.jit
def _negate(x, out, n, FAULT: tl.constexpr):
    at = tl.program_id(0) * (15 if FAULT == "overlap" or FAULT == "two values" else 16) + tl.arange(0, 16)
    values = tl.load(x + at, (at < n) | (FAULT == "load"))
    if FAULT == "two values":
        values += tl.program_id(0)
    if FAULT == "neighbour":
        values += 0 * tl.load(out + (at + 16) % n).to(tl.int32, bitcast=True).to(tl.float32)
    tl.store(out + at, -values, (at < n) | (FAULT == "store"))


def negate(x, fault=""):
    _negate[(triton.cdiv(len(x), 15),)](x, out := torch.empty_like(x), len(x), fault)
    return out


@pytest.mark.parametrize("fault", ["", "overlap"])
def test_a_right_kernel_passes_even_if_two_programs_store_the_same_value(fault):
    verdict = check(partial(negate, fault=fault))
    assert verdict and "emulated" in verdict.diagnosis and "no Triton kernel" not in verdict.coverage


@pytest.mark.parametrize(
    ("fault", "text", "words"),
    [
        ("load", "tl.load(x", r"loads outside a tensor: program \(4, 0, 0\) .* reads element 70 of x \(float32 \[70\]"),
        ("store", "tl.store", r"stores outside a tensor: program \(4, 0, 0\) .* writes element 70 of out "),
        (
            "two values",
            "tl.store",
            r"race: program \(1, 0, 0\) .* 15 of out .*program \(0, 0, 0\) writes another value",
        ),
        ("neighbour", "tl.store", r"race: program \(0, 0, 0\) .* writes element 0 of out .* uses too"),
    ],
)
def test_a_fault_names_the_line_the_program_and_the_tensor(fault, text, words):
    diagnosis = check(partial(negate, fault=fault)).diagnosis
    assert re.search(words, diagnosis) and line_of(_negate, text) in diagnosis and "emulated" in diagnosis


def test_a_fault_counts_even_if_the_launcher_catches_it():
    def with_a_fallback(x):
        with suppress(Exception):
            return negate(x, "load")
        return -x

    assert "loads outside" in check(with_a_fallback).diagnosis


def test_a_stray_store_is_not_carried_out():
    memory = torch.ones(16)
    out = torch.empty(0).set_(memory.untyped_storage()[:20])
    with pytest.raises(LaunchFault, match="stores outside"):
        _negate[(1,)](torch.ones(5), out, 5, "store")
    assert memory[5:].tolist() == [1] * 11


@triton.jit
def _total(x, out, n, HOW: tl.constexpr):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    if HOW == "zeroes it itself" and tl.program_id(0) == 0:
        tl.store(out, 0.0)
    part = tl.sum(tl.load(x + at, at < n))
    if HOW == "plain":
        tl.store(out, tl.load(out) + part)
    else:
        tl.atomic_add(out, part)


@pytest.mark.parametrize("how", ["atomic", "plain", "zeroes it itself"])
def test_a_sum_across_programs_must_be_atomic_throughout(how):
    def total(x):
        _total[(triton.cdiv(len(x), 16),)](x, out := x.new_empty(()) if "zero" in how else x.new_zeros(()), len(x), how)
        return out

    assert ("has a race" in check(total, torch.sum).diagnosis) == (how != "atomic")


@triton.jit
def _described(x, stride, start):
    tl.make_tensor_descriptor(x, [4, 16], [stride, 1], [4, 4]).store([0, start], tl.zeros((4, 4), tl.float32))


@pytest.mark.parametrize(
    ("offset", "stride", "start", "what"), [(1, 16, 0, "address"), (0, 18, 0, "stride"), (0, 16, 2, "start")]
)
def test_a_misaligned_descriptor(offset, stride, start, what):
    _described[(1,)](torch.ones(99)[4:], 20, 4)
    with pytest.raises(LaunchFault, match=rf"misaligned descriptor: .*{what}.* x \(.*{line_of(_described, 'make')}"):
        _described[(1,)](torch.ones(99)[offset:], stride, start)


@triton.jit
def _waits(flag, step):
    while tl.atomic_add(flag, step) != 1:
        pass


def test_a_kernel_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr("conformance.triton_emulator.operations.control.MOST_TURNS", 50)
    flag = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(LaunchFault, match=f"never ends: .* without changing.*{line_of(_waits, 'while')}"):
        _waits[(1,)](flag, 0)
    with pytest.raises(cf.Unsupported, match="waits for a later one"):
        _waits[(2,)](flag, 0)
    with pytest.raises(LaunchFault, match=r"never ends: .* after 50 turns"):
        _waits[(1,)](flag, 2)


@triton.jit
def _on_lanes(x):
    tl.store(
        x, tl.inline_asm_elementwise("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", [tl.load(x)], tl.float32, True, 1)
    )


def test_what_cannot_be_emulated_is_not_checked():
    def with_a_fallback(x):
        with suppress(Exception):
            _on_lanes[(1,)](x.clone())
        return -x

    with pytest.raises(cf.Unsupported, match=f"not checked: .*shfl.*{line_of(_on_lanes, 'shfl')}"):
        check(with_a_fallback)
    for native in (lambda x: torch.ops.our_extension.negate(x), lambda x: torch.mm(x[None], x[:, None], torch.float32)):
        with pytest.raises(cf.Unsupported, match=r"not checked: native CUDA code.*test_detectors.py:\d+"):
            check(native)


def test_gluon_is_not_checked():
    from triton.experimental import gluon

    @gluon.jit
    def kernel(x):
        pass

    with pytest.raises(cf.Unsupported, match=r"Gluon kernel, at test_detectors.py:\d+"):
        check(lambda x: kernel[(1,)](x))


def tuned(**options):
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64, 1 << 21)], ["n"], **options)
    @triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
    @triton.jit
    def kernel(x, out, n, WRONG: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.static_assert(BLOCK < 1024)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) * (-1 if BLOCK != WRONG or EVEN else -2), at < n)

    def launch(x, wrong=0, in_place=False):
        out = x if in_place else torch.empty_like(x)
        kernel[lambda named: (triton.cdiv(len(x), named["BLOCK"]),)](x, out, len(x), wrong)
        return out

    return launch


@pytest.mark.slow
def test_every_autotune_configuration_runs_and_a_wrong_one_is_named():
    launch = tuned()
    assert "Of 4 autotune configurations, 3 ran, and 1 did not fit" in check(launch).coverage
    for wrong in (16, 64):
        verdict = check(partial(launch, wrong=wrong))
        assert re.search(
            f"wrong with the autotune configuration BLOCK={wrong},.* kernel .*right with", verdict.diagnosis
        )
        assert not cf.replay(verdict.witness, partial(launch, wrong=wrong), raises=False)


@pytest.mark.slow
def test_trial_runs_corrupt_a_kernel_in_place_unless_its_tensor_is_restored():
    assert "only after the trial runs" in check(partial(tuned(), in_place=True), torch.neg_).diagnosis
    assert check(partial(tuned(restore_value=["x"]), in_place=True), torch.neg_)


@triton.jit
def _rows(x, out, width, AXIS: tl.constexpr, INDEX: tl.constexpr):
    columns = tl.program_id(1 - AXIS) * 1024 + tl.arange(0, 1024)
    at = tl.program_id(AXIS).to(INDEX) * width + columns
    scrambled = (columns * 0x61C88647 & 0).to(tl.float32)  # a hash wraps on purpose
    tl.store(out + at, scrambled - tl.load(x + at, columns < width), columns < width)


def check_rows(tokens, axis=0, index=tl.int64):
    def kernel(x):
        grid = len(x), triton.cdiv(x.shape[1], 1024)
        _rows[grid[::-1] if axis else grid](x, out := torch.empty_like(x), x.shape[1], axis, index)
        return out

    sizes = {"tokens": range(1, tokens + 1), "hidden": range(1, 16_385)}
    options = {"contiguous_only": True, "vary_values": False, "raises": False}
    return cf.check_kernel(
        kernel, torch.neg, lambda tokens, hidden: torch.randn(tokens, hidden), sizes=sizes, **options
    )


@pytest.mark.integration
def test_a_dry_run_finds_offsets_and_grids_that_are_too_large_only_within_the_ranges():
    assert "A dry run at tokens=262144, hidden=16384 found no" in check_rows(1 << 18).coverage
    assert check_rows(1 << 17, index=tl.int32) and check_rows(65_535, axis=1)
    assert f"overflows 32 bits at {line_of(_rows, 'at =')}" in check_rows(1 << 18, index=tl.int32).diagnosis
    assert "overflows 32 bits" in check_rows(1 << 30, index=tl.int32).diagnosis
    assert "the grid (1, 65536, 1), which CUDA refuses" in check_rows(65_536, axis=1).diagnosis


@pytest.mark.integration
def test_the_other_checks_judge_as_the_emulated_gpu():
    never_promoted = partial(in_triton.scaled_mm, promote=None)
    assert "emulated, as hopper" in cf.check_scaled_mm(in_triton.scaled_mm).diagnosis
    assert "fast_accum" in cf.check_scaled_mm(never_promoted, raises=False).diagnosis
    with cf.emulate.gpu("b200"):
        assert "emulated, as blackwell-datacenter" in cf.check_scaled_mm(never_promoted).diagnosis
    options = {"block": (1, 128), "multiple_of": (1, 128), "nan": "dropped", "finite_only": True}
    assert "emulated" in cf.check_quantize(in_triton.quantize_groups, **options).diagnosis
