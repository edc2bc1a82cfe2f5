"""Faults that upstream's source predicts for a GPU, each imitated on the CPU under a faked SKU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

import conformance as cf
from conformance import catalogue
from conformance.arguments import tensors
from conformance.skus.expectations import claims_for
from conformance.skus.loading import shipped_registry
from conformance.skus.support import why_unsupported
from conformance.subjects import torch_ops, torchao_ops
from tests.helpers import captured, faked, gpu, overlay, run_case
from tests.kernels import mx

REGISTRY = shipped_registry()


def bf16_codes(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    return cf.emulate.scaled_mm(a, b, scale_a, scale_b, out_dtype="bf16", sku="b200").view(out_dtype)


def late_bias(c, a, b, *, beta, alpha):
    if c.ndim == 1 and beta == 1 and len(b) >= 256:
        return (alpha * (a.float() @ b.float())).to(c.dtype) + c
    return torch.addmm(c.float(), a.float(), b.float(), beta=beta, alpha=alpha).to(c.dtype)


def late_addend(c, a, b, *, beta, alpha):
    """An H200 did this with either layout of b, at K up to 64."""
    if c.ndim == 2 and beta == 1 and len(b) <= 64:
        return (alpha * (a.float() @ b.float())).to(c.dtype) + c
    return torch.addmm(c.float(), a.float(), b.float(), beta=beta, alpha=alpha).to(c.dtype)


def lost_tail(c, a, b, *, beta, alpha):
    k = 11_520 if len(b) == 11_528 else len(b)
    return torch.addmm(c.float(), a[:, :k].float(), b[:k].float(), beta=beta, alpha=alpha).to(c.dtype)


def late_scaled_bias(*args, bias, **options):
    if len(args[1]) < 256:
        return cf.emulate.scaled_mm(*args, **options, bias=bias, sku="h100")
    return cf.emulate.scaled_mm(*args, **options, sku="h100") + bias


def fp16_toward_zero(x):
    nearest = x.float().half()
    return (nearest.view(torch.int16) - (nearest.float().abs() > x.float().abs()).short()).view(torch.float16)


def ada_e4m3(x):
    return fp16_toward_zero(x).clamp(-448, 448).to(torch.float8_e4m3fn)


def ada_e5m2(x):
    return fp16_toward_zero(x).clamp(-57344, 57344).to(torch.float8_e5m2)


def software_e5m2(x):
    bits = torch.where(x.isnan(), 0x7FFF, fp16_toward_zero(x).view(torch.int16).int())
    return (((bits & 0xFFFE) + 0x80) >> 8).to(torch.uint8).view(torch.float8_e5m2)


def odd_lanes(x):
    codes = x.clamp(-448, 448).to(torch.float8_e4m3fn).contiguous().view(torch.uint8)
    odd = torch.arange(x.numel()).view(x.shape) % 2 == 1
    return torch.where(odd & (x.abs() < 2**-6), 0x7F, codes).view(torch.float8_e4m3fn)


def dynamic_odd_lanes(x):
    scale = (448 / x.abs().amax(-1, keepdim=True).double().clamp(min=1e-12)).float()
    return odd_lanes(x.float() * scale), scale


def row_scaled_odd_lanes(x):
    scale = (x.abs().amax(-1, keepdim=True) / 448).float()
    return odd_lanes(x.float() / scale), scale


def rceil_skipping_nan(x):
    def scale(codes, blocks):
        largest = blocks.abs().nan_to_num(0, torch.inf).amax(2)
        finite = torch.where(largest == 0, 0, mx.rceil(largest) + 127).clamp(min=0)
        return torch.where(blocks.isnan().all(2), 255, torch.where(largest.isinf(), 254, finite))

    return mx.quantize(x, code=scale)


def even_with_nan_at_the_top(x):
    def scale(codes, blocks):
        return torch.where(blocks.abs().amax(2) >= 1.9375 * 2.0**127, 255, codes)

    return mx.quantize(x, lambda amax: mx.floor(amax) + (torch.frexp(amax).mantissa >= 1.9375 / 2).int(), code=scale)


@dataclass
class Prediction:
    entry: str
    case: str
    sku: str
    adapter: tuple
    kernel: Callable
    diagnosis: str = ""
    versions: dict = field(default_factory=dict)
    mended: dict = field(default_factory=dict)


CAST, SCALED_MM, ADDMM = ((torch_ops, name) for name in ("cast", "scaled_mm", "addmm"))
TO_MX, COMPILED_MX = (torchao_ops, "to_mx"), (torchao_ops, "compiled_to_mx")
ROW_FP16, BF16_CODES = "scaled-mm/row/e4m3fn-e4m3fn/float16/slow", "writes bfloat16 codes into a float16 result"
LATE, THROUGH_FP16 = "rounds the product to the output type before", "rounds twice, truncating to fp16 first"
B200, LANES = "blackwell-datacenter", "torch-sm100-subnormal-lanes"
OLD_PTXAS = {"versions": {"cuda": "13.2", "torch": "2.11.0"}, "mended": {"torch": "2.12.0"}}
TRITON = {"versions": {"triton": "3.8.0"}, "mended": {"triton": "3.9.0"}}
PREDICTIONS = [
    *(
        Prediction(
            "torch-rowwise-fp16-holds-bf16", ROW_FP16, sku, SCALED_MM, bf16_codes, BF16_CODES, {}, {"torch": "2.14.1"}
        )
        for sku in ("ada", B200, "blackwell-rtx")
    ),
    Prediction(
        "torch-hopper-rowwise-fp16-holds-bf16",
        ROW_FP16,
        "hopper",
        SCALED_MM,
        bf16_codes,
        BF16_CODES,
        {"cuda": "12.8"},
        {"cuda": "12.9"},
    ),
    Prediction("cublaslt-adds-bias-in-output-type", "addmm/bfloat16/cublaslt/full", "hopper", ADDMM, late_bias),
    Prediction("cublaslt-adds-bias-in-output-type", "addmm/float16/blas/full", "unknown", ADDMM, late_bias),
    Prediction(
        "cublaslt-adds-bias-in-output-type",
        "scaled-mm/tensor/e4m3fn-e4m3fn/bfloat16/slow/bias",
        "hopper",
        SCALED_MM,
        late_scaled_bias,
    ),
    Prediction("cublas-adds-matrix-in-output-type", "addmm/bfloat16/blas/full", "hopper", ADDMM, late_addend, LATE),
    Prediction(
        "cublas-loses-tail-of-k",
        "addmm/float16/blas/reduced",
        "hopper",
        ADDMM,
        lost_tail,
        versions={"cuda": "13.0"},
        mended={"cuda": "12.6"},
    ),
    Prediction(
        "triton-ada-e4m3-through-fp16", "cast/float32/e4m3fn/compiled", "ada", CAST, ada_e4m3, THROUGH_FP16, **TRITON
    ),
    Prediction(
        "triton-ada-e5m2-through-fp16", "cast/float32/e5m2/compiled", "ada", CAST, ada_e5m2, THROUGH_FP16, **TRITON
    ),
    Prediction(
        "triton-ampere-software-e5m2",
        "cast/float32/e5m2/compiled",
        "ampere",
        CAST,
        software_e5m2,
        "ties away from zero",
        **TRITON,
    ),
    Prediction(
        "triton-ada-software-e5m2",
        "cast/bfloat16/e5m2/compiled",
        "ada",
        CAST,
        software_e5m2,
        "turns NaN into zero",
        {"triton": "3.6.0"},
        {"triton": "3.7.1"},
    ),
    Prediction(
        "triton-ampere-software-e5m2",
        "mx-cast/bfloat16/e5m2/rceil/compiled",
        "ampere",
        COMPILED_MX,
        lambda x: mx.quantize(x, lambda amax: mx.rceil(amax, 57344), element=software_e5m2, dtype=torch.float8_e5m2),
        "ties away from zero",
        {"triton": "3.8.0", "torchao": "0.19.0"},
        {"triton": "3.9.0"},
    ),
    Prediction(LANES, "cast/float32/e4m3fn", B200, CAST, odd_lanes, "corrupts subnormal results", **OLD_PTXAS),
    Prediction(
        LANES,
        "mx-cast/bfloat16/e4m3fn/floor",
        B200,
        TO_MX,
        lambda x: mx.quantize(x, mx.floor, element=odd_lanes),
        "",
        {"cuda": "13.2", "torch": "2.11.0", "torchao": "0.19.0"},
        {"torch": "2.12.0"},
    ),
    Prediction(
        LANES,
        "float8-cast/float32/e4m3fn/rowwise/free",
        B200,
        (torchao_ops, "dynamic_cast"),
        dynamic_odd_lanes,
        **OLD_PTXAS,
    ),
    Prediction(LANES, "float8-tensor/float32", B200, (torchao_ops, "float8_tensor"), row_scaled_odd_lanes, **OLD_PTXAS),
    Prediction(
        "torchao-triton-rceil-loses-nan",
        "mx-kernel/triton-dim0/bfloat16/rceil",
        B200,
        (torchao_ops, "mx_kernel"),
        rceil_skipping_nan,
        "leaves NaN out of the block maximum",
        {"torchao": "0.17.0"},
        {"torchao": "0.18.0"},
    ),
    Prediction(
        "torchao-even-nan-scale-at-the-top",
        "mx-cast/bfloat16/e4m3fn/even",
        "hopper",
        TO_MX,
        even_with_nan_at_the_top,
        "gives a NaN scale to a finite block",
        {"torchao": "0.19.0.dev20260821"},
        {"torchao": "0.18.0"},
    ),
]


def with_a_second_fault(kernel, output):
    """Spoils one output of ordinary size in each call, and so in every sample where the known fault shows."""

    def spoilt(*args, **kwargs):
        result = kernel(*args, **kwargs)
        chosen = result[output] if isinstance(result, tuple) else result
        words = tensors.words_of(chosen)
        values = tensors.bits_of(chosen) if chosen.dtype == torch.uint8 else tensors.values(chosen)
        magnitudes = np.nan_to_num(np.abs(values), posinf=0)
        if words.numel():
            words[np.unravel_index(magnitudes.argmax(), words.shape)] ^= 1 << (8 * words.element_size() - 3)
        return result

    return spoilt


@pytest.mark.integration
@pytest.mark.parametrize("predicted", PREDICTIONS, ids=lambda each: f"{each.entry} {each.case} {each.sku}")
@pytest.mark.usefixtures("known_causes_only")
def test_it_is_an_xfail_that_is_named_without_its_entry_and_hides_no_second_fault(predicted, monkeypatch, tmp_path):
    def run(kernel, registry=None):
        monkeypatch.setattr(*predicted.adapter, lambda *args, **kwargs: kernel)
        return run_case(predicted.case, registry, faked(predicted.sku, **predicted.versions))

    monkeypatch.setattr("conformance.plugin.suite.compiled", lambda subject: subject)
    record = run(predicted.kernel)
    assert record.outcome == "xfailed" and predicted.entry in record.reason, record.failure
    for output in (0, 1):
        assert run(with_a_second_fault(predicted.kernel, output)).outcome == "failed"
    without = run(predicted.kernel, overlay(tmp_path, f"expected_failures: {{{predicted.entry}: null}}"))
    assert without.outcome == "failed" and predicted.diagnosis in without.failure.diagnosis
    if predicted.mended:
        claims = claims_for(REGISTRY, gpu(predicted.sku, **predicted.versions | predicted.mended), predicted.case)
        assert predicted.entry not in [each.id for each in claims.expectations]


@pytest.mark.integration
@pytest.mark.parametrize(("k", "roundings", "outcome"), [(512, 1, "xfailed"), (512, 8, "failed"), (96, 1, "failed")])
@pytest.mark.usefixtures("known_causes_only")
def test_fused_bias_excuses_one_rounding_of_the_product_and_no_more(monkeypatch, k, roundings, outcome):
    def kernel(c, a, b, *, beta, alpha):
        if len(b) != k or c.ndim == 2 or not (a.float().frac() != 0).any():
            return torch.addmm(c.float(), a.float(), b.float(), beta=beta, alpha=alpha).to(c.dtype)
        product = (a.float() @ b.float()).to(c.dtype).float() * (1 + (roundings - 1) * 2**-8)
        return (alpha * product + beta * c).to(c.dtype)

    monkeypatch.setattr(torch_ops, "addmm", lambda *args, **kwargs: kernel)
    assert run_case("addmm/bfloat16/blas/full", environment=faked("hopper")).outcome == outcome


@pytest.mark.parametrize("sku", ["ada", "hopper", B200, "blackwell-rtx", "thor", "unknown"])
def test_a_build_without_the_rowwise_kernel_is_unsupported(sku):
    def trial(feature):
        return "not supported on your device" if feature == "fp8_rowwise_gemm" else None

    for case_id in catalogue.matching(["scaled-mm/row/*", "float8-linear/rowwise*native"]):
        assert why_unsupported(REGISTRY, gpu(sku), catalogue.cases()[case_id].requires, trial), case_id


def test_old_triton_casts_get_no_input_that_overflows_their_index():
    for case_id in catalogue.matching(["mx-kernel/triton-*/past-int32-index"]):
        old, new = (
            why_unsupported(REGISTRY, gpu(B200, torchao=version), catalogue.cases()[case_id].requires, lambda _: None)
            for version in ("0.17.0", "0.18.0")
        )
        assert "torchao >=0.18" in old and new is None


def test_the_dim1_kernel_gets_only_whole_tiles():
    check, _ = captured(catalogue.cases()["mx-kernel/triton-dim1/bfloat16/rceil"])
    inputs = check.inputs
    samples = [*inputs.fixed("full"), inputs.period(32), inputs.period(1056), inputs.from_values([1.0])]
    assert {(rows % 512, cols % 256) for rows, cols in (each["x"].shape for each in samples)} == {(0, 0)}


@pytest.mark.usefixtures("known_causes_only")
def test_a_lost_tail_on_aligned_operands_is_caught():
    def kernel(c, a, b, *, beta, alpha):
        aligned = all(each.data_ptr() % 16 == 0 and 1 in each.stride() for each in (a, b))
        k = len(b) // 64 * 64 if aligned and len(b) == 11_528 and b.stride() in ((8, 1), (1, 11_528)) else len(b)
        return torch.addmm(c.float(), a[:, :k].float(), b[:k].float(), beta=beta, alpha=alpha).to(c.dtype)

    assert "aligned 1x8x11528" in str(cf.check_addmm(kernel, dtype="float16", raises=False))


@pytest.mark.integration
def test_the_two_faults_of_an_h200_are_named_together():
    def kernel(c, a, b, *, beta, alpha):
        return (lost_tail if len(b) == 11_528 else late_addend)(c, a, b, beta=beta, alpha=alpha)

    verdict = str(cf.check_addmm(kernel, sku="h200", raises=False))
    assert LATE in verdict and "leaves out the last K mod 64 terms" in verdict


@pytest.mark.parametrize("name", ["h200-late-addend", "h200-lost-tail"])
def test_the_registry_covers_the_failures_that_a_real_h200_saved(name):
    """Each was saved by a run whose registry had no entry for it."""
    path = Path(__file__).parents[1] / "tensorcore" / "recordings" / f"{name}.npz"
    assert not cf.replay(path, raises=False).passed
    assert cf.replay(path, skus=[], raises=False).passed


@pytest.mark.parametrize("capability", ["7.5", "13.0", None])
def test_an_unknown_gpu_gets_the_entries_that_depend_on_no_gpu(capability):
    environment = faked("unknown").model_copy(update={"capability": capability})
    for case_id in ("cast/float64/e5m2", "mx-cast/bfloat16/e4m3fn/rceil", "float8-tensor/float32"):
        record = run_case(case_id, environment=environment)
        assert record.outcome == "xfailed" and not any(each.strict for each in record.expectations)
    assert not claims_for(REGISTRY, environment, ROW_FP16).expectations
