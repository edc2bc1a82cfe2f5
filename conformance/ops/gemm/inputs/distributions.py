"""Ways to fill the two operands of a GEMM."""

from functools import lru_cache

import numpy as np

from conformance.core.formats import FP16, Format
from conformance.engine.samples import Data, Operand, seeded
from conformance.reference.compiled import Array

_DATA = {
    "sparse": Data.EXACT,
    "top": Data.NORMAL,
    "dense": Data.EXACT_IF_WHOLE,
    "normal": Data.NORMAL,
    "uniform": Data.UNIFORM,
}
# With alpha up to 2 and a small addend, every partial sum stays an integer of at most 256: exact in bf16.
SPARSE_TERMS = 100
# Nearly half a step from the nearest value of both bf16 and fp16, so that a factor rounded to either shows.
AWKWARD = 1 + 2.0**-8 - 2.0**-11 - 2.0**-14
# M N K of an input from Hypothesis, which the whole model may have to run on.
MOST_GENERATED_TERMS = 1 << 20


# Enough for the inputs of one quick check, so that the next check of the same formats draws none again.
@lru_cache(maxsize=512)
def operands(fill: str, m: int, n: int, k: int, a: Format, b: Format, seed: int = 0) -> tuple[Operand, Operand]:
    """The codes of a as [M, K] and of b as [K, N]."""
    rng = seeded(fill, m, n, k, seed)
    left, right = _FILLS[fill](rng, m, n, k, a)
    if fill == "top":
        left, right = (np.clip(x * top_factor(fmt), -fmt.max, fmt.max) for x, fmt in ((left, a), (right, b)))
    return Operand.of(left, a), Operand.of(right, b)


def top_factor(fmt: Format) -> float:
    """What takes normal values to the top of a narrow format, as a quantiser's scale does. 1 for a wide format."""
    return 2.0 ** (fmt.emax - 1) if fmt.narrow else 1.0


Pair = tuple[Array, Array]


def _signs(rng: np.random.Generator, *shape: int) -> Array:
    return np.asarray(rng.integers(0, 2, shape, dtype=np.int8) * np.float32(2) - 1)


def _normal(rng: np.random.Generator, m: int, n: int, k: int, fmt: Format) -> Pair:
    return rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)


def _uniform(rng: np.random.Generator, m: int, n: int, k: int, fmt: Format) -> Pair:
    return rng.random((m, k), np.float32), rng.random((k, n), np.float32)


def _sparse(rng: np.random.Generator, m: int, n: int, k: int, fmt: Format) -> Pair:
    """Exact under every plan. With enough rows each k is covered; with too few, the tail comes first."""
    order = np.concatenate([np.arange(k)[::-1][:64], rng.permutation(max(k - 64, 0))])
    a = np.zeros((m, k), np.float32)
    terms = min(SPARSE_TERMS, k)
    a[np.arange(m)[:, None], np.resize(order, (m, terms))] = _signs(rng, m, terms)
    return a, _signs(rng, k, n)


def _dense(rng: np.random.Generator, m: int, n: int, k: int, fmt: Format) -> Pair:
    """Small terms between 4096 and -4096: exact in 13 bits, and lost in a 16-bit accumulator."""
    a, b = (rng.integers(-1, 2, shape, dtype=np.int8).astype(np.float32) for shape in ((m, k), (k, n)))
    if k >= 2:
        a[:, [0, -1]], b[0], b[-1] = 64, 64, -64
    return a, b


def _absorbed(rng: np.random.Generator, m: int, n: int, k: int, fmt: Format) -> Pair:
    """One large term, then terms so small that a running sum in the operands' own type never moves."""
    a, b = np.full((m, k), fmt.unit_roundoff * 32), np.full((k, n), 2.0**-6)
    a[:, 0], b[0] = 16, 8
    return a, b


def _subnormal(rng: np.random.Generator, m: int, n: int, k: int, fmt: Format) -> Pair:
    """Subnormal fp16 and fp8 operands. Those of bf16 and float32 are left out: some CPUs flush them."""
    a, b = _normal(rng, m, n, k, fmt)
    tiny = max(fmt.min_normal, FP16.min_normal) / 4
    a[::2] *= tiny
    return a, b * 16


def _wide(rng: np.random.Generator, m: int, n: int, k: int, fmt: Format) -> Pair:
    """Rows and columns spread over the format's range."""
    a, b = _normal(rng, m, n, k, fmt)
    reach = 30 if fmt.emax > 15 else 4
    return a * np.exp2(rng.integers(-reach, reach, (m, 1))), b * np.exp2(rng.integers(-reach, reach, n))


def _nonfinite(rng: np.random.Generator, m: int, n: int, k: int, fmt: Format) -> Pair:
    a, b = _normal(rng, m, n, k, fmt)
    a[0, -1], a[m // 2, 0], b[k // 2, -1] = np.nan, np.inf, np.nan
    return a, b


_FILLS = {
    "normal": _normal,
    "top": _normal,
    "uniform": _uniform,
    "sparse": _sparse,
    "dense": _dense,
    "absorbed": _absorbed,
    "subnormal": _subnormal,
    "wide": _wide,
    "nonfinite": _nonfinite,
}


def zeros_like(operand: Operand) -> Operand:
    return operand.with_bits(np.zeros_like(operand.bits))


def one_term_of(a: Operand) -> Operand:
    """Each row holds a single 1, so that the sum has nothing to round."""
    rows, k = a.shape
    assert a.fmt
    return Operand.of(np.arange(k) == np.arange(rows)[:, None] * 7 % max(k, 1), a.fmt, a.layout)


def data_of(fill: str) -> Data:
    return _DATA.get(fill, Data.DIRECTED)


def random_sizes(depth: str) -> list[tuple[str, int]]:
    """Zero-mean inputs hide a missing promotion and one-signed ones a dropped tail, so both are needed."""
    if depth == "quick":
        return [("normal", 64), ("normal", 512), ("normal", 4096), ("uniform", 256), ("uniform", 4096)]
    return [(fill, k) for fill in ("normal", "uniform") for k in (64, 256, 1024, 4096, 16_384)]
