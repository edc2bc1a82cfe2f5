"""Inputs for MX casts. They are built as [rows, cols] with blocks along a row, then turned for axis 0."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import Format
from conformance.core.scaling import MX_BLOCK, Scaling
from conformance.core.sizes import Shape, ceil_div
from conformance.engine.accepts import Accepts
from conformance.engine.samples import PLAIN, Layout, Operand, Sample, seeded
from conformance.engine.shapes import COLUMNS, ROWS, drawn
from conformance.ops.cast.inputs import MOST_GENERATED, beside, both_signs, ties_of
from conformance.ops.quantize.rules import limits
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, value_table, values_of

# Where some scale rule steps: ceil, round-to-nearest in log and in value, rceil, even (twice), and amax in bf16.
THRESHOLDS = (1, 1.75 / 2**0.5, 1.3125, 2**0.5, 1.5, 1.75, 1.875, 1.9375, 2 - 2**-8)


def _blocks_under(maxima: Array, source: Format) -> Array:
    """One block per maximum. The maximum walks through the lanes, and its sign alternates per pass."""
    count, rng = len(maxima), seeded("mx", len(maxima))
    blocks = encode(values_of(maxima, source)[:, None] * rng.uniform(-0.45, 0.45, (count, MX_BLOCK)), source)
    negative = (np.arange(count) // MX_BLOCK % 2 * source.sign_bit).astype(maxima.dtype)
    blocks[np.arange(count), np.arange(count) % MX_BLOCK] = maxima | negative
    return blocks


@cache
def threshold_blocks(source: Format, every_maximum: bool) -> Array:
    if every_maximum and source.bits == 16:
        return _blocks_under(np.arange(source.max_code + 1, dtype=np.uint16), source)
    binades = np.exp2(np.arange(source.emin - source.mantissa_bits, source.emax + 1.0))
    maxima = [beside(np.outer(binades, THRESHOLDS).ravel(), source, [-1, 0, 1])]
    if source.bits > 16:
        maxima.append(beside(1.75 * binades, source, [2, 16, 256, 1 << 14]))
    return _blocks_under(np.unique(np.concatenate([part.ravel() for part in maxima])), source)


@cache
def element_blocks(source: Format, element: Format) -> Array:
    """Every element value and tie, under the lowest, ordinary and highest scales."""
    points = np.concatenate([ties_of(element)[:-1], value_table(element)[: element.max_code + 1]])
    ulps = [-1, 0, 1] + ([-(1 << 11), 1 << 11, 1 << 14] if source.bits > 16 else [])
    lowest = max(source.emin - 1, -127)
    blocks = []
    for exponent in sorted({lowest, lowest + 1, lowest + 9, -3, 0, source.emax - element.emax}):
        for lead in (2.0**element.emax * 2.0**exponent, element.max * 2.0**exponent):
            top = encode(lead, source)
            codes = both_signs(np.minimum(beside(points * 2.0**exponent, source, ulps), top), source)
            rows = np.resize(codes, (ceil_div(len(codes), MX_BLOCK - 1), MX_BLOCK - 1))
            blocks.append(np.insert(rows, (exponent % MX_BLOCK), top, axis=1))
    return np.concatenate(blocks)


def ordinary_blocks(source: Format, count: int, rng: np.random.Generator) -> Array:
    """Normal values whose scale differs from block to block."""
    reach = min(source.emax - 6, 20)
    return encode(rng.standard_normal((count, MX_BLOCK)) * np.exp2(rng.integers(-reach, reach, (count, 1))), source)


@cache
def lane_blocks(source: Format) -> Array:
    """The maximum in each lane, with each sign; then zero, signed-zero and tiny blocks between ordinary ones."""
    lanes = _blocks_under(np.repeat(encode([3.0], source), 2 * MX_BLOCK), source)
    zeros = ordinary_blocks(source, 12, seeded("zeros"))
    zeros[1::2] = 0
    zeros[3] = zeros[5, ::2] = source.sign_bit
    zeros[7, 5], zeros[9, 31] = 1, 1 << source.mantissa_bits
    zeros[11, 0], zeros[11, 1] = encode(1e-36, source), 1
    return np.concatenate([lanes, zeros])


@cache
def nonfinite_blocks(source: Format) -> Array:
    """NaN, Inf and -Inf in each lane, each beside a finite block; then mixtures."""
    blocks = ordinary_blocks(source, 2 * (3 * MX_BLOCK + 4), seeded("nonfinite"))
    nan, inf, minus_inf, huge = encode([np.nan, np.inf, -np.inf, source.max / 3], source)
    hit = blocks[::2]
    for i, code in enumerate(np.repeat([nan, inf, minus_inf], MX_BLOCK)):
        hit[i, i % MX_BLOCK] = code
    hit[-4], hit[-3], hit[-2, 3:5], hit[-1, :2] = nan, inf, (inf, nan), (huge, minus_inf)
    return blocks


@dataclass(frozen=True)
class MxInputs:
    source: Format
    element: Format
    scaling: Scaling
    accepts: Accepts

    def arrange(self, name: str, blocks: Array, shape: Shape | None = None, layout: Layout = PLAIN) -> Sample:
        """`shape` is (rows, blocks per row), before it is fitted and turned."""
        rows, across = shape or (ceil_div(len(blocks), 7), 7)
        cols = across * MX_BLOCK
        if self.scaling.runs_down:
            bits = np.resize(blocks, self.accepts.fit(cols, rows)[::-1]).T.copy()
        else:
            bits = np.resize(blocks, self.accepts.fit(rows, cols))
        return Sample(name, {"x": Operand(bits, self.source, layout)})

    def from_values(self, values: Sequence[float]) -> Sample:
        blocks = np.pad(np.array(values)[:, None], ((0, 0), (0, MX_BLOCK - 1)))
        return self.arrange("witness", encode(blocks, self.source), (len(blocks), 1))

    def _hard(self) -> Array:
        nonfinite = [] if self.accepts.finite_only else [nonfinite_blocks(self.source)]
        directed = [threshold_blocks(self.source, False), element_blocks(self.source, self.element)]
        return np.concatenate([*directed, lane_blocks(self.source), *nonfinite])

    def policy_samples(self) -> Iterator[Sample]:
        if not self.accepts.finite_only:
            yield self._nonfinite()
        maxima = encode(limits.ladder(self.source), self.source)
        yield self.arrange("a ladder of maxima", _blocks_under(maxima, self.source))

    def _nonfinite(self) -> Sample:
        return self.arrange("Inf and NaN blocks", nonfinite_blocks(self.source))

    def directed(self, depth: str) -> Iterator[Sample]:
        yield self.arrange("maximum in each lane, and zero blocks", lane_blocks(self.source))
        yield self.arrange("every scale threshold", threshold_blocks(self.source, depth != "quick"))
        yield self.arrange("every element tie", element_blocks(self.source, self.element))
        if not self.accepts.finite_only:
            yield self._nonfinite()
        ordinary = ordinary_blocks(self.source, 2503, seeded("shapes"))
        for shape in ((1, 1), (1, 5), (3, 3), (32, 1), (128, 4), (129, 5), (259, 9)):
            yield self.arrange(f"{shape[0]} rows of {shape[1]} blocks", ordinary, shape)
        for name, layout in self.accepts.views().items():
            yield self.arrange(name, ordinary, (37, 3), layout)

    def generated(self) -> st.SearchStrategy[Sample]:
        hard = self._hard()

        def expand(shape: Shape, seed: int, hard_share: float, layout: Layout) -> Sample:
            rows, across = shape[0], ceil_div(shape[1], MX_BLOCK)
            rng, count = np.random.default_rng(seed), rows * across
            blocks = ordinary_blocks(self.source, count, rng)
            places = rng.random(count) < hard_share
            blocks[places] = rng.permuted(hard[rng.integers(0, len(hard), places.sum())], axis=1)
            return self.arrange("generated", blocks, (rows, across), layout)

        shares = st.sampled_from([0.0, 0.1, 1.0])
        shapes = drawn([ROWS, COLUMNS], MOST_GENERATED)
        return st.builds(expand, shapes, st.integers(0, 2**16), shares, self.accepts.layouts())

    def period(self, cols: int) -> Sample:
        # Swizzled scales repeat only in whole tiles.
        accepts = self.accepts.also(128, 1) if self.scaling.layout == "swizzled" else self.accepts
        rows, cols = accepts.period(cols)
        rng, hard = seeded("period"), self._hard()
        blocks = ordinary_blocks(self.source, rows * cols // MX_BLOCK, rng)
        blocks[::3] = hard[rng.integers(0, len(hard), len(blocks[::3]))]
        shape = (cols, rows // MX_BLOCK) if self.scaling.runs_down else (rows, cols // MX_BLOCK)
        return self.arrange("large", blocks, shape)
