"""The inputs of a batched or grouped product, which are made from those of a single one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from hypothesis import strategies as st

from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.parts import EMPTY, FirstRows, Form, Inputs, Sweep
from conformance.engine.samples import Layout, Sample, seeded
from conformance.engine.shapes import Space, drawn
from conformance.ops.gemm.inputs import distributions, sweep
from conformance.ops.gemm.inputs.joining import Stacking
from conformance.ops.gemm.inputs.single import ODD_SIZES, GemmInputs
from conformance.ops.gemm.spec import GemmSpec, K, M

# The sizes of the groups, in steps of their multiple.
_PATTERNS = {
    "one group": [7],
    "empty groups first, last and in a row": [0, 5, 0, 0, 1, 33, 0],
    "groups of one": [1, 1, 1, 1],
    "uneven groups": [130, 3, 64, 17],
    "many groups": [int(size) for size in seeded("many groups").integers(0, 5, 67)],
    "as many groups as a large model has experts": [*map(int, seeded("experts").integers(0, 3, 511)), 1],
}
# A pattern's total is kept to about this many rows or terms, where its steps are large.
_MOST_IN_A_PATTERN = 8192
# The rows of one popular expert during prefill, beside two small groups.
_LARGE_GROUP = (40, 4400, 8)
# The sweep splits its size in these shares, and has a batch of as many. Each takes its own weights, so it keeps small.
_SWEPT_SHARES: tuple[Shape, ...] = ((1,), (3, 1), (2, 0, 1))
_QUICK = replace(sweep.QUICK, landmarks=((8, 1536, 2048), (256, 1024, 1024), (17, 25, 32_771)), most_work=3 << 19)
_FULL = replace(sweep.FULL, most_work=12 << 20)
# A large input repeats a batch of this prime length.
_PERIOD = 61
# At shapes that the caller gives, a pattern of many members is left out if a tensor would have more elements than this.
_MOST_STACKED = 1 << 28


@dataclass(frozen=True)
class GroupInputs(Inputs, Sweep):
    """`accepts` is for (M, N, K). Along the axis that is split, a shape is the total over the groups."""

    spec: GemmSpec
    accepts: Accepts
    stacking: Stacking

    @cached_property
    def one(self) -> GemmInputs:
        """The inputs of one member, which has sizes of its own whatever shapes the caller gave."""
        return GemmInputs(self.spec, replace(self.accepts, shapes=None))

    @property
    def _axis(self) -> int:
        return K if self.stacking.split == "k" else M

    @property
    def _step(self) -> int:
        """What the size of every group is a multiple of."""
        return self.accepts.multiples(3)[self._axis]

    def _with_size(self, shape: Shape, size: int) -> Shape:
        return tuple(size if axis == self._axis else own for axis, own in enumerate(shape))

    @property
    def plain_layouts(self) -> Mapping[str, Layout]:
        return self.one.plain_layouts

    def _sizes(self, total: int, shares: Sequence[int]) -> list[int]:
        """The sizes of groups that take these shares of the total."""
        if self.stacking.split == "batch":
            return [total] * len(shares)
        ends = np.cumsum(shares) * (total // self._step) // sum(shares) * self._step
        return [int(size) for size in np.diff(ends, prepend=0)]

    def _stack(
        self, name: str, fill: str, shape: Shape, shares: Sequence[int], turn: int = 0, spare: bool = False
    ) -> Sample:
        """Each member repeats a pool in an order of its own. With `spare`, rows or terms follow the last group."""
        split, shape = self.stacking.split, self.accepts.nearest(self.accepts.fit(*shape))
        # Only a batch takes the unaligned layout, which torch's grouped kernels refuse.
        turn = turn if split == "batch" else turn % 2

        def member(size: int, salt: int) -> Sample:
            m, n, k = self._with_size(shape, size or self._step)
            sample = self.one.repeated(self.one.pool(fill, k, turn), m, n, salt)
            return sample if size else self.stacking.emptied(sample)

        members = [member(size, salt) for salt, size in enumerate(self._sizes(shape[self._axis], shares))]
        takes_spare = split == "m" or (split == "k" and not self.spec.scaling_b)
        extra = member(self._step, len(members)) if spare and takes_spare and not self.accepts.shapes else None
        return self.stacking.joined(name or f"{fill} {'x'.join(map(str, shape))} in {len(members)}", members, extra)

    def _patterned(self, name: str, fill: str, shares: Sequence[int], turn: int = 0, spare: bool = False) -> Sample:
        shape: Shape = (40, 72, 288) if len(shares) <= 8 else (8, 24, 40)
        if self.stacking.split != "batch":
            total = sum(shares) * self._step
            shape = self._with_size(shape, total if len(shares) > 8 else min(total, _MOST_IN_A_PATTERN))
        return self._stack(f"{name}, {fill}", fill, self.accepts.in_whole_blocks.fit(*shape), shares, turn, spare)

    def fixed(self, depth: str) -> Iterator[Sample]:
        for turn, (name, shares) in enumerate(_PATTERNS.items()):
            name = f"a batch of {len(shares)}" if self.stacking.split == "batch" else name
            if not self.accepts.shapes or len(shares) <= 8 or self._weights_are_small(len(shares)):
                yield self._patterned(name, "sparse", shares, turn, spare=turn % 2 == 1)
            if len(shares) <= 8:
                yield self._patterned(name, "normal", shares, turn + 1)
        if self.stacking.split == "m":
            yield self._stack("one very large group", "sparse", (sum(_LARGE_GROUP), 24, 40), _LARGE_GROUP)
        yield from map(self._paired, GemmInputs(self.spec, replace(self.accepts, allow_empty=False)).fixed(depth))
        if not self.accepts.finite_only and self.spec.a.has_nan:
            yield self._one_poisoned()
        if self.accepts.takes_empty and self.stacking.split == "m":
            members = map(self.stacking.emptied, self._patterned("", "sparse", (1, 1)).members)
            yield self.stacking.joined("only empty groups", list(members))

    def _weights_are_small(self, count: int) -> bool:
        """Whether so many members fit in memory at the caller's shapes."""
        m, n, k = self.accepts.nearest((8, 24, 40))
        return count * max(m * k, k * n, m * n) <= _MOST_STACKED

    def _paired(self, sample: Sample) -> Sample:
        """An input of a single product, followed by its own rows and columns in another order."""
        m, n, k = sample.shape
        if not self.accepts.shapes:
            return self.stacking.joined(sample.name, [sample, self.one.repeated(sample, m, n, salt=1)])
        shape = self.accepts.nearest((m, n, k))
        if self.stacking.split == "k":
            # The sample was built with all the terms that the caller's shape has, so it is the only group.
            return self.stacking.joined(sample.name, [self.one.repeated(sample, shape[0], shape[1])]).named_for(shape)
        sizes = self._sizes(shape[M], (1, 1))
        members = [
            self.one.repeated(sample, size or self._step, shape[1], salt) for salt, size in enumerate(sizes[::-1])
        ]
        members = [
            member if size else self.stacking.emptied(member) for member, size in zip(members, sizes[::-1], strict=True)
        ]
        return self.stacking.joined(sample.name, members).named_for(shape)

    def _one_poisoned(self) -> Sample:
        """A kernel that masks by multiplying lets a neighbour's NaN through."""
        sample = self._patterned("NaN in the middle group", "normal", (3, 2, 3))
        members, a = list(sample.members), sample.members[1]["a"]
        members[1] = members[1].with_operands(a=a.with_bits(np.full_like(a.bits, self.spec.a.nan_code)))
        return self.stacking.joined(sample.name, members)

    def generated(self) -> st.SearchStrategy[Sample]:
        shapes = drawn(sweep.AXES, distributions.MOST_GENERATED_TERMS // 16)
        shares = st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any)
        fills = st.sampled_from(["sparse", "normal"])
        return st.builds(self._stack, st.just("generated"), fills, shapes, shares, st.integers(0, 2), st.booleans())

    def forms(self, sample: Sample) -> Iterator[Form]:
        shape = sample.shape
        if not all(shape):
            yield EMPTY
        elif self.accepts.rounded_to_blocks(shape) != shape:
            yield Form(ODD_SIZES, "ragged=False", lambda: self._padded(sample))
        yield from super().forms(sample)

    def _padded(self, sample: Sample) -> Sample:
        members = [
            self.one.padded(each, self.accepts.rounded_to_blocks(each.shape)) for each in self.stacking.members(sample)
        ]
        padded = self.stacking.joined(sample.name, members)
        operands = {name: padded[name].laid_out(sample[name].layout) for name in "ab"}
        padded = replace(padded, operands={**padded.operands, **operands}, conditions=sample.conditions)
        return padded.named_for(padded.shape)

    def period(self, cols: int) -> Sample:
        """A batch of tiny products, so that a large input has more of them than a grid has blocks."""
        shape = self.accepts.in_whole_blocks.fit(16, cols, 16)
        sample = self._stack("large", "sparse", shape, (1,) * _PERIOD)
        plain = next((form.plain for form in super().forms(sample)), None)
        return plain() if plain else sample

    def space(self, full: bool) -> Space:
        return _FULL if full else _QUICK

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        shares = _SWEPT_SHARES[turn % len(_SWEPT_SHARES)]
        if self.stacking.split == "k":
            shares = tuple(min(share, 1) for share in shares)  # each new size of a group would need a new pool
        for number, fill in enumerate(("normal", "sparse")):
            sample = self._stack("", fill, shape, shares, turn // len(_SWEPT_SHARES) + number)
            yield replace(sample, name=f"{sample.name}, from the sweep")

    @property
    def first_rows(self) -> FirstRows | None:
        return self._first_rows

    def _first_rows(self, sample: Sample, count: int) -> Sample:
        members = []
        for member in self.stacking.members(sample):
            kept = min(count, member.shape[M])
            members.append(self.one._first_rows(member, kept))
            if self.stacking.split == "m":
                count -= kept
        return self.stacking.joined(sample.name, members)
