"""Each pair that a report shows is that of `conformance tolerance`, and passes emulated results with real scales."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import conformance as cf
from conformance import catalogue, emulate
from conformance.ops.gemm import advice
from conformance.ops.gemm.advice import usual_pair
from conformance.skus.loading import shipped_registry
from conformance.skus.support import why_unsupported
from conformance.tensorcore.plans import compute
from tests.helpers import captured, faked, gpu, running

pytestmark = pytest.mark.integration
SHOWN = [
    (sku, case)
    for sku in ("cpu", "ampere", "ada", "hopper", "blackwell-datacenter", "blackwell-rtx")
    for case in catalogue.matching(catalogue.COMPARED)
    if not why_unsupported(shipped_registry(), gpu(sku), catalogue.cases()[case].requires, lambda feature: None)
]


@pytest.fixture(scope="module")
def specs_seen():
    return set()


def misses(got, exact, pair):
    return int(np.count_nonzero(~(np.abs(got - exact) <= pair[0] + pair[1] * np.abs(exact))))


@pytest.mark.parametrize(("sku", "case_id"), SHOWN)
def test_a_shown_pair_passes_fresh_results(sku, case_id, specs_seen):
    case = catalogue.cases()[case_id]
    check, scaling = captured(case, faked(sku))[0], case.params.get("scaling", "tensor")
    spec = check.spec
    if (key := (spec.a, spec.b, spec.out, spec.allowance, scaling)) in specs_seen:
        pytest.skip("another SKU has the same arithmetic")
    specs_seen.add(key)
    pair = usual_pair(spec)
    gemm = advice.drawn_gemm(spec.a, spec.b, spec.out, 4096, "normal", scaling=scaling, seed=1)
    assert not spec.a.narrow or (gemm.scale_a != 1).any()
    for plan in (next(spec.allowance.stand_ins(4096)), replace(spec.allowance.native_plan, splits=3)):
        assert not misses(compute(gemm, plan), gemm.exact, pair)
    assert misses(compute(gemm, spec.allowance.native_plan) + 4 * pair[0], gemm.exact, pair)


@pytest.mark.parametrize(
    ("sku", "fast", "out", "rows"), [("h100", True, torch.float32, 4096), ("b200", False, torch.bfloat16, 256)]
)
def test_the_report_has_the_command_s_pair_and_it_holds_at_full_size(sku, fast, out, rows, tmp_path):
    def kernel(*args, **kwargs):
        return emulate.scaled_mm(*args, **kwargs, sku=sku)

    with running("user/gemm") as now:
        now.witness_folder = tmp_path
        cf.check_scaled_mm(kernel, sku=sku, fast_accum=fast, out_dtype=out)
    command = cf.tolerance("scaled-mm", sku=sku, fast_accum=fast, out_dtype=out)
    assert now.records[0].tolerance.advised == (command.atol, command.rtol)

    x, w = torch.randn(2, 4096, 4096, generator=torch.Generator().manual_seed(0))
    scale_a, scale_b = x.abs().max() / 448, w.abs().max() / 448
    a, b = (x[:rows] / scale_a).to(torch.float8_e4m3fn), (w / scale_b).to(torch.float8_e4m3fn).T
    got = kernel(a, b, scale_a, scale_b, out_dtype=out, use_fast_accum=fast)
    exact = a.double() @ b.double() * scale_a.double() * scale_b.double()
    assert not misses(got.double().numpy(), exact.numpy(), (command.atol, command.rtol))


def test_the_command_shows_both_settings_and_marks_torch_s_default(cli):
    out = cli("tolerance", "--sku=h100", "--shape=64x64x256")[1]
    assert "allow_bf16_reduced_precision_reduction=False\n" in out and "float64" in out
    assert "allow_bf16_reduced_precision_reduction=True (torch's default)" in out


def test_the_pair_that_assert_close_records_does_not_depend_on_the_guess():
    expected = torch.linspace(-3, 3, 99)
    actual = (expected + 0.01).bfloat16()
    with running("user/close") as now:
        for atol, rtol in ((0.1, 0), (0.02, 0.1)):
            cf.assert_close(actual, expected, atol=atol, rtol=rtol, check_dtype=False)
    ((atol, rtol),) = {each.tolerance.needed for each in now.records}
    torch.testing.assert_close(actual.float(), expected, atol=atol, rtol=rtol)
    assert misses(actual.double().numpy(), expected.numpy(), (atol * 0.9, rtol))


def test_the_function_says_which_flags_it_assumes():
    strict = cf.tolerance(shape=(64, 64, 4096), sku="h100")
    assert strict.assumes == "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False"
    usual = cf.tolerance(shape=(64, 64, 4096), sku="h100", reduced_reduction=True)
    assert usual.assumes.endswith("True") and f"default flags, atol is {usual.atol:.2g}" in strict.warning
    assert "use_fast_accum=False" in cf.tolerance("scaled-mm", shape=(8, 8, 64), sku="h100").assumes
