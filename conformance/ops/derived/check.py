"""The check of a result against a reference function."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.formats import BF16, E4M3, FP16, FP32, FP64, TF32, Format
from conformance.core.records import Tolerance
from conformance.engine.check import Call, Check
from conformance.engine.comparison import Comparison, Outputs, Terms
from conformance.engine.parts import Diagnoser, Inputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Data, Operand, Sample
from conformance.ops.derived.estimate import RUNS, Estimate, estimates, with_nearer_rows
from conformance.ops.derived.judge import Judgement, sigmas_allowed
from conformance.ops.derived.noise import Noise, Precision
from conformance.ops.derived.running import Reference
from conformance.ops.derived.wide import format_for
from conformance.ops.gemm.judge.compare import figure, override_allowance, with_override
from conformance.ops.shared.distance import needed_pair
from conformance.reference.compiled import Array
from conformance.reference.rounding import values_of
from conformance.skus.registry import Sku

# A near tie falls the kernel's way in at least one run of six, so this many runs miss it once in 100,000.
_RUNS_WITH_OTHER_CHOICES = 64
# A failure is put down to narrower operands only if it uses this much of their tolerance.
_LIKE_NARROWER_OPERANDS = 0.1
# A fused quantiser may round its value to the inputs' type this many times more than its reference does.
_EXTRA_ROUNDINGS = 2
_ACCEPTS_ZEROS = (
    "cannot be told from zeros: the rounding error that the reference allows is as large as the result itself. Use "
    "inputs that cancel less, or a more precise reference. To accept it, pass allow_zeros=True."
)


class _NoInputs(Inputs):
    def fixed(self, depth: str) -> list[Sample]:
        return []


@dataclass(kw_only=True)
class DerivedCheck(Check):
    """A sample holds the estimate for one result, so a witness can be judged again without the reference."""

    kind = "any-kernel"

    rule: str
    allow_zeros: bool = False
    # A sentence to add to a diagnosis.
    advice: str = ""

    @property
    def inputs(self) -> Inputs:
        return _NoInputs()

    @property
    def parts(self) -> Parts:
        return Parts(sweep=None, large=None, policies=None, diagnoser=Diagnoser())

    def call(self, sample: Sample, terms: Terms) -> Call:
        raise InputError("this witness holds a result and its tolerance, but no inputs; replay it without a function")

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned(sample.name, sample["expected"].fmt, sample["expected"].shape)]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        expected, estimate = sample["expected"], _estimate_in(sample)
        got = expected.with_bits(outputs[0])
        values = torch.from_numpy(np.asarray(got.values, np.float64))
        derived = Judgement(estimate, values)
        wrong = derived.wrong_outputs.numpy()
        tolerance = Tolerance(
            rule=self.rule, used=figure(np.array(max(derived.output_share, derived.statistics_share)))
        )
        if got.fmt:
            tolerance.derived = figure(np.array(derived.sigmas * float(estimate.sigma.max())))
            tolerance.needed = needed_pair([(tensors.from_bits(got.bits, got.dtype), _as_matched(derived))])
        allowed = (derived.sigmas * estimate.sigma).numpy()
        judged: Judgement | None = derived
        if terms.override and got.fmt:
            name, override = terms.override
            judged = replace(derived, factor=override.factor) if override.factor else None
            allowed = override_allowance(override, estimate.exact.nan_to_num(0, 0, 0).numpy(), allowed)
            errors = (derived.z * estimate.sigma).abs_().numpy()
            shares = np.append(errors / allowed, judged.statistics_share if judged else 0)
            wrong, tolerance = (
                (errors > allowed) | derived.wrong_nonfinite.numpy(),
                with_override(tolerance, name, allowed, shares),
            )
        in_groups = judged.wrong_groups.numpy() if judged else np.zeros_like(wrong)
        problem = ""
        if wrong.any() or in_groups.any():
            shown = judged or replace(derived, factor=1 if not derived.passed else 1e-9)
            problem = f"{sample.name} {shown.description()}{self.advice}"
        elif not self.allow_zeros and (judged.would_pass_zeros if judged else _covers(allowed, estimate)):
            wrong, problem = (estimate.exact != 0).numpy(), f"{sample.name} {_ACCEPTS_ZEROS}"
        yield Comparison("bound", wrong, got, expected, allowed=allowed, tolerance=tolerance, problem=problem)
        yield Comparison("statistics", in_groups & ~wrong.any(), got, expected, counted=False, problem=problem)


def _covers(allowed: Array, estimate: Estimate) -> bool:
    """Whether an override's own atol and rtol would pass zeros."""
    sizes = estimate.exact.nan_to_num(0, 0, 0).abs_().numpy()
    return bool(sizes.any() and (sizes <= allowed).all())


def _as_matched(judgement: Judgement) -> torch.Tensor:
    """The exact result, with the kernel's Inf where that is a right overflow."""
    overflows = judgement.got.isinf() & ~judgement.wrong_nonfinite
    exact = judgement.estimate.exact
    return torch.where(overflows, judgement.got, exact) if overflows.any() else exact


def _operand(values: torch.Tensor) -> Operand:
    return Operand(tensors.shared_bits(values.contiguous()), FP64)


def _estimate_in(sample: Sample) -> Estimate:
    exact, sigma = (torch.from_numpy(sample[name].bits.view(np.float64)) for name in ("exact", "sigma"))
    gain, *spreads = sample["statistics"].values.tolist()
    return Estimate(exact, sigma, sample["expected"].fmt, spreads, gain)


def _piece(name: str, estimate: Estimate, actual: torch.Tensor) -> tuple[Sample, Outputs]:
    exact, fmt = _operand(estimate.exact), estimate.fmt
    if fmt:
        expected, got = Operand.of(values_of(exact.bits, FP64), fmt), tensors.bits_of(torch.atleast_1d(actual))
    else:
        expected, got = (
            Operand(estimate.exact.long().cpu().numpy(), None),
            torch.atleast_1d(actual).long().cpu().numpy(),
        )
    statistics = Operand.of([estimate.gain, *estimate.spreads], FP64)
    operands = {"expected": expected, "exact": exact, "sigma": _operand(estimate.sigma), "statistics": statistics}
    return Sample(name, operands, data=Data.GIVEN), [got]


def precision_of(
    function: object, inputs: Sequence[Any], results: Sequence[torch.Tensor], sku: Sku, operands: Format | None
) -> Precision:
    """A kernel works in the least precise 16- or 32-bit type among its inputs, parameters and results."""
    given = [*tree_leaves(list(inputs)), getattr(function, "__self__", function)]
    parameters = [each for module in given if isinstance(module, torch.nn.Module) for each in module.parameters()]

    def coarsest(values: Sequence[Any], default: Format) -> Format:
        floats = [each for each in values if isinstance(each, torch.Tensor) and each.is_floating_point()]
        formats = [format_for(each.dtype) for each in floats if each.element_size() > 1]
        return min(formats, key=lambda fmt: fmt.mantissa_bits, default=default)

    working = coarsest([*given, *parameters, *results], FP32)
    sizes = frozenset(each.numel() for each in results)
    return Precision(sku, operands or working, coarsest(results, working), FP64 if working == FP64 else FP32, sizes)


def _fitted(reference: Reference, actual: Sequence[torch.Tensor]) -> list[Judgement]:
    """One judgement for each result. Where near ties could explain a failure, the kernel's choices are looked for."""
    exact = reference.exact()
    shapes = [[list(each.shape) for each in side] for side in (actual, exact)]
    if shapes[0] != shapes[1]:
        raise InputError("the results' shapes are {}, but the reference's are {}".format(*shapes))
    formats = [format_for(each.dtype) if each.is_floating_point() else None for each in actual]
    found = estimates(reference, exact, formats)
    del exact
    got = [torch.atleast_1d(each.detach()).to(estimate.exact) for each, estimate in zip(actual, found, strict=True)]
    for seed in range(_RUNS_WITH_OTHER_CHOICES if any(reference.choices.made) else 0):
        if all(each.passed for each in map(Judgement, found, got) if each.got.numel()):
            break
        others = reference.with_other_choices(Noise(reference.precision, RUNS + seed))
        found = list(map(with_nearer_rows, found, got, others))
    return [Judgement(*pair) for pair in zip(found, got, strict=True)]


def _narrower_operands(reference: Reference, actual: Sequence[torch.Tensor]) -> str:
    """A sentence with the keyword under which the result would pass, if there is one."""
    precision = reference.precision
    for fmt in (TF32, FP16, BF16, E4M3):
        if fmt.mantissa_bits < precision.operands.mantissa_bits:
            narrower = Reference(reference.function, reference.inputs, replace(precision, operands=fmt))
            judgements = [each for each in _fitted(narrower, actual) if each.got.numel()]
            if all(each.passed and not each.would_pass_zeros for each in judgements):
                if max(each.statistics_share for each in judgements) < _LIKE_NARROWER_OPERANDS:
                    return ""
                return (
                    f" It would pass if its matmuls took {fmt.name} operands. "
                    f'If they are meant to, pass matmul_operands="{fmt.name}".'
                )
    return ""


def pieces(
    reference: Reference, actual: Sequence[torch.Tensor], allow_zeros: bool
) -> tuple[DerivedCheck, Iterator[tuple[Sample, Outputs]]]:
    """The check, and each result with its estimate."""
    judgements = _fitted(reference, actual)
    failed = [each for each in judgements if each.got.numel() and not each.passed]
    may_be_narrower = reference.has_products and any(each.looks_like_rounding for each in failed)
    found = [each.estimate for each in judgements]
    del judgements, failed
    advice = _narrower_operands(reference, actual) if may_be_narrower else ""
    precision = reference.precision
    rule = "derived from the reference"
    if reference.has_products:
        rule += f", with {precision.operands.name} matmul operands on {precision.sku}"
    names = (
        [f"Result {number} of your kernel" for number in range(len(actual))] if actual[1:] else ["Your kernel's result"]
    )
    triples = (each for each in zip(names, found, actual, strict=True) if each[2].numel())
    return DerivedCheck(rule=rule, allow_zeros=allow_zeros, advice=advice), (_piece(*each) for each in triples)


def value_and_margin(
    function: Callable[..., Any], inputs: Sequence[Any], sku: Sku, operands: Format | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """For a fused quantiser: the exact value that it quantises, and how far its own value may be from that."""
    precision = precision_of(function, inputs, [], sku, operands)
    reference = Reference(function, inputs, precision)
    exact = reference.exact()
    if len(exact) != 1 or not exact[0].is_floating_point():
        raise InputError("the reference must return one float tensor: the value before it is quantised")
    reference.precision = replace(precision, sizes=frozenset([exact[0].numel()]))
    (estimate,) = estimates(reference, exact, [precision.finest])
    stored, value = precision.stored, estimate.exact
    extra = _EXTRA_ROUNDINGS * stored.unit_roundoff * value.nan_to_num(0, 0, 0).abs_().clamp_(min=stored.min_normal)
    return value, extra.add_(estimate.sigma, alpha=sigmas_allowed(value.numel())).masked_fill_(value == 0, 0)
