"""Names a loss of precision as the cause of a failure, where imitating it reproduces the kernel's own errors.

Errors of the right size are not enough, since a wrong activation or a wrong scale can be just as large.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product as combinations
from typing import Any

import torch

from conformance.core.formats import BF16, E4M3, FP16, FP32, OCP_FP8, TF32, Format
from conformance.core.sizes import ceil_div
from conformance.ops.derived.diagnose.describe import ErrorDescription
from conformance.ops.derived.diagnose.formula import Cause
from conformance.ops.derived.judge.estimate import dot, gain_of
from conformance.ops.derived.judge.estimator import Estimator
from conformance.ops.derived.judge.limits import Judgement
from conformance.ops.derived.judge.oracle import Oracle
from conformance.ops.derived.noise.matmul_errors import ProductOp
from conformance.ops.derived.noise.precision import Freedoms
from conformance.ops.derived.noise.variations import OtherProducts
from conformance.ops.derived.tracing.wide import is_within, power_of_two_below, rounded_to
from conformance.ops.shared.narrow_sums import BF16_SUM, FP16_SUM, NARROW_PARTIALS, NO_PROMOTION, NarrowSum
from conformance.reference.gemm import Gemm
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import unrounded

Imitation = Callable[[ProductOp], torch.Tensor]
# An imitation explains the kernel's errors if they correlate at least this much, over at least this many outputs.
_CORRELATION, _FEWEST_OUTPUTS = 0.5, 128
# Where a line is known to be the cause, an imitation has to be of that very line.
_CORRELATION_BESIDE_A_LINE = 0.8
# A keyword cannot help if a rough estimate under it leaves an output this far out, or this much of the failure.
_HOPELESS, _BARELY_LESS = 4, 0.9
# The numbers of terms that kernels add in one step, and of parts into which they split K.
_STEPS, _SPLITS = (16, 32, 64, 128), (2, 3, 4, 6, 8, 16)


@dataclass(frozen=True)
class _Cause:
    """A loss of precision, with ways to imitate it. `behaviour` completes "Its errors are those of"."""

    behaviour: str
    keyword: str
    freedoms: Freedoms
    imitations: Sequence[Imitation]

    @staticmethod
    def of(narrow: NarrowSum, freedoms: Freedoms, imitations: Sequence[Imitation]) -> "_Cause":
        allowed: dict[str, Any] = {narrow.flag: True} if narrow.flag else {}
        return _Cause(f"a matmul that {narrow.behaviour}", narrow.keyword, replace(freedoms, **allowed), imitations)


def _cut(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Truncated to this many fraction bits."""
    step = power_of_two_below(values).clamp_(min=FP32.min_normal) * 2.0**-bits
    return (values / step).trunc_().mul_(step)


def _as_it_is(x: torch.Tensor, axis: int, fmt: Format) -> torch.Tensor:
    return rounded_to(x, fmt)


def _truncated(x: torch.Tensor, axis: int, fmt: Format) -> torch.Tensor:
    return _cut(x, fmt.mantissa_bits)


def _scaled(x: torch.Tensor, axis: int, fmt: Format, by_row: bool, top: float) -> torch.Tensor:
    """The largest magnitude of the tensor, or of each row, is scaled to `top`. Attention takes each row's to 1."""
    largest = x.abs().amax(axis, keepdim=True) if by_row else x.abs().max()
    scale = (top / largest).nan_to_num_(1, 1, 1)
    return rounded_to(x * scale, fmt).div_(scale)


def _narrow_operands(
    rounding: Callable[..., torch.Tensor], fmt: Format, only_computed: bool, product: ProductOp
) -> torch.Tensor:
    operands = []
    for x, origin, axes in zip(product.operands, product.origins, product.summed, strict=True):
        is_kept = only_computed and not origin.after_product
        operands.append(x if is_kept or is_within(origin.format, fmt) or not x.numel() else rounding(x, axes[-1], fmt))
    return product.apply(*operands)


def _in_parts(
    product: ProductOp, length: int, join: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    if not product.is_matmul or not product.terms:
        return product.exact()
    a, b = product.operands
    parts = map(product.apply, a.split(length, -1), b.split(length, -2))
    total = a.new_zeros(())
    for part in parts:
        total = join(total, part)
    return total


def _running_total(step: int, product: ProductOp) -> torch.Tensor:
    fmt = product.partials_format
    return _in_parts(product, step, lambda total, part: rounded_to(total + part, fmt)) if fmt else product.exact()


def _split(splits: int, in_place: bool, product: ProductOp) -> torch.Tensor:
    if (fmt := product.partials_format) is None:
        return product.exact()

    def join(total: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        return rounded_to(total + part, fmt) if in_place else total + rounded_to(part, fmt)

    return _in_parts(product, ceil_div(product.terms, splits), join)


def _short_accumulator(product: ProductOp) -> torch.Tensor:
    """The model of the tensor core itself. It needs the codes, so the reference must apply its scales afterwards."""
    (a, b), formats = product.operands, [origin.format for origin in product.origins]
    if not product.is_matmul or a.ndim != 2 or not set(formats) <= set(OCP_FP8):
        return product.exact()
    gemm = Gemm(a.cpu().numpy(), b.cpu().numpy(), formats[0], formats[1], FP32)
    plan = Allowance.of(product.precision.sku, formats[0], FP32, fast_accum=True).native_plan
    return torch.from_numpy(unrounded(gemm, plan)).to(a.device)


def _causes(estimator: Estimator) -> Iterator[_Cause]:
    """The mildest first."""
    findings, precision = estimator.reference.findings, estimator.reference.precision
    freedoms, fp8_adder = precision.freedoms, precision.sku.arithmetic.get("fp8")
    for fmt in (TF32, FP16, BF16, E4M3):
        if any(fmt.mantissa_bits < found.mantissa_bits for found in findings.operand_formats):
            roundings: list[Callable[..., torch.Tensor]] = [_as_it_is, partial(_scaled, by_row=True, top=1)]
            roundings += [_truncated] if fmt == TF32 else []
            if fmt.narrow:
                roundings[1:] = [partial(_scaled, by_row=True, top=256)]
                roundings += [partial(_scaled, by_row=by_row, top=fmt.max) for by_row in (True, False)]
            imitations = [
                partial(_narrow_operands, way, fmt, only) for way, only in combinations(roundings, (False, True))
            ]
            keyword = f'matmul_operands="{fmt.name}"'
            yield _Cause(f"matmuls on {fmt.name} operands", keyword, replace(freedoms, matmul_operands=fmt), imitations)
    if E4M3 in findings.adder_formats and fp8_adder and fp8_adder.promotion and not freedoms.fast_accum:
        yield _Cause.of(NO_PROMOTION, freedoms, [_short_accumulator])
    if findings.partials_formats & {BF16, FP16} and not freedoms.reduced_reduction:
        splits = [partial(_split, *way) for way in combinations(_SPLITS, (False, True))]
        yield _Cause.of(NARROW_PARTIALS, freedoms, splits)
    running_totals = [partial(_running_total, step) for step in _STEPS]
    if FP16 in findings.partials_formats and not freedoms.fp16_accumulation:
        yield _Cause.of(FP16_SUM, freedoms, running_totals)
    if BF16 in findings.partials_formats:
        yield _Cause.of(BF16_SUM, freedoms, running_totals)


def _correlation(judgement: Judgement, imitated: torch.Tensor) -> float:
    """Between the kernel's errors and an imitation's, apart from any gain, which a wrong scale would share."""
    estimate = judgement.estimate
    if estimate.fmt:
        imitated = rounded_to(imitated, estimate.fmt)
    errors = [estimate.errors_in_sigmas(values).nan_to_num_(0, 0, 0) for values in (judgement.got, imitated)]
    # Outputs near zero have the smallest sigma, and would otherwise decide alone.
    real, predicted = (z.mul_(estimate.sigma.nan_to_num(0, 0, 0)) for z in errors)
    exact = estimate.exact.nan_to_num(0, 0, 0)
    real, predicted = (z.sub_(exact, alpha=gain_of(z, exact)) for z in (real, predicted))
    sizes = dot(real, real), dot(predicted, predicted)
    # A good imitation also has errors of the same size.
    return dot(real, predicted) / max(sizes) if min(sizes) > 0 and math.isfinite(max(sizes)) else 0.0


@dataclass(frozen=True)
class Failing:
    """All the results that the oracle judged, and the number and the judgement of the one that is wrong."""

    oracle: Oracle
    actual: Sequence[torch.Tensor]
    number: int
    judgement: Judgement

    @property
    def estimator(self) -> Estimator:
        return self.oracle.estimator_of(self.actual, self.number)

    def passes_with(self, freedoms: Freedoms, is_likely: bool = False) -> bool:
        freer, judgement = self.oracle.with_freedoms(freedoms), self.judgement
        # A few runs show whether it helps at all, before the many that a verdict may need.
        estimator, before = freer.estimator_of(self.actual, self.number), judgement.estimate
        rough = estimator.at(next(estimator.stages()))[list(estimator.formats).index(self.number)]
        widened = replace(judgement, estimate=replace(before, sigma=before.sigma.maximum(rough.sigma)))
        is_hopeless = widened.output_share > _HOPELESS or widened.share > max(_BARELY_LESS * judgement.share, 1)
        if is_hopeless and not is_likely:
            return False
        return all(each.passed and not each.would_pass_zeros for each in freer.judge(self.actual).values())


def _imitated_cause(failing: Failing, least_correlation: float) -> str:
    judgement, estimator = failing.judgement, failing.estimator
    if judgement.got.numel() < _FEWEST_OUTPUTS or not ErrorDescription(judgement).looks_like_rounding:
        return ""
    place = list(estimator.formats).index(failing.number)

    def fit(cause: _Cause) -> float:
        variations = (OtherProducts(estimator.reference.findings, imitation) for imitation in cause.imitations)
        return max(_correlation(judgement, estimator.results_under(variation)[place]) for variation in variations)

    # The best imitation decides. Where two are as good, as TF32 and fp16 often are, the first does.
    best, cause = max(
        ((round(fit(cause), 1), cause) for cause in _causes(estimator)), key=lambda pair: pair[0], default=(0, None)
    )
    if cause is None or best < least_correlation:
        return ""
    sentence = f" Its errors are those of {cause.behaviour}."
    if cause.keyword and failing.passes_with(cause.freedoms, is_likely=True):
        sentence += f" If that is intended, pass {cause.keyword}."
    return sentence


def _keyword_of_the_line(failing: Failing, keyword: str) -> str:
    allowed: dict[str, Any] = {keyword: TF32 if keyword == "matmul_operands" else True}
    if not keyword or not failing.passes_with(replace(failing.oracle.freedoms, **allowed)):
        return ""
    value = f'"{TF32.name}"' if keyword == "matmul_operands" else "True"
    return f" If what that line loses is intended, pass {keyword}={value}."


def _freedom_that_suffices(failing: Failing, is_the_formula: bool) -> str:
    """Neither of these has one form that could be imitated, so the message does not call it the cause."""
    freedoms = failing.oracle.freedoms
    may_be_fast = failing.estimator.reference.findings.has_fast_forms and not freedoms.fast_math
    if may_be_fast and failing.passes_with(replace(freedoms, fast_math=True)):
        return (
            " The GPU's approximate tanh, sin, cos or exp2 would make errors of this size. "
            "If that is intended, pass fast_math=True."
        )
    if not (freedoms.reordered or is_the_formula) and failing.passes_with(replace(freedoms, reordered=True)):
        return (
            " Another algorithm than the reference's, such as chunks for a loop, would make errors of this size. "
            "If your kernel has one, pass reordered=True."
        )
    return ""


def measured_cause(failing: Failing, known: Cause) -> str:
    """Sentences on why a result fails, with the keyword that allows it. `known` is what the exact run has found."""
    judgement = failing.judgement
    if judgement.passed or judgement.wrong_nonfinite.any() or judgement.estimate.is_code:
        return ""
    return (
        _keyword_of_the_line(failing, known.keyword)
        or _imitated_cause(failing, _CORRELATION_BESIDE_A_LINE if known.names_a_line else _CORRELATION)
        or _freedom_that_suffices(failing, known.difference is not None)
    )
