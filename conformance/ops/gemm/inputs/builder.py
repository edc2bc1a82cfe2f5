"""Builds one input of a GEMM: the operands from a named distribution, with scales and an addend to suit them."""

from dataclasses import dataclass, replace

import numpy as np

from conformance.core.formats import E4M3, FP32
from conformance.core.scaling import TENSOR, Scaling
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.samples import PLAIN, TRANSPOSED, Layout, Operand, Sample, seeded
from conformance.ops.gemm.inputs import distributions
from conformance.ops.gemm.spec import GLOBAL_SCALES, SIZES, GemmSpec
from conformance.reference.compiled import Array

# The layouts of the addend, of a and of b.
Layouts = tuple[Layout, Layout, Layout]
ROW_MAJOR: Layouts = (PLAIN, PLAIN, PLAIN)
AS_IN_A_LINEAR_LAYER: Layouts = (PLAIN, PLAIN, TRANSPOSED)
UNALIGNED: Layouts = (Layout(offset=1), Layout(offset=1), Layout(offset=3))
LAYOUTS: tuple[Layouts, ...] = (
    ROW_MAJOR,
    AS_IN_A_LINEAR_LAYER,
    (TRANSPOSED, TRANSPOSED, PLAIN),
    UNALIGNED,
    (PLAIN, TRANSPOSED, TRANSPOSED),
    (Layout(pad=3), Layout(pad=8), Layout(transposed=True, pad=1)),
    (Layout(step=2), Layout(step=2), PLAIN),
)
_REPEATED = Layout(broadcast=True)
BROADCASTS: tuple[Layouts, ...] = ((_REPEATED, _REPEATED, TRANSPOSED), (PLAIN, PLAIN, _REPEATED))
# A scaled GEMM's operands stay as aligned as cuBLASLt assumes: the rows to 16 bytes, and the start to 256.
_ALIGNED_PADDING, _ALIGNED_OFFSET = 16, 256
# An e4m3 scale that is divided by more would vanish.
_MOST_IN_E4M3 = 16
# The dense probe holds 4096 and 1 in one sum.
_DENSE_PROBE_BITS = 13


@dataclass(frozen=True)
class Builder:
    """Makes samples of one GEMM, inside what the kernel accepts."""

    spec: GemmSpec
    accepts: Accepts

    @property
    def in_whole_blocks(self) -> "Builder":
        return replace(self, accepts=self.accepts.in_whole_blocks)

    @property
    def has_dense_probe(self) -> bool:
        """The probe needs a 64 in both operands, and an accumulator that holds all its bits."""
        spec = self.spec
        holds_64 = spec.a.bits == spec.b.bits >= 8
        return holds_64 and spec.allowance.sums_in_float32 and spec.allowance.precision >= _DENSE_PROBE_BITS

    @property
    def plain_layouts(self) -> Layouts:
        by_column = self.spec.signature == "scaled" or self.spec.weights == "nk"
        return AS_IN_A_LINEAR_LAYER if by_column else ROW_MAJOR

    def layouts(self, wish: Layouts) -> Layouts:
        """The nearest layouts that the signature has."""
        addend, a, b = wish
        if self.accepts.contiguous_only:
            return self.plain_layouts
        if self.spec.signature == "scaled":
            view = Layout(pad=_ALIGNED_PADDING if a.pad or a.step > 1 else 0, offset=_ALIGNED_OFFSET if a.offset else 0)
            return PLAIN, replace(view, broadcast=a.broadcast), replace(view, transposed=True, broadcast=b.broadcast)
        if b.broadcast and self.spec.weights == "nk":
            b = replace(b, transposed=True)
        return addend if self.spec.signature == "addmm" else Layout(offset=addend.offset), a, b

    def sample(
        self,
        fill: str,
        shape: Shape,
        scalars: tuple[float, float] = (1.0, 0.0),
        rank: int = 2,
        layouts: Layouts = AS_IN_A_LINEAR_LAYER,
        seed: int = 0,
        name: str = "",
    ) -> Sample:
        """An input of about this shape. `scalars` are alpha and beta, and `rank` is the addend's."""
        spec, (m, n, k) = self.spec, self.accepts.fit(*shape)
        k = self.accepts.nearest((m, n, k))[2]
        of_addend, of_a, of_b = self.layouts(layouts)
        a, b = distributions.operands(fill, m, n, k, spec.a, spec.b, seed)
        operands = {"a": a.laid_out(of_a), "b": b.laid_out(of_b)} | self._scales(fill, (m, n, k), seed)
        alpha, beta = scalars
        if spec.addend_ranks:
            rank = rank if rank in spec.addend_ranks else spec.addend_ranks[0]
            beta = beta if self._survives_an_addend(fill, rank, k) else 0.0
            addend = self._addend(fill, (m, n)[-rank:], seed).laid_out(
                of_addend if rank == 2 else replace(of_addend, broadcast=False)
            )
            if spec.signature == "addmm":
                operands = {"c": addend, **operands}
            else:
                operands["bias"] = addend if beta else distributions.zeros_like(addend)
        if spec.scale_result:
            operands["scale_result"] = Operand.of(1.0, FP32)
        own_scalars = {"beta": beta, "alpha": alpha} if spec.signature == "addmm" else {}
        return Sample(name or f"{fill} {m}x{n}x{k}", operands, own_scalars, distributions.data_of(fill), axes=SIZES)

    def _survives_an_addend(self, fill: str, rank: int, k: int) -> bool:
        """A probe must stay exact even if the product is rounded to the output type before a bias is added."""
        spec = self.spec
        if fill == "dense":
            return rank == 2 and not spec.allowance.rounds_product
        if fill != "sparse" or not spec.scaling_b:
            return True
        has_one_scale = k <= spec.blocks.length or not spec.blocks.length
        return has_one_scale and spec.allowance.sums_in_float32 and not spec.has_global_scales

    def _addend(self, fill: str, shape: Shape, seed: int) -> Operand:
        rng = seeded("addend", shape, seed)
        values = rng.integers(-8, 9, shape) if distributions.data_of(fill).is_exact else rng.standard_normal(shape)
        return Operand.of(values, self.spec.addend_format)

    def _scales(self, fill: str, shape: Shape, seed: int) -> dict[str, Operand]:
        """They differ in every row, column and block, and keep random results near 8, inside every output type."""
        spec, (m, n, k) = self.spec, shape
        if not spec.scaling_b:
            return {}
        rng, is_probe = seeded("scales", fill, m, n, k, seed), distributions.data_of(fill).is_exact
        scales = {"scale_b": self._drawn(spec.scaling_b, (n, k), is_probe, rng).T}
        if spec.scaling_a:
            typical = 1 if is_probe else k / 32 if fill == "uniform" else k**0.5 / 4
            if spec.blocks.scale_format == E4M3:
                typical = min(typical, _MOST_IN_E4M3)
            scales["scale_a"] = self._drawn(spec.scaling_a, (m, k), is_probe, rng) / 2.0 ** np.frexp(typical)[1]
        operands = {}
        for name, fmt in (("scale_a", spec.a), ("scale_b", spec.b)):
            if name in scales:
                factor = distributions.top_factor(fmt) if fill == "top" else 1
                operands[name] = Operand.of(scales[name] / factor, spec.blocks.scale_format)
        if spec.has_global_scales:
            factors = np.exp2(rng.integers(-2, 1, 2)) if is_probe or spec.power_of_two else rng.uniform(0.3, 1.2, 2)
            # Activations of 16 bits were never quantised, so a kernel need not look at their global scale.
            factors[0] = factors[0] if spec.scaling_a else 1
            operands |= {name: Operand.of(factor, FP32) for name, factor in zip(GLOBAL_SCALES, factors, strict=True)}
        return operands

    def _drawn(self, scaling: Scaling, shape: Shape, is_probe: bool, rng: np.random.Generator) -> Array:
        """The scales of one operand, as [blocks of its rows, blocks of K]."""
        rows, blocks = scaling.grid(shape)
        if is_probe or self.spec.power_of_two or scaling.is_mx:
            # Neighbours always differ, and the first and last block agree so that the dense probe cancels.
            along_k = rng.integers(1, 4, (rows, blocks)).cumsum(1)
            if is_probe and not self.spec.allowance.sums_in_float32:
                along_k[:] = 0  # partial sums of 16 bits are exact only under one scale
            exponents = (rng.integers(1, 4, (rows, 1)).cumsum(0) + along_k) % 4
            exponents[:, -1] = exponents[:, 0] if blocks > 4 else exponents[:, -1]
            scales = np.exp2(exponents - 2.0)
        else:
            scales = np.exp2(rng.uniform(-2, 1, (rows, blocks)))
        if scaling.block != TENSOR.block:
            return np.asarray(scales)
        # Under a lone scale of 1, a kernel could ignore it.
        return np.asarray(scales[0, 0] / 4 if scales[0, 0] == 1 else scales[0, 0])
