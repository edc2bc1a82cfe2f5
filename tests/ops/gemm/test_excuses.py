"""Every excuse and limit, just inside and just outside."""

import numpy as np
import pytest

from conformance.core.formats import BF16, E4M3, FP16, FP32
from conformance.engine.samples import Data
from conformance.ops.gemm.judge import statistics
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.envelope import Envelope
from conformance.ops.gemm.judge.excuses import EXCUSES, within
from conformance.ops.gemm.judge.result import Result
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import encode, rounded
from conformance.skus.loading import shipped_registry
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import compute, unrounded

H100, CPU, NAN, INF = shipped_registry().sku("h100"), shipped_registry().sku("cpu"), np.nan, np.inf


def dot(a, b, fmt=FP16, out=None, **more):
    return Gemm(np.array([a], float), np.array([b], float).T, fmt, fmt, out or fmt, **more)


def judged(gemm, values, data=Data.DIRECTED, **flags):
    # Only a CPU may let an fp8 output overflow.
    allowance = Allowance.of(CPU if gemm.out.narrow else H100, gemm.a_format, gemm.out, **flags)
    with np.errstate(all="ignore"):
        return list(judge(Result(gemm, allowance, encode(np.broadcast_to(values, gemm.shape), gemm.out), data)))


def scaled(scale):
    return dot([1, 0], [1, 1], E4M3, BF16, scale_a=np.array([[scale]]), scale_b=np.ones((1, 1)))


def halves(size):
    return dot([size] * 256, [1] * 128 + [-1] * 128)


def tiles(size):
    return dot([size] * 4096, np.tile(np.repeat([1, -1], 64), 32))


ADDEND = {"addend": np.array([[3.0]])}
# The excuse, a problem with the outputs that it covers, and problems with outputs that nothing covers.
CASES = [
    ("unsaturated-fp8", (dot([16], [32], E4M3), NAN), [(dot([16], [28], E4M3), NAN), (dot([16], [32], E4M3), 416)]),
    (
        "skipped-product",
        (dot([INF], [1], alpha=0, **ADDEND), 3),
        [
            (dot([INF], [1], alpha=0, **ADDEND), 3.01),
            (dot([INF], [1], **ADDEND), 3),
            (dot([1], [1], alpha=0, **ADDEND), NAN),
        ],
    ),
    ("infinite-scale", (scaled(INF), INF), [(scaled(INF), 1e30), (scaled(1e30), INF)]),
    ("partial-overflow", (halves(512), NAN), [(halves(480), NAN), (halves(480), INF)]),
    ("partial-overflow", (tiles(32), NAN), [(tiles(30), NAN)]),
    (
        "partial-overflow",
        (dot([40_000, 40_000, -20_000], [1, 1, 1]), INF),
        [(dot([40_000, 40_000, -20_000], [1, 1, 1]), wrong) for wrong in (NAN, -INF)],
    ),
]


@pytest.mark.parametrize(("name", "inside", "outside"), CASES)
def test_an_excuse_covers_its_cause_and_no_more_and_is_named(name, inside, outside):
    first = judged(*inside, reduced_reduction=True)[0]
    assert not first.wrong.any() and name in first.warning
    assert all(judged(*each, reduced_reduction=True)[0].wrong.all() for each in outside)


def test_every_excuse_is_tested():
    assert {case[0] for case in CASES} == {each.name for each in EXCUSES}


def test_float32_partials_do_not_overflow_at_the_limit_of_fp16():
    assert judged(halves(512), NAN)[0].wrong.all()


@pytest.mark.parametrize("sign", [1, -1])
def test_an_fp8_output_may_overflow_only_if_the_allowed_error_reaches_that_far(sign):
    gemm = dot([448, 12], [sign, sign], E4M3)
    result = Result(gemm, Allowance.of(CPU, E4M3, E4M3), encode([[NAN]], E4M3), Data.DIRECTED)
    assert within(result, 5.0).all() and not within(result, 3.0).any()


def test_an_infinite_scale_excuses_only_its_own_row_or_column():
    scales = {"scale_a": np.array([[1], [INF]]), "scale_b": np.array([[INF, 1, 1]])}
    gemm = Gemm(np.ones((2, 2)), np.ones((2, 3)), E4M3, E4M3, BF16, **scales)
    assert judged(gemm, NAN)[0].wrong.tolist() == [[False, True, True], [False, False, False]]


def test_a_partial_that_can_overflow_excuses_no_finite_result_and_no_probe():
    assert judged(halves(512), 60_000, reduced_reduction=True)[0].wrong.all()
    probe = next(each for each in Data if each.is_exact)
    assert judged(halves(512), NAN, probe, reduced_reduction=True)[0].wrong.all()


def gaussian(out, m=64, n=64, k=1024):
    rng = np.random.default_rng(0)
    return Gemm(rounded(rng.standard_normal((m, k)), BF16), rounded(rng.standard_normal((k, n)), BF16), BF16, BF16, out)


@pytest.mark.parametrize(
    ("out", "data", "shape", "limit"),
    [(FP32, Data.NORMAL, (64, 64), 2.5), (FP32, Data.GIVEN, (64, 64), 4), (FP32, Data.GIVEN, (1, 900), 4)],
)
def test_the_norm_of_the_error_has_a_limit(out, data, shape, limit):
    gemm, allowance = gaussian(out, *shape), Allowance.of(H100, BF16, out)
    errors = max((compute(gemm, plan) - gemm.exact for plan in allowance.worst_plans(gemm.k)), key=np.linalg.norm)
    for factor, passes in ((0.9 * limit, True), (1.15 * limit, False)):
        result = Result(gemm, allowance, encode(gemm.exact + factor * errors, out), data)
        assert (statistics.statistic(result).used <= 1) == passes


@pytest.mark.parametrize(("noise", "passes"), [(0.35, True), (0.65, False)])
def test_where_one_rounding_makes_the_error_a_tenth_more_fails(noise, passes):
    gemm = gaussian(BF16)
    typical = np.abs(gemm.exact) * 0.43 * BF16.unit_roundoff
    values = gemm.exact + noise * typical * np.random.default_rng(1).standard_normal(gemm.shape)
    found = statistics.statistic(Result(gemm, Allowance.of(H100, BF16, BF16), encode(values, BF16), Data.NORMAL))
    assert (found.used <= 1) == passes and 1.03 < found.ratio < 1.25


@pytest.mark.parametrize(("drift", "passes"), [(0.2, True), (0.3, False)])
def test_a_drift_toward_zero_has_a_limit(drift, passes):
    assert (statistics.Statistic(1.0, statistics.NARROW_LIMIT, -drift).used <= 1) == passes


@pytest.mark.parametrize(("outputs", "applies"), [(30, False), (400, True)])
def test_the_statistics_need_enough_distinct_outputs(outputs, applies):
    gemm = gaussian(FP32, 1, outputs)
    assert (len(judged(gemm, gemm.exact, Data.GIVEN)) == 2) == applies


@pytest.mark.parametrize(("deviations", "passes"), [(11.5, True), (15, False)])
def test_one_output_may_err_by_thirteen_deviations(deviations, passes):
    gemm, allowance = gaussian(FP32), Allowance.of(H100, BF16, FP32)
    sigma = max(np.std((unrounded(gemm, plan) - gemm.exact) / gemm.size) for plan in allowance.chains())
    values, place = gemm.exact.copy(), np.unravel_index(np.abs(gemm.exact).argmin(), gemm.shape)
    values[place] += deviations * sigma * gemm.size[place]
    assert judged(gemm, values)[0].wrong.any() != passes


def test_the_envelope_never_exceeds_the_worst_case():
    envelope = Envelope(gaussian(FP32, k=2), Allowance.of(H100, BF16, FP32), 10**30).started()
    assert (envelope.allowed <= envelope.bound).all() and (envelope.allowed == envelope.bound).any()
