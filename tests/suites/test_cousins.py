"""A shipped entry must not excuse a wider or a larger form of its fault. We wrote all of these imitations."""

import pytest

import conformance as cf
from conformance.catalogue.gemm import LOST_TAIL
from conformance.engine.tally import Tally
from conformance.skus.loading import shipped_registry
from conformance.subjects import torch_ops
from tests.helpers import faked, run_case
from tests.suites.test_expectations import first_case
from tests.suites.test_reported_faults import PREDICTIONS

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("no_diagnosis")]
ENTRIES = shipped_registry().file.expected_failures


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A built-in case on a CPU has only a brief sweep."""
    monkeypatch.setattr("conformance.skus.context.Context.sweep_depth", lambda self, depth: depth)


def addmm(rounds_first=lambda c, k: False, kept=lambda k: k):
    def kernel(c, a, b, *, beta, alpha):
        product = alpha * (a[:, : kept(len(b))].float() @ b[: kept(len(b))].float())
        product = product.to(c.dtype) if beta == 1 and rounds_first(c, len(b)) else product
        return (product.float() + (beta * c.float() if beta else 0)).to(c.dtype)

    return kernel


FULL, NO_SPLIT = "addmm/bfloat16/blas/full", "addmm/bfloat16/cublaslt/no-split-k"
COUSINS = {
    "always rounds first, on Ada": (FULL, "ada", addmm(lambda c, k: True)),
    "always rounds first, on Hopper": (FULL, "hopper", addmm(lambda c, k: True)),
    "rounds before a matrix, on Ada": (FULL, "ada", addmm(lambda c, k: c.ndim == 2)),
    "rounds before a bias without split-K": (NO_SPLIT, "hopper", addmm(lambda c, k: c.ndim == 1 and k >= 256)),
    "loses the tail from 4,096 on": (FULL, "hopper", addmm(kept=lambda k: k // 64 * 64 if k >= 4096 else k)),
    "loses the tail from 8,192 on": (FULL, "hopper", addmm(kept=lambda k: k // 64 * 64 if k >= 8192 else k)),
    "loses a tile too": (FULL, "hopper", addmm(kept=lambda k: 11_456 if k == 11_528 else k)),
    "loses the tail without split-K": (NO_SPLIT, "hopper", addmm(kept=lambda k: 11_520 if k == 11_528 else k)),
}


@pytest.mark.whole_sweep
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("name", COUSINS)
def test_a_wider_fault_of_cublas_is_red(name, monkeypatch):
    case, sku, kernel = COUSINS[name]
    monkeypatch.setattr(torch_ops, "addmm", lambda *args, **kwargs: kernel)
    assert run_case(case, environment=faked(sku)).outcome == "failed"


def test_an_entry_gets_no_credit_for_another_s_fault(monkeypatch):
    kernel = addmm(kept=lambda k: 11_520 if k == 11_528 else k)
    monkeypatch.setattr(torch_ops, "addmm", lambda *args, **kwargs: kernel)
    assert run_case(FULL, environment=faked("hopper")).reason == "cublas-loses-tail-of-k"


@pytest.mark.whole_sweep
@pytest.mark.usefixtures("as_on_a_gpu")
def test_the_quick_look_at_an_excused_rounding_lets_nothing_larger_through(monkeypatch):
    def kernel(c, a, b, **scalars):
        out = addmm(lambda c, k: c.ndim == 1 and k >= 256)(c, a, b, **scalars)
        return out * 1.03 if c.ndim == 1 and len(a) > 1000 and len(b) >= 256 and a.frac().any() else out

    monkeypatch.setattr(torch_ops, "addmm", lambda *args, **kwargs: kernel)
    assert run_case(FULL, environment=faked("ada")).outcome == "failed"


def test_the_region_of_the_lost_tail_holds_what_upstream_measured():
    def holds(k):
        gemm = type("Gemm", (), {"k": k})
        return LOST_TAIL.holds(type("Facts", (), {"gemm": gemm, "right_without_the_last": bool}))

    assert all(map(holds, (8648, 11_528, 57_608, 57_632))) and not any(map(holds, (1032, 4104, 11_529, 57_664, 9544)))


def test_other_wrong_values_on_strided_rows_are_red(monkeypatch):
    def kernel(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
        return ((a.double() @ b.double()) * scale_a * scale_b * a.is_contiguous()).to(out_dtype)

    monkeypatch.setattr(torch_ops, "scaled_mm", lambda: kernel)
    assert run_case("scaled-mm/row/e4m3fn-e4m3fn/bfloat16/slow", environment=faked("ada")).outcome == "failed"


@pytest.mark.parametrize(
    ("sku", "power", "outcome"),
    [("cpu", -1, "xfailed"), ("cpu", 0, "failed"), ("hopper", 0, "xfailed"), ("hopper", -1, "failed")],
)
def test_each_misuse_of_scale_result_is_excused_only_where_it_is_known(sku, power, outcome, monkeypatch):
    def kernel(*args, scale_result, **options):
        return cf.emulate.scaled_mm(*args, **options, scale_result=scale_result**power, sku="b200")

    monkeypatch.setattr(torch_ops, "scaled_mm", lambda: kernel)
    case = "scaled-mm/tensor/e4m3fn-e4m3fn/e4m3fn/slow/scale-result"
    assert run_case(case, environment=None if sku == "cpu" else faked(sku)).outcome == outcome


def plant_a_larger_error(name, monkeypatch):
    """In each output that the entry excuses. Returns a list that will hold the names of the inputs."""
    judge, planted = Tally.judge, []

    def with_a_larger_error(self, sample, outputs, terms=None):
        for comparison, excused in self.excused_by(name, observation := judge(self, sample, outputs, terms)):
            for codes in (each for each in outputs if each.shape == excused.shape and not terms):
                codes[excused] = comparison.got.fmt.max_code // 3 * 2
                planted.append(sample.name)
        return judge(self, sample, outputs, terms) if planted else observation

    monkeypatch.setattr(Tally, "judge", with_a_larger_error)
    return planted


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if entry.evidence == "measured"])
def test_a_larger_error_in_the_place_of_a_measured_fault_is_red(name, monkeypatch):
    case, planted = first_case(name), plant_a_larger_error(name, monkeypatch)
    # Under a scale of 0 every finite code is right, so there the entry is red as an unexpected pass.
    red = "xpassed" if ENTRIES[name].region == "vanishing-row" else "failed"
    assert run_case(case).outcome == red and planted


# Miscompiled code and a lost NaN give values that follow no known rule, so these hold any value in their place.
ANY_VALUE = ("subnormal-result", "nan-block")
IMITATED = {each.entry: each for each in PREDICTIONS if ENTRIES[each.entry].region not in ANY_VALUE}


@pytest.mark.parametrize("name", IMITATED)
def test_a_larger_error_in_the_place_of_a_reported_fault_is_red(name, monkeypatch):
    predicted, planted = IMITATED[name], plant_a_larger_error(name, monkeypatch)
    monkeypatch.setattr("conformance.plugin.suite.compiled", lambda subject: subject)
    monkeypatch.setattr(*predicted.adapter, lambda *args, **kwargs: predicted.kernel)
    assert run_case(predicted.case, environment=faked(predicted.sku, **predicted.versions)).outcome == "failed"
    assert planted
