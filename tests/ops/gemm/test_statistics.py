"""The parts of the statistics, the envelope and the rule for overflow, each on a problem small enough to work out."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.core.formats import BF16, E4M3, E5M2, FP16, FP32
from conformance.engine.samples import Data
from conformance.ops.gemm.judge import envelope, statistics
from conformance.ops.gemm.judge.result import Result
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import encode, rounded
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.overflow import overflows
from conformance.tensorcore.plans import compute
from tests.ops.gemm.test_excuses import ADDEND, H100, INF, NAN, dot, gaussian, judged


def statistic(gemm, values=None, data=Data.NORMAL, factor=1, **flags):
    allowance = Allowance.of(H100, gemm.a_format, gemm.out, **flags)
    values = compute(gemm, allowance.native_plan) if values is None else values
    with np.errstate(all="ignore"):
        return statistics.statistic(Result(gemm, allowance, encode(values, gemm.out), data), factor)


def in_fp16(gemm):
    return replace(gemm, a=rounded(gemm.a, FP16), b=rounded(gemm.b, FP16), a_format=FP16, b_format=FP16, out=FP16)


@pytest.mark.parametrize(
    ("shape", "applies"), [((64, 64, 64), True), ((63, 65, 64), False), ((64, 64, 63), False), ((65, 65, 65), True)]
)
def test_the_sharp_test_needs_4096_outputs_of_64_terms(shape, applies):
    assert (statistic(gaussian(BF16, *shape)) is not None) == applies


def test_the_limit_follows_the_count_of_roundings():
    gemm = gaussian(BF16, 128, 128, 256)
    assert statistic(gemm).limit == 1.10
    assert statistic(gemm, reduced_reduction=True).limit == 2.5
    assert statistic(in_fp16(gemm), fp16_accumulation=True).limit == 2.5
    assert statistic(in_fp16(gemm), data=Data.UNIFORM, fp16_accumulation=True) is None
    assert statistic(gemm, data=Data.DIRECTED) is None


@pytest.mark.parametrize("freedom", ["rounds_twice", "widens"])
def test_any_second_rounding_takes_the_wide_limit_and_has_no_drift(freedom):
    gemm = gaussian(BF16, k=64)
    allowance = replace(Allowance.of(H100, BF16, BF16), **{freedom: True})
    found = statistics.statistic(Result(gemm, allowance, encode(gemm.exact, BF16), Data.NORMAL))
    assert (found.limit, found.bias) == (2.5, 0)


def test_the_limit_widens_where_few_outputs_carry_the_error():
    gemm = gaussian(BF16, k=64)
    gemm = replace(gemm, a=gemm.a * (np.arange(64) < 4)[:, None])
    squares = statistics.relative_errors(gemm, rounded(gemm.exact, BF16)) ** 2
    assert statistic(gemm).limit == pytest.approx(1 + 3.5 * np.sqrt((squares**2).sum()) / squares.sum(), 1e-3)


@pytest.mark.parametrize("data", [Data.NORMAL, Data.GIVEN])
def test_an_override_divides_the_ratio_and_the_drift(data):
    gemm = gaussian(BF16, k=64)
    plain, doubled = (statistic(gemm, gemm.exact * 0.99, data, factor) for factor in (1, 2))
    assert (doubled.ratio, doubled.bias) == (plain.ratio / 2, plain.bias / 2)
    assert plain.bias == pytest.approx(-0.01 * 256 * (data is Data.NORMAL), abs=0.05)


def test_the_share_used_and_its_words():
    assert statistics.Statistic(2, 5).used == 0.25 and statistics.Statistic(0.5, 5, 1).used == 0
    assert ["bias" in str(statistics.Statistic(1, 2, bias)) for bias in (-0.26, -0.25, -0.1)] == [True, False, False]


def test_the_most_lenient_plan_counts_and_the_first_that_explains_ends_the_search():
    def ratio(*ratios):
        return statistics._most_lenient(statistics.Statistic(each, 2) for each in ratios).ratio

    assert (ratio(5, 3, 4), ratio(5, 2, 1), ratio(1.5, 1), ratio(2.5, 2.25)) == (3, 2, 1.5, 2.25)


def test_an_error_is_a_share_of_the_magnitudes_and_overflow_is_left_out():
    def error(a, value):
        with np.errstate(all="ignore"):
            return statistics.relative_errors(dot(a, [1, 1]), np.array([[value]]))

    assert error([0.375, -0.125], 0.5) == 0.5 and error([65_504, 0], 0) == -1
    assert error([1, 1], INF) == error([65_504, 64], 1) == 0


@pytest.mark.parametrize("data", [Data.NORMAL, Data.GIVEN])
def test_a_model_that_is_exact_by_luck_still_allows_a_rounding(data):
    gemm = gaussian(FP32, k=64)
    gemm = replace(gemm, a=np.rint(gemm.a * 8), b=np.rint(gemm.b * 8))
    used = [statistic(gemm, gemm.exact + share * gemm.magnitude, data).used for share in (2.0**-25, 2.0**-22)]
    assert used[0] < 1 < used[1]


def test_on_given_data_that_luck_is_as_coarse_as_the_adder():
    ones = np.random.default_rng(0).integers(0, 2, (2, 64, 64)).astype(float)
    gemm = Gemm(*ones, E4M3, E4M3, FP32)
    used = [statistic(gemm, gemm.exact * (1 + share), Data.GIVEN).used for share in (2.0**-12, 2.0**-10)]
    assert used[0] < 1 < used[1]
    assert statistics._luck_floor(np.array([-1, 0, 1])).tolist() == [2.0**-25, 0, 2.0**-25]


@pytest.mark.parametrize("side", [4, 48])
def test_terms_that_cancel_in_pairs_may_be_summed_in_another_order(side):
    plain = in_fp16(gaussian(FP16, side, side, 2048))
    gemm = replace(plain, a=plain.a.repeat(2, axis=1), b=plain.b.repeat(2, axis=0) * np.resize([[1], [-1]], (4096, 1)))
    gemm.a[:, :16], gemm.b[:16] = plain.a[:, :16] / 64, plain.b[:16]
    flags = {"fp16_accumulation": True}
    plan = Allowance.of(H100, FP16, FP16, **flags).native_plan
    values = compute(gemm.reordered(np.random.default_rng(5)), plan)
    assert not any(each.wrong.any() for each in judged(gemm, values, Data.GIVEN, **flags))


@pytest.mark.parametrize(
    ("shape", "applies"), [((16, 16), False), ((16, 32), False), ((15, 17), True), ((48, 48), True), ((1, 60), False)]
)
def test_a_thin_result_needs_fewer_effective_outputs(shape, applies):
    assert (statistic(gaussian(BF16, *shape, 64), data=Data.GIVEN) is not None) == applies


def test_only_given_data_is_held_against_further_plans_and_orders():
    gemm, allowance = gaussian(BF16, 2, 2, 512), Allowance.of(H100, BF16, BF16)
    worst = list(allowance.worst_plans(gemm.k))
    assert len(list(statistics._model_errors(gemm, allowance))) == len(worst)
    assert len(list(statistics._model_errors(gemm, allowance, 1))) > 2 * len(worst)


def test_the_suspects_are_the_distinct_rows_with_the_largest_errors():
    gemm = gaussian(FP32, 300, 200, 8)
    gemm.a[1] = gemm.a[0]
    got = gemm.exact + gemm.magnitude * np.outer(np.arange(300, 0, -1), -np.arange(200))
    rows, cols = statistics.suspects(gemm, got)
    assert rows.tolist() == [0, *range(2, 129)] and cols.tolist() == list(range(72, 200))


@pytest.mark.parametrize(("rows", "ranked"), [(15, False), (16, True), (17, True)])
def test_short_columns_are_not_ranked_by_their_errors(rows, ranked):
    gemm = gaussian(FP32, rows, 600, 8)
    _, cols = statistics.suspects(gemm, gemm.exact + gemm.magnitude * np.arange(600))
    assert len(cols) == 512 and (cols.min() == 88) == ranked


def test_sides_and_padding():
    assert [envelope.sides(shape, 64, 20) for shape in ((99, 99), (2, 99), (99, 1), (1, 5))] == [
        (8, 8),
        (2, 20),
        (20, 1),
        (1, 5),
    ]
    filled = envelope.padded(np.array([7, 7, 90]), 5, 100)
    assert len(filled) == 5 and {7, 90} < set(filled) and envelope.padded(np.array([1, 2]), 2, 9).tolist() == [1, 2]
    assert [len(each) for each in envelope._with_others(np.array([5]), (1, 900))] == [1, 96]
    assert sorted(envelope._largest(np.array([[0.5, 0], [9, 3]]), 2)) == [2, 3]
    assert sorted(envelope._largest(np.array([[0.5, 0], [9, 0]]), 4)) == [0, 2]


def test_the_envelope_starts_from_half_a_rounding_of_its_sums():
    gemm = gaussian(BF16, 2, 2, 64)
    for flags, sigma in (({}, 2.0**-25), ({"reduced_reduction": True}, 2.0**-9)):
        assert envelope.Envelope(gemm, Allowance.of(H100, BF16, BF16, **flags), 1).sigma == sigma


def test_one_output_may_err_three_times_as_much_as_a_plan_makes_it():
    gemm = gaussian(FP32, 20, 20, 1024)
    gemm.a[0], gemm.b[:, 0] = 2.0**-13, 2.0**-13 * 1.5
    gemm.a[0, 0] = gemm.b[0, 0] = 1
    fitted = envelope.Envelope(gemm, Allowance.of(H100, BF16, FP32), 400).started()
    peak = abs(compute(gemm, next(iter(fitted.allowance.stand_ins(1024)))) - gemm.exact)[0, 0]
    assert peak > fitted.rate * gemm.size[0, 0]
    assert fitted.allowed[0, 0] == pytest.approx(min(3 * peak, fitted.bound[0, 0]), 0.05)


def test_the_margin_is_thirteen_deviations_and_grows_with_the_outputs():
    assert [round(envelope.deviations(count), 1) for count in (1, 8000, 1 << 24)] == [13, 13, 20.6]


def sigma_of(gemm, **freedoms):
    allowance = replace(Allowance.of(H100, gemm.a_format, gemm.out), **freedoms)
    with np.errstate(all="ignore"):
        return envelope.Envelope(gemm, allowance, 1).started().sigma


def test_only_the_sum_s_own_errors_widen_the_envelope():
    gemm = gaussian(BF16, 16, 16)
    with_a_bias, with_a_zero_row = replace(gemm, addend=np.ones(gemm.shape)), gemm.a * (np.arange(16) > 0)[:, None]
    usual = sigma_of(gemm)
    assert usual > 2.0**-24 and sigma_of(replace(gemm, a=gemm.a / 2**20)) == usual
    assert sigma_of(replace(gemm, a=with_a_zero_row)) == pytest.approx(usual, 0.1)
    assert sigma_of(replace(gemm, a=gemm.a * 2.0**-70, b=gemm.b * 2.0**-75)) <= usual
    assert sigma_of(with_a_bias, rounds_product=True) <= sigma_of(with_a_bias)


def test_a_right_result_takes_one_run_of_the_model(monkeypatch):
    runs, run = [], envelope.unrounded
    monkeypatch.setattr(envelope, "unrounded", lambda *arguments: runs.append(1) or run(*arguments))
    gemm = gaussian(FP32, 16, 16, 64)
    assert not judged(gemm, gemm.exact)[0].wrong.any() and len(runs) == 1


def test_every_output_with_a_large_error_of_its_own_gets_its_turn():
    """Each of these has one large term, which makes the adder cut all the others."""
    gemm = gaussian(FP32, 150, 400, 256)
    for term in range(40):
        row, col = 149 - 3 * term, 399 - 7 * term
        gemm.a[row], gemm.b[:, col] = 2.0**-13, 2.0**-13 * 1.5
    gemm.a[:, :40] = gemm.b[:40] = 0
    for term in range(40):
        gemm.a[149 - 3 * term, term] = gemm.b[term, 399 - 7 * term] = 1
    assert not judged(gemm, compute(gemm, Allowance.of(H100, BF16, FP32).native_plan))[0].wrong.any()


def test_an_output_that_is_not_finite_has_no_allowance():
    with np.errstate(all="ignore"):
        fitted = envelope.Envelope(dot([INF], [1]), Allowance.of(H100, FP16, FP16), 1).started()
        assert fitted.allowed == fitted.bound == 0


@pytest.mark.parametrize(
    ("gemm", "up", "down"),
    [
        (dot([60_000], [1]), False, False),
        (dot([64_000, 64], [1, -1]), False, False),
        (dot([63_000] + [0] * 4095, [1] * 4096), True, False),
        (dot([62_000] + [0] * 4095, [1] * 4096), False, False),
        (dot([40_000, 40_000], [1, -1]), False, False),
        (dot([40_000, 40_000], [1, -1], alpha=2), True, True),
        (dot([40_000, 40_000], [1, 1], alpha=-0.5), False, True),
        (dot([40_000, 40_000], [1, -1], addend=np.array([[40_000.0]])), True, False),
        (dot([40_000, 40_000], [1, -1], addend=np.array([[-40_000.0]])), False, True),
        (dot([250] * 256, [1] * 128 + [-1] * 128, addend=np.array([[40_000.0]])), True, False),
        (dot([200] * 256, [1] * 128 + [-1] * 128, addend=np.array([[20_000.0]])), False, False),
        (dot([2000] * 128, [1, -1] * 64), True, True),
        (dot([1600] * 128, [1, -1] * 64), False, False),
        (dot([40] * 4096, np.tile(np.repeat([1, -1], 32), 64)), True, True),
        (dot([40] * 4096, np.tile(np.repeat([1, -1], 128), 16)), True, True),
    ],
)
def test_which_way_a_partial_sum_can_overflow(gemm, up, down):
    assert overflows(gemm, Allowance.of(H100, FP16, FP16, fp16_accumulation=True, reduced_reduction=True)) == (up, down)


@pytest.mark.parametrize("tile", [32, 64, 128])
def test_one_of_32_interleaved_parts_can_overflow_in_one_output(tile):
    period = np.zeros(32)
    period[[0, 1, 16, 17]] = 2, -2, -2, 2
    b = np.outer(np.tile(period.repeat(tile), 4), [0.25, 0.5, 1])
    a = np.outer([0.5, 1], np.full(len(b), 9600 / tile))
    up, _ = overflows(Gemm(a, b, FP16, FP16, FP16), Allowance.of(H100, FP16, FP16, reduced_reduction=True))
    assert up.tolist() == [[False, False, False], [False, False, True]]


@pytest.mark.parametrize(
    ("gemm", "right", "wrong"),
    [
        (dot([256], [256], E5M2), [INF, 57_344], [-INF, NAN, 49_152]),
        (dot([256], [-256], E5M2), [-INF], [INF, NAN]),
        (dot([16], [-32], E4M3), [NAN, -448], [448]),
        (dot([NAN], [1]), [NAN], [1, INF]),
        (dot([INF], [1], alpha=-1, **ADDEND), [-INF], [3]),
        (
            dot([INF], [1], out=FP32, alpha=0, scale_result=2, **ADDEND),
            [6, 6 + 2.0**-20],
            [3, 6 + 2.0**-19, 6 - 2.0**-19],
        ),
        (dot([1, 0], [1, 1], E4M3, scale_a=np.ones((1, 1)), scale_b=np.array([[INF]])), [448, -448, NAN], [416]),
        (dot([1, 0], [1, 1], E4M3, FP16, scale_a=np.array([[INF]]), scale_b=np.ones((1, 1))), [INF], [65_504]),
        (dot([40_000, 40_000, -20_000], [-1, -1, -1]), [-INF], [INF, NAN]),
    ],
)
def test_results_at_the_ends_of_the_range(gemm, right, wrong):
    assert [each for each in right + wrong if not judged(gemm, each, reduced_reduction=True)[0].wrong.any()] == right
