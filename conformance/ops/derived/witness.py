"""What a kernel's outputs are judged against: a task while a check runs, and what a witness stores of it later."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from conformance.arguments import tensors
from conformance.core.formats import FP64, Format, stored_format
from conformance.engine.comparison import Outputs
from conformance.engine.samples import Operand, Sample, Source
from conformance.ops.derived.arguments import operand_of
from conformance.ops.derived.compare import Judged, conformed, judged_in
from conformance.ops.derived.judge.estimate import Estimate, Overall
from conformance.ops.derived.judge.limits import Judgement
from conformance.ops.derived.judge.oracle import as_values
from conformance.ops.derived.outputs import FLOATS, as_results, outputs_of, rows_of
from conformance.ops.derived.signature import Signature
from conformance.ops.derived.task import Task

# A witness of a result that was given holds the inputs too, up to this size. A KV cache may take gigabytes.
_MOST_INPUT_BYTES = 256 << 20
_ROWS = "rows that are judged"
# A witness of format 3 holds only the sigma of an integer, which may be off by this many.
_INTEGER_SIGMAS = 4.5


class AnswerKey(Source, ABC):
    """The source of a sample: how to call a kernel on it, and what the outputs are judged against.

    `task` is None where the key was stored without the reference.
    """

    task: Task | None = None

    @property
    @abstractmethod
    def signature(self) -> Signature: ...

    @abstractmethod
    def judged(self, sample: Sample, outputs: Outputs, needs_figures: bool) -> Iterable[list[Judged]]:
        """The forward results, and then the gradients. Without `needs_figures`, a pass may be found more cheaply."""


def key_of(sample: Sample) -> AnswerKey:
    source = sample.source
    return source if isinstance(source, AnswerKey) else StoredKey(_STORED.validate_python(source.data))


@dataclass(frozen=True)
class _StoredEstimate:
    """What a witness holds of one result beside its arrays. `wrong_dtypes` says why each such dtype would be wrong."""

    number: int
    format: str | None
    rule: str
    wrong_dtypes: dict[str, str]
    # The axis along which only the stored rows are judged, if any.
    axis: int | None = None


@dataclass(frozen=True)
class _Stored:
    signature: Signature
    estimates: list[_StoredEstimate]


_STORED = TypeAdapter(_Stored)


class StoredKey(AnswerKey):
    """The key in a witness. The estimates among the sample's operands stand for the reference."""

    def __init__(self, stored: _Stored) -> None:
        self._stored = stored

    @property
    def signature(self) -> Signature:
        return self._stored.signature

    def judged(self, sample: Sample, outputs: Outputs, needs_figures: bool) -> Iterable[list[Judged]]:
        results = as_results(outputs)
        return [[self._judged(sample, entry, results[entry.number]) for entry in self._stored.estimates]]

    def _judged(self, sample: Sample, entry: _StoredEstimate, given: torch.Tensor | None) -> Judged:
        name, shape = self.signature.results[entry.number]
        estimate = estimate_in(sample, entry.number, entry.format)
        result, wrong_form = conformed(given, shape, tensors.torch_dtype(entry.format or "int64"))
        picked = None if entry.axis is None else (entry.axis, sample[_ROWS].bits)
        result = rows_of(result, *picked) if picked else result
        if estimate.fmt and estimate.fmt.narrow and not result.is_floating_point():
            result = result.view(tensors.torch_dtype(estimate.fmt.dtype))
        if given is None and not estimate.exact.any():
            wrong_form = ""
        wrong_form = wrong_form or entry.wrong_dtypes.get(str(result.dtype), "")
        return Judged(
            entry.number,
            name,
            result,
            Judgement(estimate, as_values(result), given=result),
            entry.rule,
            wrong_form,
            picked=picked,
        )


class TaskKey(AnswerKey):
    """The key while a check runs, which asks the reference."""

    task: Task

    def __init__(self, task: Task) -> None:
        self.task = task
        self._signature = task.signature

    @property
    def signature(self) -> Signature:
        return self._signature

    @property
    def data(self) -> Mapping[str, Any]:
        return vars(self.signature)

    def judged(self, sample: Sample, outputs: Outputs, needs_figures: bool) -> Iterable[list[Judged]]:
        return judged_in(self.task, outputs, self.task.is_measured or needs_figures)

    def saved(self, sample: Sample, outputs: Outputs) -> Sample:
        """With all that is needed to judge a kernel on it without the reference."""
        if not outputs or any(judged.wrong_form for group in self.judged(sample, outputs, True) for judged in group):
            # The kernel gave nothing usable, so the reference's own types stand for those of a right one.
            outputs = outputs_of([torch.zeros_like(like) for oracle in self.task.oracles for like in oracle.expected])
        operands, signature = self._saved_inputs()
        estimates = []
        first = 0
        for whole, group in zip(self.task.oracles, self.judged(sample, outputs, True), strict=True):
            for judged in group:
                oracle = judged.oracle
                assert oracle
                if judged.picked:
                    operands[_ROWS] = Operand(judged.picked[1], None)
                estimate = judged.judgement.estimate
                if judged.judgement.passed and not judged.overflowed:
                    estimate = oracle.final_estimate(judged.beside, judged.number)
                operands |= estimate_operands(first + judged.number, estimate)
                reasons = {str(dtype): oracle.why_wrong_dtype(judged.number, dtype) for dtype in FLOATS}
                wrong_dtypes = {dtype: words for dtype, words in reasons.items() if words}
                fmt = estimate.fmt.name if estimate.fmt else None
                axis = judged.picked[0] if judged.picked else None
                estimates.append(_StoredEstimate(first + judged.number, fmt, judged.rule, wrong_dtypes, axis))
            first += len(whole.expected)
        stored = _STORED.dump_python(_Stored(signature, estimates), mode="json")
        return replace(sample.with_operands(**operands), source=Source(stored))

    def _saved_inputs(self) -> tuple[dict[str, Operand], Signature]:
        """Any inputs that the sample lacks, and the signature that goes with them."""
        return {}, self.signature


class GivenKey(TaskKey):
    """The key for results that the caller already has. The inputs join the sample only in a witness."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._signature = Signature(task.signature.results, checksum=task.checksum)

    def _saved_inputs(self) -> tuple[dict[str, Operand], Signature]:
        inputs = self.task.tensors
        if not self.task.has_a_call or sum(tensor.nbytes for tensor in inputs.values()) > _MOST_INPUT_BYTES:
            return {}, self.signature
        device = "cpu" if all(tensor.is_cpu for tensor in inputs.values()) else "cuda"
        return {name: operand_of(tensor, device) for name, tensor in inputs.items()}, self.task.signature


def _operand(values: torch.Tensor) -> Operand:
    return Operand(tensors.shared_bits(values.contiguous()), FP64)


def estimate_operands(number: int, estimate: Estimate) -> dict[str, Operand]:
    arrays = {"exact": estimate.exact, "sigma": estimate.sigma, "truncation": estimate.truncation}
    arrays |= dict(zip(("lowest", "highest"), estimate.bounds or (), strict=False))
    figures = {"statistics": [estimate.gain, *estimate.spreads], "offset": [estimate.offset]}
    figures |= {"overall": list(astuple(estimate.overall))} if estimate.overall else {}
    arrays |= {name: torch.tensor(values, dtype=torch.float64, device="cpu") for name, values in figures.items()}
    operands = {f"{name} {number}": _operand(values) for name, values in arrays.items() if values is not None}
    integers = {"integers": estimate.integers, "nonfinite": estimate.nonfinite}.items()
    return operands | {f"{name} {number}": Operand(x.cpu().numpy(), None) for name, x in integers if x is not None}


def estimate_in(sample: Sample, number: int, format_name: str | None) -> Estimate:
    def array(name: str) -> torch.Tensor | None:
        operand = sample.operands.get(f"{name} {number}")
        return None if operand is None else torch.from_numpy(operand.bits.view(np.float64))

    exact, sigma, statistics, low, high = map(array, ("exact", "sigma", "statistics", "lowest", "highest"))
    assert exact is not None and sigma is not None and statistics is not None
    fmt: Format | None = stored_format(format_name) if format_name else None
    bounds = None if low is None or high is None else (low, high)
    if fmt is None and bounds is None:
        bounds = exact - _INTEGER_SIGMAS * sigma, exact + _INTEGER_SIGMAS * sigma
    gain, *spreads = statistics.tolist()
    offset, overall = array("offset"), array("overall")
    stored = [sample.operands.get(f"{name} {number}") for name in ("nonfinite", "integers")]
    nonfinite, integers = (None if operand is None else torch.from_numpy(operand.bits) for operand in stored)
    shared = gain, math.inf if offset is None else float(offset)
    estimate = Estimate(exact, sigma, fmt, spreads, *shared, array("truncation"), bounds, nonfinite, integers=integers)
    return estimate if overall is None else replace(estimate, overall=Overall(*overall.tolist()))
