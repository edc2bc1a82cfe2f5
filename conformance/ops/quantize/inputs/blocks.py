"""The hard blocks of a quantiser. Each method gives their codes with one block to a row, whatever a block's shape."""

from dataclasses import dataclass

import numpy as np

from conformance.core.formats import E4M3, FP16, Format
from conformance.core.scaling import Scaling
from conformance.core.sizes import ceil_div
from conformance.engine.samples import seeded
from conformance.ops.shared.rounding_inputs import beside, both_signs, ties_of
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, value_table, values_of

# Where some scale rule steps: ceil, round-to-nearest in log and in value, rceil, even (twice), and amax in bf16.
_THRESHOLDS = (1, 1.75 / 2**0.5, 1.3125, 2**0.5, 1.5, 1.75, 1.875, 1.9375, 2 - 2**-8)
# Significands on which every rule for a power of two differs from every other, whatever the element.
_TELLING = (1.0, 1.125, 1.375, 1.625, 1.75, 1.8125, 1.90625, 1.96875)
# The ladder of maxima has a rung in one of so many binades, which is near enough to tell a floor from an epsilon.
_RUNG_BINADES = 4
# The first are powers of two, under which a tie stays a tie.
_SCALES_OF_TIES = (2.0**-7, 2.0**-3, 0.3 / 64, 0.77 / 64, 1 / 448)
# A set of blocks is thinned to about this many elements, and to this many calls where each block needs its own.
_MOST_ELEMENTS, _MOST_CALLS = 1 << 19, 32
# Enough that a scale which is rounded twice lands on the wrong side of a tie.
_ORDINARY_BLOCKS = 4000
# Inf and NaN are put in this many lanes of a block.
_NONFINITE_LANES = 32


@dataclass(frozen=True)
class Blocks:
    """Builds blocks of `length` elements, for a quantiser that scales a block's maximum to `top`."""

    source: Format
    element: Format
    scaling: Scaling
    top: float
    length: int

    def _thinned(self, items: Array, most_elements: int = _MOST_ELEMENTS) -> Array:
        most = _MOST_CALLS if self.scaling.block == (None, None) else max(most_elements // self.length, _MOST_CALLS)
        return items.take(np.unique(np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)))

    def under(self, maxima: Array, lanes: Array | None = None) -> Array:
        """One block for each maximum, which is given as a code. Its sign alternates."""
        count, rng = len(maxima), seeded("blocks", len(maxima))
        shares = rng.random((count, self.length)) * 1.8 - 0.9
        blocks = encode(values_of(maxima, self.source)[:, None] * shares, self.source)
        signs = (np.arange(count) % 2 * self.source.sign_bit).astype(maxima.dtype)
        blocks[np.arange(count), rng.integers(0, self.length, count) if lanes is None else lanes] = maxima | signs
        return blocks

    def _of_size(self, count: int, maximum: float) -> Array:
        return self.under(encode(np.full(count, maximum), self.source))

    @property
    def binades(self) -> Array:
        """Every power of two that the source holds, up to where the scale's own format would overflow."""
        powers = np.ldexp(1.0, np.arange(self.source.emin - self.source.mantissa_bits, self.source.emax + 1))
        return powers[powers <= self.top * FP16.max / 4] if self.scaling.scale_format == FP16 else powers

    def ladder(self) -> Array:
        """Maxima from which every policy can be read: zero, the whole range, and ordinary ones."""
        rungs = 1.375 * np.append(self.binades[::_RUNG_BINADES], self.binades[-1])
        maxima = np.concatenate([[0], rungs, _TELLING, np.multiply(_TELLING, 8)])
        if self.scaling.scale_format == E4M3:
            # Every scale from beyond the largest to under the smallest, subnormal ones included.
            maxima = np.append(0, self.top * E4M3.max * np.exp2(np.arange(1, -23, -0.3)))
        return self.under(encode(maxima, self.source, "saturate"))

    def lanes(self) -> Array:
        """The maximum in each lane, with each sign."""
        lanes = self._thinned(np.arange(self.length).repeat(2))
        return self.under(encode(np.full(len(lanes), 3.0), self.source), lanes)

    def _beside_thresholds(self, binades: Array) -> Array:
        steps = [*_THRESHOLDS, self.top / 2.0 ** (np.frexp(self.top)[1] - 1)]
        maxima = [beside(np.outer(binades, steps).ravel(), self.source, [-1, 0, 1])]
        if self.source.bits > 16:
            # A float32 log2 confuses the nearer ones with the threshold, which only the exact rule forbids.
            further = [-(1 << 9), 2, 16, 256, 1 << 14] if self.scaling.is_mx else [-(1 << 9), 1 << 9]
            maxima.append(beside(steps[-1] * binades, self.source, further))
        return np.unique(np.concatenate([part.ravel() for part in maxima]))

    def thresholds(self) -> Array:
        """Maxima on and beside each point where a rule for a power of two steps, at ordinary sizes."""
        return self.under(self._thinned(self._beside_thresholds(np.array([0.125, 4]))))

    def every_binade(self, every_maximum: bool) -> Array:
        """The same in every binade. With `every_maximum`, an MX block of 16-bit values gets every maximum there is."""
        if every_maximum and self.scaling.is_mx and self.source.bits == 16:
            return self.under(self._thinned(np.arange(self.source.max_code + 1, dtype=np.uint16), 4 * _MOST_ELEMENTS))
        most = _MOST_ELEMENTS if self.scaling.is_mx else _MOST_ELEMENTS // 4
        return self.under(self._thinned(self._beside_thresholds(self.binades), most))

    def _scales_of_ties(self) -> list[float]:
        if not self.scaling.is_mx:
            return [scale * (64 if self.top < E4M3.max else 1) for scale in _SCALES_OF_TIES]
        lowest = max(self.source.emin - 1, self.scaling.scale_format.emin)
        exponents = {lowest, lowest + 1, lowest + 9, -3, 0, self.source.emax - self.element.emax}
        return [2.0**exponent for exponent in sorted(exponents)]

    def ties(self) -> Array:
        """Values that land on and beside every element and every tie, under several scales."""
        points = np.concatenate([ties_of(self.element), value_table(self.element)[: self.element.max_code + 1]])
        points, rest, blocks = points[points <= self.top], max(self.length - 1, 1), []
        ulps = [-1, 0, 1] + ([-(1 << 11), 1 << 11, 1 << 14] if self.source.bits > 16 else [])
        # MX modes differ in which of these two maxima gets the scale.
        leads = (2.0**self.element.emax, self.top) if self.scaling.is_mx else (self.top,)
        for number, scale in enumerate(self._scales_of_ties()):
            for lead in leads:
                maximum = encode(lead * scale, self.source)
                real_scale = float(values_of(maximum, self.source)) / lead
                codes = both_signs(np.minimum(beside(points * real_scale, self.source, ulps), maximum), self.source)
                others = np.resize(codes, (ceil_div(len(codes), rest), rest))
                blocks.append(np.insert(others, 7 * number % self.length, maximum, axis=1))
        if self.scaling.outer:
            # This maximum makes the global scale a power of two.
            blocks.append(self._of_size(1, self.top * E4M3.max / 8))
        return np.concatenate(blocks)[:, : self.length]

    def zeros(self) -> Array:
        """Blocks of zeros, of signed zeros, and of one value among zeros, each between ordinary blocks."""
        blocks = self._of_size(14, 0.7)
        blocks[1::2] = 0
        blocks[3] = blocks[5, ::2] = self.source.sign_bit
        blocks[7, 0], blocks[9, -1] = 1, 1 << self.source.mantissa_bits
        blocks[11, -1], blocks[11, 0], blocks[13, 0] = 1, *encode([1e-36, 0.7], self.source)
        return blocks

    def holding(self, value: float) -> Array:
        """Blocks with this value, or its negative, in one lane. Each has a finite block beside it."""
        count = 4 if self.scaling.block == (None, None) else _NONFINITE_LANES
        lanes = np.linspace(0, self.length - 1, count).astype(int).repeat(2)
        blocks = self._of_size(2 * len(lanes), 3.0)
        blocks[np.arange(0, len(blocks), 2), lanes] = encode(np.resize([value, -value], len(lanes)), self.source)
        return blocks

    def mixtures(self) -> Array:
        """Blocks of only NaN, of only Inf, of both, and of Inf beside a huge value."""
        blocks = self._of_size(8, 3.0)
        nan, inf, minus_inf, huge = encode([np.nan, np.inf, -np.inf, self.binades[-1] / 3], self.source)
        blocks[0], blocks[2] = nan, inf
        blocks[4, 0], blocks[4, -1], blocks[6, 0], blocks[6, -1] = inf, nan, huge, minus_inf
        return blocks

    def ordinary(self) -> Array:
        maxima = encode(np.exp2(seeded("maxima").uniform(-6, 6, _ORDINARY_BLOCKS)), self.source)
        return self.under(self._thinned(maxima))
