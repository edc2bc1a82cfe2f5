"""The inputs of a dequantiser: codes, the scales of their blocks, and perhaps a global scale."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import FP32, Format
from conformance.core.scaling import Scaling
from conformance.core.sizes import Shape, ceil_div
from conformance.engine.parts import FirstRows, Form, Sweep
from conformance.engine.samples import Operand, Sample, seeded
from conformance.engine.shapes import COLUMNS, ROWS, Space, drawn
from conformance.ops.shared import arrays
from conformance.ops.shared.arrays import MOST_GENERATED, PARTIAL_BLOCKS, ArrayInputs
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, value_table, values_of
from conformance.reference.scales import per_element

# Every output takes the reference, so the sweep leaves out larger shapes than a cast's does.
_QUICK = replace(arrays.QUICK, most_work=1 << 17)
# A global scale is tried in one of so many binades, as far as its product with any e4m3 scale is a normal float32.
_GLOBAL_BINADES, _GLOBAL_REACH = 4, 116
# The inputs that hold every code under every scale have about this many elements each.
_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class DequantizerInputs(ArrayInputs, Sweep):
    element: Format
    scaling: Scaling

    def _usable(self, fmt: Format) -> Array:
        """Every code of a narrow format that the kernel takes."""
        return np.flatnonzero(np.isfinite(value_table(fmt)) | (not self.accepts.finite_only)).astype(np.uint8)

    def _sample(self, name: str, codes: Array, scales: Array, outer: float = 1) -> Sample:
        operands = {"x": Operand(codes, self.element), "scales": Operand(scales, self.scaling.scale_format)}
        if self.scaling.outer:
            operands["global_scale"] = Operand.of(outer, FP32)
        return Sample(name, operands)

    def _random(self, shape: Shape, seed: int = 0, name: str = "") -> Sample:
        """Every code is as likely as the next, and the results stay inside the range of fp16."""
        shape = self.accepts.nearest(self.accepts.fit(*shape))
        rng, powers_of_two = seeded("dequantize", shape, seed), seed % 3 == 1
        exponents = rng.uniform(-10, 0, self.scaling.grid(shape))
        scales = np.exp2(np.rint(exponents) if powers_of_two else exponents) * (448 if self.scaling.outer else 1)
        outer = 2.0**-7 * (1 if powers_of_two else rng.uniform(1, 2))
        codes = rng.choice(self._usable(self.element), shape)
        return self._sample(name or f"shape {list(shape)}", codes, encode(scales, self.scaling.scale_format), outer)

    def _every_scale(self) -> Array:
        """As codes: every positive scale of a narrow format, or two from each binade of a wide one."""
        fmt = self.scaling.scale_format
        if fmt.narrow:
            codes = self._usable(fmt)
            return np.extract(codes & fmt.sign_bit == 0, codes)
        powers = np.ldexp(1.0, np.arange(fmt.emin - fmt.mantissa_bits, fmt.emax + 1))
        others = powers * seeded("scales").uniform(1, 1.99, len(powers))
        return encode(np.stack([powers, others], 1).ravel(), fmt)

    def _every_pair(self) -> Iterator[Sample]:
        """Every code under every scale. A scale takes as many blocks in a row as the codes need."""
        codes, scales, whole = self._usable(self.element), self._every_scale(), self.accepts.in_whole_blocks
        height, width = (span or 1 for span in self.scaling.block)
        rows = height * min(len(scales), max(_AT_ONCE // (height * max(width, 256)), 1))
        shape = self.accepts.nearest(whole.fit(rows if self.scaling.block[0] else 256, max(width, 256)))
        grid, (height, width) = self.scaling.grid(shape), self.scaling.block_in(shape)
        blocks_per_scale = ceil_div(len(codes), height * width)
        scales, count = scales.repeat(blocks_per_scale), math.prod(grid)
        for start in range(0, len(scales), count):
            blocks = np.resize(np.roll(codes, -start * height * width), (count, height * width))
            tensor = blocks.reshape(*grid, height, width).transpose(0, 2, 1, 3).reshape(grid[0] * height, -1)
            name = f"every code under every scale, part {start // count + 1}"
            yield self._sample(name, tensor[: shape[0], : shape[1]], np.resize(scales[start : start + count], grid))

    def fixed(self, depth: str) -> Iterator[Sample]:
        yield from self._every_pair()
        whole = self.accepts.in_whole_blocks
        shapes = [
            accepts.fit(*shape) for shape in ((1, 1), (3, 5), (33, 32), (129, 300)) for accepts in (whole, self.accepts)
        ]
        for seed, shape in enumerate(dict.fromkeys([whole.fit(256, 1024), *shapes, *self.empty_shapes()])):
            yield self._random(shape, seed)
        for exponent in range(-_GLOBAL_REACH, _GLOBAL_REACH + 1, _GLOBAL_BINADES) if self.scaling.outer else ():
            sample = self._random(whole.fit(4, 64), name=f"a global scale near 2^{exponent}")
            yield sample.with_operands(global_scale=Operand.of(1.3 * 2.0**exponent, FP32))
        for name, layout in self.accepts.views().items() if not self.element.packed else ():
            sample = self._random(whole.fit(37, 300), name=name)
            yield sample.with_operands(x=sample["x"].laid_out(layout))

    def fitted(self, sample: Sample) -> Iterator[Sample]:
        """Every input is built in an accepted shape to begin with."""
        yield sample

    def generated(self) -> st.SearchStrategy[Sample]:
        shapes = drawn([ROWS, COLUMNS], MOST_GENERATED)
        return st.builds(self._random, shapes, st.integers(0, 2**16), st.just("generated"))

    def from_values(self, values: Sequence[float]) -> Sample:
        """Each value fills a block, as the largest power-of-two element times a scale."""
        fmt, height = self.scaling.scale_format, self.scaling.block[0] or 1
        shape = self.accepts.nearest(self.accepts.in_whole_blocks.fit(len(values) * height, 1))
        wanted = np.resize(values, self.scaling.grid(shape))
        scales = encode(wanted / 2.0**self.element.emax, fmt)
        codes = encode(per_element(wanted / values_of(scales, fmt), self.scaling, shape), self.element, "saturate")
        return self._sample("witness", codes, scales)

    def period(self, cols: int) -> Sample:
        accepts = self.accepts.in_whole_blocks
        return self._random((accepts.also(128, 1) if self.scaling.is_tiled else accepts).period(cols), name="large")

    def forms(self, sample: Sample) -> Iterator[Form]:
        shape = sample["x"].shape
        if self.accepts.rounded_to_blocks(shape) != shape:
            yield Form(PARTIAL_BLOCKS, "ragged=False", lambda: self._padded(sample))
        yield from super().forms(sample)

    def _padded(self, sample: Sample) -> Sample:
        """The same codes and scales, filled up to whole blocks by repeating the last row and column."""
        shape, operands = self.accepts.rounded_to_blocks(sample["x"].shape), {}
        for name, sizes in (("x", shape), ("scales", self.scaling.grid(shape))):
            padding = [(0, whole - size) for whole, size in zip(sizes, sample[name].shape, strict=True)]
            operands[name] = sample[name].with_bits(np.pad(sample[name].bits, padding, "edge"))
        return sample.with_operands(**operands).named_for(shape)

    def space(self, full: bool) -> Space:
        return arrays.FULL if full else _QUICK

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        yield self._random(shape, turn)

    @property
    def first_rows(self) -> FirstRows | None:
        return self._first_rows

    def _first_rows(self, sample: Sample, count: int) -> Sample:
        x, scales = sample["x"], sample["scales"]
        blocks = self.scaling.grid((count, 1))[0]
        return sample.with_operands(x=x.with_bits(x.bits[:count]), scales=scales.with_bits(scales.bits[:blocks]))
