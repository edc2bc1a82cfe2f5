"""Runs the kernel itself without rounding. Its torch code gets `Wide` tensors, and its Triton kernels their memory."""

import math
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch

from conformance.core.errors import raise_any_interrupt
from conformance.core.formats import FP32, Format
from conformance.core.launches import LaunchFault, Line, NotEmulated, Watch, watch_in_force, watching
from conformance.core.private_torch import Private
from conformance.ops.derived.noise.choices import Choice
from conformance.ops.derived.noise.precision import WITHOUT_ROUNDING, KernelPrecision
from conformance.ops.derived.noise.rounding import Noise
from conformance.ops.derived.noise.run import Reference, WideRun
from conformance.ops.derived.noise.variations import Findings, Free, Pick, Variation
from conformance.ops.derived.tracing.isolation import PlainOperations, isolated
from conformance.ops.derived.tracing.wide import NotModelled, Origin, format_for, is_float, rounded_to, whole_storage
from conformance.skus.loading import shipped_registry

Results = list[torch.Tensor | None]
# It gets the inputs by name.
Function = Callable[[Mapping[str, torch.Tensor]], Results]
# An operation that no line of the user's calls, as in a backward pass that autograd derives, counts as this line.
TORCH_S_OWN = Line("", 0)
NEEDS_THE_EMULATOR = "a Triton kernel has to be inside cf.emulate.gpu for that"


class NotExact(Exception):
    """The kernel cannot be run without rounding. The message completes "because"."""


@dataclass
class Formula:
    """What one check has learnt by running its kernel exactly. With `is_required`, the formula has to agree."""

    is_required: bool = False
    # No diagnosis starts an exact run after this time on the monotonic clock.
    deadline: float = math.inf
    # Whether a diagnosis has found the formula to blame, and so measures the fault without rounding.
    is_measuring: bool = False
    obstacle: str = ""
    # Why a difference in the latest exact run may not be the kernel's.
    doubt: str = ""
    # How many inputs agreed, and the largest difference on them as a share of its result's size.
    agreed: int = 0
    closeness: float = 0.0
    # A sentence on the first input that differs.
    difference: str = ""

    @property
    def may_run(self) -> bool:
        return not self.obstacle and time.monotonic() < self.deadline

    @property
    def finding(self) -> str:
        """A sentence for the verdict. A difference is a warning of its own."""
        if self.obstacle:
            return f"The kernel could not be run without rounding, because {self.obstacle}."
        if self.difference or not self.agreed:
            return ""
        closely = f"to {self.closeness:.0e} of a result's size" if self.closeness else "exactly"
        inputs = f"{self.agreed:,} inputs" if self.agreed > 1 else "one input"
        return f"Run without rounding, its formula agrees with the reference's {closely}, on {inputs}."


@dataclass
class Exactly:
    """How to run a kernel, and then what that run met. Only the lines in `rounding` round. A seed adds noise."""

    rounding: Collection[Line] = ()
    seed: int | None = None
    # Each line that rounds, with the keyword that allows what it loses, if there is one.
    lines: dict[Line, str] = field(default_factory=dict)
    # Why a difference may come from this way of running, and not from the kernel.
    doubts: list[str] = field(default_factory=list)

    def run(self, function: Function, tensors: Mapping[str, torch.Tensor], kept: Collection[str]) -> Results:
        """Results of 16 or 32 bits come in float64. The tensors named in `kept` are passed as they are."""
        run, outer = _KernelRun(self), watch_in_force()
        watch = Watch(outer.configuration if outer else 0, exact=run)
        devices = {tensor.device.index or 0 for tensor in tensors.values() if tensor.is_cuda}
        try:
            with watching(watch), torch.random.fork_rng(devices):
                results = run.results_of(function, tensors, kept)
        except Exception as error:
            raise_any_interrupt(error)
            raise NotExact(_reason(watch.problem or error)) from error
        if watch.problem:
            raise NotExact(_reason(watch.problem))
        return results


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, NotModelled):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, NotModelled):
        return NEEDS_THE_EMULATOR if cause.is_in_triton else f"it {cause.what}"
    if isinstance(error, NotEmulated):
        return f"it has {error.what}"
    if isinstance(error, LaunchFault):
        return f"it then {error.what}"
    return f"it then raises {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _line_of_the_caller() -> Line:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _KernelRun.results_of.__code__:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "conformance", "contextlib"):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return TORCH_S_OWN


class _Unrounded(Variation):
    """It takes every decision by its own values."""

    def __init__(self, rounds: Callable[[Line], bool]) -> None:
        super().__init__(Findings(wraps_around=True))
        self._rounds = rounds

    def choose(self, choice: Choice, scores: torch.Tensor, pick: Pick) -> torch.Tensor:
        return pick(scores)

    def stored(self, values: torch.Tensor, fmt: Format) -> torch.Tensor:
        may_round = fmt.bits <= FP32.bits and not values.is_complex()
        return values.copy_(rounded_to(values, fmt)) if may_round and self._rounds(_line_of_the_caller()) else values


class _KernelRun(WideRun):
    """It is also the `Exact` of the launches inside it."""

    def __init__(self, how: Exactly) -> None:
        precision = KernelPrecision(shipped_registry().sku("cpu"), WITHOUT_ROUNDING, FP32, FP32, FP32)
        variation: Variation = _Unrounded(self.rounds)
        if how.seed is not None:
            variation = Free(Findings(wraps_around=True), Noise(FP32, how.seed, is_exact=True))
        super().__init__(Reference(lambda: None, (), precision), variation)
        self._how = how
        self.jitter = None if how.seed is None else np.random.default_rng(how.seed)

    def results_of(self, function: Function, tensors: Mapping[str, torch.Tensor], kept: Collection[str]) -> Results:
        with isolated(self.undo):
            try:
                inputs = {name: x if name in kept else self.argument(x) for name, x in tensors.items()}
                with self, PlainOperations():
                    results = function(inputs)
                return [None if result is None else self._plain(result) for result in results]
            finally:
                self._release_kept_tensors()

    def _plain(self, result: torch.Tensor) -> torch.Tensor:
        if not is_float(result):
            return result.clone()
        values = self.wide(result).held
        return values.to(result.dtype if result.element_size() == 1 else values.dtype, copy=True)

    def rounds(self, line: Line, keyword: str = "") -> bool:
        self._how.lines[line] = keyword or self._how.lines.get(line, "")
        return line in self._how.rounding

    def doubt(self, reason: str) -> None:
        self._how.doubts += [reason] * (reason not in self._how.doubts)

    def paused(self) -> AbstractContextManager[Any]:
        paused: AbstractContextManager[Any] = Private.WITHOUT_MODES()
        return paused

    def memory_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not is_float(tensor):
            self.undo.save(tensor)  # it may be the caller's
            return tensor
        wide = self.wide(tensor)
        memory, is_fp8 = wide.memory, wide.element_size() == 1
        if memory.pinned and not is_fp8:
            return None
        if memory.pinned:
            self.undo.save(memory.values)
        elif is_fp8 and memory.is_wide:
            memory.values, memory.shared = whole_storage(memory.values).to(wide.dtype), False
        memory.prepare_to_write(widen=not is_fp8)
        memory.computed, memory.origin = True, Origin.of(format_for(wide.dtype))
        return wide.stored

    def _as_other_bits(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        is_rounded = is_float(tensor) and tensor.element_size() > 1 and self.wide(tensor).memory.computed
        if dtype != tensor.dtype and (is_rounded or (dtype.is_floating_point and dtype.itemsize > 1)):
            self.doubt(f"it reads the bits of a rounded value, at {_line_of_the_caller()}")
        return super()._as_other_bits(tensor, dtype)


def noise_of(results: Sequence[torch.Tensor], exact: torch.Tensor) -> torch.Tensor:
    """Each output's error in some noisy runs. They are few, so it is at least the usual one of all outputs."""
    squares = torch.stack([(result - exact).nan_to_num_(0, 0, 0).square_() for result in results]).mean(0)
    return squares.clamp_(min=squares[squares > 0].median().nan_to_num(0)).sqrt_()
