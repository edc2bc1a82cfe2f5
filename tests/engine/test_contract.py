"""What the public checks promise, apart from numerics."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import conformance as cf
from conformance.core.formats import FP32
from conformance.ops.gemm.flags import Flags
from tests.helpers import ROOT, needs_torch
from tests.kernels import addmm, casts, mx

matmul = torch.backends.cuda.matmul


def test_a_failure_shows_values_bits_counts_and_a_snippet_that_runs():
    with pytest.raises(cf.Mismatch) as caught:
        cf.check_cast(casts.through_fp16)
    verdict, text = caught.value.verdict, str(caught.value)
    assert isinstance(caught.value, AssertionError) and not verdict
    assert f"{verdict.mismatched:,} of {verdict.checked:,} differ" in text
    (x,) = verdict.witness.args
    assert x.numel() == 1
    right = cf.reference.cast(x.numpy(), "e4m3").item()
    assert f"input {x.item()!r} (0x{x.view(torch.int32).item() & 0xFFFFFFFF:08x})" in text
    assert f"expected {cf.reference.decode(right, 'e4m3').item()!r} (0x{right:02x})" in text
    scope = {}
    exec(text[text.index("# To reproduce") :], scope)
    assert scope["fn"](scope["x"]).view(torch.uint8).item() != right


def test_an_e8m0_cast_that_flushes_its_inputs_is_named():
    verdict = cf.check_cast(lambda x: casts.ml_dtypes_e8m0(x * (x.abs() >= 2**-126)), target="e8m0", raises=False)
    assert verdict.diagnosis == "Your kernel flushes subnormals among its inputs to zero."


def test_a_fault_at_the_ties_does_not_pass_for_another_rounding_policy():
    verdict = cf.check_cast(casts.three_e8m0_faults_at_once, source="float64", target="e8m0", raises=False)
    assert verdict.policies["rounding"] == "nearest"


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda: cf.check_cast(torch.Tensor.bfloat16, target="bfloat16"),
        lambda: cf.assert_gemm_close(*[torch.ones(1, 1)] * 3),
        lambda: cf.reference.mx_cast(np.ones(32, np.float32), "e4m3"),
    ],
)
def test_a_process_that_flushes_subnormals_is_refused_and_no_kernel_is_blamed(call):
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        with pytest.raises(cf.InputError, match="flushes subnormals"):
            call()
    finally:
        torch.set_flush_denormal(False)
    assert call()


def test_numpy_s_error_settings_do_not_stop_a_check():
    with np.errstate(all="raise"):
        assert cf.check_cast(torch.Tensor.bfloat16, target="bfloat16")
        assert "through fp16" in cf.check_cast(lambda x: x.half().bfloat16(), target="bf16", raises=False).diagnosis


@pytest.mark.integration
def test_a_gemm_shrinks_and_its_witness_replays_in_a_new_process():
    verdict = cf.check_addmm(addmm.drops_alpha, raises=False)
    assert [each.numel() for each in verdict.witness.args] == [1, 1, 1]
    script = f"import conformance as cf, torch; print(cf.replay({str(verdict.witness.path)!r}, torch.addmm).checked)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "1\n"


def test_a_witness_keeps_its_layout(tmp_path):
    cf.check_cast(casts.writes_with_the_inputs_strides, raises=False).witness.save(tmp_path / "kept.npz")
    (x,) = cf.Witness.load(tmp_path / "kept.npz").args
    assert not x.is_contiguous() and x.numel() <= 16


def test_files_that_are_not_witnesses_are_refused_by_name(tmp_path):
    np.savez(tmp_path / "other.npz", x=[1])
    np.savez(tmp_path / "newer.npz", header='{"format": "fp8-conformance-witness", "schema_version": 99}')
    (tmp_path / "cut.npz").write_bytes((tmp_path / "other.npz").read_bytes()[:40])
    for name, message in {"other": "not a witness", "cut": "damaged", "newer": "newer", "gone": "No such"}.items():
        with pytest.raises(cf.InputError, match=f"{name}.npz: .*{message}"):
            cf.replay(tmp_path / f"{name}.npz", casts.e4m3)


def raises(x):
    raise ValueError("no kernel image")


@pytest.mark.parametrize(
    ("fn", "diagnosis"),
    [
        (lambda x: casts.e4m3(x).float(), "returned a result of dtype float32, not float8_e4m3fn or uint8"),
        (lambda x: casts.e4m3(x).flatten(), "returned a result of shape [5], not [1, 5]"),
        (lambda x: x.clamp_(-448, 448).to(casts.E4M3), "changed its input x"),
        (raises, "raised ValueError: no kernel image"),
        (lambda x: sys.exit(3), "raised SystemExit"),
    ],
)
def test_a_broken_call_is_reported_as_just_that(fn, diagnosis):
    assert cf.check_cast(fn, raises=False).diagnosis.startswith(f"Your kernel {diagnosis}")


def test_swapped_or_misshapen_mx_results_are_named():
    assert "data of shape" in cf.check_mx_cast(lambda x: mx.quantize(x)[::-1], raises=False).diagnosis
    with pytest.raises(cf.InputError, match=r"not the tensors \(data, scales\); wrap it"):
        cf.check_mx_cast(lambda x: mx.quantize(x)[0])
    assert "with strides" in cf.check_mx_cast(mx.quantize, column_major=(True, False), raises=False).diagnosis


def test_the_policy_is_found_and_recorded():
    assert cf.check_cast(casts.e4m3).policies["overflow"] == "saturate"
    assert cf.check_cast(casts.nan_where_saturation_is_promised).policies["overflow"] == "nonfinite"
    assert cf.check_mx_cast(mx.float32_bits_as_in_cublas, source="float32").policies["nonfinite"] == "max-scale"
    named = cf.check_mx_cast(mx.quantize, nonfinite="max-scale", raises=False)
    assert "follows the nonfinite policy 'nan', not 'max-scale'" in named.diagnosis


def test_the_policy_must_hold_everywhere():
    def by_length(x):
        return (casts.e4m3 if x.numel() % 2 else casts.nan_where_saturation_is_promised)(x)

    assert not cf.check_cast(by_length, raises=False)


def test_hypothesis_finds_what_the_corpus_lacks():
    verdict = cf.check_cast(lambda x: casts.e4m3(-x if x.storage_offset() > 3 else x), raises=False)
    assert not verdict and verdict.witness.args[0].storage_offset() == 4


def test_a_check_is_repeatable():
    first, second = (cf.check_mx_cast(mx.quantize)._record for _ in range(2))
    assert first == second and first.inputs_digest and first.outputs_digest


def flag_state():
    names = [
        f"allow_{dtype}_reduced_precision_reduction{half}" for dtype in ("fp16", "bf16") for half in ("", "_split_k")
    ]
    state = [
        getattr(matmul, name, None) for name in (*names, "allow_fp16_accumulation", "fp32_precision", "allow_tf32")
    ]
    mkldnn = getattr(torch.backends.mkldnn, "matmul", None)
    return [*state, torch.get_float32_matmul_precision(), mkldnn and mkldnn.fp32_precision]


@pytest.mark.parametrize(
    ("options", "flag", "inside"),
    [
        ({"dtype": "bfloat16", "reduced_reduction": False}, "allow_bf16_reduced_precision_reduction", False),
        (
            {"dtype": "float16", "reduced_reduction": (False, False)},
            "allow_fp16_reduced_precision_reduction_split_k",
            False,
        ),
        ({"dtype": "float16", "fp16_accumulation": True}, "allow_fp16_accumulation", True),
        ({"dtype": "float32", "tf32": True}, "allow_tf32", True),
        ({"dtype": "float32", "tf32": False}, "allow_tf32", False),
    ],
)
def test_flags_are_set_and_always_restored(options, flag, inside):
    def interrupted(*args, **kwargs):
        assert getattr(matmul, flag) == inside
        raise KeyboardInterrupt

    before = flag_state()
    with pytest.raises(KeyboardInterrupt):
        cf.check_addmm(interrupted, **options)
    assert flag_state() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["torch.backends.cuda.matmul.fp32_precision = 'tf32'", "torch.set_float32_matmul_precision('medium')"]
)
@needs_torch("2.9")
def test_either_tf32_interface_survives(setting):
    script = f"""
import torch; from conformance.ops.gemm.flags import Flags; from conformance.core.formats import FP32
{setting}
def state():
    try: old = torch.get_float32_matmul_precision()
    except RuntimeError: old = None
    return old, torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
before = state()
assert Flags().resolved(FP32).tf32
with Flags(tf32=False).applied(FP32): assert torch.backends.cuda.matmul.fp32_precision == "ieee"
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


@pytest.mark.slow
def test_none_reads_torch_s_flag():
    with Flags(tf32=True).applied(FP32):
        assert cf.check_addmm(addmm.hidden_tf32, dtype="float32", sku="h100", tf32=None)
    assert not cf.check_addmm(addmm.hidden_tf32, dtype="float32", sku="h100", tf32=None, raises=False)


@pytest.mark.parametrize(
    ("check", "options", "message"),
    [
        (cf.check_cast, {"target": "float8_e4m3"}, "did you mean 'float8_e4m3fn'"),
        (cf.check_cast, {"overflow": "clip"}, "one of saturate, nonfinite"),
        (cf.check_cast, {"depth": "ful"}, "did you mean 'full'"),
        (cf.check_cast, {"device": "cuda:99"}, "cannot use cuda:99"),
        (cf.check_cast, {"multiple_of": 0}, "positive integer"),
        (cf.check_cast, {"sizes": []}, "nothing would be checked"),
        (cf.check_mx_cast, {"scale_mode": "round"}, "unknown scale_mode"),
        (cf.check_mx_cast, {"axis": 2}, "axis is 0 or -1"),
        (cf.check_addmm, {"reduced_reduction": (True, False)}, "reduced_reduction takes"),
        (cf.check_addmm, {"multiple_of": (8, 8)}, "one number or 3"),
        (cf.check_addmm, {"sku": "hoper"}, "did you mean 'hopper'"),
        (cf.check_scaled_mm, {"scale_result": True}, "only to an fp8"),
    ],
)
def test_bad_arguments_name_the_cause(check, options, message):
    with pytest.raises(cf.InputError, match=message):
        check(print, **options)


@needs_torch("2.10")
@settings(max_examples=15)
@given(
    cf.strategies.cast_inputs("bfloat16", finite_only=True, multiple_of=8),
    cf.strategies.mx_inputs(axis=0, contiguous_only=True),
    cf.strategies.addmm_inputs("float16"),
    cf.strategies.scaled_mm_inputs(scaling="row"),
)
def test_the_exported_strategies(x, blocks, addmm_call, scaled_call):
    assert x.dtype == torch.bfloat16 and x.isfinite().all() and x.shape[-1] % 8 == 0
    assert len(blocks) % 32 == 0 and blocks.is_contiguous()
    (c, a, b), scalars = addmm_call
    cf.assert_gemm_close(torch.addmm(c, a, b, **scalars), a, b, c=c, **scalars)
    (a, b, scale_a, scale_b), options = scaled_call
    cf.assert_gemm_close(torch._scaled_mm(a, b, scale_a, scale_b, **options), a, b, scale_a=scale_a, scale_b=scale_b)


def test_each_spelling_of_a_keyword_works_wherever_it_makes_sense():
    def cast(x):
        return x.to(torch.float8_e5m2)

    assert cf.check_cast(kernel=cast, source="bfloat16", target="e5m2", sizes="corpus")
    with pytest.raises(cf.InputError, match="sizes and large mean the same"):
        cf.check_cast(cast, sizes="corpus", large="corpus")
    a = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    product = a.half().float() @ a.half().float()
    assert cf.assert_matches(product, torch.mm, a, a, tf32=True)
    assert not cf.assert_matches(product, torch.mm, a, a, raises=False)
