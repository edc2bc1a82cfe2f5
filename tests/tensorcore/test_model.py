import hashlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import conformance as cf
from conformance.arguments.tensors import bits_of, from_bits
from conformance.core.formats import BF16, E4M3, E5M2, FP16, FP32
from conformance.engine.comparison import differ
from conformance.reference.rounding import value_table
from conformance.skus.schema import Arithmetic
from conformance.tensorcore import plain, step

adders = st.builds(
    Arithmetic,
    block_length=st.sampled_from([1, 3, 4, 8, 16, 32]),
    alignment_bits=st.integers(10, 30),
    result_bits=st.integers(10, 23),
    rounding=st.sampled_from(["toward-zero", "nearest-even"]),
    exponent_floor=st.just(-133),
    exponent_floor_fp16=st.just(-21),
)


@given(adders, st.sampled_from([E4M3, E5M2, FP16, BF16]), st.booleans(), st.integers(0, 70), st.integers(0, 999))
def test_the_kernel_agrees_with_its_plain_twin(adder, fmt, narrow, k, seed):
    rng, table, accumulator = np.random.default_rng(seed), value_table(fmt), FP16 if narrow else FP32
    # Any codes, with specials; or a narrow band, so that terms interact; or subnormals and zeros.
    pool = [table, table[(np.abs(table) > 0.1) & (np.abs(table) < 9)], table[np.abs(table) < 4 * fmt.min_normal]]
    a, b = rng.choice(pool[seed % 3], (3, k)), rng.choice(pool[seed // 3 % 3], (k, 5))
    c = rng.choice(value_table(FP16), (3, 5)) * rng.integers(0, 2) if k else np.ones((3, 5))
    got = step.chain(step.Factor.of(a, fmt), step.Factor.of(b, fmt), c, adder, accumulator)
    for i, j in np.ndindex(c.shape):
        d = float(c[i, j])
        for start in range(0, k, adder.block_length):
            block = slice(start, start + adder.block_length)
            d = plain.block_step(a[i, block].tolist(), b[block, j].tolist(), d, fmt, adder, accumulator)
        assert not differ(got[i, j], np.float64(d))


def test_wide_results_and_threads_change_nothing():
    a, b, c = operands("bfloat16", 70, 600, 96)
    whole = cf.emulate.mma(a, b, c, sku="h100")
    assert torch.equal(whole[37:39, 500:], cf.emulate.mma(a[37:39], b[:, 500:], c[37:39, 500:], sku="h100"))


def test_a_new_parameter_set_costs_no_compile():
    a, b, c = operands("float16", 4, 4, 32)
    cf.emulate.mma(a, b, c, sku="h100")
    before = list(step._chain.signatures)
    cf.emulate.mma(a, b, c.half(), arithmetic={"block_length": 6, "alignment_bits": 17, "result_bits": 15})
    assert step._chain.signatures == before


def operands(dtype, m, n, k):
    """From a hash, so that no library's random stream can move the pinned digests."""
    raw = np.frombuffer(hashlib.shake_128(b"model").digest(2 * (m * k + k * n + m * n)), np.int16) / 8192
    a, b, c = map(torch.from_numpy, np.split(raw.astype(np.float32), [m * k, m * k + k * n]))
    return a.view(m, k).to(getattr(torch, dtype)), b.view(k, n).to(getattr(torch, dtype)), c.view(m, n)


def mx_scales(*shape):
    return from_bits((np.arange(math.prod(shape)) * 7 % 11 + 120).astype(np.uint8).reshape(shape), "float8_e8m0fnu")


def pinned_outputs():
    e4m3, half, one = operands("float8_e4m3fn", 9, 7, 640), operands("float16", 9, 7, 640), torch.tensor(0.3)
    scaled = {"a": e4m3[0], "b": e4m3[1], "scale_a": one, "scale_b": one, "out_dtype": "float32"}
    bf16, mma = operands("bfloat16", 9, 7, 640), cf.emulate.mma
    addmm = {"c": bf16[2].bfloat16(), "a": bf16[0], "b": bf16[1], "alpha": 0.7, "beta": -2, "sku": "b200"}
    return {
        "ampere bf16": mma(*bf16, sku="a100"),
        "hopper fp16": mma(*half, sku="h100"),
        "hopper fp16 accumulator": mma(*half[:2], half[2].half(), sku="h100"),
        "ampere tf32": mma(*operands("float32", 9, 7, 640), sku="a100"),
        "ada e5m2": mma(*operands("float8_e5m2", 9, 7, 640), sku="ada"),
        "lowered": mma(*e4m3[:2], e4m3[2].half(), sku="b200", path="lowered"),
        "mxfp8": mma(*e4m3, sku="rtx5090", scale_a=mx_scales(9, 20), scale_b=mx_scales(20, 7)),
        "hopper fast": cf.emulate.scaled_mm(**scaled, sku="h100", use_fast_accum=True),
        "hopper split": cf.emulate.scaled_mm(**scaled, sku="h100", splits=2),
        "ada pairwise": cf.emulate.scaled_mm(
            **scaled, sku="ada", splits=5, split="interleaved", tile=64, partials="pairwise"
        ),
        "output partials": cf.emulate.addmm(**addmm, splits=3, partials="output"),
        "in place": cf.emulate.addmm(**addmm, splits=3, partials="in-place"),
    }


PINNED = {
    "ampere bf16": "80078c0af699",
    "hopper fp16": "75e51ce88009",
    "hopper fp16 accumulator": "783261ef71f3",
    "ampere tf32": "9f5c405a2bf9",
    "ada e5m2": "de7c3bed8a6a",
    "lowered": "dd37cefa813e",
    "mxfp8": "52176ba07a8c",
    "hopper fast": "7ba63a11f59e",
    "hopper split": "4218f17de55f",
    "ada pairwise": "492de4a0691a",
    "output partials": "79c9deb90b97",
    "in place": "a8c8ef3057c2",
}


def test_pinned_digests():
    """These guard the model in a clone that lacks the recordings."""
    assert {name: hashlib.sha256(bits_of(d)).hexdigest()[:12] for name, d in pinned_outputs().items()} == PINNED


def test_swizzled_and_linear_mx_scales_give_one_result():
    a, b, _ = operands("float8_e4m3fn", 9, 7, 640)
    linear = mx_scales(9, 20), mx_scales(7, 20)
    swizzled = [from_bits(cf.reference.swizzle_scales(bits_of(each)), "uint8") for each in linear]
    results = [
        cf.emulate.scaled_mm(a, b, *scales, out_dtype=torch.float32, sku="b200")
        for scales in (linear, (linear[0], linear[1].t()), swizzled)
    ]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("float8_e4m3fn", {"sku": "a100"}, "no fp8 tensor cores"),
        ("bfloat16", {"sku": "h1000"}, "did you mean 'h100'"),
        ("bfloat16", {}, "either sku or arithmetic"),
        ("bfloat16", {"sku": "h100", "path": "lowered"}, "only unscaled fp8"),
        ("bfloat16", {"arithmetic": {"block_length": 0}}, "block_length"),
    ],
)
def test_bad_arguments_name_the_cause(dtype, options, message):
    with pytest.raises(cf.InputError, match=message):
        cf.emulate.mma(*operands(dtype, 2, 2, 32), **options)
