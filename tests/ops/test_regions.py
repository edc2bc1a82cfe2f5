"""Every region holds an output just inside it, and none just outside."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from conformance import catalogue
from conformance.core.formats import BF16, E4M3, E8M0, FP16, FP32
from conformance.engine.check import Terms
from conformance.engine.samples import TRANSPOSED, Data, Layout, Operand, Sample
from conformance.reference.rounding import code_dtype, encode
from tests.helpers import captured, faked

ULP = 2.0**-23
MX = "mx-cast/float32/e4m3fn/rceil"


def holds(region, case_id, sample_of, layer=0, outputs=None):
    """Whether the region holds the first output of a layer. `outputs` gives a value for all of each result."""
    check, _ = captured(catalogue.cases()[case_id], faked("hopper"))
    sample = sample_of(check)
    arrays = []
    for spec, value in zip(check.returns(sample), outputs or (1.0, 1.0), strict=False):
        code = value if isinstance(value, np.ndarray) else encode(value, spec.fmt)
        arrays.append(np.broadcast_to(code, spec.shape).astype(code_dtype(spec.fmt)))
    choices = check.contract.candidates(False) if hasattr(check, "contract") else getattr(check, "choices", {})
    policies = {key: candidates[0] for key, candidates in choices.items()}
    terms = Terms(policies | {"scale_mode": "exact"} if case_id.startswith("nvfp4") else policies)
    assert catalogue.matches(catalogue.REGIONS[region].cases, case_id)
    with np.errstate(all="ignore"):
        comparison = list(check.compare(sample, arrays, terms))[layer]
        return bool(comparison.inside(catalogue.REGIONS[region], sample).flat[0])


# The case, the layer, then inputs inside and outside. A tuple also gives the outputs.
BY_VALUE = [
    ("subnormal-result", "cast/float32/e4m3fn", 0, [-(2**-6) * (1 - ULP)], [2**-6, -(2**-6), np.nan]),
    ("subnormal-result", MX, 1, [(0.03, 1, 2)], [(0.032, 1, 2)]),
    ("subnormal-result", "float8-cast/float32/e4m3fn/rowwise/free", 1, [(0.007, 1, 2)], [(0.008, 1, 2)]),
    ("subnormal-result", "float8-tensor/float32", 1, [(0.03, 1, 2)], [(0.032, 1, 2), (0.0, np.nan, 0)]),
    ("float32-moves-the-result", "cast/float64/e4m3fn", 0, [(1.0625 + 2**-25, 1)], [(1.0625 + ULP, 1), (1.0625, 2)]),
    ("truncated-to-fp16-first", "cast/float32/e4m3fn", 0, [(1.0625 + 2**-10 - ULP, 1)], [(1.0625 + 2**-10, 1)]),
    ("software-e5m2", "cast/float32/e5m2", 0, [(1.125, 1.25), (np.nan, -0.0)], [(1.125 - ULP, 1.25), (np.nan, 0.0)]),
    ("software-e5m2", "mx-cast/float32/e5m2/floor", 1, [(2.25, 1.25, 2)], [(2.25, 1.5, 2)]),
    (
        "below-first-e8m0-tie",
        "cast/float32/e8m0fnu",
        0,
        [(2**-127 + 2**-149, 2**-126), (-1.49 * 2**-127, 2**-126)],
        [(2**-127, 2**-126), (1.5 * 2**-127, 2**-126), (1.25 * 2**-127, 2**-125), 1],
    ),
    (
        "just-above-rceil-threshold",
        MX,
        0,
        [(1.75 + ULP, 1, 2**-8), (4 * (1.75 + 128 * ULP), 1, 2**-6)],
        [(1.75, 1, 2**-8), (1.75 + 129 * ULP, 1, 2**-8), (1.75 + ULP, 1, 2**-10)],
    ),
    (
        "maximum-rounds-up-in-bf16",
        MX,
        0,
        [(2 - 2**-8, 1, 2**-7), (-(4 - 2 * ULP), 1, 2**-6)],
        [(2 - 2**-8 - ULP, 1, 2**-7), (2.0, 1, 2**-7), (2 - 2**-8, 1, 2**-5)],
    ),
    (
        "maximum-rounds-past-float32",
        MX,
        0,
        [(1.9375 * 2.0**127, 1, np.nan)],
        [((1.9375 - ULP) * 2.0**127, 1, np.nan), (1.9375 * 2.0**127, 1, 1)],
    ),
    ("nan-block", MX, 0, [np.nan], [np.inf, 1.0]),
    ("nan-block", MX, 1, [np.nan], [np.inf, 1.0]),
    ("scale-code-0", MX, 1, [(1.0, 1, E8M0.min_normal)], [(1.0, 1, 2 * E8M0.min_normal)]),
    ("clipped-element", MX, 1, [(-897.0, np.nan, 2)], [(896.0, np.nan, 2), (897.0, 1, 2)]),
    (
        "scale-outside-output-range",
        "mx-dequantize/e4m3fn/float16",
        0,
        [(2.0**24, np.inf), (2.0**-17, 0)],
        [(2.0**23, np.inf), (2.0**-16, 0), (2.0**24, 1), (2.0**-17, 1)],
    ),
    (
        "scale-just-below-power-of-two",
        "float8-cast/float32/e4m3fn/rowwise/power-of-two",
        0,
        [1.75 + ULP, 1.75 + 56 * ULP],
        [1.75, 1.75 + 57 * ULP],
    ),
    ("zero-tensor", "nvfp4-cast/float32/one-level", 0, [(0.0, 0, np.nan)], [(0.0, 0, 1), (1.0, 0, np.nan)]),
    (
        "vanishing-row",
        "float8-tensor/float16",
        1,
        [(0.0, np.nan, 0), (224 * FP16.min_positive, np.nan, 0)],
        [(225 * FP16.min_positive, np.nan, 0), (0.0, 1, 0), (0.0, np.nan, 1)],
    ),
]


@pytest.mark.parametrize(
    ("region", "case_id", "layer", "inside", "outside"), BY_VALUE, ids=[row[0] for row in BY_VALUE]
)
def test_a_region_of_values(region, case_id, layer, inside, outside):
    def answer(entry):
        value, *outputs = entry if isinstance(entry, tuple) else [entry]
        return holds(region, case_id, lambda check: check.inputs.from_values([value]), layer, outputs)

    assert [answer(each) for each in inside + outside] == [True] * len(inside) + [False] * len(outside)


def test_software_e5m2_is_only_for_e5m2():
    check, _ = captured(catalogue.cases()["cast/float32/e4m3fn"])
    sample = check.inputs.from_values([1.125])
    (comparison,) = check.compare(sample, [encode([1.25], E4M3)], Terms())
    assert not comparison.inside(catalogue.REGIONS["software-e5m2"], sample)


@pytest.mark.parametrize(
    ("bits", "code", "inside"),
    [(0xFFBF_FF01, 0x81, True), (0xFFBF_FF01, 0x82, False), (0x7FC0_0000, 0, False), (0x7F80_0000, 0, False)],
)
def test_signalling_nan(bits, code, inside):
    def sample_of(check):
        return check.inputs.from_values([0]).with_operands(x=Operand(np.array([[bits]], np.uint32), FP32))

    assert holds("signalling-nan", "hfp8-encode/e4-bias7", sample_of, outputs=[np.array(code)]) == inside


@pytest.mark.parametrize(
    ("layout", "got", "inside"), [(TRANSPOSED, 3, True), (TRANSPOSED, 4, False), (Layout(), 2, False)]
)
def test_read_as_contiguous(layout, got, inside):
    check, _ = captured(catalogue.cases()["hfp8-decode/e4-bias7"])
    sample = Sample("view", {"x": Operand(np.array([[0x38, 0x40], [0x44, 0x48]], np.uint8), check.fmt, layout)})
    (comparison,) = check.compare(sample, [encode([[1, got], [2, 4]], FP32)], Terms())
    assert np.broadcast_to(comparison.inside(catalogue.REGIONS["read-as-contiguous"], sample), (2, 2))[0, 1] == inside


@pytest.mark.parametrize(("layout", "inside"), [(TRANSPOSED, True), (Layout(pad=1), True), (Layout(offset=1), False)])
def test_non_contiguous_and_everywhere(layout, inside):
    sample = Sample("view", {"x": Operand.of(np.ones((2, 2)), FP32, layout)})
    assert holds("non-contiguous", "cast/float32/e5m2", lambda check: sample) == inside
    assert holds("everywhere", "cast/float32/e5m2", lambda check: sample)


def addmm_of(a, c, beta, rank):
    """One output: a * (1 + 2^-7) + beta * c."""
    values = {"c": np.full((1, 1)[:rank], c), "a": [[a]], "b": [[1 + 2**-7]]}
    operands = {name: Operand.of(each, BF16) for name, each in values.items()}
    return lambda check: Sample("one", operands, {"alpha": 1.0, "beta": beta})


@pytest.mark.parametrize(("region", "own_rank", "other_rank"), [("fused-bias", 1, 2), ("late-addend", 2, 1)])
@pytest.mark.parametrize(
    ("got", "beta", "has_own_rank", "inside"),
    [(2**-6, 1, True, True), (2**-6 + 2**-7, 1, True, False), (2**-6, 1, False, False), (2**-6, 2, True, False)],
)
def test_a_product_rounded_before_its_addend(region, own_rank, other_rank, got, beta, has_own_rank, inside):
    sample_of = addmm_of(1 + 2**-7, -1 / beta, beta, own_rank if has_own_rank else other_rank)
    assert holds(region, "addmm/bfloat16/blas/full", sample_of, outputs=[got]) == inside


@pytest.mark.parametrize(
    ("k", "got", "inside"),
    [(8648, 8640, True), (8648, 8632, False), (8648, 8576, False), (584, 576, False), (8704, 8640, False)],
)
def test_lost_tail(k, got, inside):
    values = {"c": np.zeros((1, 1)), "a": np.ones((1, k)), "b": np.ones((k, 1))}
    sample = Sample(
        "ones", {name: Operand.of(each, FP16) for name, each in values.items()}, {"alpha": 1.0, "beta": 0.0}
    )
    assert holds("lost-tail", "addmm/float16/blas/full", lambda check: sample, outputs=[got]) == inside


@pytest.mark.parametrize(
    ("c", "beta", "got", "inside"),
    [(np.inf, 0, np.nan, True), (1, 0, np.nan, False), (np.inf, 1, np.nan, False), (np.inf, 0, np.inf, False)],
)
def test_ignored_nan_addend(c, beta, got, inside):
    assert holds("ignored-nan-addend", "addmm/bfloat16/blas/full", addmm_of(1, c, beta, 2), outputs=[got]) == inside


def ones(scale_result=1.0):
    """Every output is 16 before scale_result."""

    def sample_of(check):
        sample = check.inputs.builder.sample("normal", (1, 16, 16))
        if "scale_result" in sample.operands or scale_result != 1:
            sample = sample.with_operands(scale_result=Operand.of(scale_result, FP32))
        unit = {name: each for name, each in sample.operands.items() if name != "scale_result"}
        unit = {name: Operand.of(np.ones(each.shape), each.fmt) for name, each in unit.items()}
        return replace(sample.with_operands(**unit), data=Data.DIRECTED)

    return sample_of


@pytest.mark.parametrize(
    ("scale", "got", "region"),
    [(2, 16, "ignored-scale-result"), (2, 8, "inverted-scale-result"), (2, 18, None), (1, 16, None)],
)
def test_scale_result(scale, got, region):
    case_id = "scaled-mm/tensor/e4m3fn-e4m3fn/e4m3fn/slow/scale-result"
    names = ("ignored-scale-result", "inverted-scale-result", "scale-result")
    found = [name for name in names if holds(name, case_id, ones(scale), outputs=[got])]
    assert found == ([region, "scale-result"] if region else [])


@pytest.mark.parametrize(("got", "fmt", "inside"), [(16, BF16, True), (16.25, BF16, False), (16, FP16, False)])
def test_bfloat16_codes(got, fmt, inside):
    case_id = "scaled-mm/row/e4m3fn-e4m3fn/float16/slow"
    assert holds("bfloat16-codes", case_id, ones(), outputs=[np.array(encode(got, fmt))]) == inside


@pytest.mark.parametrize(("layer", "inside"), [(0, False), (-1, True)])
def test_fixed_tolerance_never_excuses_the_derived_one(layer, inside):
    case_id = "addmm-upstream/bfloat16/blas/100"
    assert holds("fixed-tolerance", case_id, lambda check: next(check.inputs.fixed("quick")), layer) == inside


@pytest.mark.parametrize(("offs", "inside"), [([0, 16], True), ([8, 16], False)])
def test_empty_group(offs, inside):
    def sample_of(check):
        operands = {"a": Operand.of(np.ones((8, 16)), BF16), "b": Operand.of(np.ones((16, 8)), BF16)}
        return Sample(
            "two groups", operands | {"offs": Operand(np.array(offs, np.int32), None)}, axes={"m": 8, "n": 8, "k": 16}
        )

    assert holds("empty-group", "grouped-mm/bfloat16/k", sample_of) == inside


@pytest.mark.parametrize(
    ("layout", "got", "inside"),
    [
        (Layout(pad=16), 16, True),
        (Layout(broadcast=True), 16, True),
        (Layout(pad=16), 20, False),
        (Layout(offset=256), 16, False),
    ],
)
def test_strided_rows(layout, got, inside):
    """The first row is read rightly whatever the stride."""

    def sample_of(check):
        sample = ones()(check)
        return sample.with_operands(a=sample["a"].laid_out(layout))

    assert holds("strided-rows", "scaled-mm/row/e4m3fn-e4m3fn/bfloat16/slow", sample_of, outputs=[got]) == inside


@pytest.mark.parametrize(("k", "inside"), [(128, True), (127, False)])
def test_split_k_bias(k, inside):
    """The product is 257, which bf16 rounds to 256 before the bias takes it away."""
    values = {"c": np.full(1, -256), "a": np.pad([[256, 1]], ((0, 0), (0, k - 2))), "b": np.ones((k, 1))}
    operands = {name: Operand.of(each, BF16) for name, each in values.items()}
    sample = Sample("cancelling", operands, {"alpha": 1.0, "beta": 1.0}, axes={"m": 1, "n": 1, "k": k})
    assert holds("split-k-bias", "addmm/bfloat16/blas/full", lambda check: sample, outputs=[0]) == inside


def test_every_region_is_tested_here():
    text = Path(__file__).read_text()
    assert [name for name in catalogue.REGIONS if f'"{name}"' not in text] == []
