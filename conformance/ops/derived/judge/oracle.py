"""A reference with its inputs, and the judgement of a kernel's results against it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from conformance.arguments.tensors import dtype_name
from conformance.core.errors import InputError
from conformance.core.formats import FP32, FP64, Format
from conformance.ops.derived.judge.estimate import (
    FEWEST_RUNS,
    FIRST_RUNS,
    RUNS,
    Estimate,
    Estimator,
    nearer_rows,
    reaching,
    rows_within,
    with_nearer_rows,
)
from conformance.ops.derived.judge.limits import GAINS, Judgement
from conformance.ops.derived.noise.backward_run import BackwardRun
from conformance.ops.derived.noise.precision import Freedoms, KernelPrecision
from conformance.ops.derived.noise.rounding import empty
from conformance.ops.derived.noise.run import Reference
from conformance.ops.derived.noise.variations import GivenChoices
from conformance.ops.derived.tracing.plain_run import Produced, rehearse
from conformance.ops.derived.tracing.results import ResultName
from conformance.ops.derived.tracing.wide import format_for, is_float, least_precise
from conformance.ops.shared.peaks import sigmas_allowed
from conformance.skus.registry import Sku

# The indices that each operation such as `topk` picks, or None where they are not kept.
Choices = list[torch.Tensor | None]
# A near tie falls the kernel's way in at least one run of six, so this many runs miss it once in 100,000.
_RUNS_WITH_OTHER_CHOICES = 64
# A fused quantiser may round its value to the inputs' type this many times more than its reference does.
_EXTRA_ROUNDINGS = 2
# Rounding alone seldom takes the reference's own result this far, so an overflow that did has reached that output.
_SIGMAS_OF_AN_OVERFLOW = 4
# A result needs no further runs if it uses at most the first share of the rough tolerance, or the second of another.
_CLEAR_PASS, _NEARLY_CLEAR_PASS = 0.7, 0.9


def as_values(result: torch.Tensor) -> torch.Tensor:
    """In float64, with at least one axis. A complex number becomes a pair."""
    result = result.detach().resolve_conj()
    result = torch.atleast_1d(torch.view_as_real(result) if result.is_complex() else result)
    return empty(result.shape, result.device).copy_(result)


def _all_within(judgements: Sequence[Judgement], share: float) -> bool:
    """The cheapest test comes first."""
    return all(
        (each.estimate.bounds or each.output_share <= share) and each.passed and each.share <= share
        for each in judgements
    )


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
    # The choices that the kernel was last seen to make at near ties, where they are not the reference's.
    _choices: Choices = field(default_factory=list, init=False)
    # The first of the results that were judged last.
    _latest: tuple[Estimator, Judgement] | None = field(default=None, init=False)
    _estimators: dict[object, Estimator] = field(default_factory=dict, init=False)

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

    def without_overflows(self, actual: Sequence[torch.Tensor], number: int, judgement: Judgement) -> Judgement:
        """Leaves out the outputs that an overflow reaches: those that the reference itself then gets wrong."""
        if self._overflowed is None:
            return judgement
        estimate = judgement.estimate
        own = as_values(self.estimator_of(actual, number).decoded(number, self._overflowed[number]))
        if own.shape != estimate.exact.shape:
            return judgement
        own = own.to(estimate.exact.device)
        limit = 1 if estimate.bounds else _SIGMAS_OF_AN_OVERFLOW
        is_reached = ~own.isfinite() | (Judgement(estimate, own).z.abs() > limit)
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
        return least_precise(*wide) if wide else FP32

    def why_wrong_dtype(self, number: int, dtype: torch.dtype) -> str:
        """Empty unless a result of this dtype is less precise than the reference's, and than every input."""
        expected = self.expected[number]
        if self.forward and dtype != expected.dtype.to_real():
            return f"is {dtype_name(dtype)}, but a gradient has the type of its input, {dtype_name(expected.dtype)}."
        if not dtype.is_floating_point or not is_float(expected):
            return ""
        # A tensor of e8m0 scales says nothing about the precision of any value.
        inputs = [fmt for fmt in self._input_formats if fmt.mantissa_bits]
        if format_for(dtype).mantissa_bits >= least_precise(format_for(expected.dtype), *inputs).mantissa_bits:
            return ""
        name, theirs = format_for(dtype).name, format_for(expected.dtype).name
        return (
            f"is {name}, which is less precise than the reference's {theirs} and than every input. "
            f"If that is intended, end the reference with a cast to {name}."
        )

    def _format_of(self, number: int, dtype: torch.dtype) -> Format | None:
        """None where the result has to be an integer."""
        is_integer = not is_float(self.expected[number]) or not (dtype.is_floating_point or dtype.is_complex)
        return None if is_integer else format_for(dtype)

    def _stored(self, fmt: Format | None) -> Format:
        return self.working if fmt is None or fmt.narrow else fmt

    def reference_for(self, stored: Format, sizes: frozenset[int], casts: dict[int, torch.dtype]) -> Reference:
        finest = FP64 if stored == self.working == FP64 else FP32
        precision = KernelPrecision(self.sku, self.freedoms, stored, finest, sizes, self.working)
        reference = Reference(self.function, self.inputs, precision, casts, BackwardRun if self.forward else None)
        reference.findings.known_choices = self.forward._choices if self.forward else []
        return reference

    def estimator_for(self, dtypes: dict[int, torch.dtype]) -> Estimator:
        """For results that share a `stored` type."""
        key = tuple(dtypes.items())
        if key not in self._estimators:
            formats = {number: self._format_of(number, dtype) for number, dtype in dtypes.items()}
            sizes = frozenset(self.expected[number].numel() for number in dtypes)
            # An fp8 result is the rounding of the reference's, where that is wider.
            casts = {number: dtypes[number] for number, fmt in formats.items() if fmt and fmt.narrow}
            reference = self.reference_for(self._stored(next(iter(formats.values()))), sizes, casts)
            # A backward kernel may round a number, such as 1 / count, to its type. Numbers get no noise.
            more_gain = self.working.unit_roundoff / GAINS if self.forward else 0.0
            self._estimators[key] = Estimator(reference, formats, more_gain)
        return self._estimators[key]

    def groups(self, dtypes: Sequence[torch.dtype]) -> list[dict[int, torch.dtype]]:
        """The results that are not empty, by their type. Each type has a tolerance of its own."""
        groups: dict[Format, dict[int, torch.dtype]] = {}
        for number, dtype in enumerate(dtypes):
            if self.expected[number].numel():
                groups.setdefault(self._stored(self._format_of(number, dtype)), {})[number] = dtype
        return list(groups.values())

    def estimator_of(self, actual: Sequence[torch.Tensor], number: int) -> Estimator:
        groups = self.groups([result.dtype for result in actual])
        return self.estimator_for(next(group for group in groups if number in group))

    def decoded(self, actual: Sequence[torch.Tensor], number: int) -> torch.Tensor:
        return self.estimator_of(actual, number).decoded(number, actual[number])

    def rule(self, actual: Sequence[torch.Tensor]) -> str:
        """The name of the tolerance, for a report."""
        groups = self.groups([result.dtype for result in actual])
        found = [self.estimator_for(group).reference.findings.operand_formats for group in groups]
        names = " and ".join(sorted({fmt.name for formats in found for fmt in formats}))
        return "derived from the reference" + (f", with {names} matmul operands on {self.sku}" if names else "")

    def completed(self, actual: Sequence[torch.Tensor], number: int, estimate: Estimate) -> Estimate:
        return self.estimator_of(actual, number).completed(number, estimate)

    def judge(self, actual: Sequence[torch.Tensor], is_measured: bool = True) -> dict[int, Judgement]:
        """One judgement for each result that is not empty, by its number.

        Unless `is_measured`, only the verdict counts, and a result that passes may do so under a tighter estimate.
        """
        judgements: dict[int, Judgement] = {}
        self._latest = None
        for group in self.groups([result.dtype for result in actual]):
            estimator = self.estimator_for(group)
            got = [estimator.decoded(number, actual[number]) for number in group]
            judgements |= zip(group, self._fitted(estimator, got, is_measured), strict=True)
            self._latest = self._latest or (estimator, judgements[min(group)])
        return dict(sorted(judgements.items()))

    def with_freedoms(self, freedoms: Freedoms) -> "Oracle":
        return replace(self, freedoms=freedoms)

    def value_and_margin(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For a fused quantiser: the exact value that it quantises, and how far its own value may be from that."""
        if not self.expected or not self.expected[0].is_floating_point():
            raise InputError("the reference must return a float tensor first: the value before it is quantised")
        shape, stored = self.expected[0].shape, self.working
        reference = self.reference_for(stored, frozenset([shape.numel()]), {})
        (estimate,) = Estimator(reference, {0: reference.precision.finest}).after(RUNS)
        value, sigma = estimate.exact, estimate.sigma.nan_to_num(0, 0, 0)
        extra = _EXTRA_ROUNDINGS * stored.unit_roundoff * value.nan_to_num(0, 0, 0).abs_().clamp_(min=stored.min_normal)
        if estimate.truncation is not None:
            extra += estimate.truncation.abs()
        return value, extra.add_(sigma, alpha=sigmas_allowed(value.numel())).masked_fill_(value == 0, 0)

    def _fitted(self, estimator: Estimator, given: Sequence[torch.Tensor], is_measured: bool) -> list[Judgement]:
        """Where near ties could explain a failure, the kernel's choices are looked for."""
        got = [as_values(result).to(estimator.device) for result in given]

        def judged(estimates: Sequence[Estimate]) -> list[Judgement]:
            return [
                Judgement(estimate, values, given=result)
                for estimate, values, result in zip(estimates, got, given, strict=True)
            ]

        # A matmul's error is more than one rounding of its result, wherever that is near zero.
        may_round_once = not (is_measured or estimator.has_noisy_runs or estimator.reference.findings.operand_formats)
        if may_round_once and _all_within(judgements := judged(estimator.after(0)), _NEARLY_CLEAR_PASS):
            return judgements
        if _all_within(judgements := judged(estimator.after(FEWEST_RUNS)), _CLEAR_PASS):
            return judgements
        if _all_within(judgements := judged(estimator.after(FIRST_RUNS)), _NEARLY_CLEAR_PASS):
            return judgements
        judgements = judged(estimates := estimator.after(RUNS))
        steps = estimator.reference.findings.choices.steps
        for seed in range(_RUNS_WITH_OTHER_CHOICES if any(steps) else 0):
            if all(judgement.passed for judgement in judgements):
                break
            if self.forward is None:
                others, choices = estimator.under_other_choices(seed)
                is_nearer = nearer_rows(estimates[0], got[0], others[0])
                self._choices = _taken_over(self._choices or _first_choices(estimator), choices, is_nearer)
                estimates = list(map(with_nearer_rows, estimates, got, others))
            elif undecided := self.forward._undecided_choices(seed):
                # A gradient mixes the rows, so it cannot be fitted to each. It follows the forward result's choices.
                others = estimator.results_under(GivenChoices(estimator.reference.findings, undecided))
                estimates = list(map(reaching, estimates, others))
            else:
                continue
            judgements = judged(estimates)
        return judgements

    def _undecided_choices(self, seed: int) -> Choices:
        """Others that explain the kernel's latest result as well, as where an expert's weight is nearly 0. Or none."""
        if self._latest is None:
            return []
        estimator, judgement = self._latest
        others, choices = estimator.under_other_choices(seed)
        known = self._choices or _first_choices(estimator)
        found = _taken_over(known, choices, rows_within(judgement.allowed, judgement.got, others[0]))
        is_same = all(
            old is None or new is None or torch.equal(old, new) for old, new in zip(known, found, strict=True)
        )
        return [] if is_same else found


def _first_choices(estimator: Estimator) -> Choices:
    return [step.outcome if step else None for step in estimator.reference.findings.choices.steps]


def _taken_over(known: Choices, others: Sequence[torch.Tensor], rows: torch.Tensor) -> Choices:
    """With the other choices in these rows, where choices and results share their rows."""
    merged = list(known)
    for number, (before, other) in enumerate(zip(known, others, strict=False)):
        if before is None or before.shape != other.shape:
            continue
        if rows.numel() == other.numel():
            merged[number] = torch.where(rows.view(other.shape), other, before)
        elif rows.numel() == other.shape[:-1].numel():
            merged[number] = torch.where(rows.view(*other.shape[:-1], 1), other, before)
    return merged
