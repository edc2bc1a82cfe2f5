"""Inputs for element-wise casts."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import Format
from conformance.engine.accepts import Accepts, filled
from conformance.engine.samples import Sample, seeded
from conformance.engine.shapes import COLUMNS, ROWS, Axis, drawn
from conformance.reference.compiled import Array
from conformance.reference.rounding import code_dtype, encode, value_table, values_of

EVERY_VALUE = "every tie and binade"
LANES = 128
LENGTH = Axis("length", (1, 16, 64, 256, 1024, 4096, 16_384, 65_536, 262_144, 1_048_576))
BATCH = Axis("batch", (1, 4))
# Of an input from Hypothesis.
MOST_GENERATED = 1 << 14
_LENGTHS = (1, 2, 3, 7, 9, 15, 17, 31, 33, 63, 65, 127, 129, 255, 257, 1023, 1025, 4099)


def ties_of(fmt: Format) -> Array:
    """The midpoints between neighbouring non-negative values, the overflow threshold included."""
    grid = np.append(value_table(fmt)[: fmt.max_code + 1], fmt.max + 2.0 ** (fmt.emax - fmt.mantissa_bits))
    return np.asarray((grid[:-1] + grid[1:]) / 2)


def beside(values: Array, fmt: Format, ulps: list[int]) -> Array:
    """Codes of non-negative `values` in `fmt`, each moved by each number of ulps: [values, ulps]."""
    codes = encode(values, fmt, "saturate").astype(np.int64)[:, None] + np.array(ulps)
    return np.asarray(np.clip(codes, 0, fmt.max_code).astype(code_dtype(fmt)))


def both_signs(codes: Array, fmt: Format) -> Array:
    return np.concatenate([codes.ravel(), codes.ravel() | code_dtype(fmt).type(fmt.sign_bit)])


def _finite(codes: Array, fmt: Format, finite_only: bool) -> Array:
    return codes[np.isfinite(values_of(codes, fmt))] if finite_only else codes


def _nonfinite_codes(fmt: Format) -> Array:
    inf, quiet = fmt.max_code + 1, 1 << (fmt.mantissa_bits - 1)
    return np.array([inf, inf + 1, inf + quiet, fmt.nan_code], code_dtype(fmt))


@cache
def corpus(source: Format, target: Format, finite_only: bool) -> Array:
    """Sorted codes: all of a narrow source; of a wide one, each tie with its neighbours, and each binade."""
    if source.bits <= 16:
        return _finite(np.arange(1 << source.bits).astype(code_dtype(source)), source, finite_only)
    m = source.mantissa_bits
    # One bit at each distance from a tie shows a lost sticky bit, or a rounding through any narrower format.
    # A 16-bit target has too many ties for that, so it gets the last bit, and one just below fp16's guard bits.
    distances = range(m - 2) if target.narrow else (0, m - 14)
    ulps = [0, *(sign << bit for bit in distances for sign in (1, -1))]
    exact = value_table(target)[: target.max_code + 1]
    mantissas = np.array([0, 1, 1 << (m - 1), (1 << m) - 1, 0x5555_5555_5555_5555 & ((1 << m) - 1)])
    # Not exp2 of a fraction, whose last bit depends on the CPU and would make two machines' inputs differ.
    rng = seeded("cast")
    anywhere = np.ldexp(1 + rng.random(4096), rng.integers(target.emin - 5, target.emax + 1, 4096))
    parts = [
        beside(ties_of(target), source, ulps),
        beside(exact, source, [-1, 0, 1] if target.narrow else [0]),
        (np.arange((1 << source.exponent_bits) - 1)[:, None] << m) | mantissas,
        1 << np.arange(m),
        encode(anywhere, source, "saturate"),
        _nonfinite_codes(source),
    ]
    codes = np.unique(np.concatenate([part.ravel().astype(code_dtype(source)) for part in parts]))
    return _finite(both_signs(codes, source), source, finite_only)


@cache
def hard_values(source: Format, target: Format, finite_only: bool) -> Array:
    """An odd number of codes, so that tiling walks each of them through every vector lane."""
    if source.narrow:
        codes = corpus(source, target, finite_only)
    else:
        ties = ties_of(target)
        steps = 1 << target.mantissa_bits
        one = int(encode(1.0, target))
        chosen = np.append(ties[[0, 1, steps - 1, steps, one, one + 1, -2, -1]], 2 * target.min_positive)
        edges = np.array([0, 1, source.max_code], code_dtype(source))
        codes = np.concatenate([beside(chosen, source, [-1, 0, 1]).ravel(), edges, _nonfinite_codes(source)[::2]])
        codes = _finite(both_signs(codes, source), source, finite_only)
    codes = seeded("hard").permutation(codes)
    return codes if len(codes) % 2 else np.append(codes, codes[:1])


def directed(source: Format, target: Format, accepts: Accepts) -> Iterator[Sample]:
    every, hard = (corpus(source, target, accepts.finite_only), hard_values(source, target, accepts.finite_only))
    yield filled(EVERY_VALUE, every, source, accepts.fit(len(every)))
    yield filled("hard values in every lane", hard, source, accepts.fit(len(hard) * LANES))

    # A kernel may take a slow path only when some lane of a vector needs it.
    alone = np.full((len(hard), 32, 33), encode(1.0, source), hard.dtype)
    alone[:, :, 0] = hard[:, None]
    yield filled("hard values among ones", alone, source, accepts.fit(alone.size))
    yield filled("runs of each hard value", np.repeat(hard, 64), source, accepts.fit(len(hard) * 64))

    shuffled = seeded("shuffle").permutation(every)
    mixed = np.concatenate([hard, shuffled[:4001]])
    shapes = [(length,) for length in _LENGTHS] + [(1, 5), (5, 1), (3, 33), (259, 263)]
    for shape in dict.fromkeys(accepts.fit(*shape) for shape in shapes):
        yield filled(f"shape {list(shape)}", np.roll(mixed, -shape[-1]), source, shape)
    for name, layout in accepts.views().items():
        yield filled(name, mixed, source, accepts.fit(37, 131), layout)


@st.composite
def generated(draw: st.DrawFn, source: Format, target: Format, accepts: Accepts) -> Sample:
    shape = accepts.fit(*draw(drawn([LENGTH], MOST_GENERATED) | drawn([ROWS, COLUMNS], MOST_GENERATED)))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    every, hard = (corpus(source, target, accepts.finite_only), hard_values(source, target, accepts.finite_only))
    value_class = draw(st.sampled_from(["normal", "ties", "any bits"]))
    if value_class == "ties":
        bits = rng.choice(every, shape)
    elif value_class == "normal":
        bits = encode(rng.standard_normal(shape), source, "saturate")
    else:
        bits = rng.integers(0, 1 << source.bits, shape, dtype=code_dtype(source))
        bits = np.where(np.isfinite(values_of(bits, source)) | (not accepts.finite_only), bits, hard[0])
    for place in draw(st.lists(st.integers(-bits.size, bits.size - 1), max_size=3)):
        bits.flat[place] = rng.choice(hard)
    return filled("generated", bits, source, shape, draw(accepts.layouts()))


@cache
def swept_values(source: Format, target: Format, finite_only: bool) -> Array:
    """Ordinary values, some from each binade, and hard ones. Their count is prime, so it lines up with no tile."""
    rng, count = seeded("sweep"), 8191
    ordinary = encode(rng.standard_normal(count), source, "saturate")
    low, high = np.log2([max(source.min_positive, target.min_positive), min(source.max, target.max)])
    signs = rng.choice([-1, 1], count) if source.signed else 1
    spread = encode(signs * np.exp2(rng.uniform(low, high, count)).astype(np.float32), source, "saturate")
    hard = rng.choice(hard_values(source, target, finite_only), count)
    return np.choose(rng.choice(3, count, p=[0.5, 0.25, 0.25]), [ordinary, spread, hard])


def period(source: Format, target: Format, accepts: Accepts, cols: int) -> Sample:
    """The pattern that a large input repeats."""
    flat = len(accepts.multiples(2)) != 2
    shape = accepts.fit(524_287) if flat else accepts.period(cols)
    every, hard = (corpus(source, target, accepts.finite_only), hard_values(source, target, accepts.finite_only))
    rng = seeded("period")
    ordinary = encode(rng.standard_normal(shape), source, "saturate")
    choice = rng.integers(0, 3, shape)
    return filled(
        "large", np.choose(choice, [ordinary, rng.choice(every, shape), rng.choice(hard, shape)]), source, shape
    )
