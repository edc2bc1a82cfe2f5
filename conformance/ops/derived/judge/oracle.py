"""A reference with its inputs, and the judgement of a kernel's results against it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from conformance.arguments.tensors import dtype_name
from conformance.core.errors import InputError
from conformance.core.formats import BF16, FP32, FP64, Format
from conformance.ops.derived.judge.choices import KnownChoices, Pair, for_gradients, shown_choices
from conformance.ops.derived.judge.estimate import Estimate
from conformance.ops.derived.judge.estimator import ROUNDED_ONCE, SMOOTH, Estimator
from conformance.ops.derived.judge.limits import Judgement
from conformance.ops.derived.noise.backward_run import BackwardRun
from conformance.ops.derived.noise.precision import Freedoms, KernelPrecision
from conformance.ops.derived.noise.rounding import empty
from conformance.ops.derived.noise.run import Reference
from conformance.ops.derived.rules import Rule
from conformance.ops.derived.tracing.plain_run import Produced, rehearse
from conformance.ops.derived.tracing.results import ResultName
from conformance.ops.derived.tracing.wide import format_for, is_float, least_precise
from conformance.skus.registry import Sku

_CHOICES_IN_A_CHAIN = 3
# A fused quantiser may round its value to the inputs' type this many times more than its reference does.
_EXTRA_ROUNDINGS = 2
# Rounding alone seldom takes the reference's own result this far, so an overflow that did has reached that output.
_SIGMAS_OF_AN_OVERFLOW = 4


def as_values(result: torch.Tensor) -> torch.Tensor:
    """In float64, with at least one axis. A complex number becomes a pair."""
    result = result.detach().resolve_conj()
    result = torch.atleast_1d(torch.view_as_real(result) if result.is_complex() else result)
    return empty(result.shape, result.device).copy_(result)


def _all_within(judgements: Sequence[Judgement], share: float) -> bool:
    """The cheapest test comes first."""
    return all(
        (each.estimate.is_code or each.output_share <= share) and each.passed and each.share <= share
        for each in judgements
    )


@dataclass(frozen=True)
class _Fitted:
    """Some results of the kernel, the choices that they show, and the estimators that follow those."""

    actual: Sequence[torch.Tensor]
    choices: KnownChoices
    estimators: list[Estimator]


@dataclass
class Oracle:
    """Knows the right results of a function on its inputs, and judges others against them.

    Its results are numbered in the order in which it returns them.

    `expected` has a tensor of the shape and the dtype of each, and `names` what a message calls each.
    `touched` has the other tensors that the function reaches. If its results are gradients, `forward` is the problem
    of the forward pass.
    """

    function: Callable[..., Any]
    inputs: Sequence[Any]
    sku: Sku
    freedoms: Freedoms
    expected: Sequence[torch.Tensor]
    names: Sequence[ResultName]
    touched: Sequence[torch.Tensor]
    forward: "Oracle | None" = None
    # For each set of dtypes, the estimators under the reference's own choices.
    _estimators: dict[object, list[Estimator]] = field(default_factory=dict, init=False)
    _latest: "_Fitted | None" = field(default=None, init=False)

    def forget(self) -> None:
        self._estimators.clear()
        vars(self).pop("_overflowed", None)
        self._latest = None

    @cached_property
    def _overflowed(self) -> list[torch.Tensor] | None:
        """The function's results in its own dtypes, if any step then makes Inf or NaN of finite values."""

        def by_number(*inputs: Any) -> Produced:
            return {(number,): result for number, result in enumerate(self.function(*inputs))}

        rehearsal = rehearse(by_number, self.inputs, watches_overflow=True)
        return list(rehearsal.results.values()) if rehearsal.overflows else None

    def without_overflows(
        self, actual: Sequence[torch.Tensor], number: int, judgement: Judgement, is_harder: bool
    ) -> Judgement:
        """Leaves out the outputs that an overflow reaches: those that the reference itself then gets wrong.

        On the caller's own values, the kernel must at least give what the reference gives there.
        """
        if self._overflowed is None:
            return judgement
        estimate = judgement.estimate
        own = as_values(self.estimator_of(actual, number).decoded(number, self._overflowed[number]))
        if own.shape != estimate.exact.shape:
            return judgement
        own = own.to(estimate.exact.device)
        limit = 1 if estimate.is_code else _SIGMAS_OF_AN_OVERFLOW
        is_reached = ~own.isfinite() | (Judgement(estimate, own).z.abs() > limit)
        if not is_harder:
            around_its_own = Estimate(
                own, estimate.sigma, estimate.fmt, bounds=(own, own) if estimate.is_code else None
            )
            is_reached &= ~Judgement(around_its_own, judgement.got).wrong_outputs
        return replace(judgement, estimate=replace(estimate, sigma=estimate.sigma.masked_fill(is_reached, math.inf)))

    @cached_property
    def _input_formats(self) -> list[Format]:
        """Of the arguments, and of the parameters and other tensors that the reference reaches."""
        tensors = [*tree_leaves(list(self.inputs)), *self.touched]
        return [format_for(tensor.dtype) for tensor in tensors if is_float(tensor)]

    @property
    def working(self) -> Format:
        """The least precise type of 16 bits or more among the inputs."""
        wide = [fmt for fmt in self._input_formats if not fmt.narrow]
        return least_precise(*wide) if wide and not self.freedoms.is_exact else FP32

    def why_wrong_dtype(self, number: int, dtype: torch.dtype) -> str:
        """Empty unless a result of this dtype is less precise than the reference's, and than every input."""
        expected = self.expected[number]
        if self.freedoms.is_exact:
            return ""
        if self.forward and dtype != expected.dtype.to_real():
            return f"is {dtype_name(dtype)}, but a gradient has the type of its input, {dtype_name(expected.dtype)}."
        if not dtype.is_floating_point or not is_float(expected):
            return ""
        # A kernel with fp8 inputs returns 16 bits, and a tensor of e8m0 scales says nothing of any value's precision.
        inputs = [BF16 if fmt.narrow else fmt for fmt in self._input_formats if fmt.mantissa_bits]
        if format_for(dtype).mantissa_bits >= least_precise(format_for(expected.dtype), *inputs).mantissa_bits:
            return ""
        name, theirs = format_for(dtype).name, format_for(expected.dtype).name
        return (
            f"is {name}, which is less precise than the reference's {theirs}. "
            f"If that is intended, end the reference with a cast to {name}."
        )

    def _format_of(self, number: int, dtype: torch.dtype) -> Format | None:
        """None where the result has to be an integer."""
        is_integer = not is_float(self.expected[number]) or not (dtype.is_floating_point or dtype.is_complex)
        if is_integer:
            return None
        return FP32 if self.freedoms.is_exact and dtype.itemsize > 1 else format_for(dtype)

    def _stored(self, fmt: Format | None) -> Format:
        return self.working if fmt is None or fmt.narrow else fmt

    def _reference_for(self, stored: Format, dtypes: Sequence[torch.dtype], choices: KnownChoices) -> Reference:
        """For the results of one `stored` type, where the kernel gave these dtypes."""
        finest = FP64 if stored == self.working == FP64 else FP32
        precision = KernelPrecision(self.sku, self.freedoms, stored, finest, self.working)
        formats = [self._format_of(number, dtype) for number, dtype in enumerate(dtypes)]
        # An fp8 result is the rounding of the reference's, where that is wider.
        casts = {number: dtypes[number] for number, fmt in enumerate(formats) if fmt and fmt.narrow}
        if self.forward:
            reference = Reference(self.function, self.inputs, precision, casts, self.forward._returned_as, BackwardRun)
        else:
            reference = Reference(self.function, self.inputs, precision, casts, formats)
        reference.findings.known_choices = choices
        return reference

    @property
    def _returned_as(self) -> list[Format | None]:
        """The types of the kernel's latest results, or else of the reference's."""
        results = self._latest.actual if self._latest else self.expected
        return [self._format_of(number, result.dtype) for number, result in enumerate(results)]

    def _new_estimators(self, dtypes: Sequence[torch.dtype], choices: KnownChoices) -> list[Estimator]:
        """One for each type among the results that are not empty, since each type has a tolerance of its own."""
        groups: dict[Format, dict[int, Format | None]] = {}
        for number, dtype in enumerate(dtypes):
            if self.expected[number].numel():
                fmt = self._format_of(number, dtype)
                groups.setdefault(self._stored(fmt), {})[number] = fmt
        return [Estimator(self._reference_for(stored, dtypes, choices), formats) for stored, formats in groups.items()]

    def _fitted(self, actual: Sequence[torch.Tensor]) -> _Fitted:
        if self._latest and self._latest.actual is actual:
            return self._latest
        dtypes = tuple(result.dtype for result in actual)
        # Gradients follow the choices that the forward results have shown.
        choices = for_gradients(self.forward._latest.choices) if self.forward and self.forward._latest else {}
        if choices:
            estimators = self._new_estimators(dtypes, choices)
        else:
            estimators = self._estimators[dtypes] = self._estimators.get(dtypes) or self._new_estimators(dtypes, {})
        self._latest = _Fitted(actual, choices, estimators)
        # The scores of one choice may depend on the one before.
        for _ in estimators[0].reference.findings.choices[:_CHOICES_IN_A_CHAIN] if estimators else ():
            self._latest = self._with_the_kernel_s_choices(self._latest, choices)
            if all(torch.equal(known.verified, known.picks) for known in self._latest.choices.values()):
                break
        return self._latest

    def _with_the_kernel_s_choices(self, plain: _Fitted, inherited: KnownChoices) -> _Fitted:
        first = plain.estimators[0]
        decisions = first.reference.findings.choices
        shown = shown_choices(decisions, _pairs(plain), first.merits, plain.choices)
        known = shown | {number: choice for number, choice in inherited.items() if choice.are_indices}
        if not known:
            return plain
        known = plain.choices | known
        return _Fitted(plain.actual, known, self._new_estimators([result.dtype for result in plain.actual], known))

    def estimator_of(self, actual: Sequence[torch.Tensor], number: int) -> Estimator:
        return next(estimator for estimator in self._fitted(actual).estimators if number in estimator.formats)

    def decoded(self, actual: Sequence[torch.Tensor], number: int) -> torch.Tensor:
        return self.estimator_of(actual, number).decoded(number, actual[number])

    def rule(self, actual: Sequence[torch.Tensor]) -> str:
        """The name of the tolerance, for a report."""
        found = [estimator.reference.findings.operand_formats for estimator in self._fitted(actual).estimators]
        names = " and ".join(sorted({fmt.name for formats in found for fmt in formats}))
        return "derived from the reference" + (f", with {names} matmul operands on {self.sku}" if names else "")

    def final_estimate(self, actual: Sequence[torch.Tensor], number: int) -> Estimate:
        """The one that rests on all the runs. A result that passes early is judged by a tighter one."""
        estimator = self.estimator_of(actual, number)
        return estimator.final()[list(estimator.formats).index(number)]

    def judge(self, actual: Sequence[torch.Tensor], is_measured: bool = True) -> dict[int, Judgement]:
        """One judgement for each result that is not empty, by its number.

        Unless `is_measured`, only the verdict counts, and a result that passes may do so under a tighter estimate.
        """
        judgements: dict[int, Judgement] = {}
        for estimator in self._fitted(actual).estimators:
            given = [estimator.decoded(number, actual[number]) for number in estimator.formats]
            judgements |= zip(estimator.formats, _judged(estimator, given, is_measured), strict=True)
        return dict(sorted(judgements.items()))

    def with_freedoms(self, freedoms: Freedoms) -> "Oracle":
        return replace(self, freedoms=freedoms)

    def value_and_margin(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For a fused quantiser: the exact value that it quantises, and how far its own value may be from that."""
        if not self.expected or not self.expected[0].is_floating_point():
            raise InputError("the reference must return a float tensor first: the value before it is quantised")
        stored = self.working
        reference = self._reference_for(stored, [], {})
        estimator = Estimator(reference, {0: reference.precision.finest})
        (estimate,) = estimator.final() if reference.findings.decisions else estimator.at(SMOOTH)
        value, sigma = estimate.exact, estimate.sigma.nan_to_num(0, 0, 0)
        extra = _EXTRA_ROUNDINGS * stored.unit_roundoff * value.nan_to_num(0, 0, 0).abs_().clamp_(min=stored.min_normal)
        if estimate.truncation is not None:
            extra += estimate.truncation.abs()
        extra.add_(sigma, alpha=Rule.PEAK.limit).masked_fill_(value == 0, 0)
        return value, extra if estimate.widths is None else extra.add_(estimate.widths)


def _pairs(fitted: _Fitted) -> list[Pair]:
    pairs = []
    for estimator in fitted.estimators:
        for number, exact in zip(estimator.formats, estimator.exact, strict=True):
            result = estimator.decoded(number, fitted.actual[number])
            is_integer = not (is_float(result) or result.dtype == torch.bool)
            pairs.append(Pair(exact, as_values(result).to(exact.device), is_integer))
    return pairs


def _judged(estimator: Estimator, given: Sequence[torch.Tensor], is_measured: bool) -> list[Judgement]:
    """At the first stage at which all the results clearly pass, or else at the last."""
    got = [as_values(result).to(exact.device) for result, exact in zip(given, estimator.exact, strict=True)]
    # A matmul's error is more than one rounding of its result, wherever that is near zero.
    reference = estimator.reference
    has_matmuls = bool(reference.findings.operand_formats) and not reference.precision.freedoms.is_exact
    may_round_once = not (is_measured or estimator.has_noisy_runs or has_matmuls)
    for stage in chain([ROUNDED_ONCE] * may_round_once, estimator.stages()):
        triples = zip(estimator.at(stage), got, given, strict=True)
        judgements = [Judgement(estimate, values, given=result) for estimate, values, result in triples]
        if _all_within(judgements, stage.enough):
            break
    return judgements
