"""Finds the known fault, if there is one, that explains all the results of a GEMM."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from conformance.core.formats import BF16, FP16, FP32, Format
from conformance.core.sizes import ceil_div, round_up
from conformance.engine.samples import Data
from conformance.ops.gemm.diagnose import mistakes
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.excuses import within
from conformance.ops.gemm.judge.result import Result
from conformance.ops.gemm.judge.statistics import relative_errors
from conformance.ops.shared.narrow_sums import BF16_SUM, FP16_SUM, NARROW_PARTIALS, NO_PROMOTION
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import encode, f32, rounded, truncated
from conformance.tensorcore.allowance import SCALAR_FMA, Allowance
from conformance.tensorcore.bounds import error_bound
from conformance.tensorcore.plans import Plan, compute, round_output

LATE_ADDEND = "rounds the product to the output type before it adds the addend"
# The plan for a given K.
Planner = Callable[[int], Plan]
# A simulation sums in its own order, so now and then it lands on the other side of a rounding.
_AGREEMENT = 0.95
# A share of fewer outputs than these could be reached by chance.
_FEWEST_TO_MATCH, _FEWEST_TO_COMPARE = 64, 16
# The search for the length of split-K parts sums in float64, so it agrees less often than a model of the adder.
_AGREEMENT_OF_PARTS, _MOST_PARTS, _SHORTEST_TILE, _MOST_SEARCHED = 0.85, 32, 8, 8


@dataclass(frozen=True)
class Product:
    """`origin` is for a part of a large result: the whole problem, as codes, and the part's rows and columns."""

    gemm: Gemm
    got: Array
    data: Data
    wrong: Array
    origin: tuple[Gemm, Array, Array] | None = None

    def mistaken(self, mistake: Callable[[Gemm], Gemm]) -> Gemm:
        """Which scale a wrong layout reads depends on the whole array of scales."""
        if self.origin is None or not isinstance(mistake, mistakes.WrongScales):
            return mistake(self.gemm)
        whole, rows, cols = self.origin
        changed = mistake(replace(whole, a=whole.a[:, :0], b=whole.b[:0], addend=None)).select(rows, cols)
        return replace(self.gemm, scale_a=changed.scale_a, scale_b=changed.scale_b)

    def corner(self) -> tuple[Array, Array]:
        """A few rows and columns with the most wrong outputs. A candidate is tried there first, and most fail."""
        rows = np.argsort(-self.wrong.sum(axis=1), kind="stable")[:8]
        return rows, np.argsort(-self.wrong[rows].sum(axis=0), kind="stable")[:8]

    def select(self, rows: Array, cols: Array) -> "Product":
        return Product(self.gemm.select(rows, cols), self.got[rows][:, cols], self.data, self.wrong[rows][:, cols])

    def under(self, allowance: Allowance) -> Result:
        return Result(self.gemm, allowance, encode(self.got, self.gemm.out), self.data)

    def matches(self, simulated: Array, agreement: float = _AGREEMENT) -> bool:
        """Whether a simulation gives the same bits, on the wrong outputs in particular."""
        same = (simulated == self.got) | (np.isnan(simulated) & np.isnan(self.got))
        return all(part.mean() >= agreement for part in (same, same[self.wrong]) if part.size)


@dataclass(frozen=True)
class GemmDiagnosis:
    """`probes` gives results on inputs chosen to tell accumulators apart."""

    allowance: Allowance
    products: Sequence[Product]
    probes: Callable[[], Sequence[Product]]

    def cause(self) -> str | None:
        products = sorted(self.products, key=lambda each: (not each.wrong.any(), each.gemm.a.size * each.got.shape[1]))
        # Under a loose allowance a small fault would pass as any other small fault.
        strict = replace(self.allowance, output_partials=False, fp16_accumulation=False)
        where = products[0].corner()
        corner = products[0].select(*where)
        for allowance, candidates in (
            (self.allowance, mistakes.structural()),
            (strict, mistakes.narrowed_operands()),
        ):
            for phrase, mistake in candidates:
                if _brings_nearer(products[0].mistaken(mistake).select(*where), corner) and _explains(
                    mistake, allowance, products
                ):
                    return phrase
        if any(map(_mostly_truncated, products)) and all(_may_be_truncated(each, strict) for each in products):
            return "truncates its output instead of rounding it"
        # Only the wrong results count, since a library picks its epilogue by shape and layout.
        large = [each for each in products if each.wrong.any() and each.got.size >= _FEWEST_TO_MATCH]
        has_addend = any(each.gemm.scaled_addend.any() for each in large)
        is_slight = has_addend and all(_is_within_a_narrow_epilogue(each, self.allowance) for each in products)
        for phrase, epilogue in _early_roundings() if is_slight else ():
            # A result that cancels shows the product's last bits, which only the kernel's own order gives.
            if all(each.matches(epilogue(each.gemm)) for each in large):
                return phrase
        if cause := self._narrow_sum(products):
            return cause
        # A library picks the length of its parts by the shape, so each result may have its own.
        wrong = [each for each in products if each.wrong.any()]
        if self.allowance.sums_in_float32 and all(map(_has_narrow_partials, wrong[:_MOST_SEARCHED])) and large:
            return f"{NARROW_PARTIALS.behaviour}, {wrong[0].gemm.out.name}"
        return None

    def _narrow_sum(self, products: list[Product]) -> str | None:
        telling = [each for each in self.probes() if each.wrong.any()] or [p for p in products if p.wrong.any()]
        corner = telling[0].select(*telling[0].corner())
        for phrase, planner in _narrow_sums(self.allowance, corner.gemm.out):
            if not corner.matches(compute(corner.gemm, planner(corner.gemm.k)), _AGREEMENT / 2):
                continue
            if all(each.matches(compute(each.gemm, planner(each.gemm.k))) for each in telling) and all(
                _errs_alike(each, planner) for each in products
            ):
                return phrase
        return None


def _has_narrow_partials(product: Product) -> bool:
    """Whether cutting K into parts of some one length, with their sums in the output type, gives the same bits."""
    corner = product.select(*product.corner())
    gemm, k = corner.gemm, corner.gemm.k
    if gemm.out.bits != 16 or gemm.scale_block or not k:
        return False
    a, b = gemm.with_scales(gemm.a, gemm.b) if gemm.scale_a is not None else (gemm.a, gemm.b)
    totals = gemm.alpha * np.cumsum(a.T[:, :, None] * b[:, None], axis=0)
    for length in range(round_up(ceil_div(k, _MOST_PARTS), _SHORTEST_TILE), k, _SHORTEST_TILE):
        parts = np.diff(totals[[*range(length - 1, k - 1, length), k - 1]], axis=0, prepend=0)
        in_place = reduce(lambda total, part: rounded(total + part, gemm.out), parts, gemm.scaled_addend)
        each_rounded = rounded(rounded(parts, gemm.out).sum(axis=0) + gemm.scaled_addend, gemm.out)
        if corner.matches(in_place, _AGREEMENT_OF_PARTS) or corner.matches(each_rounded, _AGREEMENT_OF_PARTS):
            return True
    return False


def _brings_nearer(mistaken: Gemm, product: Product) -> bool:
    before, after = (np.abs(product.got - gemm.exact)[product.wrong] for gemm in (product.gemm, mistaken))
    unchanged = np.array_equal(mistaken.exact, product.gemm.exact, equal_nan=True)
    return not unchanged and not after.sum() > 0.9 * before.sum()


def _explains(mistake: Callable[[Gemm], Gemm], allowance: Allowance, products: Sequence[Product]) -> bool:
    """Outputs whose scales would come from unknown memory are left out, but most wrong ones must not be.

    Padding holds NaN, so such an output counts as explained if it is NaN.
    """
    explained = []
    for product in products:
        known = replace(product, gemm=(gemm := product.mistaken(mistake)))
        from_padding = 0
        if gemm.scale_a is not None and gemm.scale_b is not None:
            rows, cols = ~np.isnan(gemm.scale_a.sum(axis=1)), ~np.isnan(gemm.scale_b.sum(axis=0))
            known = known.select(rows, cols)
            from_padding = int((product.wrong & np.isnan(product.got) & ~np.outer(rows, cols)).sum())
        if known.got.size and any(each.wrong.any() for each in judge(known.under(allowance))):
            return False
        explained.append(known.wrong.any() and known.wrong.sum() + from_padding >= product.wrong.sum() / 2)
    return any(explained)


def _mostly_truncated(product: Product) -> bool:
    """Direct evidence, since under a wide bound any small error would also pass as truncation."""
    exact, out = product.gemm.exact, product.gemm.out
    telling = np.isfinite(exact) & (truncated(exact, out) != rounded(exact, out))
    return bool(telling.sum() >= _FEWEST_TO_COMPARE and np.mean((product.got == truncated(exact, out))[telling]) >= 0.9)


def _may_be_truncated(product: Product, allowance: Allowance) -> bool:
    bound = error_bound(product.gemm, allowance)
    right = within(product.under(allowance), bound, lambda x, out: round_output(truncated(x, out), out))
    return bool(right.all())


def _early_roundings() -> Iterator[tuple[str, Callable[[Gemm], Array]]]:
    def epilogue(product: bool, scaled: bool, addend: bool, gemm: Gemm) -> Array:
        def step(narrow: bool, values: Array) -> Array:
            return rounded(values, gemm.out if narrow else FP32)

        total = step(scaled, gemm.alpha * step(product, gemm.product)) + step(addend, gemm.scaled_addend)
        return round_output(f32(total) * gemm.scale_result, gemm.out)

    for steps in ((True, False, False), (False, True, False), (True, True, True), (False, True, True)):
        yield LATE_ADDEND, partial(epilogue, *steps)


def _narrow_epilogue_error(gemm: Gemm) -> Array:
    """An epilogue that works in the output type adds up to three roundings."""
    return np.asarray(3 * gemm.out.unit_roundoff * (np.abs(gemm.alpha * gemm.product) + np.abs(gemm.scaled_addend)))


def _is_within_a_narrow_epilogue(product: Product, allowance: Allowance) -> bool:
    gemm = product.gemm
    bound = error_bound(gemm, allowance) + abs(gemm.scale_result) * _narrow_epilogue_error(gemm)
    # An early rounding may also overflow.
    return not (product.wrong & np.isfinite(product.got) & (np.abs(product.got - gemm.exact) > bound)).any()


def _errs_alike(product: Product, planner: Planner) -> bool:
    """On rounded data one early difference changes later bits, so there only the error's size must agree."""
    gemm, simulated = product.gemm, compute(product.gemm, planner(product.gemm.k))
    epilogue = _narrow_epilogue_error(gemm)
    slack, *sizes = (
        float(np.linalg.norm(relative_errors(gemm, values)))
        for values in (gemm.exact + epilogue, product.got, simulated)
    )
    same_overflows = np.mean(np.isfinite(simulated) == np.isfinite(product.got)) >= _AGREEMENT
    return bool(same_overflows and (max(sizes) <= 3 * min(sizes) + slack or product.got.size < _FEWEST_TO_COMPARE))


def _narrow_sums(allowance: Allowance, out: Format) -> Iterator[tuple[str, Planner]]:
    """Only behaviours that the flags do not allow."""
    native = replace(allowance.native_plan, accumulator=FP32, scalars=FP32)
    if allowance.promotion:
        yield NO_PROMOTION.behaviour, partial(_always, replace(native, promotion=None))
    for planner in _narrow_accumulators(native, BF16, out):
        yield BF16_SUM.behaviour, planner
    if not allowance.fp16_accumulation:
        for planner in _narrow_accumulators(native, FP16, out):
            yield FP16_SUM.behaviour, planner
    if out != FP32 and allowance.sums_in_float32:
        phrase = f"{NARROW_PARTIALS.behaviour}, {out.name}"
        for count, partials, tile in itertools.product(range(2, 33), ("output", "in-place"), (None, 128)):
            yield phrase, partial(_split, replace(native, partials=partials), count, tile)
        for length in (32, 64, 128, 256, 512):
            yield phrase, partial(_chunked, replace(native, partials="output"), length)


def _narrow_accumulators(native: Plan, accumulator: Format, out: Format) -> Iterator[Planner]:
    for length in (1, 2, 4, 8, 16, 32, 64, 128, 256):
        plan = Plan(SCALAR_FMA.model_copy(update={"block_length": length}), accumulator, native_mx=True)
        yield partial(_always, plan)
        yield partial(_always, replace(plan, scale_first=True))
    if accumulator == out:
        for length in (8, 16, 32, 64, 128, 256):
            yield partial(_chunked, replace(native, partials="all-output"), length)


def _always(plan: Plan, k: int) -> Plan:
    return plan


def _split(plan: Plan, count: int, tile: int | None, k: int) -> Plan:
    return replace(plan, splits=count, tile=tile or max(ceil_div(k, count), 1))


def _chunked(plan: Plan, length: int, k: int) -> Plan:
    return replace(plan, splits=max(ceil_div(k, length), 1), tile=length)
