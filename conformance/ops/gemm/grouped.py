"""A batched or grouped product. It is a list of plain ones, and the check of a plain one judges each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from conformance.catalogue.gemm import EMPTY_GROUP
from conformance.core.sizes import Shape, round_up
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs, Terms
from conformance.engine.harness import Call
from conformance.engine.parts import GRID_LIMIT, Diagnoser, LargeInputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import PLAIN, TRANSPOSED, Operand, Sample
from conformance.ops.gemm.check import GemmCheck
from conformance.ops.gemm.diagnose.diagnoser import GemmDiagnoser
from conformance.ops.gemm.inputs import distributions
from conformance.ops.gemm.inputs.groups import GroupInputs
from conformance.ops.gemm.inputs.joining import Stacking
from conformance.ops.gemm.spec import GemmSpec, K, M, N
from conformance.reference.tiles import padded_shape


@dataclass(kw_only=True)
class GroupedCheck(Check):
    """The kernel must return one product for each batch, each group of rows ("m") or each group of terms ("k")."""

    kind = "grouped-gemm"

    spec: GemmSpec
    split: Literal["batch", "m", "k"]
    group_multiple: int = 1

    def __post_init__(self) -> None:
        # torch's grouped kernels need strides of 16 bytes.
        aligned = (1, 1, 1) if self.split == "batch" else (1, 8, 8)
        accepts = GemmCheck(spec=self.spec, accepts=self.accepts.with_blocks(*aligned)).accepts
        if self.split != "batch":
            # A kernel cannot refuse a group's size by raising, since the offsets are on the device.
            axis = K if self.split == "k" else M
            block = self.spec.blocks.length if self.split == "k" else self.spec.rows_per_scale("scale_a")
            step = math.lcm(self.group_multiple, block or 1, 1 if accepts.ragged else accepts.whole[axis])
            accepts = accepts.also(*(step if each == axis else 1 for each in (M, N, K))).with_blocks(*accepts.whole)
        self.accepts = accepts

    @cached_property
    def one(self) -> GemmCheck:
        return GemmCheck(spec=self.spec, accepts=replace(self.accepts, shapes=None))

    @cached_property
    def stacking(self) -> Stacking:
        return Stacking(self.split, self.spec.blocks.length)

    @cached_property
    def inputs(self) -> GroupInputs:
        return GroupInputs(self.spec, self.accepts, self.stacking)

    @cached_property
    def parts(self) -> Parts:
        # The offsets of groups cannot be tiled, so only a batch has large inputs.
        tiled = ("a", "b", "bias", "scale_a", "scale_b", "scale_result", "global_scale_a", "global_scale_b")
        large = LargeInputs(self.inputs.period, tiled, ((16, GRID_LIMIT),), is_product=True)
        return Parts(
            sweep=self.inputs,
            large=large if self.split == "batch" else None,
            diagnoser=GroupDiagnoser(self),
            settings=self.one.parts.settings,
        )

    def call(self, sample: Sample, terms: Terms) -> Call:
        spec = self.spec
        rest: dict[str, Any] = dict(sample.operands)
        a, b = rest.pop("a"), rest.pop("b")
        args = {"a": a, "b": b.turned() if spec.weights == "nk" else b}
        for name in ("scale_a", "scale_b") if spec.scaling_b else ():
            args[name] = self._scale_as_passed(sample, name) if rest.pop(name, None) else None
        if self.split != "batch":
            return Call(args | {"offs": rest.pop("offs")}, rest)
        if "bias" in rest:
            rest["bias"] = Operand(sample["bias"].bits[:, None], sample["bias"].fmt)
        return Call(args, {**spec.call(self.stacking.members(sample)[0]).kwargs, **rest})

    def _scale_as_passed(self, sample: Sample, name: str) -> Operand:
        """A batch has one product's scales under a leading axis. Groups have those of `torch._scaled_grouped_mm`."""
        spec, scale, scaling = self.spec, sample[name], self.spec.scalings[name]
        if self.split == "batch" or scaling.is_tiled:
            passed = [spec.scale_as_passed(name, member[name]) for member in self.stacking.members(sample)]
            if self.split == "batch":
                return Operand(
                    np.stack([each.bits for each in passed]), scale.fmt, replace(passed[0].layout, batched=True)
                )
            return self._joined_tiles(sample, name, passed)
        if not scaling.length:
            by_group = scale.bits.T if name == "scale_a" else scale.bits
            return Operand(by_group[:, 0] if by_group.ndim == 3 else by_group.ravel(), scale.fmt)
        if name == "scale_b" and spec.weights == "nk":
            return scale.laid_out(replace(TRANSPOSED, batched=self.split == "m")).turned()
        return scale.laid_out(PLAIN)

    def _joined_tiles(self, sample: Sample, name: str, tiles: list[Operand]) -> Operand:
        """Each group's scales are padded and swizzled on their own, and so are those of rows past the last group."""
        scale, layout = sample[name], self.spec.scalings[name].layout
        if self.split == "k":
            rows = padded_shape(scale.shape[0 if name == "scale_a" else 1], 1, layout)[0]
            shape = (rows, -1)
        elif name == "scale_b":
            shape = (len(tiles), -1)
        else:
            spare = scale.bits[int(sample["offs"].bits[-1]) :]
            tiles = [*tiles, self.spec.scale_as_passed(name, scale.with_bits(spare))]
            shape = (-1, padded_shape(1, scale.shape[1], layout)[1])
        return Operand(np.concatenate([each.bits for each in tiles]).reshape(shape), scale.fmt)

    def returns(self, sample: Sample) -> list[Returned]:
        m, n, _ = sample.shape
        shape = (m, n) if self.split == "m" else (len(self.stacking.spans(sample)), m, n)
        return [Returned("a result", self.spec.out, shape)]

    def products(self, sample: Sample, outputs: Outputs) -> Iterator[tuple[str, Sample, Outputs]]:
        """Each member with a label for listings, and its own outputs. A group with no rows has none."""
        pairs = zip(self.stacking.members(sample), self.stacking.spans(sample), strict=True)
        for number, (member, span) in enumerate(pairs):
            if self.split != "m":
                yield f" of {'batch' if self.split == 'batch' else 'group'} {number}", member, [outputs[0][number]]
            elif span.stop > span.start:
                yield f" of group {number}, which starts at row {span.start:,}", member, [outputs[0][span]]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        for label, member, own in self.products(sample, outputs):
            if member.shape[K]:
                yield from (replace(each, label=label) for each in self.one.compare(member, own, terms))
                continue
            got, note = Operand(own[0], self.spec.out), "an empty group gives zeros"
            zeros = distributions.zeros_like(got)
            yield Comparison("probes", got.values != 0, got, zeros, regions=[EMPTY_GROUP], note=note, label=label)


@dataclass(frozen=True)
class GroupDiagnoser(Diagnoser):
    check: GroupedCheck

    @property
    def _of_one(self) -> GemmDiagnoser:
        return GemmDiagnoser(self.check.spec, self.check.one.inputs)

    def _by_member(self, observations: Sequence[Observation]) -> list[Observation]:
        """The same calls as if each member had been one. Members that were only screened are left out."""
        members = []
        for observation in observations:
            by_label: dict[str, list[Comparison]] = {}
            for comparison in observation.comparisons:
                if comparison.facts:
                    by_label.setdefault(comparison.label, []).append(comparison)
            products = self.check.products(observation.sample, observation.outputs)
            members += [
                Observation(member, own, by_label[label]) for label, member, own in products if label in by_label
            ]
        return members

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        in_an_empty_group = [miss.facts is None for observation in observations for miss in observation.misses]
        if all(in_an_empty_group):
            return "does not write zeros for an empty group"
        if any(in_an_empty_group):
            return None
        if self.check.split != "k" and all(self._has_the_first_weights(each, terms) for each in observations):
            return "multiplies every group by the first one's weights"
        return self._of_one.cause(self._by_member(observations), None, terms)

    def _has_the_first_weights(self, observation: Observation, terms: Terms) -> bool:
        check = self.check
        first = check.stacking.members(observation.sample)[0]["b"]
        for _, member, own in check.products(observation.sample, observation.outputs):
            if any(each.wrong.any() for each in check.one.compare(member.with_operands(b=first), own, terms)):
                return False
        return True

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        check, stacking = self.check, self.check.stacking
        members = list(stacking.members(sample))
        half = len(members) // 2
        for kept in [members[:half], members[half:], members[1:], members[:-1]] if half else []:
            if any(member["a"].bits.size for member in kept):
                yield stacking.joined(sample.name, kept)
        split_axis = {"m": M, "k": K}.get(check.split)
        for axis, (size, step) in enumerate(zip(sample.shape, check.accepts.whole, strict=True)):
            if axis != split_axis and size > step:
                for kept_size in dict.fromkeys((step, round_up(size // 2, step))):
                    cropped = [self._of_one.cropped(member, axis, slice(0, min(kept_size, size))) for member in members]
                    yield stacking.joined(sample.name, [member for member in cropped if member])
