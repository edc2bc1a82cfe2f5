"""Known wrong ways to multiply matrices.

A mistake of structure is another exact problem, and fits if every output is right for that problem. A narrow
accumulator is a simulation, and fits only if it gives the subject's own wrong bits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance.checks.gemm_layers import judge_gemm, within
from conformance.checks.statistics import relative_errors
from conformance.formats import BF16, FP16, FP32, MX_BLOCK, Format
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.mx import swizzle_scales, unswizzle_scales
from conformance.reference.rounding import encode, rounded, spacing, truncated
from conformance.tensorcore.allowance import SCALAR_FMA, Allowance
from conformance.tensorcore.bounds import error_bound
from conformance.tensorcore.plans import Plan, compute, round_output, to_tf32

Rewrite = Callable[[Gemm], Gemm]


@dataclass(frozen=True)
class Product:
    gemm: Gemm
    got: Array
    kind: str
    wrong: bool


@dataclass(frozen=True)
class GemmDiagnosis:
    """`witnesses` are results on inputs chosen to tell accumulators apart."""

    allowance: Allowance
    products: Sequence[Product]
    witnesses: Callable[[], Sequence[Product]]

    def cause(self) -> str | None:
        products = sorted(self.products, key=lambda each: (not each.wrong, each.gemm.a.size * each.gemm.shape[1]))
        # Under a loose allowance a small fault would pass as any other small fault.
        strict = replace(self.allowance, output_partials=False, fp16_accumulation=False)
        for allowance, rewrites in ((self.allowance, _structural()), (strict, _narrowed_operands())):
            for phrase, rewrite in rewrites:
                if all(_right_for(rewrite(each.gemm), allowance, each) for each in products):
                    return phrase
        if any(_mostly_truncated(each) for each in products) and all(_truncates(each, strict) for each in products):
            return "truncates its output instead of rounding it"
        witnesses = [each for each in self.witnesses() if each.wrong]
        for phrase, plan in _narrow_sums(self.allowance, products[0].gemm.out) if witnesses else ():
            if all(_same_bits(each, plan) for each in witnesses) and all(_as_wrong(each, plan) for each in products):
                return phrase
        return None


def _right_for(gemm: Gemm, allowance: Allowance, product: Product) -> bool:
    layers = judge_gemm(gemm, allowance, encode(product.got, gemm.out), product.kind)
    return not any(each.wrong.any() for each in layers)


def _truncates(product: Product, allowance: Allowance) -> bool:
    gemm = product.gemm
    bound = error_bound(gemm, allowance)
    right = within(gemm, allowance, product.got, bound, lambda x, out: round_output(truncated(x, out), out))
    return bool(right.all())


def _mostly_truncated(product: Product) -> bool:
    """Direct evidence, since under a wide bound any small error would also pass as truncation."""
    exact, out = product.gemm.exact, product.gemm.out
    telling = np.isfinite(exact) & (truncated(exact, out) != rounded(exact, out))
    return bool(telling.sum() >= 16 and np.mean((product.got == truncated(exact, out))[telling]) >= 0.9)


def _same_bits(product: Product, plan: Callable[[int], Plan]) -> bool:
    return bool(np.mean(compute(product.gemm, plan(product.gemm.k)) == product.got) >= 0.98)


def _as_wrong(product: Product, plan: Callable[[int], Plan]) -> bool:
    """On rounded data one early difference changes later bits, so there only the error's size must agree."""
    if not product.wrong:
        return True
    gemm, simulated = product.gemm, compute(product.gemm, plan(product.gemm.k))
    if np.mean(np.isfinite(simulated) != np.isfinite(product.got)) > 0.02:
        return False
    # The epilogue may work in the narrow type too, which is worth up to three more roundings.
    epilogue = 3 * gemm.out.unit_roundoff * (np.abs(gemm.alpha * gemm.product) + np.abs(gemm.scaled_addend))
    slack = np.linalg.norm(relative_errors(gemm, gemm.exact + epilogue))
    return bool(
        np.linalg.norm(relative_errors(gemm, product.got))
        <= 3 * np.linalg.norm(relative_errors(gemm, simulated)) + slack
    )


def _narrow_sums(allowance: Allowance, out: Format) -> Iterator[tuple[str, Callable[[int], Plan]]]:
    native = replace(allowance.native_plan, accumulator=FP32)

    def constant(plan: Plan) -> Callable[[int], Plan]:
        return lambda k: plan

    def split(count: int, partials: str, tile: int, k: int) -> Plan:
        return replace(native, splits=count, partials=partials, tile=tile or max(-(-k // count), 1))

    def chunked(length: int, k: int) -> Plan:
        return replace(native, splits=max(-(-k // length), 1), partials="output", tile=length)

    if allowance.promotion:
        yield ("never moves its sum to float32, as with fast accumulation", constant(replace(native, promotion=None)))
    if out != FP32:
        yield (
            "rounds the product to the output type before it adds the addend",
            constant(replace(native, partials="output")),
        )
    for name, accumulator in (("bf16", BF16), ("fp16", FP16)):
        for length in (1, 2, 4, 8, 16, 32, 64, 128, 256):
            adder = SCALAR_FMA.model_copy(update={"block_length": length})
            plan = Plan(adder, accumulator, native_mx=True)
            yield f"accumulates in {name}", constant(plan)
            if length >= 16:
                yield f"accumulates in {name}", constant(replace(plan, scale_first=True))
    phrase = f"keeps split-K partial sums in the output type, {out.name}"
    for count in range(2, 33) if out != FP32 else ():
        for partials in ("output", "in-place"):
            yield from ((phrase, partial(split, count, partials, tile)) for tile in (0, 128))
    yield from ((phrase, partial(chunked, length)) for length in (32, 64, 128, 256, 512) if out != FP32)


def _narrowed_operands() -> Iterator[tuple[str, Rewrite]]:
    def convert(change: Callable[[Array], Array], gemm: Gemm) -> Gemm:
        return replace(gemm, a=change(gemm.a), b=change(gemm.b))

    def dequantized(fmt: Format, gemm: Gemm) -> Gemm:
        a, b = (rounded(each, fmt) for each in gemm.with_scales(gemm.a, gemm.b))
        return replace(gemm, a=a, b=b, a_format=fmt, b_format=fmt, scale_a=None, scale_b=None, scale_block=0)

    for rule in ("truncate", "nearest"):
        yield "cuts its operands to TF32", partial(convert, partial(to_tf32, rule=rule))
    yield (
        "cuts its operands to TF32",
        partial(convert, lambda x: np.rint(x / spacing(x, FP32) / 2**13) * spacing(x, FP32) * 2**13),
    )
    for name, fmt in (("bf16", BF16), ("fp16", FP16)):
        yield f"rounds its operands to {name}", partial(dequantized, fmt)
    yield (
        "flushes subnormals among its operands to zero",
        lambda g: replace(
            g, a=g.a * (np.abs(g.a) >= g.a_format.min_normal), b=g.b * (np.abs(g.b) >= g.b_format.min_normal)
        ),
    )
    for name, fmt in (("fp16", FP16), ("bf16", BF16)):
        yield (
            f"rounds alpha and beta to {name}",
            partial(
                lambda fmt, g: replace(g, alpha=float(rounded(g.alpha, fmt)), beta=float(rounded(g.beta, fmt))), fmt
            ),
        )


def _structural() -> Iterator[tuple[str, Rewrite]]:
    def keep_terms(count: Callable[[int], int], gemm: Gemm) -> Gemm:
        kept = max(count(gemm.k), 0)
        return replace(gemm, a=gemm.a[:, :kept], b=gemm.b[:kept])

    yield "ignores alpha", lambda g: replace(g, alpha=1.0)
    yield "ignores the addend", lambda g: replace(g, addend=None)
    yield "ignores beta", lambda g: replace(g, beta=1.0)
    yield "ignores beta", lambda g: replace(g, beta=float(g.beta != 0))
    yield "ignores alpha and beta", lambda g: replace(g, alpha=1.0, beta=1.0)
    yield "ignores alpha and beta", lambda g: replace(g, alpha=1.0, beta=float(g.beta != 0))
    yield "swaps alpha and beta", lambda g: replace(g, alpha=g.beta, beta=g.alpha)
    yield "applies alpha to the addend too", lambda g: replace(g, beta=g.alpha * g.beta)
    yield (
        "reads the addend when beta is 0, so NaN gets through",
        lambda g: g if g.addend is None else replace(g, addend=g.beta * g.addend, beta=1.0),
    )
    yield "ignores scale_result", lambda g: replace(g, scale_result=1.0)
    yield (
        "divides by scale_result instead of multiplying",
        lambda g: replace(g, scale_result=1 / (g.scale_result or 1)),
    )
    yield "drops the last term", partial(keep_terms, lambda k: k - 1)
    for width in (64, 32, 16, 128, 8, 256, 4, 2, 512):
        yield (f"drops the last K mod {width} terms", partial(keep_terms, partial(lambda w, k: k - k % w, width)))
    for phrase, change in _scale_mistakes():
        for sides in ((0, 1), (0,), (1,)):
            only = "" if len(sides) == 2 else f" (scale_{'ab'[sides[0]]} only)"
            yield phrase + only, partial(_with_scales, change, sides)


def _with_scales(change: Callable[[Array], Array], sides: tuple[int, ...], gemm: Gemm) -> Gemm:
    """`change` sees either operand's scales as [rows, blocks]."""
    if gemm.scale_a is None or gemm.scale_b is None:
        return gemm
    a, b = (change(scale) if side in sides else scale for side, scale in enumerate((gemm.scale_a, gemm.scale_b.T)))
    return replace(gemm, scale_a=a, scale_b=b.T) if gemm.scale_block == MX_BLOCK or change not in _MX_ONLY else gemm


def _as_if_swizzled(scale: Array) -> Array:
    """Linear memory, read through the swizzled index. Past its end the scales are taken to be code 0."""
    flat = np.full(swizzle_scales(scale).size, 2.0**-127)
    flat[: scale.size] = scale.ravel()
    return unswizzle_scales(flat, *scale.shape)


def _as_if_swizzled_padded(scale: Array) -> Array:
    padding = [(0, -size % tile) for size, tile in zip(scale.shape, (128, 4), strict=True)]
    return unswizzle_scales(np.pad(scale, padding, constant_values=2.0**-127), *scale.shape)


def _as_if_swizzled_wrapping(scale: Array) -> Array:
    return unswizzle_scales(np.resize(scale, swizzle_scales(scale).size), *scale.shape)


def _as_if_linear(scale: Array) -> Array:
    return np.asarray(np.maximum(swizzle_scales(scale), 2.0**-127)[: scale.size].reshape(scale.shape))


def _as_if_linear_padded(scale: Array) -> Array:
    memory = np.maximum(swizzle_scales(scale), 2.0**-127).reshape(-1, -(-scale.shape[1] // 4) * 4)
    return np.asarray(memory[: len(scale), : scale.shape[1]])


_MX_ONLY = {
    _as_if_swizzled: "reads linear scales as swizzled",
    _as_if_swizzled_padded: "reads linear scales as swizzled",
    _as_if_swizzled_wrapping: "reads linear scales as swizzled",
    _as_if_linear: "reads swizzled scales as linear",
    _as_if_linear_padded: "reads swizzled scales as linear",
}


def _scale_mistakes() -> Iterator[tuple[str, Callable[[Array], Array]]]:
    yield "ignores the scales", np.ones_like
    yield "divides by the scales instead of multiplying", np.reciprocal
    yield "keeps only the exponent of each scale", lambda scale: np.ldexp(0.5, np.frexp(scale)[1])
    yield "uses the first row's scales for every row", lambda scale: np.broadcast_to(scale[:1], scale.shape)
    yield ("uses the first block's scales for all of K", lambda scale: np.broadcast_to(scale[:, :1], scale.shape))
    yield "reads its block scales transposed", lambda scale: scale.T.reshape(scale.shape)
    yield "reads its block scales transposed", lambda scale: scale.reshape(scale.shape[::-1]).T
    yield from ((phrase, change) for change, phrase in _MX_ONLY.items())
