"""One description of every matrix product we judge, and its float64 value."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.core.formats import Format
from conformance.core.scaling import ROW, Scaling
from conformance.core.sizes import ceil_div
from conformance.reference.compiled import Array, kernel
from conformance.reference.rounding import values_of

Index = Array | slice
# Up to this many multiplies, BLAS saves little. Its threads would then spin, and slow the kernel's next calls.
_SMALL_PRODUCT = 1 << 23


def _matmul(a: Array, b: Array) -> Array:
    if a.size * b.shape[1] > _SMALL_PRODUCT:
        return np.asarray(a @ b)
    return np.asarray(np.einsum("mk,nk->mn", np.ascontiguousarray(a), np.ascontiguousarray(b.T)))


def _scaled(rows: Array, scales: Array, block: int) -> Array:
    """Each block of each row times its scale, without a copy of the scales that is as large as the rows."""
    result, grid = np.empty(rows.shape), (len(rows), ceil_div(rows.shape[1], block))
    scales = np.broadcast_to(scales[:, : grid[1]], grid)
    _scale_blocks(np.require(rows, np.float64, ["C", "W"]), np.require(scales, np.float64, ["C", "W"]), block, result)
    return result


@kernel
def _scale_blocks(rows: Array, scales: Array, block: int, result: Array) -> None:
    for i in range(len(rows)):
        for start in range(0, rows.shape[1], block):
            source, target = rows[i, start : start + block], result[i, start : start + block]
            scale = scales[i, start // block]
            for j in range(len(source)):
                target[j] = source[j] * scale


def crossing(array: Array, rows: Index, cols: Index) -> Array:
    """The entries where these rows and columns cross."""
    if isinstance(rows, slice) or isinstance(cols, slice):
        return array[rows, cols]
    return np.asarray(array[np.ix_(rows, cols)])


@dataclass(frozen=True, eq=False)
class Gemm:
    """scale_result * (alpha * (a * scale_a) @ (b * scale_b) + beta * addend), rounded to `out`.

    Arrays hold float64 values. The addend is [M, N]. `scale_a` is [M, blocks] and `scale_b` is [blocks, N];
    `scaling` says how much of K a block covers, and in which format the scales came.
    """

    a: Array
    b: Array
    a_format: Format
    b_format: Format
    out: Format
    alpha: float = 1.0
    beta: float = 1.0
    addend: Array | None = None
    scale_a: Array | None = None
    scale_b: Array | None = None
    scaling: Scaling = ROW
    scale_result: float = 1.0

    @property
    def k(self) -> int:
        return int(self.a.shape[1])

    @property
    def scale_block(self) -> int:
        """How much of K one scale covers. 0 stands for all of it."""
        return self.scaling.length

    @property
    def shape(self) -> tuple[int, int]:
        return self.a.shape[0], self.b.shape[1]

    def with_scales(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Arrays shaped like the operands, times the operands' scales."""
        if self.scale_a is None or self.scale_b is None:
            return a, b
        if not self.scale_block:
            with np.errstate(invalid="ignore"):
                return a * self.scale_a, b * self.scale_b
        return _scaled(a, self.scale_a, self.scale_block), _scaled(b.T, self.scale_b.T, self.scale_block).T

    @cached_property
    def scaled_addend(self) -> Array:
        """beta = 0 ignores the addend, NaN included."""
        if self.addend is None or self.beta == 0:
            return np.zeros(self.shape)
        return self.beta * self.addend

    @cached_property
    def product(self) -> Array:
        with np.errstate(invalid="ignore"):
            return _matmul(*self.with_scales(self.a, self.b))

    @cached_property
    def exact(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(self.scale_result * (self.alpha * self.product + self.scaled_addend))

    @cached_property
    def product_magnitude(self) -> Array:
        """The sum of |a||b|. A subnormal counts as the smallest normal, which is how tensor cores align it."""
        a, b = self.with_scales(_aligned(self.a, self.a_format), _aligned(self.b, self.b_format))
        with np.errstate(invalid="ignore"):
            return _matmul(np.abs(a, out=a), np.abs(b, out=b))

    @cached_property
    def magnitude(self) -> Array:
        """T: the size of everything that is added up for each output. Every error is measured against it."""
        with np.errstate(invalid="ignore"):
            terms = abs(self.alpha) * self.product_magnitude + np.abs(self.scaled_addend)
            return np.asarray(abs(self.scale_result) * terms)

    @cached_property
    def size(self) -> Array:
        """The root of the summed squares of each output's terms and of its value. Real errors scale with it."""
        a, b = self.with_scales(_aligned(self.a, self.a_format), _aligned(self.b, self.b_format))
        with np.errstate(all="ignore"):
            terms = self.alpha**2 * _matmul(np.square(a, out=a), np.square(b, out=b)) + self.scaled_addend**2
            return np.asarray(np.sqrt(self.scale_result**2 * terms + self.exact**2))

    def select(self, rows: Index, cols: Index) -> "Gemm":
        return replace(
            self,
            a=self.a[rows],
            b=self.b[:, cols],
            addend=None if self.addend is None else crossing(self.addend, rows, cols),
            scale_a=None if self.scale_a is None else self.scale_a[rows],
            scale_b=None if self.scale_b is None else self.scale_b[:, cols],
        )

    def reordered(self, rng: np.random.Generator) -> "Gemm":
        """The same sum in another k order. Terms stay inside their scale blocks."""
        keys = rng.random(self.k) + (np.arange(self.k) // self.scale_block if self.scale_block else 0)
        order = np.argsort(keys)
        return replace(self, a=self.a[:, order], b=self.b[order])


@dataclass(frozen=True, eq=False)
class CodedGemm:
    """A product that may be too large to decode at once. In `codes`, a, b and the addend are still codes."""

    codes: Gemm
    addend_format: Format

    def select(self, rows: Index, cols: Index) -> Gemm:
        part = self.codes.select(rows, cols)
        addend = None if part.addend is None else values_of(part.addend, self.addend_format)
        return replace(part, a=values_of(part.a, part.a_format), b=values_of(part.b, part.b_format), addend=addend)

    def decoded(self) -> Gemm:
        return self.select(slice(None), slice(None))


def _aligned(x: Array, fmt: Format) -> Array:
    magnitude: Array = np.abs(x)
    _raise_to(magnitude.ravel("K"), fmt.min_normal)
    return magnitude


@kernel
def _raise_to(magnitudes: Array, least: float) -> None:
    for i in range(len(magnitudes)):
        magnitudes[i] = least if (magnitudes[i] > 0) & (magnitudes[i] < least) else magnitudes[i]
