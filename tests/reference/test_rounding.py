import math

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat.formats import format_info_ocp_e4m3, format_info_ocp_e5m2
from hypothesis import given
from hypothesis import strategies as st

import conformance as cf
from conformance.core.formats import BF16, E4M3, E5M2, E8M0, FP16, FP32, FP64, OVERFLOW_POLICIES, format_of, hfp8
from conformance.engine.comparison import differ
from conformance.ops.cast.inputs import corpus
from conformance.reference import cast, decode, plain
from conformance.reference.rounding import NARROW, encode, fma32, value_table, values_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
by_name = {"ids": lambda each: getattr(each, "short", each)}


def second_opinion(fmt):
    return np.float16 if fmt == FP16 else getattr(ml_dtypes, fmt.name)


def hard_inputs(source, target):
    return corpus(source, target, False).view(source.name)


@pytest.mark.parametrize("fmt", NARROW, **by_name)
def test_every_code_decodes_as_in_ml_dtypes_and_the_plain_twin(fmt):
    codes = np.arange(1 << fmt.bits).astype(f"uint{max(fmt.bits, 8)}")
    assert not differ(decode(codes, fmt.name), codes.view(second_opinion(fmt)).astype(np.float64)).any()
    assert not differ(decode(codes, fmt.name), np.array([fmt.value(int(code)) for code in codes])).any()
    assert fmt.max == float(ml_dtypes.finfo(second_opinion(fmt)).max)


@pytest.mark.parametrize("source", [FP32, FP64], **by_name)
@pytest.mark.parametrize("fmt", NARROW, **by_name)
def test_casts_agree_with_ml_dtypes(source, fmt):
    x = hard_inputs(source, fmt)
    x = x[x > 0] if fmt == E8M0 else x
    x = x if fmt.has_nan else x[~np.isnan(x)]  # the specification leaves that result open
    theirs = x.astype(second_opinion(fmt)).astype(np.float64)
    assert not differ(decode(cast(x, fmt.name, "nonfinite"), fmt.name), theirs).any()


@pytest.mark.parametrize(("fmt", "info"), [(E4M3, format_info_ocp_e4m3), (E5M2, format_info_ocp_e5m2)], ids=str)
@pytest.mark.parametrize("overflow", OVERFLOW_POLICIES)
def test_casts_agree_with_gfloat(fmt, info, overflow):
    x = hard_inputs(FP32, fmt).astype(np.float64)
    theirs = gfloat.round_ndarray(info, x, sat=overflow == "saturate")
    assert not differ(decode(cast(x, fmt.name, overflow), fmt.name), theirs).any()


@pytest.mark.slow
@pytest.mark.parametrize("source", [FP32, FP64], **by_name)
@pytest.mark.parametrize("overflow", OVERFLOW_POLICIES)
@pytest.mark.parametrize("fmt", NARROW, **by_name)
def test_the_kernel_agrees_with_its_plain_twin(source, overflow, fmt):
    x = hard_inputs(source, fmt)
    x = np.concatenate([np.random.default_rng(0).choice(x, 3000), x[~np.isfinite(x)], x[x == 0]])
    twin = np.array([plain.encode(float(value), fmt, overflow) for value in x])
    assert not differ(values_of(encode(x, fmt, overflow), fmt), values_of(twin, fmt)).any()


@given(st.floats(allow_nan=False), st.integers(1, 6), st.integers(0, 40))
def test_any_hfp8_format_agrees_with_the_plain_twin(value, exponent_bits, bias):
    fmt = hfp8(exponent_bits, bias)
    for x in (value, math.remainder(value, 2 * fmt.max) if math.isfinite(value) else 0.0):
        assert encode(x, fmt, "saturate") == plain.encode(x, fmt, "saturate")


@pytest.mark.parametrize(
    ("value", "dtype", "overflow", "expected"),
    [
        (1.0625 + 2**-40, "e4m3fn", "saturate", 1.125),
        (1 + 2**-8 + 2**-40, "bfloat16", "saturate", 1 + 2**-7),
        (4.25, "e4m3fn", "saturate", 4),
        (464, "e4m3fn", "nonfinite", 448),
        (465, "e4m3fn", "nonfinite", math.nan),
        (-math.inf, "e4m3fn", "saturate", -448),
        (61439, "e5m2", "nonfinite", 57344),
        (61440, "e5m2", "nonfinite", math.inf),
        (-(2.0**-30), "e4m3fn", "saturate", -0.0),
        (-0.0, "e4m3fnuz", "saturate", 0.0),
        (3.0, "e8m0fnu", "saturate", 4),
        (2.0**-128, "e8m0fnu", "saturate", 2.0**-127),
    ],
)
def test_known_values(value, dtype, overflow, expected):
    assert not differ(decode(cast(value, dtype, overflow), dtype), np.float64(expected))


def test_any_real_array_is_taken_with_its_shape():
    x = np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1)
    for same in (x.astype(np.float16), x.astype(ml_dtypes.bfloat16), x.astype(">f4"), x.astype(int), x.tolist()):
        assert np.array_equal(cast(same, "float8_e5m2"), cast(x.copy(), "float8_e5m2"))
    assert cast(np.empty((0, 3)), "e4m3").shape == (0, 3)


def test_threads_cover_a_large_input():
    codes = np.random.default_rng(0).integers(0, 0x7F, 3_000_001)
    assert np.array_equal(cast(value_table(E4M3)[codes], "e4m3"), codes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cast([1.0], "float8_e4m3"), "did you mean 'float8_e4m3fn'"),
        (lambda: cast([1.0], "e4m3", "clamp"), "one of saturate, nonfinite"),
        (lambda: cast(["1"], "e4m3"), "real numbers"),
        (lambda: decode([256], "e4m3"), "from 0 to 255"),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises(cf.InputError, match=message):
        call()


def test_a_dtype_is_a_torch_dtype_or_its_name():
    import torch

    assert format_of(torch.bfloat16) == format_of("torch.bfloat16") == format_of(" BF16") == BF16


def test_fma_rounds_once():
    # The product is a float32 tie, and the addend is far below float64's last bit there.
    a, b = 1 + 2.0**-12, 1 + 2.0**-12
    assert fma32(a, b, 2.0**-100) == 1 + 2.0**-11 + 2.0**-23
    assert fma32(a, b, -(2.0**-100)) == fma32(a, b, 0) == 1 + 2.0**-11
