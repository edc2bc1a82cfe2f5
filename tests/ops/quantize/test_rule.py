"""What a quantiser may return, just inside each edge and just outside."""

import numpy as np
import pytest

from conformance.api.quantize import scaling_of
from conformance.core.formats import E2M1, E4M3, FP32
from conformance.engine.samples import Operand
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules.float_scale_bounds import Rule

NAN, INF, BAND = np.nan, np.inf, 2.0**-20
NVFP4 = {"dtype": "e4m3", "element": E2M1}


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def rule(x, returned, code=1.0, dtype="float32", element=E4M3, outer=None, slack=0.0, **policies):
    """Each value of `x` is a block."""
    x, scaling = np.array(x, float, ndmin=2), scaling_of((1, 1), dtype, outer is not None, "linear")
    codes, scales = (
        Operand.of(np.broadcast_to(values, x.shape), fmt)
        for values, fmt in ((code, element), (returned, scaling.scale_format))
    )
    return Rule(Quantized(x, codes, scales, FP32, element, scaling, {"scale_mode": "exact"} | policies, outer, slack))


@pytest.mark.parametrize(
    ("x", "options", "right", "wrong"),
    [
        (1344, {}, [3, 3 * (1 - BAND / 2), 3 * (1 + BAND / 2)], [3 * (1 - 1.5 * BAND), 3 * (1 + 1.5 * BAND), -3, NAN]),
        (448, {}, [1 - BAND, 1 + BAND], []),
        (448, {"slack": 0.01}, [0.9901, 1.0099], [0.989, 1.011]),
        (1792, {"scale": "multiplier"}, [0.25], [4]),
        (448, {"top": "224"}, [2], [1]),
        (1, {"amax_floor": "896"}, [2], [1 / 448]),
        (1, {"scale_floor": "3"}, [3], [1 / 448]),
        (9000, {"amax_cap": "896"}, [2], [9000 / 448]),
        (0, {}, [0], [1, NAN]),
        (0, {"zero_scale": "3"}, [3, 3 * (1 + BAND / 2), 3 * (1 - BAND / 2)], [0, 3.01, 2.99]),
        (448, {"zero_scale": "3"}, [1], [3]),
        (0, {"zero_scale": "3", "scale_mode": "rceil"}, [3], [4]),
        (2.0**-101, {}, [0, 0.5, 5], [NAN, INF, -0.5]),
        (2.0**-101, {"scale_mode": "rceil"}, [5], [NAN]),
        (2.0**-100, {}, [2.0**-100 / 448], [0, 5]),
        (449, {"scale_mode": "rceil"}, [2], [1, 4]),
        (448, {"scale_mode": "rceil"}, [1, 2], [0.5, 1.5, 4]),
        (300, {"scale_mode": "rceil", "top": "224"}, [2], [1, 4]),
        (256, {"scale_mode": "floor"}, [1], [0.5, 2]),
        (1, {"scale_mode": "floor", "scale_floor": "4"}, [4], [2, 8]),
        (1, {"scale_mode": "rceil", "scale_floor": "4", "dtype": "e8m0"}, [4], [2, 16]),
        (448, {"scale_mode": "given"}, [77], []),
        (18.1, NVFP4, [3], [2.75, 3.25]),
        (36, NVFP4 | {"outer": 2.0}, [3], [6, 12]),
        (9, NVFP4 | {"outer": 2.0, "global_scale": "multiplier"}, [3], [0.75, 1.5]),
        (6 * 2.0**-10, NVFP4, [0, 1], [NAN]),
        (12 * 2.0**-10, NVFP4 | {"outer": 2.0}, [0, 1], [NAN]),
        (6.1 * 2.0**-10, NVFP4, [2.0**-9], [0, 1]),
        (NAN, {"nan": "block"}, [NAN, INF], [1]),
        (NAN, {"nan": "element", "inf": "block"}, [NAN, 1], []),
        (INF, {"inf": "block"}, [NAN, INF], [1]),
        (INF, {"nan": "block", "inf": "dropped"}, [NAN, 1], []),
    ],
)
def test_a_scale(x, options, right, wrong):
    assert [each for each in right + wrong if rule(x, each, **options).scale_is_right.all()] == right


@pytest.mark.parametrize(("outer", "excused"), [(0.5, False), (2.0, False), (INF, True), (NAN, True), (0.0, True)])
def test_a_nan_excuses_other_blocks_only_if_it_spoils_the_global_scale(outer, excused):
    assert rule([NAN, 6], 100, outer=outer, **NVFP4).scale_is_right[0, 1] == excused


@pytest.mark.parametrize(
    ("x", "right", "wrong"),
    [
        (3 * 2688, [3, 3 * (1 + BAND), 3 * (1 - BAND)], [3 * (1 + 1.5 * BAND), 3 * (1 - 1.5 * BAND), NAN]),
        (0, [0, 0.5, 7], [INF, NAN, -0.5]),
        (2688 * 2.0**-100, [2.0**-100], [0.5]),
        (NAN, [NAN, 1], []),
    ],
)
def test_a_global_scale(x, right, wrong):
    assert [each for each in right + wrong if rule(x, 448, outer=each, **NVFP4).outer_is_right] == right


@pytest.mark.parametrize(
    ("call", "band"),
    [
        ((896, 2), BAND),
        ((1344, 3), BAND),
        ((896.0001, 2), BAND),
        ((895.9999, 2), BAND),
        ((5, 2, 1, "bfloat16"), 0),
        ((2688, 256, 1, "e4m3", E2M1, 1.0), 0),
        ((2687, 256, 1, "e4m3", E2M1, 1.0), BAND),
        ((2689, 256, 1, "e4m3", E2M1, 1.0), BAND),
        ((3 * 2688, 256, 1, "e4m3", E2M1, 3.0), BAND),
    ],
)
def test_only_an_exact_division_has_no_band(call, band):
    assert rule(*call).element_band == band


@pytest.mark.parametrize(
    "options", [{"scale_mode": "given"}, {"scale_mode": "rceil"}, {"scale_mode": "given", "outer": 4.0, **NVFP4}]
)
def test_a_power_of_two_that_is_no_quotient_has_no_band(options):
    assert rule(5, 2, **options).element_band == 0


@pytest.mark.parametrize(
    ("x", "scale", "code", "policies", "right"),
    [
        (NAN, 1, NAN, {}, True),
        (NAN, NAN, 1, {}, True),
        (INF, FP32.max, 2, {}, True),
        (INF, FP32.max, 1, {}, False),
        (NAN, 1, 1, {"nan": "element", "inf": "dropped"}, False),
        (NAN, 1, 1, {"nan": "block"}, False),
        (NAN, 1, 1, {"nan": "dropped"}, True),
        (INF, 1, 1, {"inf": "dropped"}, True),
        (1, 1, NAN, {"nan": "dropped"}, False),
    ],
)
def test_inf_and_nan_must_show_unless_the_policy_drops_them(x, scale, code, policies, right):
    assert rule(x, scale, code, **policies).nonfinite_is_right.all() == right


def test_only_a_scale_of_zero_or_a_tiny_block_frees_its_elements():
    found = rule([1, 0, 2.0**-101, 2.0**-100, 1], [0, 1, 1, 1, 1])
    assert found.vanishing.tolist() == [[True, False, True, False, False]]


def test_elements_are_judged_against_the_returned_scales_and_zero_stays_zero():
    assert rule([12, 0, -6, 1], [2, 0, 1, 0], outer=3.0, **NVFP4).scaled.tolist() == [[2, 0, -2, INF]]


def test_each_nan_is_judged_on_its_own():
    assert rule([NAN, NAN], 1, [NAN, 1]).nonfinite_is_right.tolist() == [[True, False]]


def test_the_scale_that_a_failure_lists_as_expected_is_the_plain_quotient():
    assert rule(1344, 1).scale_for(np.array([1344.0])) == 3
