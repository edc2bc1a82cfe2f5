"""What a witness stores of a task, and how outputs are judged against that without the reference."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.core.formats import FP64, Format, stored_format
from conformance.engine.comparison import Outputs
from conformance.engine.samples import Operand, Sample
from conformance.ops.derived.arguments import operand_of
from conformance.ops.derived.compare import Judged, conformed, judged_in
from conformance.ops.derived.judge.estimate import INTEGER_SIGMAS, Estimate
from conformance.ops.derived.judge.limits import Judgement
from conformance.ops.derived.judge.oracle import as_values
from conformance.ops.derived.outputs import FLOATS, as_results, as_words, is_missing
from conformance.ops.derived.task import Task

# A witness of a result that was given holds the inputs too, up to this size. A KV cache may take gigabytes.
_MOST_INPUT_BYTES = 256 << 20


def judged_again(sample: Sample, outputs: Outputs) -> Iterator[Judged]:
    results = as_results(outputs)
    for entry in sample.about["estimates"]:
        number = entry["number"]
        name, shape = sample.about["results"][number]
        estimate = estimate_in(sample, number, entry["format"])
        result, wrong_form = conformed(results[number], shape, tensors.torch_dtype(entry["format"] or "int64"))
        if estimate.fmt and estimate.fmt.narrow and not result.is_floating_point():
            result = result.view(tensors.torch_dtype(estimate.fmt.dtype))
        if is_missing(results[number]) and not estimate.exact.any():
            wrong_form = ""
        wrong_form = wrong_form or entry.get("wrong dtypes", {}).get(str(result.dtype), "")
        yield Judged(number, name, result, Judgement(estimate, as_values(result)), entry["rule"], wrong_form)


def saved_sample(sample: Sample, outputs: Outputs) -> Sample:
    """The sample as a witness stores it, with all that is needed to judge a kernel on it without the reference."""
    task = sample.source
    assert isinstance(task, Task)
    if not outputs or any(judged.wrong_form for group in judged_in(task, outputs) for judged in group):
        # The kernel gave nothing usable, so the reference's own types stand for those of a right one.
        zeros = [torch.zeros_like(like) for oracle in task.oracles for like in oracle.expected]
        outputs = [tensors.bits_of(words) for words in as_words(zeros)]
    operands: dict[str, Operand] = {}
    about, estimates, first = dict(sample.about), [], 0
    if not sample.operands and task.has_a_call and sum(t.nbytes for t in task.tensors.values()) <= _MOST_INPUT_BYTES:
        operands = {name: operand_of(tensor, "cpu") for name, tensor in task.tensors.items()}
        about |= task.about
    for oracle, group in zip(task.oracles, judged_in(task, outputs), strict=True):
        for judged in group:
            estimate = oracle.completed(judged.beside, judged.number, judged.judgement.estimate)
            operands |= estimate_operands(first + judged.number, estimate)
            wrong = {str(dtype): oracle.why_wrong_dtype(judged.number, dtype) for dtype in FLOATS}
            fmt = estimate.fmt and estimate.fmt.name
            entry = {"number": first + judged.number, "format": fmt, "rule": judged.rule}
            estimates.append(entry | {"wrong dtypes": {dtype: words for dtype, words in wrong.items() if words}})
        first += len(oracle.expected)
    return replace(sample.with_operands(**operands), about=about | {"estimates": estimates}, source=None, saving=None)


def _operand(values: torch.Tensor) -> Operand:
    return Operand(tensors.shared_bits(values.contiguous()), FP64)


def estimate_operands(number: int, estimate: Estimate) -> dict[str, Operand]:
    arrays = {"exact": estimate.exact, "sigma": estimate.sigma, "truncation": estimate.truncation}
    arrays |= dict(zip(("lowest", "highest"), estimate.bounds or (), strict=False))
    arrays["statistics"] = torch.tensor([estimate.gain, *estimate.spreads], dtype=torch.float64, device="cpu")
    return {f"{name} {number}": _operand(values) for name, values in arrays.items() if values is not None}


def estimate_in(sample: Sample, number: int, format_name: str | None) -> Estimate:
    def array(name: str) -> torch.Tensor | None:
        operand = sample.operands.get(f"{name} {number}")
        return None if operand is None else torch.from_numpy(operand.bits.view(np.float64))

    exact, sigma, statistics, low, high = map(array, ("exact", "sigma", "statistics", "lowest", "highest"))
    assert exact is not None and sigma is not None and statistics is not None
    fmt: Format | None = stored_format(format_name) if format_name else None
    bounds = None if low is None or high is None else (low, high)
    if fmt is None and bounds is None:  # a witness of format 3 holds only the sigma of an integer
        bounds = exact - INTEGER_SIGMAS * sigma, exact + INTEGER_SIGMAS * sigma
    gain, *spreads = statistics.tolist()
    return Estimate(exact, sigma, fmt, spreads, gain, array("truncation"), bounds)
