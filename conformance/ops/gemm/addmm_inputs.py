"""Inputs for addmm."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import FP16, Format
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.samples import PLAIN, TRANSPOSED, Data, Layout, Operand, Sample, seeded
from conformance.engine.shapes import drawn
from conformance.ops.gemm.inputs import distributions
from conformance.ops.gemm.inputs.sweep import AXES, pool_shape
from conformance.reference.rounding import encode

Layouts = tuple[Layout, Layout, Layout]
_LAYOUTS: tuple[Layouts, ...] = (
    (PLAIN, PLAIN, PLAIN),
    (PLAIN, PLAIN, TRANSPOSED),
    (TRANSPOSED, TRANSPOSED, PLAIN),
    (Layout(offset=1), Layout(offset=1), Layout(offset=3)),
    (PLAIN, TRANSPOSED, TRANSPOSED),
    (Layout(pad=3), Layout(pad=8), Layout(transposed=True, pad=1)),
    (Layout(step=2), Layout(step=2), PLAIN),
)
# Plain, as in a linear layer, and unaligned. Neighbours run on one shape, so each shape has an aligned call.
_SWEPT_LAYOUTS = (_LAYOUTS[1], _LAYOUTS[0], _LAYOUTS[3])
# (alpha, beta). They are exact in bf16, since torch rounds beta to the dtype when K is 0.
_INTEGER_SCALARS = ((1.0, 1.0), (2.0, -3.0), (-1.0, 2.0), (1.0, 0.0))
_PROBE_SHAPES = (
    (1, 1, 1),
    (3, 5, 0),
    (7, 9, 1),
    (17, 33, 7),
    (16, 24, 63),
    (33, 17, 65),
    (5, 1, 129),
    (259, 136, 200),
    (32, 32, 128),
    (1, 1040, 96),
    (11, 8, 1000),
    (42, 9, 4099),
    (1, 8, 11_528),
    (164, 8, 16_384),
)


@dataclass(frozen=True)
class AddmmInputs:
    dtype: Format
    accepts: Accepts
    addend_ranks: tuple[int, ...]
    allow_empty: bool
    dense_probe: bool
    fp16_scalars: bool

    def sample(
        self,
        fill: str,
        shape: Shape,
        scalars: tuple[float, float] = (1.0, 0.0),
        rank: int = 2,
        layouts: Layouts = _LAYOUTS[1],
        seed: int = 0,
        name: str = "",
    ) -> Sample:
        m, n, k = self.accepts.fit(*shape)
        k = self.accepts.nearest((m, n, k))[2]
        rank = rank if rank in self.addend_ranks else self.addend_ranks[0]
        layouts = _LAYOUTS[0] if self.accepts.contiguous_only else layouts
        a, b = distributions.operands(fill, m, n, k, self.dtype, self.dtype, seed)
        rng, c_shape = seeded("addend", m, n, seed), (m, n)[-rank:]
        c = rng.integers(-8, 9, c_shape) if distributions.data_of(fill).is_exact else rng.standard_normal(c_shape)
        # cuBLASLt may add a fused bias in the output type, which the dense probe would not survive.
        alpha, beta = (scalars[0], 0.0) if fill == "dense" and rank == 1 else scalars
        operands = {
            "c": Operand.of(c, self.dtype, layouts[0]),
            "a": a.laid_out(layouts[1]),
            "b": b.laid_out(layouts[2]),
        }
        return Sample(
            name or f"{fill} {m}x{n}x{k}", operands, {"beta": beta, "alpha": alpha}, distributions.data_of(fill)
        )

    def directed(self, depth: str) -> Iterator[Sample]:
        shapes = [shape for shape in _PROBE_SHAPES if shape[2] or self.allow_empty]
        for shape, scalars, rank, layouts in zip(shapes, cycle(_INTEGER_SCALARS), cycle((2, 2, 1)), cycle(_LAYOUTS)):
            yield self.sample("sparse", shape, scalars, rank, layouts)
        for layouts in _LAYOUTS[:1] if self.accepts.contiguous_only else _LAYOUTS:
            yield self.sample("sparse", (24, 40, 72), (2.0, 1.0), 2, layouts, name="sparse in each layout")
        yield self.sample("sparse", (64, 64, 512), (1.0, 1.0), 1, name="sparse with a fused bias")
        yield self.sample("sparse", (24, 40, 72), (1.0, 1.0), 1, _LAYOUTS[3], name="sparse with a misaligned bias")
        if self.dense_probe:
            for k in (64, 1024, 16_384):
                yield self.sample("dense", (16, 16, k), (1.0, 2.0))
        for (fill, k), scalars in zip(distributions.random_sizes(depth), cycle([(1.0, 0.0), (0.75, 0.5), (1.0, 1.0)])):
            yield self.sample(fill, (64, 64, k), scalars)
        yield self.sample("normal", (33, 40, 96), (0.3, -1.7), name="scalars that are not exact in 16 bits")
        yield self.sample("normal", (33, 40, 96), (1.0, 1.0), 1, name="short K with a bias")
        yield self.sample("absorbed", (8, 8, 16_384))
        yield self.sample("subnormal", (16, 16, 32))
        yield self.sample("wide", (32, 32, 64))
        if not self.fp16_scalars:
            yield self._tiny_alpha()
        yield from (self._cancelling(rank) for rank in self.addend_ranks)
        if not self.accepts.finite_only:
            yield self.sample("nonfinite", (16, 24, 40), (1.0, 1.0))
            yield self._nan_addend("beta 0 and a NaN addend", (24, 16, 48), 0.0)
            yield self._nan_addend("one row with beta 0 and a NaN addend", (1, 4, 4), 0.0)
            yield self._nan_addend("beta 1 and a NaN addend", (24, 16, 48), 1.0)

    def aligned_tails(self) -> Iterator[Sample]:
        """cuBLASLt's split-K has lost the last K mod 64 terms at these sizes, in a kernel for aligned operands."""
        for k in (8648, 11_528):
            for layouts in _LAYOUTS[:2]:
                yield self.sample("sparse", (1, 8, k), layouts=layouts, name=f"aligned 1x8x{k}")

    @staticmethod
    def aligned(turn: int) -> Layouts:
        return _LAYOUTS[turn % 2]

    def dominant_arguments(self) -> Iterator[Sample]:
        """Beside a long product, an error in alpha or beta hides in what the sum may lose. Here each stands alone."""
        for rank in self.addend_ranks:
            sample = self.sample("normal", (32, 48, 16), (1.0, distributions.AWKWARD), rank, name="the addend alone")
            yield replace(sample.with_operands(a=distributions.zeros_like(sample["a"])), data=Data.ROUNDED_ONCE)
        sample = self.sample("normal", (32, 48, 16), (distributions.AWKWARD, 0.0), name="alpha on one term")
        yield replace(sample.with_operands(a=distributions.one_term_of(sample["a"])), data=Data.ROUNDED_ONCE)

    def pool(self, fill: str, k: int, variant: int) -> Sample:
        """A linear layer's bias goes with its weights' layout, since that pair takes a path of its own."""
        layouts = _SWEPT_LAYOUTS[variant]
        if layouts is _LAYOUTS[1]:
            scalars, rank = (1.0, 1.0), 1
        else:
            scalars, rank = (2.0, -3.0) if fill == "sparse" else (0.75, 0.5), 2
        return self.sample(fill, pool_shape(k, fill == "sparse"), scalars, rank, layouts)

    def _tiny_alpha(self) -> Sample:
        """An alpha that fp16 cannot hold, on a product large enough for the result to be normal."""
        sample = self.sample("uniform", (8, 8, 16), (2.0**-26, 0.0), name="alpha below fp16's range")
        a = sample["a"]
        return replace(sample.with_operands(a=a.with_bits(encode(a.values * 4096, self.dtype))), data=Data.DIRECTED)

    def _cancelling(self, rank: int) -> Sample:
        """The addend removes all but the low bits of the product, which a rounding in between would lose."""
        name = "cancelling bias" if rank == 1 else "cancelling addend"
        sample = self.sample("uniform", (8, 16, 512 if rank == 1 else 64), (1.0, 1.0), rank, name=name)
        a = sample["a"].with_bits(sample["a"].bits[[0] * sample["a"].shape[0]])
        product = a.values @ sample["b"].values
        c = Operand.of(-(product if rank == 2 else product[0]), self.dtype)
        return replace(sample.with_operands(a=a, c=c), data=Data.DIRECTED)

    def _nan_addend(self, name: str, shape: Shape, beta: float) -> Sample:
        sample = self.sample("sparse", shape, (1.0, beta), name=name)
        bits = sample["c"].bits.copy()
        bits.flat[::3], bits.flat[1::7] = encode([np.nan, np.inf], self.dtype)
        return sample.with_operands(c=sample["c"].with_bits(bits))

    def generated(self) -> st.SearchStrategy[Sample]:
        # A long sum of wide values overflows fp16.
        choices = (
            distributions.generated(self.dense_probe)
            if self.dtype == FP16
            else distributions.generated(self.dense_probe, "wide")
        )
        shapes = drawn(AXES, distributions.MOST_GENERATED_TERMS)
        if self.allow_empty:
            shapes = st.one_of(shapes, shapes.map(lambda shape: shape if shape[2] > 1 else (*shape[:2], 0)))
        layouts = self.accepts.layouts()
        return st.builds(
            self.sample,
            st.sampled_from(choices),
            shapes,
            st.sampled_from(_INTEGER_SCALARS),
            st.sampled_from(self.addend_ranks),
            st.tuples(layouts, layouts, layouts),
            st.integers(0, 2**16),
            st.just("generated"),
        )

    def period(self, cols: int) -> Sample:
        rows, n = Accepts(self.accepts.multiples(3)[:2]).period(cols)
        return self.sample("sparse", (rows, n, 16), (2.0, 1.0), 1, name="large")
