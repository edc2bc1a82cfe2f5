"""The description of a GEMM kernel: its operands, their scales, and how the kernel takes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from conformance.arguments.tensors import torch_dtype
from conformance.core.formats import BF16, Format
from conformance.core.scaling import ROW, TENSOR, Scaling
from conformance.core.sizes import Shape
from conformance.engine.gathered import Gathered
from conformance.engine.harness import Call
from conformance.engine.samples import PLAIN, TRANSPOSED, Operand, Sample
from conformance.ops.gemm.flags import Flags
from conformance.reference.compiled import Array
from conformance.reference.gemm import CodedGemm, Gemm
from conformance.reference.tiles import to_tiles
from conformance.tensorcore.allowance import Allowance

M, N, K = range(3)
# Where a sample has M, N and K, also in a batched or grouped product.
SIZES = {"m": ("a", -2), "n": ("b", -1), "k": ("a", -1)}
GLOBAL_SCALES = ("global_scale_a", "global_scale_b")
# For each of M, N and K, the indices to keep, or None to keep them all.
Selection = Sequence[Array | None]


@dataclass(frozen=True, kw_only=True)
class GemmSpec:
    """One product, `scale_result * (alpha * (a * scale_a) @ (b * scale_b) + beta * addend)`, with parts left out.

    A sample holds a as [M, K], b as [K, N], scale_a as [blocks of M, blocks of K] and scale_b as [blocks of K,
    blocks of N], whatever form the kernel takes them in. A scale for a whole tensor has no axes.
    """

    # "given" is a result that the caller already has, whose scales are spelled out for every row and column.
    signature: Literal["addmm", "matmul", "scaled", "given"]
    a: Format
    b: Format
    out: Format
    allowance: Allowance
    # Each block is (rows of a or columns of b, terms of K). None for an operand without scales.
    scaling_a: Scaling | None = None
    scaling_b: Scaling | None = None
    # The ranks that the addend may have. Empty if there is none.
    addend_ranks: tuple[int, ...] = ()
    flags: Flags = field(default_factory=Flags)
    fast_accum: bool = False
    weights: str = "kn"
    scale_result: bool = False
    power_of_two: bool = False
    # Real quantisers leave anything in the rows that pad swizzled scales, so they hold NaN unless this is off.
    stale_padding: bool = True

    @property
    def addend(self) -> str:
        """The name of the addend among the operands."""
        return "c" if self.signature in ("addmm", "given") else "bias"

    @property
    def addend_format(self) -> Format:
        if not self.scaling_b:
            return self.a
        return self.out if self.out.bits == 16 else BF16

    @property
    def scalings(self) -> dict[str, Scaling]:
        """The scaling of each scale operand that there is."""
        return {
            name: scaling for name, scaling in (("scale_a", self.scaling_a), ("scale_b", self.scaling_b)) if scaling
        }

    @property
    def blocks(self) -> Scaling:
        """How K is cut into blocks, and the format of their scales."""
        finest = max(self.scalings.values(), key=lambda scaling: scaling.length, default=ROW)
        return Scaling((1, finest.block[1]), finest.scale_format)

    @property
    def has_global_scales(self) -> bool:
        return bool(self.scaling_b and self.scaling_b.outer)

    def rows_per_scale(self, name: str) -> int:
        return self.scalings.get(name, ROW).block[0] or 1

    def whole_blocks(self) -> Shape:
        """The multiples of M, N and K that cuBLAS needs, and that make whole blocks."""
        if not self.scaling_b:
            return 1, 1, 1
        has_float_blocks = self.blocks.length and self.blocks.scale_format.bits > 8
        m = math.lcm(4 if has_float_blocks else 1, self.rows_per_scale("scale_a"))
        k = math.lcm(32 if self.blocks.scale_format.narrow else 16, self.blocks.length or 1)
        return m, math.lcm(16, self.rows_per_scale("scale_b")), k

    def _axes(self, name: str, rank: int) -> Sequence[tuple[int, int | None]]:
        """For each axis of an operand: the size that it runs along, and how much an entry covers (None for all)."""
        if name in self.scalings:
            rows, terms = self.scalings[name].block
            return ((M, rows), (K, terms))[:rank] if name == "scale_a" else ((K, terms), (N, rows))[:rank]
        if name == self.addend:
            return ((M, 1), (N, 1))[2 - rank :]
        return {"a": ((M, 1), (K, 1)), "b": ((K, 1), (N, 1))}.get(name, ())

    def selected(self, sample: Sample, selection: Selection) -> Sample:
        """The product of these rows, columns and terms. Indices that share a scale must stay together."""
        operands = {}
        for name, operand in sample.operands.items():
            indices: list[Array | None] = []
            for size, span in self._axes(name, len(operand.shape)):
                chosen = selection[size]
                if chosen is None or span is None:
                    indices.append(None)
                else:
                    indices.append(chosen if span == 1 else chosen[::span] // span)
            operands[name] = _taken(operand, indices)
        return sample.with_operands(**operands)

    def coded(self, sample: Sample) -> CodedGemm:
        """The sample as one plain product."""
        operands, scalars = sample.operands, sample.scalars
        gemm = Gemm(sample["a"].bits, sample["b"].bits, self.a, self.b, self.out)
        addend, scale_result = operands.get(self.addend), operands.get("scale_result")
        global_factor = math.prod(float(operands[name].values) for name in GLOBAL_SCALES if name in operands)
        gemm = replace(
            gemm,
            alpha=scalars.get("alpha", 1.0) * global_factor,
            beta=scalars.get("beta", 1.0),
            addend=np.broadcast_to(addend.bits, gemm.shape) if addend else None,
            scale_result=float(scale_result.values) if scale_result else scalars.get("scale_result", 1.0),
        )
        if "scale_b" in operands:
            gemm = self._with_scales(gemm, sample)
        return CodedGemm(gemm, addend.fmt if addend and addend.fmt else self.out)

    def _with_scales(self, gemm: Gemm, sample: Sample) -> Gemm:
        m, n = gemm.shape
        scale_a = np.atleast_2d(sample["scale_a"].values) if "scale_a" in sample.operands else np.ones((1, 1))
        scale_a = scale_a.repeat(self.rows_per_scale("scale_a"), 0)[:m]
        scale_b = np.atleast_2d(sample["scale_b"].values).repeat(self.rows_per_scale("scale_b"), 1)[:, :n]
        blocks = max(scale_a.shape[1], len(scale_b))
        scale_a, scale_b = np.broadcast_to(scale_a, (m, blocks)), np.broadcast_to(scale_b, (blocks, n))
        return replace(gemm, scale_a=scale_a, scale_b=scale_b, scaling=self.blocks)

    def gemm(self, sample: Sample) -> Gemm:
        return self.coded(sample).decoded()

    def scale_as_passed(self, name: str, scale: Operand) -> Operand:
        """A scale operand in the layout that the kernel takes."""
        scaling = self.scalings[name]
        if scaling.block == TENSOR.block:
            return scale
        if scaling.is_tiled:
            rows = scale.bits if name == "scale_a" else scale.bits.T
            unused = scaling.scale_format.nan_code if self.stale_padding else 0
            return Operand(to_tiles(rows, scaling.layout, unused), scale.fmt)
        blocks_innermost = scaling.layout == "linear"
        scale = scale.laid_out(PLAIN if blocks_innermost == (name == "scale_a") else TRANSPOSED)
        if name == "scale_b" and self.weights == "nk":
            return scale.turned()
        return scale if scaling.length else scale.laid_out(PLAIN)

    def call(self, sample: Sample) -> Call:
        """The arguments, in the order of the signature."""
        rest: dict[str, Any] = dict(sample.operands)
        if self.signature == "addmm":
            return Call(rest, sample.scalars)
        a, b = rest.pop("a"), rest.pop("b")
        args = {"a": a, "b": b.turned() if self.weights == "nk" else b}
        if self.signature != "scaled":
            return Call(args, {**sample.scalars, **rest})
        for name in ("scale_a", "scale_b"):
            args[name] = self.scale_as_passed(name, rest.pop(name)) if name in rest else None
        return Call(args, {"out_dtype": torch_dtype(self.out.name), "use_fast_accum": self.fast_accum, **rest})


def _taken(operand: Operand, indices: Sequence[Array | None]) -> Operand:
    """These entries along each axis."""
    if all(index is None for index in indices):
        return operand
    if len(indices) == 2:
        return Gathered(operand, *indices)
    return operand.with_bits(operand.bits[indices[0]])
