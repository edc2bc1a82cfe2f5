"""Faults that no list holds: the diagnosis says when they show and what they do."""

import itertools
import re
import shutil

import pytest
import torch

import conformance as cf
from conformance.engine.large_shapes import peak_bytes
from tests.engine.test_sweep import block_gemm, cast, mx_cast
from tests.helpers import needs_torch, overlay, run_case
from tests.kernels import random_faults
from tests.kernels.addmm import in_float32


@pytest.mark.slow
@pytest.mark.whole_sweep
@pytest.mark.parametrize("seed", [*range(8), 15, 29, 43, 44, 200_018, 200_035, 200_036, 200_042, 300_028, 300_102])
def test_a_random_fault_is_described(seed):
    grade, text = random_faults.score(seed)
    assert grade == "true", text


def test_a_trigger_is_a_statement_and_a_known_cause_holds_inside_it():
    def kernel(c, a, b, *, beta, alpha):
        return in_float32(c, a, b, beta=beta, alpha=1 if b.shape[1] > 128 and len(b) % 64 else alpha)

    diagnosis = cf.check_addmm(kernel, raises=False).diagnosis
    assert diagnosis.endswith("It is wrong only when N > 128 and K is no multiple of 64. There it ignores alpha.")


def test_a_trigger_that_is_no_box_is_not_stated_as_one():
    def kernel(c, a, b, **scalars):
        return in_float32(c, a, b, **scalars) * (1 + (len(a) * b.shape[1] > 1000))

    assert "only when" not in cf.check_addmm(kernel, raises=False).diagnosis


def test_the_top_binade_saturates():
    """https://github.com/sgl-project/sglang/pull/40581"""
    verdict = cf.check_cast(lambda x: cast(torch.where(x.abs() >= 256, x * 2, x)), raises=False)
    assert "from 256 on it gives 448" in verdict.diagnosis


@pytest.mark.slow
@pytest.mark.whole_sweep
def test_misplaced_scales_are_placed_by_shape():
    """https://github.com/pytorch/ao/pull/4627"""

    def kernel(x):
        codes, scales = mx_cast(x)
        return codes, scales.roll(64, 0) if len(x) % 256 == 128 else scales

    diagnosis = cf.check_mx_cast(kernel, raises=False).diagnosis
    assert "only when the row count mod 256 = 128" in diagnosis and "right scales in the wrong places" in diagnosis


@pytest.mark.integration
def test_each_slice_of_k_starts_again_from_the_first_scale():
    """https://github.com/NVIDIA/cutlass/pull/3615"""

    def kernel(a, b, scale_a, scale_b, **options):
        return block_gemm(a, b, scale_a, scale_b[torch.arange(len(scale_b)) % -(-len(scale_b) // 2)], **options)

    diagnosis = cf.check_scaled_mm(kernel, scaling="128x128", raises=False).diagnosis
    assert "in scale_b it reads the blocks of slice 1 for every later slice, where K is cut into 2" in diagnosis


def test_a_description_says_when_it_covers_only_a_part():
    def kernel(x):
        return cast(torch.where(x.isnan(), 1, x / 2))

    diagnosis = cf.check_cast(kernel, raises=False).diagnosis
    assert "every result is half what it should be. That explains" in diagnosis


@pytest.mark.parametrize(
    ("is_wrong", "phrase"),
    [
        (lambda call, new_shape: call == 0, "only on the first call"),
        (lambda call, new_shape: new_shape, "only on its first call with each shape"),
        (lambda call, new_shape: call % 3 == 1, "not repeatable"),
    ],
)
def test_a_fault_that_depends_on_earlier_calls(is_wrong, phrase):
    calls, shapes = itertools.count(), set()

    def kernel(a, b):
        wrong = is_wrong(next(calls), (*a.shape, *b.shape) not in shapes)
        shapes.add((*a.shape, *b.shape))
        return a @ b + wrong

    assert phrase in cf.check_matmul(kernel, dtype="float32", raises=False).diagnosis


@pytest.mark.slow
@pytest.mark.whole_sweep
@pytest.mark.parametrize("rows", [0, 2000])
def test_one_wrong_output_of_a_wide_cast_is_diagnosed_in_little_memory(rows):
    def kernel(x):
        codes = cast(x).contiguous()
        if x.shape[-1] >= 4096 and x.numel() > rows * x.shape[-1]:
            codes.view(torch.uint8).view(-1)[-1] ^= 1
        return codes

    verdicts = []
    assert peak_bytes("cpu", lambda: verdicts.append(cf.check_cast(kernel, raises=False))) < 2 << 30
    assert not verdicts[0]


@pytest.mark.slow
@pytest.mark.whole_sweep
def test_a_fault_of_wide_shapes_is_placed_though_each_call_is_costly(monkeypatch):
    monkeypatch.setattr("conformance.engine.diagnose.when.find", lambda lab: None)

    def kernel(a, b):
        return (a.float() @ b.float() + (4 < len(a) <= 8 and min(b.shape) >= 2048)).bfloat16()

    diagnosis = cf.check_matmul(kernel, raises=False).diagnosis
    assert "wrong at M = 7, N = " in diagnosis and "and was right with M = 4 or N = " in diagnosis
    sizes = [int(each.replace(",", "")) for each in re.findall(r"[NK] = (\d[\d,]*\d)", diagnosis)]
    assert len(sizes) == 4 and min(sizes[:2]) >= 2048 > max(sizes[2:])


def test_a_fault_that_needs_inf_or_nan_says_so():
    verdict = cf.check_matmul(lambda a, b: (a.float() @ b.float()).nan_to_num().bfloat16(), raises=False)
    assert "Each of those has Inf or NaN among its operands" in verdict.diagnosis


def test_a_pass_costs_no_call_for_a_diagnosis(monkeypatch):
    monkeypatch.setattr("conformance.engine.diagnose.explainer.Explainer.mismatch", None)
    assert cf.check_cast(cast)


def test_the_listing_of_a_nan_block_shows_the_input_that_caused_it():
    def kernel(x):
        codes, scales = mx_cast(x)
        return codes, torch.where(scales == 255, 3, scales)

    assert "its block holds nan at x[" in str(cf.check_mx_cast(kernel, nonfinite="nan", raises=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "case"),
    [
        ("torch-e8m0-lowest-binade", "cast/float32/e8m0fnu"),
        pytest.param("torchao-rceil-threshold", "mx-cast/float32/e4m3fn/rceil", marks=needs_torch("2.11")),
        pytest.param("torchao-rceil-threshold", "mx-kernel/to-mx-transposed/float32/rceil", marks=needs_torch("2.11")),
    ],
)
def test_a_replay_agrees_with_the_run_that_saved_it(entry, case, tmp_path, monkeypatch):
    if "e8m0" in entry and torch.__version__ >= "2.16":
        pytest.skip("this torch has mended the fault")
    failure = run_case(case, overlay(tmp_path, f"expected_failures: {{{entry}: null}}")).failure
    names = {"conformance": cf}
    exec(failure.snippet, names)
    path = failure.snippet.rpartition("replay('")[2].partition("'")[0]
    assert cf.replay(path, names["fn"], raises=False).diagnosis == failure.diagnosis
    # As in a downloaded artifact, where the folders around it are others.
    (tmp_path / "artifact" / "witnesses").mkdir(parents=True)
    shutil.move(path, tmp_path / "artifact" / "witnesses")
    monkeypatch.chdir(tmp_path)
    assert cf.replay(path, raises=False).diagnosis == failure.diagnosis


def test_a_replay_of_another_fault_guesses_no_cause():
    witness = cf.check_cast(lambda x: cast(x.half()), raises=False).witness
    assert "not as in the run that saved it" in cf.replay(witness, lambda x: cast(x + 9), raises=False).diagnosis
