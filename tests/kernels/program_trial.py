"""Judges the right kernels, the spellings and the wrong results of one random program.

It asks the task that `check_kernel` builds for one input, so that all results share the runs of the reference.
"""

from dataclasses import dataclass, field, replace

import torch
from torch.utils._pytree import tree_leaves

from conformance.api.derived import task_of
from conformance.ops.derived.compare import judged_in
from conformance.ops.derived.inputs.values import AS_DRAWN
from conformance.ops.derived.judge.estimate import one_rounding, rms
from conformance.ops.derived.judge.estimator import SMOOTH
from conformance.ops.derived.outputs import outputs_of
from conformance.ops.derived.rules import Rule
from tests.kernels.random_programs import wrong_results

# A result is plainly wrong if it is this many times as far from the exact kernel's as any right kernel's is.
_PLAINLY = 10


@dataclass
class Trial:
    """`flagged` names the right kernels that failed, and `missed` the wrong results that passed."""

    right: int = 0
    flagged: list = field(default_factory=list)
    wrong: int = 0
    missed: list = field(default_factory=list)
    # Wrong results that are not counted, since right kernels differ about as much.
    unclear: int = 0
    # For each other spelling, the results on which its verdict differs, and the ratio of the tolerances.
    disagreements: list = field(default_factory=list)
    ratios: list = field(default_factory=list)


def task_for(program, reference, inputs):
    task = task_of(reference, inputs, "cpu", {})
    return replace(task, with_gradients=program.with_gradients, is_harder=program.values != AS_DRAWN)


def results_of(kernel, inputs, task):
    result = kernel(*inputs)
    if not task.with_gradients:
        return [result.contiguous()]
    gradients = torch.autograd.grad(result, tree_leaves(inputs), task.incoming, materialize_grads=True)
    return [each.detach().contiguous() for each in (result, *gradients)]


def judgements_of(task, results):
    for group in judged_in(task, outputs_of(results)):
        yield from (judged.judgement for judged in group)


def passes(task, results):
    return all(judgement.passed for judgement in judgements_of(task, results))


def _tolerances(task, results, with_outcomes=False):
    """Of each result, the usual limit on an output. It counts as 0 for a result of zeros."""
    groups = list(judged_in(task, outputs_of(results)))
    estimators = [group[0].oracle.estimator_of(group[0].beside, group[0].number) for group in groups]
    estimates = [
        estimate
        for estimator in estimators
        for estimate in (estimator.final() if with_outcomes else estimator.at(SMOOTH))
    ]
    limits = (
        Rule.PEAK.limit * each.sigma.maximum(one_rounding(each.exact, each.fmt)) + (each.widths if each.bounds else 0)
        for each in estimates
    )
    return [rms(limit) * bool(each.exact.any()) for limit, each in zip(limits, estimates, strict=True)]


def _wrong(program, right, trial):
    """By name, all the results with one of them spoiled: the forward result, or the gradient of the matrix."""
    number, spoiled = program.seed % 2 if program.with_gradients else 0, {}
    exact = right["exact"][number].double()
    for name, result in wrong_results(right["exact"][number], program.seed).items():
        order = torch.inf if name.startswith("one") else 2
        own, *others = (
            torch.linalg.vector_norm(each - exact, order) for each in (result, *(r[number] for r in right.values()))
        )
        if result.isfinite().all() and all(own > _PLAINLY * other for other in others):
            spoiled[name] = [*right["exact"][:number], result, *right["exact"][number + 1 :]]
        else:
            trial.unclear += 1
    return spoiled


def tried(program):
    trial, inputs = Trial(), program.inputs()
    task = task_for(program, program.reference, inputs)
    right = {name: results_of(kernel, inputs, task) for name, kernel in program.right_kernels.items()}
    wrong = _wrong(program, right, trial)
    verdicts = {name: passes(task, results) for name, results in (right | wrong).items()}
    trial.right, trial.flagged = len(right), [name for name in right if not verdicts[name]]
    trial.wrong, trial.missed = len(wrong), [name for name in wrong if verdicts[name]]

    other = task_for(program, program.spellings[program.seed // 2 % 2], inputs)
    other.given_gradients = task.incoming if program.with_gradients else None
    trial.disagreements = [
        name for name, results in (right | wrong).items() if passes(other, results) != verdicts[name]
    ]
    # One spelling may have as an outcome what the other has as noise. Outcomes are costly, so they come second.
    for with_outcomes in (False, True):
        pairs = zip(*(_tolerances(each, right["exact"], with_outcomes) for each in (task, other)), strict=True)
        trial.ratios = [max(pair) / min(pair) for pair in pairs if min(pair) > 0 and max(pair) < torch.inf]
        if max(trial.ratios, default=1) < 3:
            break
    return trial
