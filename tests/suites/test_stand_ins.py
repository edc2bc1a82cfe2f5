"""Suites whose real subject needs a GPU, or has no fault to show, proved on imitations."""

import itertools
import os
from contextlib import closing

import numpy as np
import pytest
import torch

import conformance as cf
from conformance import catalogue
from conformance.arguments import tensors
from conformance.core.formats import BF16, E4M3, E5M2, FP32, hfp8
from conformance.ops.embedding import EmbeddingBagCheck
from conformance.ops.gemm import pytorch_tests
from conformance.reference.hfp8 import embedding_bags
from conformance.reference.rounding import values_of
from conformance.skus.loading import load_registry
from conformance.subjects import fbgemm_ops, torch_ops, torchao_ops, trials
from tests.helpers import ROOT, gpu, inspect, run_case
from tests.kernels import casts, mx

pytestmark = pytest.mark.integration


@pytest.fixture
def fbgemm():
    if reason := trials.feature("cpu", "fbgemm"):
        pytest.skip(reason)


def rowwise(forward, grid_loop=True, aligned_reads=False, zero_word=True, allocate=torch.empty):
    """FBGEMM's CUDA quantiser, on its real CPU HFP8 cast."""
    bits, bias, top = (4, 15, 0.9375) if forward else (5, 31, 0.875)

    def quantize(x):
        rows, cols = x.shape
        lanes, padded = 16 // x.element_size(), -(-cols // 4) * 4
        if aligned_reads:
            x = x.as_strided(x.shape, x.stride(), x.storage_offset() // lanes * lanes)
        amax = x.abs().amax(1, keepdim=True).float()
        scale = torch.tensor(top) / (1e-20 + (amax.clamp(min=1e-20) if rows > 20 else amax))
        out = allocate(rows * (padded + 8), dtype=torch.uint8).view(rows, padded + 8)
        covered = rows if grid_loop else 65_535 * (256 // min(max(cols // lanes, 1), 256))
        out[:covered, :cols] = torch.ops.fbgemm.FloatToHFP8Quantized(
            x[:covered].float() * scale[:covered], bits, bias, top
        )
        out[:, padded : padded + 4] = scale.contiguous().view(torch.uint8)
        out[:, padded + 4 : padded + 4 + 4 * zero_word] = 0
        return out

    return quantize


def rowwise_dequantize(forward, divide=torch.div):
    def dequantize(rows):
        scale = rows[:, -8:-4].clone(memory_format=torch.contiguous_format).view(torch.float32)
        return divide(
            torch.ops.fbgemm.HFP8QuantizedToFloat(rows[:, :-8].contiguous(), *((4, 15) if forward else (5, 31))), scale
        )

    return dequantize


@pytest.mark.parametrize("case_id", catalogue.matching(["fp8-rowwise*ward", "fp8-rowwise*/forward/past-grid-limit"]))
def test_a_correct_rowwise_quantiser_passes(fbgemm, monkeypatch, case_id):
    monkeypatch.setattr(fbgemm_ops, "rowwise_quantize", rowwise)
    monkeypatch.setattr(fbgemm_ops, "rowwise_dequantize", rowwise_dequantize)
    record = run_case(case_id)
    assert record.outcome == "passed", record


@pytest.mark.parametrize(
    ("fault", "case_id", "diagnosis"),
    [
        ({"grid_loop": False}, "fp8-rowwise/float32/forward/past-grid-limit", "wrong only from row 65,535 on"),
        ({"grid_loop": False}, "fp8-rowwise/bfloat16/forward/past-grid-limit", "wrong only from row 65,535 on"),
        ({"aligned_reads": True}, "fp8-rowwise/float16/backward", "wrong only on offset views"),
        ({"zero_word": False, "allocate": casts.stale_bytes}, "fp8-rowwise/float32/forward", "zero words"),
    ],
)
def test_a_faulty_rowwise_quantiser_is_caught_and_located(fbgemm, monkeypatch, fault, case_id, diagnosis):
    monkeypatch.setattr(fbgemm_ops, "rowwise_quantize", lambda forward: rowwise(forward, **fault))
    assert diagnosis in run_case(case_id).failure.diagnosis


def test_an_unwritten_zero_word_is_caught(fbgemm, monkeypatch):
    """Stale memory is sometimes zero, so the diagnosis may rightly be that the subject is not repeatable."""
    monkeypatch.setattr(fbgemm_ops, "rowwise_quantize", lambda forward: rowwise(forward, zero_word=False))
    assert run_case("fp8-rowwise/float32/forward").failure.details.startswith("zero words")


def test_a_rowwise_dequantiser_that_multiplies_by_a_reciprocal_is_caught(fbgemm, monkeypatch):
    monkeypatch.setattr(
        fbgemm_ops, "rowwise_dequantize", lambda forward: rowwise_dequantize(forward, lambda x, s: x * (1 / s))
    )
    assert run_case("fp8-rowwise-dequantize/forward").outcome == "failed"


@pytest.mark.parametrize("operation", ["encode", "decode"])
def test_a_wrong_hfp8_bias_is_caught(fbgemm, monkeypatch, operation):
    real = getattr(fbgemm_ops, f"hfp8_{operation}")
    monkeypatch.setattr(fbgemm_ops, f"hfp8_{operation}", lambda exponent_bits, bias: real(exponent_bits, bias + 1))
    assert run_case(f"hfp8-{operation}/e4-bias7").outcome == "failed"


@pytest.mark.parametrize(("out", "fault"), [(BF16, None), (FP32, "unweighted"), (FP32, "sum")])
def test_faulty_embedding_bags_are_caught(out, fault):
    """With no other fault, it rounds bf16 ties to even, where FBGEMM sends them away from zero."""

    def pooled(table, indices, offsets, *, mean, exponent_bits, bias, weights=None):
        rows = values_of(table.numpy(), hfp8(exponent_bits, bias))
        weights = None if weights is None or fault == "unweighted" else weights.numpy()
        return tensors.from_values(
            embedding_bags(rows, indices.numpy(), offsets.numpy(), weights, mean and fault != "sum"), out
        )

    assert not inspect(EmbeddingBagCheck(out=out), pooled, raises=False)


def test_each_embedding_kernel_has_its_own_process_and_only_its_own_switch(fbgemm, monkeypatch):
    monkeypatch.setenv("FBGEMM_NO_AUTOVEC", "0")
    with closing(fbgemm_ops.EmbeddingKernels()) as kernels:
        pools = [kernels._pool(name) for name in ("reference", "autovec")]
        switches = [
            [pool.submit(os.getenv, f"FBGEMM_{name}_AUTOVEC").result() for name in ("NO", "FORCE")] for pool in pools
        ]
    assert switches == [["1", None], [None, "1"]]


@pytest.mark.parametrize("mode", ["decoded", "native"])
@pytest.mark.parametrize(
    ("dtypes", "ignored"), list(itertools.product([(E4M3, E4M3, E5M2), (E5M2, E5M2, E4M3)], range(3)))
)
def test_a_linear_that_ignores_one_tensor_s_dtype_is_caught(monkeypatch, no_diagnosis, dtypes, ignored, mode):
    used = tuple({E4M3: E5M2, E5M2: E4M3}[fmt] if i == ignored else fmt for i, fmt in enumerate(dtypes))
    real = torchao_ops.linear
    monkeypatch.setattr(torchao_ops, "linear", lambda recipe, _, emulate: real(recipe, used, emulate))
    # Hopper's tolerance is the widest that a native run gets.
    environment = gpu("hopper").model_copy(update={"device": "cpu"})
    case_id = f"float8-linear/{'-'.join(fmt.short for fmt in dtypes)}/bfloat16/{mode}"
    assert run_case(case_id, environment=environment).outcome == "failed"


@pytest.mark.parametrize(
    ("asked", "used"), list(itertools.permutations(["tensorwise", "rowwise", "rowwise_with_gw_hp"], 2))
)
def test_a_linear_with_the_wrong_recipe_is_caught(monkeypatch, asked, used):
    real = torchao_ops.linear
    monkeypatch.setattr(torchao_ops, "linear", lambda _, dtypes, emulate: real(used, dtypes, emulate))
    assert run_case(f"float8-linear/{asked}/bfloat16/native").outcome == "failed"


@pytest.mark.parametrize("sku", ["ada", "hopper", "blackwell-rtx"])
@pytest.mark.parametrize(
    "case_id", catalogue.matching(["float8-linear/tensorwise/*native", "float8-linear/rowwise*native"])
)
def test_torchao_s_linear_on_emulated_tensor_cores_passes(monkeypatch, sku, case_id):
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kwargs: cf.emulate.scaled_mm(*args, **kwargs, sku=sku))
    record = run_case(case_id, environment=gpu(sku).model_copy(update={"device": "cpu"}))
    assert record.outcome == "passed", record


def dim1(x, scaling_mode, column_major_scales=True):
    """The CUDA operator as its source reads: its maximum ignores NaN, which the clamp then turns into 448."""

    def scale(codes, blocks):
        largest = blocks.abs().nan_to_num(0, torch.inf).amax(2)
        finite = torch.where(largest == 0, 0, (mx.floor if scaling_mode == "floor" else mx.rceil)(largest) + 127)
        return torch.where(largest.isinf(), 247 if scaling_mode == "floor" else 254, finite.clamp(min=0))

    divisor = (lambda codes: codes.clamp(min=1)) if scaling_mode == "floor" else None
    data, scales = mx.quantize(x.t(), code=scale, divisor=divisor, element=lambda s: s.nan_to_num(448).clamp(-448, 448))
    return (
        None,
        data.contiguous().t(),
        None,
        scales.t().contiguous().t() if column_major_scales else scales.contiguous(),
    )


@pytest.mark.parametrize("case_id", catalogue.matching(["mx-kernel/cuda-dim1/*floor", "mx-kernel/cuda-dim1/*rceil"]))
def test_the_cuda_dim1_cases_excuse_what_its_source_shows_and_judge_strides(monkeypatch, case_id):
    from torchao.prototype.mx_formats import kernels

    environment = gpu("blackwell-datacenter").model_copy(update={"device": "cpu"})
    monkeypatch.setattr(kernels, "mxfp8_quantize_cuda", dim1)
    record = run_case(case_id, environment=environment)
    assert record.outcome == "xfailed" and not any(each.strict for each in record.expectations), record
    monkeypatch.setattr(kernels, "mxfp8_quantize_cuda", lambda x, scaling_mode: dim1(x, scaling_mode, False))
    assert "scales with strides" in run_case(case_id, environment=environment).failure.diagnosis


def test_opcheck_passes_a_sound_custom_op_and_fails_a_wrong_fake():
    def outputs(x, scale_strides):
        rows, cols = x.shape
        data = torch.empty_strided((rows, cols), (1, rows), dtype=torch.uint8).zero_().view(torch.float8_e4m3fn)
        scales = (
            torch.empty_strided((cols, rows // 32), scale_strides, dtype=torch.uint8).zero_().view(torch.float8_e8m0fnu)
        )
        return x.new_empty(0, dtype=data.dtype), data, x.new_empty(0, dtype=scales.dtype), scales

    import torchao.prototype.mx_formats.kernels  # noqa: F401

    if hasattr(torch.ops.torchao, "mxfp8_quantize"):
        pytest.skip("the real operator is registered here")
    fake_strides = [(1, 96)]
    with torch.library._scoped_library("torchao", "FRAGMENT") as library:
        library.define(
            "mxfp8_quantize(Tensor x, bool r, bool c, int sx, int sy, str f, str m) -> (Tensor, Tensor, Tensor, Tensor)"
        )
        library.impl("mxfp8_quantize", lambda x, *rest: outputs(x, (1, 96)), "CPU")
        torch.library.register_fake(
            "torchao::mxfp8_quantize", lambda x, *rest: outputs(x, fake_strides[-1]), lib=library
        )
        record = run_case("mx-opcheck/cuda-dim1/bfloat16/rceil")
        assert record.outcome == "passed", record
        fake_strides.append((2, 1))
        assert "Stride mismatch" in run_case("mx-opcheck/cuda-dim1/bfloat16/rceil").reason


@pytest.fixture
def split_k(monkeypatch):
    """The size 10000 case on a 256 x 256 slab, with bf16 partials."""
    whole = pytorch_tests.upstream_sample
    monkeypatch.setattr(pytorch_tests, "upstream_sample", lambda dtype, size, slab: whole(dtype, size, 256))

    def run(sku, registry=None, scale=1):
        def subject(c, a, b, **scalars):
            return cf.emulate.addmm(c, a, b, **scalars, sku=sku, splits=8, partials="in-place") * scale

        monkeypatch.setattr(torch_ops, "addmm", lambda *args: subject)
        return run_case("addmm-upstream/bfloat16/blas/10000", registry, gpu(sku).model_copy(update={"device": "cpu"}))

    return run


def test_a_miss_of_upstream_s_tolerance_is_an_xfail_on_datacenter_and_a_warning_on_rtx(split_k):
    datacenter, rtx = split_k("blackwell-datacenter"), split_k("blackwell-rtx")
    assert (datacenter.outcome, datacenter.warnings) == ("xfailed", ())
    assert rtx.outcome == "passed" and "miss PyTorch's fixed tolerance" in rtx.warnings[0]
    assert datacenter.tolerance == rtx.tolerance


def test_the_derived_tolerance_decides_under_that_xfail(split_k):
    assert split_k("blackwell-datacenter", scale=1.1).outcome == "failed"


def test_the_datacenter_overlay_replaces_the_xfail_with_an_override(split_k):
    registry = load_registry([ROOT / "examples" / "datacenter-tolerance.yaml"])
    datacenter, rtx = split_k("blackwell-datacenter", registry), split_k("blackwell-rtx", registry)
    assert (datacenter.outcome, datacenter.expectations, datacenter.warnings) == ("passed", (), ())
    assert datacenter.tolerance.derived == rtx.tolerance.derived != datacenter.tolerance.overridden > 0
    assert rtx.tolerance.override is None and rtx.warnings


def test_a_slab_is_a_corner_of_upstream_s_inputs():
    whole, slab = pytorch_tests.upstream_sample(BF16, 100), pytorch_tests.upstream_sample(BF16, 100, 8)
    assert [each.shape for each in whole.operands.values()] == [(101, 102), (101, 100), (100, 102)]
    assert 8.9 < np.abs(whole["a"].values).max() <= 9 and whole.scalars == slab.scalars
    for name, part in slab.operands.items():
        assert np.array_equal(part.bits, whole[name].bits[: part.shape[0], : part.shape[1]])


def test_the_split_k_detector_names_fp16_partials(monkeypatch):
    monkeypatch.setattr(
        torch_ops,
        "addmm",
        lambda _: lambda *args, **kw: cf.emulate.addmm(*args, **kw, sku="h100", splits=2, partials="output"),
    )
    assert "partial sum in fp16" in run_case("split-k-detector/blas/4").failure.diagnosis
