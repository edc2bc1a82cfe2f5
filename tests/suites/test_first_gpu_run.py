"""What upstream's source and threads predict for a run on a GPU, each imitated on the CPU under a faked SKU."""

import os
import time
from unittest import mock

import pytest
import torch

import conformance as cf
from conformance import catalogue
from conformance.core.errors import DeviceLost
from conformance.skus.loading import shipped_registry
from conformance.skus.support import why_unsupported
from conformance.subjects import isolation, torch_gemms, torch_ops
from tests.helpers import captured, faked, gpu, overlay, run_case, running, suite_tests
from tests.kernels.triggered_faults import matmul, scaled

pytestmark = pytest.mark.usefixtures("known_causes_only")
B200 = "blackwell-datacenter"


def trials_of(case_id, environment):
    tried = []
    reason = why_unsupported(shipped_registry(), environment, catalogue.cases()[case_id].requires, tried.append)
    return reason, tried


@pytest.mark.parametrize("sku", [B200, "unknown", "thor", "hopper"])
def test_only_hopper_gets_the_trial_that_traps_elsewhere(sku):
    reason, tried = trials_of("scaled-grouped-mm/row/m", gpu(sku))
    assert ("fp8_grouped_gemm" in tried) == (reason is None) == (sku == "hopper")


def exits(device):
    os._exit(3)


def loses_the_device(device):
    raise DeviceLost


def hangs(device):
    time.sleep(600)


@pytest.mark.integration
def test_a_trial_that_dies_or_hangs_costs_only_itself(monkeypatch):
    for trial in (exits, loses_the_device):
        assert "killed its process or its CUDA context" in isolation.why_it_fails_in_a_child(trial, "cpu")
    assert isolation.why_it_fails_in_a_child(str, "cpu") is None
    assert isolation.why_it_fails_in_a_child(int, "cpu").startswith("ValueError")
    monkeypatch.setattr(isolation, "SECONDS", 0.2)
    assert "did not return" in isolation.why_it_fails_in_a_child(hangs, "cpu")


@pytest.mark.parametrize(("shortest", "outcome"), [(9216, "passed"), (0, "crashed")])
def test_a_few_unsupported_shapes_are_a_named_gap(monkeypatch, shortest, outcome):
    def kernel(a, b, *args, **options):
        if len(a) <= 256 and len(b) >= shortest:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul")
        return scaled(a, b, *args)

    monkeypatch.setattr(torch_ops, "scaled_mm", lambda: kernel)
    record = run_case("scaled-mm/row/e4m3fn-e4m3fn/bfloat16/slow", environment=faked("hopper"))
    assert record.outcome == outcome and ("x16384" in record.coverage or outcome == "crashed")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("case_id", "adapter", "entry", "version"),
    [
        ("scaled-grouped-mm/mx/k", "scaled_grouped_mm", "mslk-skips-empty-groups", "2.13.0"),
        ("grouped-mm/bfloat16/k", "grouped_mm", "cutlass-stale-empty-groups", "2.9.1"),
    ],
)
def test_an_unwritten_empty_group_is_expected_and_hides_no_other_group(monkeypatch, case_id, adapter, entry, version):
    def kernel(a, b, *rest, spoils=0):
        scales = dict(zip(("scale_a", "scale_b"), rest[:-1], strict=False))
        out = torch_gemms._emulated(B200, a, b, rest[-1], **scales)
        out[rest[-1].diff(prepend=torch.zeros(1)) == 0] = 7
        return out + spoils

    for spoils, outcome in ((0, "xfailed"), (1, "failed")):
        monkeypatch.setattr(torch_gemms, adapter, lambda *_, by=spoils: lambda *args: kernel(*args, spoils=by))
        record = run_case(case_id, environment=faked(B200, torch=version))
        assert record.outcome == outcome and (entry in record.reason or spoils)


def test_torch_2_8_gets_no_empty_group_along_k():
    assert "torch >=2.9" in trials_of("grouped-mm/bfloat16/k", gpu("hopper", torch="2.8.0"))[0]


def test_the_swizzled_scales_cover_the_rows_past_the_last_group():
    check, _ = captured(catalogue.cases()["scaled-grouped-mm/mx/m"], faked(B200))
    spare = [each for each in check.inputs.fixed("full") if each["offs"].bits[-1] < each["a"].shape[0]]
    calls = [check.call(sample, None).args for sample in spare]
    assert calls and all(call["scale_a"].shape[0] >= call["a"].shape[0] for call in calls)


def test_a_kernel_that_wants_cublaslt_s_scale_stride_is_told_the_keyword():
    def kernel(a, b, scale_a, scale_b, **options):
        blocks, cols = scale_b.shape
        stride = -(-blocks // 4) * 4
        padded = torch.nn.functional.pad(scale_b.t().flatten(), (0, stride * cols), value=1)
        return scaled(a, b, scale_a, padded.as_strided((blocks, cols), (1, stride)))

    assert "multiple_of=(1, 1, 512)" in cf.check_scaled_mm(kernel, scaling="128x128", raises=False).diagnosis
    assert cf.check_scaled_mm(kernel, scaling="128x128", multiple_of=(1, 1, 512))


@pytest.mark.parametrize(("sku", "outcome"), [("ada", "xfailed"), ("hopper", "failed")])
def test_a_rowwise_kernel_that_ignores_strides_is_expected_on_ada_only(monkeypatch, sku, outcome):
    def kernel(a, b, *scales, **options):
        return scaled(a.as_strided(a.shape, (len(b), 1)), b.as_strided(b.shape, (1, len(b))), *scales)

    monkeypatch.setattr(torch_ops, "scaled_mm", lambda: kernel)
    assert run_case("scaled-mm/row/e4m3fn-e4m3fn/bfloat16/slow", environment=faked(sku)).outcome == outcome


@pytest.mark.parametrize("without_compiler", [None, "no C compiler"])
def test_bmm_runs_on_cublaslt_and_leaves_out_k_1_without_a_compiler(without_compiler):
    case, suite = catalogue.cases()["bmm/bfloat16"], "suites.test_functional_and_grouped"
    with (
        running(case.id),
        mock.patch(f"{suite}.trials.lacks_bmm_of_one_term", return_value=bool(without_compiler)),
        mock.patch(f"{suite}.blas_backend") as backend,
        mock.patch(f"{suite}.cf.check_matmul") as check,
    ):
        suite_tests()["bmm"](case, torch.device("cuda"))
    assert backend.call_args.args[0] == "cublaslt"
    assert check.call_args.kwargs["multiple_of"] == ((1, 1, 2) if without_compiler else 1)


def test_an_unknown_float32_mode_is_not_judged_as_ieee(monkeypatch):
    flags = mock.Mock(fp32_precision="bfx9", allow_fp16_accumulation=False)
    monkeypatch.setattr("conformance.ops.gemm.flags._matmul", flags)
    with pytest.raises(cf.InputError, match="'bfx9', which has no model"):
        cf.check_matmul(matmul, dtype="float32", sku="b200", tf32=None)


@pytest.mark.parametrize(
    ("sku", "n", "has_narrow_partials"), [("hopper", 64, False), (B200, 64, False), (B200, 66, True), ("ada", 64, True)]
)
def test_an_emulated_gemm_splits_as_reported_for_its_sku(sku, n, has_narrow_partials):
    torch.manual_seed(0)
    a, b = torch.randn(64, 4096).bfloat16(), torch.randn(4096, n).bfloat16()
    out = torch_ops.emulated_addmm(sku, True, {}, torch.zeros(n).bfloat16(), a, b)
    verdict = cf.assert_gemm_close(out, a, b, sku=sku, reduced_reduction=True)
    assert (verdict.accumulation != "float32") == has_narrow_partials


@pytest.mark.parametrize(
    ("version", "is_shipped", "outcome"),
    [("2.13.0", True, "xpassed"), ("2.99.0", True, "passed"), ("2.99.0", False, "xpassed")],
)
def test_only_our_own_entry_lets_a_later_release_fix_the_fault(monkeypatch, tmp_path, version, is_shipped, outcome):
    name, case_id = "torch-cpu-divides-by-scale-result", "scaled-mm/tensor/e4m3fn-e4m3fn/e4m3fn/slow/scale-result"
    mine = shipped_registry().file.expected_failures[name].model_dump_json(exclude_defaults=True)
    registry = None if is_shipped else overlay(tmp_path, f"expected_failures: {{{name}: null, mine: {mine}}}")
    monkeypatch.setattr(
        torch_ops, "scaled_mm", lambda: lambda *args, **kwargs: cf.emulate.scaled_mm(*args, **kwargs, sku="cpu")
    )
    record = run_case(case_id, registry, faked("cpu", torch=version))
    assert record.outcome == outcome
    assert any("fixed upstream" in each for each in record.warnings) == (outcome == "passed")
