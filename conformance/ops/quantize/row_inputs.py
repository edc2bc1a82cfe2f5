"""Inputs for quantisers that take one scale per tensor, row or column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import Format
from conformance.core.scaling import TENSOR, Scaling
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.samples import PLAIN, Layout, Operand, Sample, seeded
from conformance.engine.shapes import COLUMNS, ROWS, drawn
from conformance.ops.cast.inputs import MOST_GENERATED, beside, both_signs, ties_of
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode


def as_sample(name: str, bits: Array, source: Format, layout: Layout = PLAIN) -> Sample:
    return Sample(name, {"x": Operand(np.ascontiguousarray(bits), source, layout)})


def uneven(source: Format, shape: Shape, rng: np.random.Generator) -> Array:
    """Normal values, with another magnitude in every row and column."""
    rows, cols = np.exp2(rng.uniform(-4, 4, (shape[0], 1))), np.exp2(rng.uniform(-2, 2, shape[1]))
    return encode(rng.standard_normal(shape) * rows * cols, source)


def tie_rows(source: Format, target: Format, top: float) -> Array:
    """Rows that land on and beside every tie once their maximum is scaled to `top`.

    Under a scale that is not a power of two, the float32 rounding of the product decides the code.
    """
    ties = ties_of(target)
    points = np.append(ties[ties < top], [0, top])
    factors = np.array([1, 2**-5, 0.3, 0.77, 1 / 7, 0.011]) * 2 / top * (top / 2.0 ** np.frexp(top)[1])
    rows = [beside(points * factor, source, [-1, 0, 1]) for factor in factors]
    return np.stack([both_signs(np.minimum(row, row[-1, 1]), source) for row in rows])


def threshold_rows(source: Format, top: float) -> Array:
    """Maxima at and beside those whose scale is a power of two, and at the ends of the range."""
    significand = top / 2.0 ** np.frexp(top)[1]
    binades = np.exp2(np.arange(max(source.emin, -50), source.emax + 1.0, 3))
    maxima = beside(np.append(significand * binades, 2 * significand), source, [-1, 0, 1, 300]).ravel()
    maxima = np.append(maxima, [1, source.max_code]).astype(maxima.dtype)
    rows = np.zeros((len(maxima), 5), maxima.dtype)
    rows[np.arange(len(maxima)), np.arange(len(maxima)) % 5] = maxima
    return rows


@dataclass(frozen=True)
class RowInputs:
    """`top` is the value to which a maximum is scaled."""

    source: Format
    element: Format
    top: float
    scaling: Scaling
    accepts: Accepts

    def directed(self, depth: str) -> Iterator[Sample]:
        source, special = self.source, self._special_rows()
        yield from self._one_block_per_row("ties", tie_rows(source, self.element, self.top))
        yield from self._one_block_per_row("scale thresholds", threshold_rows(source, self.top))
        yield from self._one_block_per_row("zero and special rows", special)
        yield as_sample("zero row among many", np.resize(special, (24, 9)), source)
        # FBGEMM changes kernel between 20 and 21 rows.
        for shape in ((1, 1), (1, 7), (20, 33), (21, 33), (21, 64), (3, 1030), (259, 130)):
            yield as_sample(f"shape {list(shape)}", uneven(source, shape, seeded(shape)), source)
        for name, layout in self._views().items():
            yield as_sample(name, uneven(source, (37, 68), seeded(name)), source, layout)

    def _special_rows(self) -> Array:
        special = uneven(self.source, (12, 9), seeded("special"))
        special[1], special[3] = 0, self.source.sign_bit
        if not self.accepts.finite_only:
            special[[5, 7, 9], [0, 4, 8]] = encode([np.inf, -np.inf, np.nan], self.source)
        return special

    def _one_block_per_row(self, name: str, rows: Array) -> Iterator[Sample]:
        if self.scaling.block != TENSOR.block:
            yield as_sample(name, rows.T if self.scaling.runs_down else rows, self.source)
            return
        # One scale per call: a spread of the rows, and the last, whose maxima are at the ends of the range.
        chosen = range(len(rows)) if len(rows) <= 12 else [*range(0, len(rows) - 6, 23), *range(-6, 0)]
        for i in chosen:
            yield as_sample(f"{name}, row {i}", rows[[i]], self.source)

    def _views(self) -> dict[str, Layout]:
        """These operators take any contiguous tensor, so a storage offset is always fair."""
        return self.accepts.views() or {f"view offset by {n}": Layout(offset=n) for n in (1, 2, 3)}

    def generated(self) -> st.SearchStrategy[Sample]:
        def expand(shape: Shape, seed: int, zero_row: int | None, layout: Layout) -> Sample:
            # Not one column: torchao 0.18 refuses to scale that per row.
            rows, cols = shape[0], max(shape[1], 2)
            bits = uneven(self.source, (rows, cols), np.random.default_rng(seed))
            if zero_row is not None:
                bits[zero_row % rows] = 0
            return as_sample("generated", bits, self.source, layout)

        layouts = st.sampled_from([PLAIN, *self._views().values()])
        shapes = drawn([ROWS, COLUMNS], MOST_GENERATED)
        return st.builds(expand, shapes, st.integers(0, 2**16), st.none() | st.integers(0, 44), layouts)

    def period(self, cols: int) -> Sample:
        return as_sample("large", uneven(self.source, Accepts().period(cols), seeded("period")), self.source)

    def from_values(self, values: Sequence[float]) -> Sample:
        column = encode(values, self.source)[:, None]
        return as_sample("witness", column.T if self.scaling.runs_down else column, self.source)

    def policy_samples(self) -> Iterator[Sample]:
        return iter(())
