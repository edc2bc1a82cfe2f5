"""Mistakes that turn a GEMM into another exact problem. One fits if every output is right for that problem."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance.core.formats import BF16, FP16, TF32, Format
from conformance.core.scaling import ROW
from conformance.reference import tiles
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import nearest, rounded
from conformance.reference.tiles import swizzle_scales, unswizzle_scales
from conformance.tensorcore.plans import to_tf32

Mistakes = Iterator[tuple[str, Callable[[Gemm], Gemm]]]
# Takes either operand's scales as [rows, blocks]. NaN marks one read from padding or from beyond the tensor.
ScaleChange = Callable[[Array], Array]


def structural() -> Mistakes:
    def keep_terms(count: Callable[[int], int], gemm: Gemm) -> Gemm:
        kept = max(count(gemm.k), 0)
        return replace(gemm, a=gemm.a[:, :kept], b=gemm.b[:kept])

    def reads_addend(gemm: Gemm) -> Gemm:
        return gemm if gemm.addend is None else replace(gemm, addend=gemm.beta * gemm.addend, beta=1.0)

    yield "leaves out the whole product", partial(keep_terms, lambda k: 0)
    yield "ignores alpha", lambda g: replace(g, alpha=1.0)
    yield "ignores the addend", lambda g: replace(g, addend=None)
    yield "ignores beta", lambda g: replace(g, beta=1.0)
    yield "ignores beta", lambda g: replace(g, beta=float(g.beta != 0))
    yield "ignores alpha and beta", lambda g: replace(g, alpha=1.0, beta=1.0)
    yield "ignores alpha and beta", lambda g: replace(g, alpha=1.0, beta=float(g.beta != 0))
    yield "swaps alpha and beta", lambda g: replace(g, alpha=g.beta, beta=g.alpha)
    yield "applies alpha to the addend too", lambda g: replace(g, beta=g.alpha * g.beta)
    yield "reads the addend when beta is 0, so NaN gets through", reads_addend
    yield "ignores alpha, and reads the addend when beta is 0", lambda g: reads_addend(replace(g, alpha=1.0))
    yield "ignores scale_result", lambda g: replace(g, scale_result=1.0)
    yield "divides by scale_result instead of multiplying", lambda g: replace(g, scale_result=1 / (g.scale_result or 1))
    yield "drops the last term", partial(keep_terms, lambda k: k - 1)
    for width in (64, 32, 16, 128, 8, 256, 4, 2, 512):
        yield f"drops the last K mod {width} terms", partial(keep_terms, partial(lambda w, k: k - k % w, width))
    for changes, mx_only in ((_scale_values(), False), (_mx_layouts(), True)):
        for phrase, change in changes:
            yield phrase, WrongScales(change, change, mx_only)
            yield f"{phrase} (scale_a only)", WrongScales(change, np.asarray, mx_only)
            yield f"{phrase} (scale_b only)", WrongScales(np.asarray, change, mx_only)


TF32_OPERANDS = "cuts its operands to TF32"


def narrowed_operands() -> Mistakes:
    def convert(change: Callable[[Array], Array], gemm: Gemm) -> Gemm:
        return replace(gemm, a=change(gemm.a), b=change(gemm.b))

    def dequantized(fmt: Format, gemm: Gemm) -> Gemm:
        a, b = (rounded(each, fmt) for each in gemm.with_scales(gemm.a, gemm.b))
        return replace(gemm, a=a, b=b, a_format=fmt, b_format=fmt, scale_a=None, scale_b=None, scaling=ROW)

    def flushed(g: Gemm) -> Gemm:
        a, b = (x * (np.abs(x) >= fmt.min_normal) for x, fmt in ((g.a, g.a_format), (g.b, g.b_format)))
        return replace(g, a=a, b=b)

    def narrow_scalars(fmt: Format, g: Gemm) -> Gemm:
        return replace(g, alpha=float(rounded(g.alpha, fmt)), beta=float(rounded(g.beta, fmt)))

    for rule in ("truncate", "nearest"):
        yield TF32_OPERANDS, partial(convert, partial(to_tf32, rule=rule))
    yield "cuts its operands to TF32", partial(convert, partial(nearest, fmt=TF32))
    yield "flushes subnormals among its operands to zero", flushed
    for name, fmt in (("bf16", BF16), ("fp16", FP16)):
        yield f"rounds its operands to {name}", partial(dequantized, fmt)
        yield f"rounds alpha and beta to {name}", partial(narrow_scalars, fmt)


@dataclass(frozen=True)
class WrongScales:
    for_a: ScaleChange
    for_b: ScaleChange
    mx_only: bool

    def __call__(self, gemm: Gemm) -> Gemm:
        if gemm.scale_a is None or gemm.scale_b is None or (self.mx_only and not gemm.scaling.scale_format.narrow):
            return gemm
        return replace(gemm, scale_a=self.for_a(gemm.scale_a), scale_b=self.for_b(gemm.scale_b.T).T)


def _scale_values() -> Iterator[tuple[str, ScaleChange]]:
    yield "ignores the scales", np.ones_like
    yield "divides by the scales instead of multiplying", np.reciprocal
    yield "keeps only the exponent of each scale", lambda scale: np.ldexp(0.5, np.frexp(scale)[1])
    yield "uses the first row's scales for every row", lambda scale: np.broadcast_to(scale[:1], scale.shape)
    yield "uses the first block's scales for all of K", lambda scale: np.broadcast_to(scale[:, :1], scale.shape)
    yield "reads its block scales transposed", lambda scale: scale.T.reshape(scale.shape)
    yield "reads its block scales transposed", lambda scale: scale.reshape(scale.shape[::-1]).T


def _mx_layouts() -> Iterator[tuple[str, ScaleChange]]:
    def padded(scale: Array) -> Array:
        return tiles.padded(scale, filler=np.nan)

    def packed_as_swizzled(scale: Array) -> Array:
        memory = np.pad(scale.ravel(), (0, padded(scale).size - scale.size), constant_values=np.nan)
        return unswizzle_scales(memory, *scale.shape)

    def as_packed(scale: Array) -> Array:
        return swizzle_scales(padded(scale))[: scale.size].reshape(scale.shape)

    def as_padded(scale: Array) -> Array:
        return swizzle_scales(padded(scale)).reshape(padded(scale).shape)[: len(scale), : scale.shape[1]]

    yield "reads linear scales as swizzled", packed_as_swizzled
    yield "reads linear scales as swizzled", lambda scale: unswizzle_scales(padded(scale), *scale.shape)
    yield "reads swizzled scales as linear", as_packed
    yield "reads swizzled scales as linear", as_padded
