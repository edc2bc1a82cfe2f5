"""Inputs for element-wise casts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import E8M0, Format
from conformance.core.sizes import Shape
from conformance.engine.accepts import filled
from conformance.engine.parts import FirstRows, Sweep
from conformance.engine.samples import Sample, seeded
from conformance.engine.shapes import COLUMNS, ROWS, Axis, Space, drawn
from conformance.ops.shared import arrays
from conformance.ops.shared.arrays import MOST_GENERATED, ArrayInputs
from conformance.ops.shared.rounding_inputs import beside, both_signs, ties_of
from conformance.reference.compiled import Array
from conformance.reference.rounding import code_dtype, encode, value_table, values_of

EVERY_VALUE = "every tie and binade"
LANES = 128
LENGTH = Axis("length", (1, 16, 64, 256, 1024, 4096, 16_384, 65_536, 262_144, 1_048_576))
BATCH = Axis("batch", (1, 4))
_LENGTHS = (1, 2, 3, 7, 9, 15, 17, 31, 33, 63, 65, 127, 129, 255, 257, 1023, 1025, 4099)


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


@dataclass(frozen=True)
class CastInputs(ArrayInputs, Sweep):
    """The inputs of a cast from `source` to `target`."""

    source: Format
    target: Format

    @property
    def _every(self) -> Array:
        return corpus(self.source, self.target, self.accepts.finite_only)

    @property
    def _hard(self) -> Array:
        return hard_values(self.source, self.target, self.accepts.finite_only)

    def _flat(self, name: str, codes: Array, size: int = 0) -> Sample:
        return filled(name, codes, self.source, self.accepts.fit(size or codes.size))

    def policy_samples(self) -> Iterator[Sample]:
        """Values on which the policies for overflow and rounding differ."""
        codes = self._hard
        if self.source.max > 4 * self.target.max:
            # Enough ordinary overflows that a fault at the source's largest value cannot decide the policy.
            beyond = self.target.max * np.array([1.25, -1.25, 1.5, -1.5, 2, -2, 3, -3, 4, -4])
            codes = np.append(codes, encode(np.tile(beyond, 2), self.source))
        if self.target == E8M0:
            # Far from any tie, so that a fault at the ties cannot pass for another rounding policy.
            codes = np.append(codes, np.resize(encode([1.25, 1.75], self.source), 2 * len(codes)))
        yield self._flat("hard values", codes)

    def fixed(self, depth: str) -> Iterator[Sample]:
        hard, source, accepts = self._hard, self.source, self.accepts
        yield self._flat(EVERY_VALUE, self._every)
        yield self._flat("hard values in every lane", hard, len(hard) * LANES)

        # A kernel may take a slow path only when some lane of a vector needs it.
        alone = np.full((len(hard), 32, 33), encode(1.0, source), hard.dtype)
        alone[:, :, 0] = hard[:, None]
        yield self._flat("hard values among ones", alone)
        yield self._flat("runs of each hard value", np.repeat(hard, 64))

        mixed = np.concatenate([hard, seeded("shuffle").permutation(self._every)[:4001]])
        shapes = [(length,) for length in _LENGTHS] + [(1, 5), (5, 1), (3, 33), (259, 263)]
        for shape in dict.fromkeys([*(accepts.fit(*shape) for shape in shapes), *self.empty_shapes()]):
            yield filled(f"shape {list(shape)}", np.roll(mixed, -shape[-1]), source, shape)
        for name, layout in accepts.views().items():
            yield filled(name, mixed, source, accepts.fit(37, 131), layout)

    def generated(self) -> st.SearchStrategy[Sample]:
        @st.composite
        def samples(draw: st.DrawFn) -> Sample:
            shape = self.accepts.fit(*draw(drawn([LENGTH], MOST_GENERATED) | drawn([ROWS, COLUMNS], MOST_GENERATED)))
            rng = np.random.default_rng(draw(st.integers(0, 2**16)))
            bits = self._random_codes(draw(st.sampled_from(["normal", "ties", "any bits"])), shape, rng)
            for place in draw(st.lists(st.integers(-bits.size, bits.size - 1), max_size=3)):
                bits.flat[place] = rng.choice(self._hard)
            return filled("generated", bits, self.source, shape, draw(self.accepts.layouts()))

        return samples()

    def _random_codes(self, kind: str, shape: Shape, rng: np.random.Generator) -> Array:
        if kind == "ties":
            return rng.choice(self._every, shape)
        if kind == "normal":
            return encode(rng.standard_normal(shape), self.source, "saturate")
        bits = rng.integers(0, 1 << self.source.bits, shape, dtype=code_dtype(self.source))
        usable = np.isfinite(values_of(bits, self.source)) | (not self.accepts.finite_only)
        return np.where(usable, bits, self._hard[0])

    def from_values(self, values: Sequence[float]) -> Sample:
        return self._flat("witness", encode(values, self.source))

    def period(self, cols: int) -> Sample:
        """The pattern that a large input repeats."""
        is_flat = len(self.accepts.multiples(2)) != 2
        shape, rng = self.accepts.fit(524_287) if is_flat else self.accepts.period(cols), seeded("period")
        kinds = [
            self._random_codes("normal", shape, rng),
            rng.choice(self._every, shape),
            rng.choice(self._hard, shape),
        ]
        return filled("large", np.choose(rng.integers(0, 3, shape), kinds), self.source, shape)

    def space(self, full: bool) -> Space:
        """A kernel that fixes its rank gets shapes of that rank."""
        space, rank = arrays.FULL if full else arrays.QUICK, len(self.accepts.multiples(2))
        if rank == 1:
            landmarks = tuple((rows * cols,) for rows, cols in space.landmarks)
            return replace(space, axes=(LENGTH,), landmarks=landmarks)
        leading = (BATCH,) * (rank - 2)
        return replace(
            space, axes=leading + space.axes, landmarks=tuple((1,) * len(leading) + shape for shape in space.landmarks)
        )

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        accepts = self.accepts
        if isinstance(accepts.multiple_of, int) and not accepts.shapes and turn % 4 == 3:
            # The same elements in three dimensions, as activations come.
            rows, cols = shape
            batch = next((each for each in (2, 3, 5) if rows % (each * accepts.multiple_of) == 0), 1)
            shape = accepts.fit(batch, rows // batch, cols)
        # Small shapes take different values from one to the next.
        values = np.roll(swept_values(self.source, self.target, accepts.finite_only), -turn * 97)
        yield filled(f"shape {list(shape)}, from the sweep", values, self.source, shape, self.swept_layout(turn))

    @property
    def first_rows(self) -> FirstRows | None:
        return self._first_rows

    def _first_rows(self, sample: Sample, count: int) -> Sample:
        return sample.with_operands(x=sample["x"].with_bits(sample["x"].bits[:count]))
