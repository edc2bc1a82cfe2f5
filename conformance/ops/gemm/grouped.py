"""A batched or grouped product. It is a list of plain ones, and the check of a plain one judges each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.core.scaling import GEMM_SCALINGS
from conformance.core.sizes import Shape, ceil_div, round_up
from conformance.engine.check import KINDS, Check, Options, Returned, Terms
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs
from conformance.engine.samples import Operand, Sample, seeded
from conformance.engine.shapes import Space, drawn
from conformance.ops.gemm.check import turned
from conformance.ops.gemm.inputs import distributions, sweep
from conformance.ops.gemm.inputs.joining import Stacking
from conformance.ops.gemm.matmul import MatmulCheck
from conformance.ops.gemm.scaled_inputs import GLOBAL_SCALES
from conformance.ops.gemm.scaled_mm import ScaledMmCheck

# The sizes of the groups, in steps of their multiple.
_PATTERNS = {
    "one group": [7],
    "empty groups first, last and in a row": [0, 5, 0, 0, 1, 33, 0],
    "groups of one": [1, 1, 1, 1],
    "uneven groups": [130, 3, 64, 17],
    "many groups": [int(size) for size in seeded("many groups").integers(0, 5, 67)],
}
# The sweep splits its size in these shares, and has a batch of as many. Each takes its own weights, so it keeps small.
_SWEPT_SHARES: tuple[Shape, ...] = ((1,), (3, 1), (2, 0, 1))
_QUICK = replace(sweep.QUICK, landmarks=((8, 1536, 2048), (256, 1024, 1024), (17, 25, 32_771)), most_work=3 << 19)
_FULL = replace(sweep.FULL, most_work=12 << 20)


@dataclass(kw_only=True)
class StackedCheck(Check):
    """`accepts` is for (M, N, K). Along the axis that is split, a given shape is the total over the groups."""

    kind = "stacked-mm"
    keyword_operands = ("bias", *GLOBAL_SCALES)
    takes_plain_copies = False

    one: MatmulCheck | ScaledMmCheck
    split: str
    group_multiple: int = 1

    def __post_init__(self) -> None:
        self.accepts = self.one.accepts
        # The plain check makes each group at its own size, and the groups are fitted to given shapes here.
        self._free = replace(self.one, accepts=replace(self.accepts, shapes=None))
        block = GEMM_SCALINGS[self.one.scaling][0].length if isinstance(self.one, ScaledMmCheck) else 0
        self._stacking, self._axis = Stacking(self.split, block), 2 if self.split == "k" else 0
        self._step = math.lcm(self.group_multiple, self.accepts.multiples(3)[self._axis])
        if self.split == "k":
            self._step = math.lcm(self._step, block or 1)

    def options(self) -> dict[str, Any]:
        return {"one": [self.one.kind, self.one.options()], "split": self.split, "group_multiple": self.group_multiple}

    @classmethod
    def from_options(cls, options: Options) -> "StackedCheck":
        one = KINDS[options["one"][0]].from_options(options["one"][1])
        assert isinstance(one, MatmulCheck | ScaledMmCheck)
        return cls(one=one, split=options["split"], group_multiple=options["group_multiple"])

    def _sizes(self, shape: Shape, shares: Sequence[int]) -> list[int]:
        """Of the groups, which together have the size of `shape` along the axis that is split."""
        if self.split == "batch":
            return [shape[0]] * len(shares)
        ends = np.cumsum(shares) * ceil_div(shape[self._axis], self._step) // max(sum(shares), 1) * self._step
        return [int(size) for size in np.diff(np.minimum(ends, round_up(shape[self._axis], self._step)), prepend=0)]

    def _stacked(
        self, name: str, fill: str, shape: Shape, shares: Sequence[int], seed: int = 0, spare: bool = False
    ) -> Sample:
        shape = self.accepts.nearest(self.accepts.fit(*shape))
        if self.accepts.shapes:
            return replace(self._pooled(fill, shape, shares, seed), name=name)

        def member(size: int, number: int) -> Sample:
            sizes = tuple(size or self._step if axis == self._axis else each for axis, each in enumerate(shape))
            # The seed's parity picks the layout, which all must share.
            sample = self._free.sample(fill, sizes, seed + 2 * number)
            return sample if size else self._stacking.emptied(sample)

        members = [member(size, number) for number, size in enumerate(self._sizes(shape, shares))]
        has_spare = spare and (self.split == "m" or (self.split == "k" and isinstance(self.one, MatmulCheck)))
        return self._stacking.joined(name, members, member(self._step, len(members)) if has_spare else None)

    def _patterned(self, name: str, fill: str, shares: Sequence[int], seed: int, spare: bool) -> Sample:
        shape = [40, 72, 288]
        if self.split != "batch":
            shape[self._axis] = sum(shares) * self._step // (4 if self._step > 16 and sum(shares) > 100 else 1)
        if len(shares) > 8:
            shape[1], shape[2 - self._axis] = 24, 40
        return self._stacked(f"{name}, {fill}", fill, tuple(shape), shares, seed, spare)

    def directed(self, depth: str) -> Iterator[Sample]:
        for seed, (name, shares) in enumerate(_PATTERNS.items()):
            name = f"a batch of {len(shares)}" if self.split == "batch" else name
            yield self._patterned(name, "sparse", shares, seed, spare=seed % 2 == 1)
            yield self._patterned(name, "normal", shares, seed + 1, spare=False)
        for fill, k in distributions.random_sizes(depth)[2:]:
            yield self._stacked(f"two of {fill} K = {k}", fill, (128 if self.split == "m" else 64, 64, k), (1, 1))
        if not self.accepts.finite_only and (isinstance(self.one, MatmulCheck) or self.one.a.has_nan):
            yield self._one_poisoned()

    def _one_poisoned(self) -> Sample:
        """A kernel that masks by multiplying lets a neighbour's NaN through."""
        sample = self._patterned("NaN in the middle group", "normal", (3, 2, 3), 0, spare=False)
        members = list(sample.members)
        a = members[1]["a"]
        assert a.fmt
        members[1] = members[1].with_operands(a=a.with_bits(np.full_like(a.bits, a.fmt.nan_code)))
        return self._stacking.joined(sample.name, members)

    def generated(self) -> st.SearchStrategy[Sample]:
        shapes = drawn(sweep.AXES, distributions.MOST_GENERATED_TERMS // 16)
        shares = st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any)
        fill = st.sampled_from(["sparse", "normal"])
        return st.builds(
            self._stacked, st.just("generated"), fill, shapes, shares, st.integers(0, 2**16), st.booleans()
        )

    def space(self, depth: str) -> Space:
        return _QUICK if depth in ("brief", "quick") else _FULL

    def coverage_hint(self) -> str:
        groups = (
            f" Every group's size was a multiple of {self._step}." if self._step > 1 and self.split != "batch" else ""
        )
        return groups + self.one.coverage_hint()

    def _pooled(self, fill: str, shape: Shape, shares: Sequence[int], turn: int) -> Sample:
        m, n, k = shape
        members = []
        for salt, size in enumerate(self._sizes(shape, shares)):
            # Only a batch takes the unaligned variant: torch's grouped kernels refuse it.
            variant = turn if self.split == "batch" else turn % 2
            pool = self._free.kept_pool(fill, (size or self._step) if self.split == "k" else k, variant)
            member = self._free.repeated(pool, m if self.split == "k" else size or self._step, n, salt)
            members.append(member if size else self._stacking.emptied(member))
        return self._stacking.joined(f"{fill} {m}x{n}x{k} in {len(members)}, from the sweep", members)

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        # Along K each new size of a group needs a new pool, so only equal groups are swept there.
        shares = _SWEPT_SHARES[turn % len(_SWEPT_SHARES)]
        shares = tuple(min(share, 1) for share in shares) if self.split == "k" else shares
        for number, fill in enumerate(("normal", "sparse")):
            yield self._pooled(fill, shape, shares, turn // len(_SWEPT_SHARES) + number)

    def sizes_of(self, sample: Sample) -> dict[str, int]:
        return dict(zip("mnk", self.shape_of(sample), strict=True))

    def shape_of(self, sample: Sample) -> Shape:
        return sample["a"].shape[-2], sample["b"].shape[-1], sample["a"].shape[-1]

    def settings(self) -> AbstractContextManager[object]:
        return self.one.settings()

    def settings_source(self) -> list[str]:
        return self.one.settings_source()

    def caveats(self) -> list[str]:
        return self.one.caveats()

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        operands = dict(sample.operands)
        if self.one.weights == "nk":
            operands["b"] = turned(sample["b"])
        if "bias" in operands:
            operands["bias"] = Operand(sample["bias"].bits[:, None], sample["bias"].fmt)
        if isinstance(self.one, ScaledMmCheck):
            operands |= self._stacking.scales_as_passed(sample, self.one.swizzles, self.one.weights)
        return operands

    def may_refuse(self, sample: Sample) -> str:
        given = self.arguments(sample)
        strided = isinstance(self.one, MatmulCheck) and any(
            not given[name].layout.is_contiguous(given[name].shape) for name in "ab"
        )
        return "views that are not contiguous" if strided else ""

    def returns(self, sample: Sample) -> list[Returned]:
        m, n, _ = self.shape_of(sample)
        shape = (m, n) if self.split == "m" else (len(self._stacking.spans(sample)), m, n)
        return [Returned("a result", self.one.out, shape)]

    def _products(self, sample: Sample, outputs: Outputs) -> Iterator[tuple[str, Sample, Outputs]]:
        pairs = zip(self._stacking.members(sample), self._stacking.spans(sample), strict=True)
        for number, (member, span) in enumerate(pairs):
            if self.split != "m":
                yield f" of {'batch' if self.split == 'batch' else 'group'} {number}", member, [outputs[0][number]]
            elif span.stop > span.start:
                yield f" of group {number}, which starts at row {span.start:,}", member, [outputs[0][span]]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        for label, member, own in self._products(sample, outputs):
            if not member["a"].shape[1]:
                got, note = Operand(own[0], self.one.out), "an empty group gives zeros"
                yield Comparison("probes", got.values != 0, got, distributions.zeros_like(got), note=note, label=label)
                continue
            cleared = member.pool and self.one.screen(member.pool, member, own, terms)
            yield from (replace(each, label=label) for each in cleared or self.one.compare(member, own, terms))

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        members = list(self._stacking.members(sample))
        half = len(members) // 2
        fewer = [members[:half], members[half:], members[1:], members[:-1]] if half else []
        for kept in fewer:
            if any(each["a"].bits.size for each in kept):
                yield self._stacking.joined(sample.name, kept)
        for axis, (size, step) in enumerate(zip(self.shape_of(sample), self.accepts.multiples(3), strict=True)):
            if (self.split == "batch" or axis != self._axis) and size > step:
                for kept_size in dict.fromkeys((step, round_up(size // 2, step))):
                    crop = [slice(0, kept_size) if each == axis else slice(None) for each in range(3)]
                    cropped = [self.one.cropped(member, *crop) for member in members]
                    if all(cropped):
                        yield self._stacking.joined(sample.name, [each for each in cropped if each])

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        plain, misses = [], [miss for each in observations for miss in each.misses]
        if all(miss.facts is None for miss in misses):
            return "does not write zeros for an empty group"
        for observation in observations:
            for label, member, own in self._products(observation.sample, observation.outputs):
                plain.append(
                    Observation(member, own, [each for each in observation.comparisons if each.label == label])
                )
        if any(miss.facts is None for miss in misses):
            return None
        if self._takes_the_first_weights(observations, terms):
            return "multiplies every group by the first one's weights"
        return self.one.cause([each for each in plain if each.comparisons], None, terms)

    def _takes_the_first_weights(self, observations: Sequence[Observation], terms: Terms) -> bool:
        for observation in observations if self.split != "k" else ():
            first = self._stacking.members(observation.sample)[0]
            for _, member, own in self._products(observation.sample, observation.outputs):
                if any(each.wrong.any() for each in self.one.compare(member.with_operands(b=first["b"]), own, terms)):
                    return False
        return self.split != "k"

    def whereabouts(self, failing: Sequence[Sample]) -> list[str]:
        counts = sorted({len(self._stacking.spans(sample)) for sample in failing})
        return [f"with {counts[0]} or more {'in a batch' if self.split == 'batch' else 'groups'}"]
