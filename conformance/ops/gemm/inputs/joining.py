"""Joins plain products into the operands of a batched or grouped one, and takes those apart again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from conformance.core.sizes import ceil_div
from conformance.engine.samples import Data, Layout, Operand, Sample
from conformance.ops.gemm.spec import SIZES

# The axis along which each operand is joined. Any other gets a new first axis.
_JOINED: dict[str, dict[str, int]] = {
    "batch": {},
    "m": {"a": 0, "scale_a": 0},
    "k": {"a": 1, "b": 0, "scale_a": 1, "scale_b": 0},
}


@dataclass(frozen=True)
class Stacking:
    """How the members of a stack are joined.

    `split` is "batch", "m" or "k". `block` is how much of K a scale covers, and 0 stands for all of a group.
    """

    split: str
    block: int = 0

    def emptied(self, member: Sample) -> Sample:
        """With no rows, or no terms."""
        axes = {name: axis for name, axis in _JOINED[self.split].items() if name in member.operands}
        if self.split == "k" and not self.block:
            axes = {"a": 1, "b": 0}
        empty = {name: member[name].with_bits(member[name].bits.take([], axis)) for name, axis in axes.items()}
        return member.with_operands(**empty)

    def joined(self, name: str, members: Sequence[Sample], spare: Sample | None = None) -> Sample:
        """The rows or terms of `spare` follow the last group, and belong to none."""
        operands = {}
        for key, first in members[0].operands.items():
            parts = [each[key].bits for each in members]
            if (axis := _JOINED[self.split].get(key)) is None:
                by_column = first.layout.transposed
                bits = np.stack([part.T for part in parts]).swapaxes(1, 2) if by_column else np.stack(parts)
                operands[key] = Operand(bits, first.fmt, replace(first.layout, batched=True))
            else:
                bits = np.concatenate([*parts, spare[key].bits] if spare else parts, axis)
                operands[key] = Operand(bits, first.fmt).laid_out(self._joined_layout(first.layout))
        if self.split != "batch":
            sizes = [each["a"].shape[_JOINED[self.split]["a"]] for each in members]
            operands["offs"] = Operand(np.cumsum(sizes, dtype=np.int32), None)
        data = Data.GIVEN if members[0].data.is_random else members[0].data
        # Under a stride of 0 every group has the first one's rows, so the members no longer stand for the stack.
        is_broadcast = any(operand.layout.broadcast for operand in operands.values())
        return Sample(name, operands, data=data, members=() if is_broadcast else tuple(members), axes=SIZES)

    def _joined_layout(self, layout: Layout) -> Layout:
        """On a GPU, torch asserts if groups of rows are column-major."""
        return replace(layout, transposed=False) if self.split == "m" else layout

    def members(self, sample: Sample) -> Sequence[Sample]:
        if sample.members:
            return sample.members
        spans = self.spans(sample)
        blocks = [ceil_div(span.stop - span.start, self.block) if self.block else 1 for span in spans]
        scale_spans = [slice(*pair) for pair in pairwise(np.cumsum([0, *blocks]))] if self.split == "k" else spans
        members = []
        for group, span in enumerate(spans):
            operands = {}
            for key, operand in sample.operands.items():
                if (axis := _JOINED[self.split].get(key)) is not None:
                    part = scale_spans[group] if key.startswith("scale") else span
                    operands[key] = operand.with_bits(operand.bits[(slice(None),) * axis + (part,)])
                elif key != "offs":
                    operands[key] = Operand(
                        operand.bits[group, ...], operand.fmt, replace(operand.layout, batched=False)
                    )
            members.append(Sample(sample.name, operands, data=sample.data, axes=SIZES))
        return members

    def spans(self, sample: Sample) -> list[slice]:
        ends = range(len(sample["a"].bits) + 1) if self.split == "batch" else [0, *sample["offs"].bits.tolist()]
        return [slice(*pair) for pair in pairwise(ends)]
