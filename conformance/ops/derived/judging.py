"""Judges a kernel's outputs against a task, or against the estimates that a witness stored of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.engine.comparison import Outputs
from conformance.engine.samples import Operand, Sample
from conformance.ops.derived import stored
from conformance.ops.derived.arguments import operand_of
from conformance.ops.derived.comparing import Judged
from conformance.ops.derived.judge import Judgement
from conformance.ops.derived.problem import Problem, as_values
from conformance.ops.derived.task import Task

# A witness of a result that was given holds the inputs too, up to this size. A KV cache may take gigabytes.
_MOST_INPUT_BYTES = 256 << 20


def _conformed(result: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, str]:
    """The result and nothing to say, or else zeros in its place and what is wrong with its form."""
    if stored.is_missing(result):
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu"), "is missing."
    if list(result.shape) != list(shape):
        words = f"has the shape {list(result.shape)}, not {list(shape)}."
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu"), words
    return result, ""


def _judged(problem: Problem, results: Sequence[torch.Tensor], is_measured: bool) -> list[Judged]:
    real = [torch.view_as_real(each) if each.is_complex() else each for each in problem.expected]
    pairs = [_conformed(result, like.shape, like.dtype) for result, like in zip(results, real, strict=True)]
    actual, judged = [result for result, _ in pairs], []
    for number, judgement in problem.judge(actual, is_measured).items():
        result = problem.decoded(actual, number)
        wrong_form = pairs[number][1] or problem.why_wrong_dtype(number, result.dtype)
        if stored.is_missing(results[number]) and not judgement.estimate.exact.any():
            wrong_form = ""  # nothing depends on that input
        name, rule = problem.names[number], problem.rule(actual)
        judged.append(Judged(number, name, result, judgement, rule, wrong_form, problem, actual, is_measured))
    return judged


def _are_the_same(first: Outputs, second: Outputs) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def judged_in(task: Task, outputs: Outputs, is_measured: bool = True) -> Iterator[list[Judged]]:
    """The forward results, and then the gradients.

    The latest are kept, since a witness needs them again, and since most kernels give the same bits for a view.
    """
    if not _are_the_same(task.latest[0], outputs):
        task.latest = outputs, []
    results, groups = stored.as_results(outputs), task.latest[1]
    for place, problem in enumerate(task.problems):
        own, results = results[: len(problem.expected)], results[len(problem.expected) :]
        if place == len(groups):
            groups.append(_judged(problem, own, is_measured))
        yield groups[place]


def judged_again(sample: Sample, outputs: Outputs) -> Iterator[Judged]:
    results = stored.as_results(outputs)
    for entry in sample.about["estimates"]:
        number = entry["number"]
        name, shape = sample.about["results"][number]
        estimate = stored.estimate_in(sample, number, entry["format"])
        result, wrong_form = _conformed(results[number], shape, tensors.torch_dtype(entry["format"] or "int64"))
        if estimate.fmt and estimate.fmt.narrow and not result.is_floating_point():
            result = result.view(tensors.torch_dtype(estimate.fmt.dtype))
        if stored.is_missing(results[number]) and not estimate.exact.any():
            wrong_form = ""
        wrong_form = wrong_form or entry.get("wrong dtypes", {}).get(str(result.dtype), "")
        yield Judged(number, name, result, Judgement(estimate, as_values(result)), entry["rule"], wrong_form)


def saved_sample(sample: Sample, outputs: Outputs) -> Sample:
    """The sample as a witness stores it, with all that is needed to judge a kernel on it without the reference."""
    task = sample.source
    assert isinstance(task, Task)
    if not outputs or any(judged.wrong_form for group in judged_in(task, outputs) for judged in group):
        # The kernel gave nothing usable, so the reference's own types stand for those of a right one.
        zeros = [torch.zeros_like(like) for problem in task.problems for like in problem.expected]
        outputs = [tensors.bits_of(words) for words in stored.as_words(zeros)]
    operands: dict[str, Operand] = {}
    about, estimates, first = dict(sample.about), [], 0
    if not sample.operands and task.has_a_call and sum(t.nbytes for t in task.tensors.values()) <= _MOST_INPUT_BYTES:
        operands = {name: operand_of(tensor, "cpu") for name, tensor in task.tensors.items()}
        about |= task.about
    for problem, group in zip(task.problems, judged_in(task, outputs), strict=True):
        for judged in group:
            estimate = problem.completed(judged.beside, judged.number, judged.judgement.estimate)
            operands |= stored.estimate_operands(first + judged.number, estimate)
            wrong = {str(dtype): problem.why_wrong_dtype(judged.number, dtype) for dtype in stored.FLOATS}
            fmt = estimate.fmt and estimate.fmt.name
            entry = {"number": first + judged.number, "format": fmt, "rule": judged.rule}
            estimates.append(entry | {"wrong dtypes": {dtype: words for dtype, words in wrong.items() if words}})
        first += len(problem.expected)
    return replace(sample.with_operands(**operands), about=about | {"estimates": estimates}, source=None, saving=None)
