"""Says whether a failure comes from the kernel's formula or from its rounding, and then from which line."""

import linecache
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from conformance.core.launches import Line, Watch, watching
from conformance.engine import guards
from conformance.engine.samples import Sample
from conformance.ops.derived.compare import Judged, judged_in
from conformance.ops.derived.exact_run import TORCH_S_OWN, Exactly, NotExact
from conformance.ops.derived.inputs.calls import TaskInputs
from conformance.ops.derived.inputs.keys import built
from conformance.ops.derived.judge.estimate import rms
from conformance.ops.derived.judge.oracle import as_values
from conformance.ops.derived.kernel_call import KernelCall
from conformance.ops.derived.outputs import outputs_of

# A cause explains a failure if it gives at least this share of its errors.
_ENOUGH_OF_THE_ERROR = 0.4
# A second line is named too if its share is this near to that of the first.
_A_TIE = 0.7
# With more lines than this, they are first tried in groups.
_FEW_LINES = 12
_LONGEST_TEXT = 100
# An Inf or a NaN counts as an error of this many sigmas.
_OVERFLOW = 1e12


@dataclass(frozen=True)
class Cause:
    """`opening` begins the message. `difference` is the exact run's wrong result, if the formula is to blame.

    `keyword` allows what the named line loses, if there is one.
    """

    opening: str = ""
    difference: Judged | None = None
    names_a_line: bool = False
    keyword: str = ""


@dataclass
class _Inquiry:
    """Exact runs of the kernel on one failing input. `judged` is the result that was wrong there."""

    inputs: TaskInputs
    sample: Sample
    judged: Judged
    first: Exactly = field(default_factory=Exactly)

    @cached_property
    def _call(self) -> KernelCall:
        key = built(self.inputs.exactly(self.sample))
        return KernelCall({}, {}, self.sample, key.signature, key.task)

    @cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        nan_guards = self.sample.conditions.nan_guards
        names = self._call.signature.inputs
        return {name: guards.guarded_input(self.sample[name], self.inputs.device, nan_guards).tensor for name in names}

    def _results(self, how: Exactly) -> list[torch.Tensor | None]:
        with watching(Watch(self.sample.conditions.configuration)):
            kernel: Any = self.inputs.setup.outside.kernel
            return self._call.run_exactly(kernel, self._tensors, how)

    @cached_property
    def _exact(self) -> list[torch.Tensor | None]:
        return self._results(self.first)

    def _own(self, results: Sequence[torch.Tensor | None]) -> torch.Tensor:
        result = results[[name for name, _ in self._call.signature.results].index(self.judged.name)]
        if result is None or result.numel() * (1 + result.is_complex()) != self.judged.result.numel():
            raise NotExact("its results then have other shapes")
        result = result.view(self.judged.result.dtype) if result.element_size() == 1 else result
        return as_values(result).to(self.judged.judgement.got.device)

    @cached_property
    def difference(self) -> Judged | None:
        """The result that failed, if it differs without rounding too."""
        assert self._call.task
        outputs = outputs_of(self._exact)
        groups = judged_in(self._call.task, outputs, is_measured=False)
        own = next(judged for group in groups for judged in group if judged.name == self.judged.name)
        return None if own.judgement.passed else own

    @cached_property
    def _wrong(self) -> torch.Tensor:
        judgement = self.judged.judgement
        wrong = judgement.wrong_outputs | judgement.wrong_groups
        return wrong if wrong.any() else ~wrong

    def _size(self, values: torch.Tensor, right: torch.Tensor) -> float:
        """Of the differences at the outputs that failed, in their sigmas where they have some."""
        sigma = self.judged.judgement.estimate.sigma
        errors = (values - right).masked_fill_((values == right) | (values.isnan() & right.isnan()), 0)
        z = errors.div_(sigma.where(sigma > 0, 1)).nan_to_num_(_OVERFLOW, _OVERFLOW, _OVERFLOW)
        return rms(z[self._wrong].clamp_(-_OVERFLOW, _OVERFLOW))

    def _explains(self, size: float) -> bool:
        judgement = self.judged.judgement
        return size >= _ENOUGH_OF_THE_ERROR * self._size(judgement.got, judgement.estimate.exact)

    def _error_of(self, lines: Collection[Line]) -> float:
        if not self.inputs.setup.formula.may_run:
            raise NotExact("the time limit ran out")
        return self._size(self._own(self._results(Exactly(rounding=set(lines)))), self._own(self._exact))

    def _errors(self) -> Iterator[tuple[float, list[Line]]]:
        """Of each line's rounding alone, or of a whole group of lines where that is small."""
        lines = list(self.first.lines)
        length = 1 if len(lines) <= _FEW_LINES else math.isqrt(len(lines))
        groups = [lines[start : start + length] for start in range(0, len(lines), length)]
        errors = sorted(((self._error_of(group), group) for group in groups), key=lambda pair: -pair[0])
        for rank, (error, group) in enumerate(errors):
            if len(group) > 1 and rank < 3 and error**2 >= _A_TIE**2 * errors[0][0] ** 2 / 2:
                yield from ((self._error_of([line]), [line]) for line in group)
            else:
                yield error, group

    def cause(self) -> Cause:
        exact, estimate = self._own(self._exact), self.judged.judgement.estimate
        if self.difference and self.first.doubts:
            raise NotExact(self.first.doubts[0])
        if self.difference and self._explains(self._size(exact, estimate.exact)):
            return Cause("The formula differs.", self.difference)
        formula = "The formula differs too little to explain this" if self.difference else "The formula is right"
        if not self._explains(self._error_of(self.first.lines)):
            return Cause(f"{formula}, and the roundings in the source do not explain the error.")
        errors = sorted(self._errors(), key=lambda pair: (len(pair[1]) > 1, -pair[0]))
        total = sum(error**2 for error, _ in errors)
        if not errors[0][0]:
            return Cause(f"{formula}, and this is rounding.")
        named = [(error**2 / total, lines[0]) for error, lines in errors[:2] if len(lines) == 1]
        named = [(share, line) for share, line in named if share >= _A_TIE * named[0][0]]
        (share, line), *tied = named
        also = "".join(f", and {share:.0%} from {_quoted(line)}" for share, line in tied)
        opening = f"{formula}, and this is rounding: {share:.0%} of the error comes from {_quoted(line)}{also}."
        return Cause(opening, names_a_line=True, keyword=self.first.lines[line])


def _quoted(line: Line) -> str:
    if line == TORCH_S_OWN:
        return "operations that torch runs by itself, as in the backward pass that it derives"
    text = linecache.getline(line.file, line.number).strip()
    text = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
    return f"{line} (`{text}`)" if text else str(line)


def cause_of(inputs: TaskInputs, sample: Sample, judged: Judged) -> Cause:
    """It has no opening if the kernel cannot be run exactly. The check's `Formula` then says why."""
    formula, key = inputs.setup.formula, built(sample)
    if key.task.is_exact:
        return Cause("The formula differs.", judged)
    if key.rows:
        formula.obstacle = "the failing input is too large"
    if not formula.may_run or judged.judgement.passed:
        return Cause()
    try:
        return _Inquiry(inputs, sample, judged).cause()
    except NotExact as obstacle:
        formula.obstacle = str(obstacle)
        return Cause()
