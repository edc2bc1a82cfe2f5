"""Calls the kernel on a device, and checks everything about the call except the values."""

import math
import re
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any
from unittest import SkipTest

import numpy as np
import pytest
import torch

from conformance.arguments import tensors
from conformance.core.errors import DeviceLost, InputError, Unsupported, raise_any_interrupt
from conformance.core.launches import LaunchFault, Watch, not_emulated_in, watching
from conformance.core.sizes import Shape
from conformance.engine import compiled, guards
from conformance.engine.check import Check
from conformance.engine.comparison import Observation, Outputs, Terms, TypedOutputs
from conformance.engine.guards import Guarded
from conformance.engine.harness import Call, Kernel, Uncheckable
from conformance.engine.launch_log import LaunchLog
from conformance.engine.returned import CallFault, NotTensors, Returned
from conformance.engine.samples import Operand, Sample
from conformance.engine.shapes import Space
from conformance.reference.compiled import Array

# On a CPU a block this large comes as fresh pages, where a smaller one may be cut from freed memory.
_DIRTY_LIMIT = 1 << 30
# A wrong result needs all the noisy runs of a reference, where a right one needs few. So it costs this many times more.
_COST_OF_A_FAILURE = 2.5
# These errors come from a kernel that was already running, so they are never a refusal of the input.
_DEVICE_FAULTS = re.compile("misaligned address|illegal (memory access|address|instruction)|device-side assert")
_WRAPPED_BUGS = re.compile(r"\b(Name|Type|Index|Key|Attribute|ZeroDivision|UnboundLocal)Error\b")
# torch refuses the maximum of no values on purpose, but with an IndexError.
_NOTHING_TO_REDUCE = re.compile(r"Expected reduction dim -?\d+ to have non-zero size")
# People raise these on purpose, and so do `assert`, `TORCH_CHECK` and Triton's `static_assert`.
REFUSALS = ("AssertionError", "ValueError", "NotImplementedError", "RuntimeError", "CompileTimeAssertionFailure")
# The ways in which a test says that it does not apply. They end a check, unless it has already failed.
SKIPS = (SkipTest, pytest.skip.Exception, pytest.xfail.Exception)


class BitsDiffer(CallFault):
    """Two calls that should agree gave different bits."""


class OutOfTime(Exception):
    """The caller's `time_limit` has passed."""


class OutOfWork(OutOfTime):
    """A step of a diagnosis has used up its share of the work."""


def is_refusal(fault: CallFault) -> bool:
    """Whether the kernel rejected its input on purpose. A NameError, a TypeError or an IndexError is a bug."""
    error = fault.error
    if error is None or isinstance(error, RecursionError) or is_out_of_memory(error):
        return False
    # torch.compile wraps the errors of the code that it traces in a RuntimeError of its own.
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")) and _WRAPPED_BUGS.search(str(error)):
        return False
    if isinstance(error, IndexError) and _NOTHING_TO_REDUCE.search(str(error)):
        return True
    return any(kind.__name__ in REFUSALS for kind in type(error).__mro__) and not _DEVICE_FAULTS.search(str(error))


def tiled_outline(check: Check, sample: Sample) -> Sample:
    """A sample with the shapes of the tiled input, and no memory behind it."""
    operands = {}
    for name, operand in sample.operands.items():
        if _is_tiled(check, sample, name, operand):
            shape = (operand.shape[0] * sample.repeats, *operand.shape[1:])
            operands[name] = operand.with_bits(np.broadcast_to(operand.bits.flat[0], shape))
    return replace(sample.with_operands(**operands), repeats=1)


def _is_tiled(check: Check, sample: Sample, name: str, operand: Operand) -> bool:
    large = check.parts.large
    return sample.repeats > 1 and large is not None and name in large.tiled and bool(operand.shape)


@dataclass(frozen=True)
class Arguments:
    """The tensors of one call. `buffers` are those passed as `out=`."""

    call: Call
    inputs: Mapping[str, Guarded]
    expected: Sequence[Returned]
    buffers: Sequence[Guarded]

    @staticmethod
    def of(check: Check, sample: Sample, call: Call, device: str) -> "Arguments":
        inputs = {}
        for name, operand in call.operands.items():
            if _is_tiled(check, sample, name, operand):
                inputs[name] = guards.tiled_input(operand, device, sample.repeats)
            else:
                inputs[name] = guards.guarded_input(operand, device, sample.conditions.nan_guards)
        expected = check.returns(tiled_outline(check, sample) if sample.repeats > 1 else sample)
        strided = sample.conditions.strided_out
        buffers = [guards.guarded_output(spec, device, strided) for spec in expected] if check.accepts.out else []
        return Arguments(call, inputs, expected, buffers)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: guarded.tensor for name, guarded in self.inputs.items()}

    @property
    def out(self) -> list[torch.Tensor]:
        return [buffer.tensor for buffer in self.buffers]

    def kept_bits(self, output: torch.Tensor) -> Array:
        """A kernel may use a buffer of its own again, so that is copied. No other call gets these inputs."""
        is_in_place = output.is_contiguous() and any(guarded.holds(output) for guarded in self.inputs.values())
        return tensors.shared_bits(output) if is_in_place else tensors.bits_of(output)

    @property
    def args(self) -> list[Any]:
        return self.call.arguments(self.tensors, self.out)[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self.call.arguments(self.tensors, self.out)[1]


@dataclass
class Caller:
    """Runs one kernel on the samples of one check. It raises CallFault for a call that goes wrong."""

    check: Check
    kernel: Kernel
    device: str
    terms: Terms = field(default_factory=Terms)
    is_emulated: bool = False
    launches: LaunchLog = field(default_factory=LaunchLog)
    # The name of the first input of each shape, in the order of the calls, for telling a fault of a first call.
    first_of_shape: dict[Shape, str] = field(default_factory=dict)
    has_returned: bool = False
    # No call starts after this time on the monotonic clock, once one has given a result.
    deadline: float = math.inf
    ran_out_of_time: bool = False
    # What a diagnosis may still spend on calls, in the units of the sweep's work.
    work_left: float = math.inf
    # The addresses at which inputs have lain. With `avoids_addresses`, none is used again.
    addresses: set[int] = field(default_factory=set)
    avoids_addresses: bool = False

    @property
    def pricing(self) -> Space | None:
        """The space that says what a call costs, if a diagnosis has a limit on that."""
        sweep = self.check.parts.sweep
        space = sweep.space(full=False) if sweep else None
        return space if space and space.work_to_diagnose < math.inf else None

    def allow(self, share: float) -> None:
        """Lets the next step of a diagnosis take this share of its work, and what the steps before have left."""
        if space := self.pricing:
            left = 0 if self.work_left == math.inf else max(self.work_left, 0)
            self.work_left = left + share * space.work_to_diagnose

    def _charge(self, sample: Sample, times: float) -> None:
        if self.work_left < math.inf and (space := self.pricing):
            self.work_left -= times * space.work(sample.shape)

    def judged(self, observation: Observation) -> Observation:
        """Charges for a result that was wrong."""
        if observation.misses:
            self._charge(observation.sample, _COST_OF_A_FAILURE)
        return observation

    def __call__(self, sample: Sample) -> Outputs:
        returned, arguments = self._launch(sample)
        outputs = TypedOutputs.of(returned, arguments.kept_bits)
        conditions, sweep = sample.conditions, self.check.parts.sweep
        if conditions.twice:
            _require_same(sample, outputs, self(sample.under(twice=False)), "in a second call on the same input")
        if conditions.fewer_rows and sweep and sweep.first_rows:
            fewer = self(sweep.first_rows(sample, conditions.fewer_rows).under(fewer_rows=0))
            _require_same(sample, outputs[:1], fewer[:1], f"when it gets only the first {conditions.fewer_rows:,} rows")
        return outputs

    def launch(self, sample: Sample) -> list[torch.Tensor]:
        """The kernel's outputs as integer codes, still on the device."""
        return [tensors.words_of(output) for output in self._launch(sample)[0] if output is not None]

    def _launch(self, sample: Sample) -> tuple[Sequence[torch.Tensor | None], Arguments]:
        if self.work_left <= 0:
            raise OutOfWork
        self._charge(sample, 1)
        self.first_of_shape.setdefault(sample.shape, sample.name)
        arguments = self._arguments(sample, self.check.call(sample, self.terms))
        run = self._run_after_another if sample.conditions.reused else self._run
        return run(sample, arguments), arguments

    def _arguments(self, sample: Sample, call: Call) -> Arguments:
        arguments = Arguments.of(self.check, sample, call, self.device)
        if self.avoids_addresses:
            inputs = {name: guarded.away_from(self.addresses) for name, guarded in arguments.inputs.items()}
            arguments = replace(arguments, inputs=inputs)
        self.addresses.update(guarded.tensor.data_ptr() for guarded in arguments.inputs.values())
        return arguments

    def _run_after_another(self, sample: Sample, arguments: Arguments) -> Sequence[torch.Tensor | None]:
        """Calls the kernel on other values first, and then writes the sample into the very same tensors."""
        call = arguments.call
        args, kwargs = ({name: _altered(value) for name, value in part.items()} for part in (call.args, call.kwargs))
        other = replace(call, args=args, kwargs=kwargs)
        earlier = self._arguments(sample, other)
        returned = zip(arguments.expected, self._run(sample, earlier), strict=False)
        first_outputs = [(spec, tensors.words_of(output)) for spec, output in returned if output is not None]
        copies = [output.clone() for _, output in first_outputs]
        for name, guarded in earlier.inputs.items():
            guarded.memory.copy_(arguments.inputs[name].memory)
            torch.autograd.graph.increment_version(guarded.tensor)  # as any in-place update does
        outputs = self._run(sample, replace(arguments, inputs=earlier.inputs))
        for (spec, output), copy in zip(first_outputs, copies, strict=True):
            if _has_changed(output, copy, earlier.inputs.values()):
                raise CallFault(sample, f"overwrote {spec.name} that its previous call had returned")
        return outputs

    def watch_the_clock(self) -> None:
        if self.has_returned and time.monotonic() > self.deadline:
            self.ran_out_of_time = True
            raise OutOfTime

    def _run(self, sample: Sample, arguments: Arguments) -> Sequence[torch.Tensor | None]:
        self.watch_the_clock()
        kept = {name: guarded for name, guarded in arguments.inputs.items() if not arguments.call.may_write(name)}
        before = dict(zip(kept, guards.fingerprints(list(kept.values())), strict=True))
        filler = guards.NAN_BYTE if sample.conditions.nan_guards else guards.FINITE_BYTE
        self._dirty_the_allocator(arguments.expected, guards.junk_beside(filler))
        allocations = guards.GuardedAllocations(filler)
        try:
            result = self._result(sample, arguments, allocations)
            if stray := allocations.stray_writes() or _stray_writes(arguments, before):
                raise CallFault(sample, stray if stray.startswith("changed") else f"wrote {stray}")
            outputs = arguments.call.outputs(sample, result, arguments.expected)
        except NotTensors as fault:
            if self.has_returned:
                raise
            raise InputError(f"the function {fault.what}; wrap it so that it returns what this check takes") from None
        self.has_returned |= any(output is not None and output.numel() for output in outputs)
        return outputs

    def _result(self, sample: Sample, arguments: Arguments, allocations: guards.GuardedAllocations) -> Any:
        watch = Watch(sample.conditions.configuration, sample.conditions.trial_run)
        device = torch.cuda.device(self.device if self.device != "cpu" else -1)
        try:
            # Between the graphs of a kernel, dynamo would compile the guards too, and mix up their callers.
            recompiles = compiled.unlimited_recompiles(guards.GuardedAllocations.__torch_function__.__code__)
            with device, recompiles, watching(watch), allocations:
                result = arguments.call.run(self.kernel, arguments.tensors, arguments.out)
            synchronize(self.device)
        except (Unsupported, Uncheckable, CallFault):
            if not watch.problem:
                raise
        except (Exception, SystemExit) as error:
            if not watch.problem:
                raise self._fault_from(error, sample, arguments.call) from error
        finally:
            self.launches.add(sample.shape, watch)
        if isinstance(watch.problem, LaunchFault):
            raise CallFault(sample, watch.problem.what, watch.problem.details)
        if watch.problem:
            raise watch.problem
        return result

    def _fault_from(self, error: BaseException, sample: Sample, call: Call) -> Exception:
        """What to raise for an error of the kernel."""
        raise_any_interrupt(error)
        if isinstance(error, TypeError) and _is_about_the_signature(error):
            problem, source = str(error).partition("\n")[0], call.source(self.check.accepts.out)
            return InputError(f"the function does not take the call that this check makes, {source}: {problem}")
        if self.is_emulated and (not_emulated := not_emulated_in(error)):
            return not_emulated
        require_live_device(self.device, f"{sample.name} ({sample})", _way_on(sample))
        if sample.repeats > 1 and is_out_of_memory(error):
            return Unsupported(f"the kernel ran out of memory on {sample}")
        summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
        details = "".join(traceback.format_exception(error, limit=-6)).rstrip()
        return CallFault(sample, f"raised {summary}", details, error)

    def _dirty_the_allocator(self, expected: Sequence[Returned], filler: int) -> None:
        """An output that is allocated in C++ and never written could otherwise hold the last call's right answer."""
        sizes = [spec.size_in_bytes for spec in expected if spec.size_in_bytes < _DIRTY_LIMIT or self.device != "cpu"]
        junk = [torch.full((size,), filler, dtype=torch.uint8, device=self.device) for size in sizes]
        junk.clear()


def _is_about_the_signature(error: BaseException) -> bool:
    """Whether the error arose before any of the kernel's own Python code ran."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return all(_is_ours(frame) and frame.f_code.co_name in ("_result", "run", "_run", "forward") for frame in frames)


def _is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("conformance."))


def _stray_writes(arguments: Arguments, before: Mapping[str, bytes]) -> str:
    after = dict(zip(before, guards.fingerprints([arguments.inputs[name] for name in before]), strict=True))
    for name, guarded in arguments.inputs.items():
        if name in before and before[name] == after[name]:
            continue
        if where := guarded.stray_writes():
            return f"{where} its input {name}"
        if name in before:
            return f"changed its input {name}"
        if guarded.wrote_between_rows():
            return f"between the elements of its input {name}, which is a view"
    for buffer in arguments.buffers:
        if where := buffer.stray_writes():
            return f"{where} its `out` buffer"
        if buffer.wrote_between_rows():
            return "between the rows of a strided `out` buffer"
    return ""


def _altered(value: Any) -> Any:
    """An operand of the same shape with other values. Anything else, integer operands included, stays as it is."""
    if not isinstance(value, Operand) or value.fmt is None:
        return value
    if value.bits.size != 1:
        return value.with_bits(np.roll(value.bits, 1)).laid_out(value.layout)
    lowest_exponent_bit = value.bits.dtype.type(1 << value.fmt.mantissa_bits)
    return value.with_bits(np.asarray(value.bits ^ lowest_exponent_bit))


def _require_same(sample: Sample, outputs: Outputs, others: Outputs, when: str) -> None:
    for output, other in zip(outputs, others, strict=True):
        differs = output[tuple(map(slice, other.shape))] != other
        if differs.any():
            place = np.argwhere(differs)[0].tolist()
            details = f"{np.count_nonzero(differs):,} of {differs.size:,} outputs differ, the first at {place}."
            raise BitsDiffer(sample, f"gives different bits {when}", details)


def _has_changed(output: torch.Tensor, copy: torch.Tensor, inputs: Iterable[Guarded]) -> bool:
    try:
        # A result in an input's own memory was overwritten by us, when we filled that input again.
        return not any(guarded.holds(output) for guarded in inputs) and not torch.equal(output, copy)
    except RuntimeError as error:
        if "CUDAGraphs" not in str(error):
            raise
        return False  # torch refuses to read the last result of a CUDA graph, so nobody can be misled by it


def _way_on(sample: Sample) -> str:
    views = [name for name, operand in sample.operands.items() if operand.layout.traits]
    declare = f"If the kernel takes no views, as {views[0]} was, say so with contiguous_only. " if views else ""
    return f"{declare}Only a new process can use the device again; under `pytest -n 1` the later tests get one"


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch's allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def require_live_device(device: str, running: str, advice: str = "") -> None:
    try:
        synchronize(device)
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        raise DeviceLost(
            f"{device} is in a sticky error state after {running}: {first_line}. {advice}".strip()
        ) from error
