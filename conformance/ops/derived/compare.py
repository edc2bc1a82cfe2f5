"""Judges a kernel's outputs, and turns each judgement into the engine's comparisons."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from conformance.core.formats import FP64
from conformance.core.records import Tolerance
from conformance.engine.comparison import Comparison, Outputs, Unjudged
from conformance.engine.overrides import NamedOverride, figure, overridden
from conformance.engine.samples import Operand
from conformance.ops.derived.exact_run import NotExact, noise_of
from conformance.ops.derived.judge.estimate import Estimate
from conformance.ops.derived.judge.limits import Judgement
from conformance.ops.derived.judge.oracle import Oracle, as_values
from conformance.ops.derived.outputs import as_real, as_results, on_host, operand_of
from conformance.ops.derived.signature import Signature
from conformance.ops.derived.task import Task
from conformance.ops.derived.tracing.results import ResultName
from conformance.ops.shared.distance import needed_pair
from conformance.ops.shared.zeros import failed_if_zeros_pass
from conformance.reference.compiled import Array

# An exact run that differs is repeated this often with noise, unless it is still this many times its limit.
_NOISY_RUNS_OF_A_KERNEL, _BEYOND_ANY_NOISE = 3, 30


@dataclass(frozen=True)
class Judged:
    """One result of the kernel, by its number, with its judgement.

    `rule` names the tolerance. `wrong_form` ends a sentence if the result is missing, or has a wrong shape or dtype.
    `beside` has all the results of its `oracle`, which a witness lacks. If it passes, its figures are worked out only
    if it `is_measured`.
    """

    number: int
    name: ResultName
    result: torch.Tensor
    judgement: Judgement
    rule: str
    wrong_form: str = ""
    oracle: Oracle | None = None
    beside: Sequence[torch.Tensor] = ()
    is_measured: bool = True
    # How many outputs are left out because an overflow in the reference reaches them.
    overflowed: int = 0
    # If `result` has only some rows of the kernel's: their axis, and their numbers.
    picked: tuple[int, Array] | None = None

    @cached_property
    def tolerance(self) -> Tolerance:
        return _tolerance(self)


def has_finite_values(estimate: Estimate) -> bool:
    if estimate.is_finite and estimate.unwritten is None:
        return True
    return bool((estimate.exact.isfinite() & estimate.sigma.isfinite()).any())


def comparisons(judged: Judged, override: NamedOverride, allow_zeros: bool) -> Iterator[Comparison]:
    """The first is of each output, and the second of the statistics."""
    derived, estimate = judged.judgement, judged.judgement.estimate
    got, tolerance = operand_of(judged.result), judged.tolerance
    judgement: Judgement | None = derived
    wrong, allowed = np.zeros(got.shape, bool) if derived.passed else on_host(derived.wrong_outputs), None
    if override and estimate.fmt:
        judgement = replace(derived, factor=override[1].factor) if override[1].factor else None
        wrong, allowed, tolerance = _under_override(derived, judgement, override, tolerance)
    in_groups = np.zeros(wrong.shape, bool)
    if judgement and judgement.statistics_share > 1 and not wrong.any():
        in_groups = on_host(judgement.wrong_groups)
    expected = got
    if wrong.any() or in_groups.any():
        expected = _expected(estimate, got)
        allowed = on_host(derived.allowed) if allowed is None else allowed
        # An output that is right to the last bit is no example of an error, unless all are.
        in_groups = in_groups & differs if (differs := in_groups & (got.bits != expected.bits)).any() else in_groups
    # A comparison that passes may be kept for long, so it does not hold on to the estimate.
    facts = None if expected is got else judged
    each_output = Comparison("bound", wrong, got, expected, facts=facts, picked=judged.picked)
    if not (allow_zeros or in_groups.any()):
        each_output = failed_if_zeros_pass(
            each_output,
            lambda: judgement.would_pass_zeros if judgement else _covers(allowed, estimate),
            lambda: on_host(estimate.exact != 0),
            judged.name.as_subject,
            "a more precise reference",
        )
    if each_output.problem:
        each_output.expected, allowed = _expected(estimate, got), on_host(derived.allowed)
    unjudged = {Unjudged.UNWRITTEN: _not_judged(derived) - judged.overflowed, Unjudged.OVERFLOW: judged.overflowed}
    yield replace(each_output, allowed=allowed, tolerance=tolerance, unjudged=unjudged)
    yield replace(each_output, layer="statistics", wrong=in_groups, counted=False)


def wholly_wrong(judged: Judged, ending: str) -> Comparison:
    got = operand_of(judged.result)
    return Comparison("bound", np.ones(got.shape, bool), got, got, problem=f"{judged.name} {ending}")


def left_out(judged: Judged, reason: Unjudged) -> Comparison:
    got = operand_of(judged.result)
    return replace(Comparison.all_right("bound", got), unjudged={reason: got.bits.size})


def _tolerance(judged: Judged) -> Tolerance:
    judgement, estimate = judged.judgement, judged.judgement.estimate
    if judgement.passed and not judged.is_measured:
        return Tolerance(rule=judged.rule, used=figure(judgement.share))
    tolerance = Tolerance(
        rule=judged.rule, used=figure(judgement.share), detects=figure(judgement.smallest_visible_error)
    )
    if not estimate.is_code:
        sigma = estimate.sigma if estimate.unwritten is None else estimate.sigma.nan_to_num(0, 0, 0)
        widths = 0 if estimate.widths is None else estimate.widths
        tolerance.derived = figure(float(sigma.mul(judgement.sigmas).add_(widths).max()))
    if estimate.fmt and judged.result.is_floating_point():
        tolerance.needed = needed_pair([(judged.result, _as_matched(judgement))])
    return tolerance


def _under_override(
    derived: Judgement, scaled: Judgement | None, override: NamedOverride, tolerance: Tolerance
) -> tuple[Array, Array, Tolerance]:
    assert override
    estimate = derived.estimate
    is_written = estimate.sigma.isfinite()
    errors = on_host((derived.got - estimate.exact).nan_to_num_(0, 0, 0).abs_().mul_(is_written))
    exact = on_host(estimate.exact.nan_to_num(0, 0, 0))
    allowed, tolerance = overridden(override, tolerance, errors, exact, on_host(derived.allowed), on_host(is_written))
    if scaled:
        tolerance.override_used = figure(scaled.share)
        return on_host(scaled.wrong_outputs), allowed, tolerance
    return (errors > allowed) | on_host(derived.wrong_nonfinite), allowed, tolerance


def _expected(estimate: Estimate, got: Operand) -> Operand:
    exact = on_host(estimate.exact)
    if got.fmt:
        return Operand.of(exact, got.fmt if estimate.fmt else FP64)
    if estimate.integers is not None and torch.equal(estimate.integers.double(), estimate.exact):
        return Operand(on_host(estimate.integers), None)
    return Operand(np.nan_to_num(exact).astype(np.int64), None)


def _covers(allowed: Array | None, estimate: Estimate) -> bool:
    """Whether an override's own atol and rtol would pass zeros."""
    sizes = on_host(estimate.exact.nan_to_num(0, 0, 0).abs_())
    return bool(sizes.any() and allowed is not None and (sizes <= allowed).all())


def _as_matched(judgement: Judgement) -> torch.Tensor:
    """The exact result, with the kernel's own value where that is a right overflow or was never written."""
    estimate = judgement.estimate
    if estimate.unwritten is None and math.isfinite(float(judgement.got.sum())):
        return estimate.exact
    is_free = (judgement.got.isinf() & ~judgement.wrong_nonfinite) | estimate.sigma.isinf()
    return torch.where(is_free, judgement.got, estimate.exact)


def conformed(result: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, str]:
    """The result and nothing to say, or else zeros in its place and what is wrong with its form."""
    if result is None:
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu"), "is missing."
    if list(result.shape) != list(shape):
        words = f"has the shape {list(result.shape)}, not {list(shape)}."
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu"), words
    return result, ""


def _with_the_kernel_s_noise(task: Task, place: int, judgement: Judgement) -> Judgement:
    """A kernel may get by cancellation what its reference gives as 0. The errors of its constants then show."""
    estimate, results, widened = judgement.estimate, [], judgement
    for seed in range(1, 2 * _NOISY_RUNS_OF_A_KERNEL, 2) if task.with_noise and not estimate.is_code else ():
        assert task.with_noise
        with suppress(NotExact):
            if (result := task.with_noise(seed)[place]) is not None and as_values(result).shape == estimate.exact.shape:
                results.append(as_values(result).to(judgement.got.device))
                sigma = estimate.sigma.hypot(noise_of(results, judgement.got))
                widened = replace(judgement, estimate=replace(estimate, sigma=sigma))
        if widened.passed or widened.output_share > _BEYOND_ANY_NOISE:
            break
    return widened


def _judged(task: Task, oracle: Oracle, results: Sequence[torch.Tensor | None], is_measured: bool) -> list[Judged]:
    real = [as_real(like) for like in oracle.expected]
    pairs = [conformed(result, like.shape, like.dtype) for result, like in zip(results, real, strict=True)]
    actual = [result for result, _ in pairs]
    judged = []
    for number, judgement in oracle.judge(actual, is_measured).items():
        result = oracle.decoded(actual, number)
        wrong_form = pairs[number][1] or oracle.why_wrong_dtype(number, result.dtype)
        if results[number] is None and oracle.forward and not judgement.estimate.exact.any():
            wrong_form = ""  # nothing depends on that input
        unwritten = _not_judged(judgement)
        if task.is_exact and not judgement.passed:
            place = number + (len(task.forward.expected) if oracle.forward else 0)
            judgement = _with_the_kernel_s_noise(task, place, judgement)
        elif not judgement.passed:
            judgement = oracle.without_overflows(actual, number, judgement, task.is_harder)
        facts = wrong_form, oracle, actual, is_measured, _not_judged(judgement) - unwritten
        judged.append(Judged(number, oracle.names[number], result, judgement, oracle.rule(actual), *facts))
    return judged


def _not_judged(judgement: Judgement) -> int:
    mask = judgement.estimate.unwritten
    return 0 if mask is None else int(mask.sum())


def not_empty(signature: Signature, outputs: Outputs) -> Iterator[Comparison]:
    """A failure for each result that is empty in the reference, and has another shape in the kernel."""
    for (name, shape), result in zip(signature.results, as_results(outputs), strict=True):
        if not math.prod(shape) and result is not None and list(result.shape) != shape:
            got = operand_of(result if result.numel() else result.new_zeros(1))
            problem = f"{name} has the shape {list(result.shape)}, not {shape}."
            yield Comparison("bound", np.ones(got.shape, bool), got, got, problem=problem, ends_if_wrong=True)


def _are_the_same(first: Outputs, second: Outputs) -> bool:
    have_the_same_types = getattr(first, "dtypes", None) == getattr(second, "dtypes", None)
    return have_the_same_types and all(map(np.array_equal, first, second))


def judged_in(task: Task, outputs: Outputs, is_measured: bool = True) -> Iterator[list[Judged]]:
    """The forward results, and then the gradients.

    The latest are kept, since a witness needs them again, and since most kernels give the same bits for a view.
    """
    if not _are_the_same(task.latest[0], outputs):
        task.latest = outputs, []
    results, groups = as_results(outputs), task.latest[1]
    for place, oracle in enumerate(task.oracles):
        own, results = results[: len(oracle.expected)], results[len(oracle.expected) :]
        if place == len(groups):
            groups.append(_judged(task, oracle, own, is_measured))
        yield groups[place]
