"""Each output's allowance, at the sizes that people run."""

import numpy as np
import pytest
import torch

import conformance as cf
from conformance.ops.gemm.judge import envelope, large_results
from tests.ops.gemm.llm_faults import BF16, FP8, ROWS, problem


@pytest.mark.integration
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_a_wrong_result_fails_and_the_right_one_passes_in_silence(row):
    right, wrong = map(row.verdict, row.results())
    assert right and right.layers == ("bound", "statistics") and not right.warnings
    assert right.checked == wrong.checked == row.shape[0] * row.shape[1]
    assert not wrong and not cf.replay(wrong.witness.path, raises=False)


def test_nan_is_wrong_where_no_partial_sum_can_overflow():
    a, b = (torch.rand(32, 4096) * 6).half(), (torch.rand(4096, 32) * 6).half()
    for value in (torch.nan, torch.inf):
        assert (
            cf.assert_gemm_close(torch.full((32, 32), value).half(), a, b, sku="h100", raises=False).mismatched == 1024
        )


@pytest.mark.parametrize(
    ("plan", "accumulation"),
    [
        ({"splits": 8}, "float32"),
        ({"splits": 2, "partials": "output"}, "partials in the output type"),
        ({"fp16_accumulation": True}, "fp16 accumulator"),
    ],
)
def test_the_verdict_names_the_tightest_accumulation(plan, accumulation):
    a, b, _ = problem(torch.float16, 32, 32, 4096)
    out = cf.emulate.addmm(torch.zeros(32).half(), a, b, sku="h100", **plan)
    flags = {"fp16_accumulation": True, "reduced_reduction": "splits" in plan}
    assert cf.assert_gemm_close(out, a, b, sku="h100", **flags).accumulation == accumulation


def test_on_a_cpu_the_flags_of_cublas_are_off_unless_given():
    a, b, _ = problem(BF16, 32, 32, 4096)
    out = cf.emulate.addmm(torch.zeros(32).bfloat16(), a, b, sku="cpu", splits=8, partials="output")
    assert not cf.assert_gemm_close(out, a, b, sku="cpu", raises=False)
    assert cf.assert_gemm_close(out, a, b, sku="cpu", reduced_reduction=True)


def test_only_a_cpu_may_flush_bf16_subnormals():
    a, b, zeros = torch.full((4, 8), 2.0**-130, dtype=BF16), torch.full((8, 4), 2.0**100, dtype=BF16), torch.zeros(4, 4)
    assert cf.assert_gemm_close(zeros.bfloat16(), a, b, sku="cpu", allow_zeros=True)
    assert not cf.assert_gemm_close(zeros.bfloat16(), a, b, sku="h100", raises=False)
    assert not cf.assert_gemm_close(zeros.bfloat16(), a * 16, b, sku="cpu", raises=False)


def test_the_margin_grows_with_the_count_of_outputs():
    assert envelope.deviations(1) == envelope.deviations(8000) == 13
    assert envelope.deviations(4096**2) == pytest.approx(20.6, abs=0.1)


@pytest.mark.integration
@pytest.mark.parametrize("dtype", [BF16, torch.float32, FP8])
@pytest.mark.parametrize("seed", range(6))
def test_tiles_give_the_verdict_of_the_whole(dtype, seed, monkeypatch):
    """Judging all at once is the plain twin of the scan."""
    generator = torch.Generator().manual_seed(seed)
    a, b, _ = problem(dtype, 150, 170, 384)
    options = {"c": torch.randn(170, generator=generator).bfloat16(), "alpha": 0.7, "beta": -2.0}
    left, right = a.double(), b.double()
    if dtype == FP8:
        options |= {
            "scale_a": torch.rand(150, 3, generator=generator),
            "scale_b": torch.rand(3, 170, generator=generator),
        }
        left = left * options["scale_a"].repeat_interleave(128, 1)
        right = right * options["scale_b"].repeat_interleave(128, 0)
    out = (0.7 * left @ right - 2 * options["c"].double()).to(BF16 if dtype == FP8 else dtype)
    places = torch.randperm(out.numel(), generator=generator)[: [0, 1, 1, 1, 7, 9000][seed]]
    out.view(-1)[places] += [0, 9, torch.nan, torch.inf, 9, 9][seed]
    whole = cf.assert_gemm_close(out, a, b, sku="b200", raises=False, **options)
    monkeypatch.setattr(large_results, "_MOST_OUTPUTS", 900)
    monkeypatch.setattr("conformance.ops.gemm.judge.scan._TILE", 128)
    tiled = cf.assert_gemm_close(out, a, b, sku="b200", raises=False, **options)
    assert (tiled.checked, tiled.mismatched) == (whole.checked, whole.mismatched) == (out.numel(), len(places))
    assert tiled._record.outputs_digest == whole._record.outputs_digest
    if len(places) == 1:
        assert str(list(divmod(int(places[0]), 170))) in str(tiled)


def test_a_fault_behind_larger_errors_that_are_allowed_is_still_found(monkeypatch):
    """The flushed rows fill the first part, so only the second pass can see the fault."""
    a, b, _ = problem(BF16, 300, 100, 64)
    a = a * torch.where(torch.arange(300) < 299, 2.0**-130, 1).bfloat16()[:, None]
    out = torch.zeros(300, 100, dtype=BF16)
    out[299] = a[299].float() @ b.float()
    monkeypatch.setattr(large_results, "_MOST_OUTPUTS", 900)
    monkeypatch.setattr(large_results, "_FIRST_AREA", 16)
    assert cf.assert_gemm_close(out, a, b, sku="cpu")
    out[299, 5] *= 1.05
    assert "[299, 5]" in str(cf.assert_gemm_close(out, a, b, sku="cpu", raises=False))


def test_a_wrong_scale_layout_is_named_in_a_large_result():
    a, b, _ = problem(FP8, 1024, 640, 512)
    scale_a, scale_b = torch.rand(1024, 4) + 0.5, torch.rand(4, 640) + 0.5
    read = scale_a.T.reshape(1024, 4)
    out = (a.float() * read.repeat_interleave(128, 1)) @ (b.float() * scale_b.repeat_interleave(128, 0))
    verdict = cf.assert_gemm_close(out.bfloat16(), a, b, scale_a=scale_a, scale_b=scale_b, sku="h100", raises=False)
    assert "reads its block scales transposed (scale_a only)" in verdict.diagnosis
    assert np.isclose(verdict.mismatched, out.numel(), rtol=0.1)
