"""All the inputs of a single product: fixed, generated, swept and large."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import FP16
from conformance.core.sizes import Shape, round_up
from conformance.engine.accepts import Accepts
from conformance.engine.parts import EMPTY, FirstRows, Form, Inputs, Sweep
from conformance.engine.samples import Data, Layout, Pool, Sample, picks
from conformance.engine.shapes import Space, drawn
from conformance.ops.gemm.inputs import distributions, sweep
from conformance.ops.gemm.inputs.builder import AS_IN_A_LINEAR_LAYER, ROW_MAJOR, UNALIGNED, Builder
from conformance.ops.gemm.inputs.fixed import INTEGER_SCALARS, fixed
from conformance.ops.gemm.judge.large_results import fits_in_memory
from conformance.ops.gemm.spec import GemmSpec
from conformance.reference.compiled import Array

# Each shape of the sweep gets two neighbours of these, so that one of its calls is aligned.
_SWEPT_LAYOUTS = (AS_IN_A_LINEAR_LAYER, ROW_MAJOR, UNALIGNED)
ODD_SIZES = "sizes that cuBLAS does not take"


def _picked(count: int, pooled: int, group: int, in_a_group: int, salt: int) -> tuple[Array, Array | None]:
    """Which of a pool's rows or columns each of `count` repeats, and which can be among those."""
    picked = picks(count, pooled, group, salt)
    if not 0 < in_a_group < group:
        return picked, None
    used = np.flatnonzero(np.arange(pooled) % group < in_a_group)
    return picked // group * group + picks(count, in_a_group, salt=salt), used


@dataclass(frozen=True)
class GemmInputs(Inputs, Sweep):
    spec: GemmSpec
    accepts: Accepts
    _pools: dict[tuple[str, int, int], Sample] = field(default_factory=dict, compare=False)

    @property
    def builder(self) -> Builder:
        return Builder(self.spec, self.accepts)

    @property
    def plain_layouts(self) -> Mapping[str, Layout]:
        addend, a, b = self.builder.plain_layouts
        return {"a": a, "b": b} | ({self.spec.addend: addend} if self.spec.addend_ranks else {})

    def fixed(self, depth: str) -> Iterator[Sample]:
        return fixed(self.builder, depth)

    def generated(self) -> st.SearchStrategy[Sample]:
        spec, builder = self.spec, self.builder
        fills = ["sparse", "normal", "uniform"]
        if builder.has_dense_probe:
            fills.append("dense")
        if spec.b.narrow:
            fills.append("top")
        elif FP16 not in (spec.a, spec.out):
            fills.append("wide")  # a long sum of these would overflow fp16
        shapes = drawn(sweep.AXES, distributions.MOST_GENERATED_TERMS // math.prod(self.accepts.whole[:2]))
        if spec.signature == "addmm" and self.accepts.allow_empty:
            shapes |= shapes.map(lambda shape: shape if shape[2] > 1 else (*shape[:2], 0))
        layouts = self.accepts.layouts()
        return st.builds(
            builder.sample,
            st.sampled_from(fills),
            shapes,
            st.sampled_from(INTEGER_SCALARS),
            st.sampled_from([2, 1]),
            st.tuples(layouts, layouts, layouts),
            st.integers(0, 2**16),
            st.just("generated"),
        )

    def pool(self, fill: str, k: int, turn: int) -> Sample:
        """A small product whose rows and columns a large one repeats. `turn` picks its layouts and scalars."""
        key = fill, k, turn % len(_SWEPT_LAYOUTS)
        if key not in self._pools:
            layouts, spec = _SWEPT_LAYOUTS[key[2]], self.spec
            # A linear layer's bias goes with its weights' layout, since that pair takes a path of its own.
            if layouts is AS_IN_A_LINEAR_LAYER:
                scalars, rank = (1.0, 1.0), 1
            else:
                scalars, rank = (2.0, -3.0) if fill == "sparse" else (0.75, 0.5), 2
            rows, cols, _ = sweep.pool_shape(k, fill == "sparse")
            # Where rows or columns share a scale, the pool needs more than one such group.
            groups = spec.rows_per_scale("scale_a"), spec.rows_per_scale("scale_b")
            sides = [round_up(max(side, 2 * group), group) for side, group in zip((rows, cols), groups, strict=True)]
            fill = "top" if fill == "normal" and spec.b.narrow else fill
            self._pools[key] = self.builder.sample(fill, (*sides, k), scalars, rank, layouts)
        return self._pools[key]

    def repeated(self, pool: Sample, m: int, n: int, salt: int = 0, in_a_group: Shape = (0, 0)) -> Sample:
        """The pool's rows and columns, repeated up to these sizes. Each `salt` gives another order.

        Rows or columns that share a scale repeat only as many of theirs as `in_a_group` says, unless that is 0.
        """
        spec = self.spec
        rows, used_rows = _picked(m, pool.shape[0], spec.rows_per_scale("scale_a"), in_a_group[0], salt)
        cols, used_cols = _picked(n, pool.shape[1], spec.rows_per_scale("scale_b"), in_a_group[1], salt)
        # Repeated rows are not independent, as the sharp statistics need.
        data = Data.GIVEN if pool.data.is_random else pool.data
        return replace(
            spec.selected(pool, (rows, cols, None)), data=data, pool=Pool(pool, rows, cols, (used_rows, used_cols))
        )

    def fitted(self, sample: Sample) -> Iterator[Sample]:
        m, n, k = shape = self.accepts.nearest(sample.shape)
        if (m, n) == sample.shape[:2]:
            yield sample
            return
        sample = self.repeated(sample, m, n).named_for(shape)
        # A small one is judged in full, so that the statistics apply.
        yield replace(sample, pool=None) if fits_in_memory(m, n, k) else sample

    def forms(self, sample: Sample) -> Iterator[Form]:
        shape = sample.shape
        if not all(shape):
            yield EMPTY
        elif self.accepts.rounded_to_blocks(shape) != shape:
            yield Form(ODD_SIZES, "ragged=False", lambda: self.padded(sample, self.accepts.rounded_to_blocks(shape)))
        yield from super().forms(sample)

    def padded(self, sample: Sample, shape: Shape) -> Sample:
        """The same product in a larger shape. The last row and column repeat, and the further terms are zero."""
        sizes = sample.shape
        selection: list[Array | None] = [
            None if whole == size else np.minimum(np.arange(whole), size - 1)
            for whole, size in zip(shape, sizes, strict=True)
        ]
        padded = self.spec.selected(sample, selection).named_for(shape)
        if shape[2] > sizes[2]:
            padded["a"].bits[:, sizes[2] :] = 0
        if sample.pool is None:
            return replace(padded, data=Data.GIVEN if sample.data.is_random else sample.data)
        rows, cols = (
            np.pad(picked, (0, whole - len(picked)), "edge")
            for picked, whole in zip((sample.pool.rows, sample.pool.cols), shape, strict=False)
        )
        return replace(padded, pool=replace(sample.pool, rows=rows, cols=cols))

    def period(self, cols: int) -> Sample:
        """The rows that a large input repeats."""
        builder, spec = self.builder.in_whole_blocks, self.spec
        m, n, _ = builder.accepts.multiples(3)
        # Swizzled scales repeat only in whole tiles.
        rows, n = Accepts((math.lcm(m, 128 if spec.scaling_a and spec.scaling_a.is_tiled else 1), n)).period(cols)
        return builder.sample("sparse", (rows, n, 16), (2.0, 1.0), 1, builder.plain_layouts, name="large")

    def space(self, full: bool) -> Space:
        return sweep.FULL if full else sweep.QUICK

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        m, n, k = shape
        for number, fill in enumerate(("normal", "sparse")):
            rows, cols, _ = sweep.pool_shape(k, False)
            # The rows of a probe cover K between them, so all are used.
            in_a_group = 0 if fill == "sparse" else rows, cols
            sample = self.repeated(self.pool(fill, k, turn + number), m, n, in_a_group=in_a_group)
            yield replace(sample, name=f"{fill} {m}x{n}x{k}, from the sweep")

    @property
    def first_rows(self) -> FirstRows | None:
        return self._first_rows

    def _first_rows(self, sample: Sample, count: int) -> Sample:
        return self.spec.selected(sample, (np.arange(count), None, None))
