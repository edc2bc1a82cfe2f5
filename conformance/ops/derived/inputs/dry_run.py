"""Looks for offsets that overflow 32 bits, and grids that CUDA refuses, at sizes that are too large to run.

The kernel is called on hollow tensors, and the emulator follows only the addresses of a few programs. All that happens
in a forked process, so that no cache in the user's code is left with a hollow tensor.
"""

import os
import pickle
import signal
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from conformance.core.launches import LaunchFault, Watch, watching
from conformance.core.records import Failure
from conformance.core.sizes import Shape
from conformance.engine.admission import Admission
from conformance.engine.harness import Kernel
from conformance.engine.shapes import resized
from conformance.ops.derived.arguments import assembled
from conformance.ops.derived.inputs.hollow import Hollow
from conformance.ops.derived.inputs.maker import Maker
from conformance.ops.derived.inputs.numpy_draws import watching_numpy
from conformance.ops.derived.tracing.results import results_in

# The work of a dry run is limited by counting. This only ends one in which the user's code hangs.
_SECONDS = 600
_MOST_LABELS = 8


@dataclass
class _DryRuns:
    maker: Maker
    admission: Admission
    kernel: Kernel
    base: Shape
    has_gradients: bool
    finished: list[Shape] = field(default_factory=list)
    obstacle: str = ""

    def _call(self, shape: Shape) -> None:
        mode = Hollow()  # type: ignore[no-untyped-call]
        with watching_numpy(self.maker.make, mode), mode, torch.set_grad_enabled(self.has_gradients):
            arguments = self.maker.arguments_in(self.maker.make(**self.maker.keywords(shape)))
            args, kwargs = assembled(arguments.structure, arguments.tensors, arguments.objects)
            results = results_in(self.kernel(*args, **kwargs), "the kernel's result").values()
            if differentiated := [result for result in results if result.requires_grad]:
                torch.autograd.backward(differentiated, list(map(torch.empty_like, differentiated)))

    def _fault_at(self, shape: Shape) -> LaunchFault | None:
        """Raises OutOfMemoryError if no GPU has room for the shape."""
        watch = Watch(is_dry=True)
        try:
            with watching(watch):
                self._call(shape)
            self.finished.append(shape)
        except torch.OutOfMemoryError:
            raise
        except BaseException as error:  # code that cannot do without values raises anything
            self.obstacle = self.obstacle or f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"
        return watch.problem if isinstance(watch.problem, LaunchFault) else None

    def _corners(self) -> Iterator[Shape]:
        """Every size at its largest, then all but one, and then each alone."""
        axes = self.admission.axes
        top = tuple(size if axis.labels else axis.sizes[-1] for axis, size in zip(axes, self.base, strict=True))
        yield top
        for place, axis in enumerate(axes):
            if axis.labels:
                yield from (resized(top, place, label) for label in axis.sizes[:_MOST_LABELS])
            else:
                yield from (resized(top, place, self.base[place]), resized(self.base, place, top[place]))

    def _halved(self, shape: Shape) -> Shape:
        """Along the axis that has grown the most."""
        axes = self.admission.axes
        numbered = [place for place, axis in enumerate(axes) if not axis.labels]
        place = max(numbered, key=lambda place: shape[place] / max(self.base[place], 1))
        return resized(shape, place, axes[place].at_most(shape[place] / 2))

    def _first_fault(self) -> tuple[Shape, LaunchFault] | None:
        for shape in dict.fromkeys(self._corners()):
            while taken := self.admission.near(shape, ()):
                with suppress(torch.OutOfMemoryError):
                    if fault := self._fault_at(taken):
                        return taken, fault
                    break
                shape, larger = self._halved(shape), shape
                if shape == larger:
                    break
        return None

    def _smallest(self, shape: Shape, fault: LaunchFault) -> tuple[Shape, LaunchFault]:
        """Of the notable sizes, along one axis after another."""
        faults = {shape: fault}

        def fails(other: Shape) -> bool:
            if found := self.admission.takes(other) and self._fault_at(other):
                faults[other] = found
            return other in faults

        for place, axis in enumerate(self.admission.axes):
            smaller = [resized(shape, place, size) for size in axis.notable if size < shape[place] and not axis.labels]
            shape = [*smaller, shape][bisect_left(smaller, True, key=fails)]
        return shape, faults[shape]

    def outcome(self) -> Failure | str:
        if found := self._first_fault():
            shape, fault = self._smallest(*found)
            diagnosis = (
                f"At {self.maker.spelled(shape)}, your kernel {fault.what}. A dry run found this, since such sizes are "
                "too costly to check. If the kernel never gets them, narrow `sizes`."
            )
            return Failure(diagnosis=diagnosis, details=fault.details)
        if not self.finished:
            return f"Larger sizes could not be tried in a dry run ({self.obstacle or 'make rejects them'})."
        return f"A dry run at {self.maker.spelled(self.finished[0])} found no offset or grid that is too large."


def _in_a_child(work: Callable[[], Failure | str]) -> Failure | str:
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the child uses none of the parent's threads
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS)
            torch.set_num_threads(1)
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(work(), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            answer = pipe.read()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    outcome: Failure | str = pickle.loads(answer) if answer else "A dry run at larger sizes did not finish."
    return outcome


def dry_run(maker: Maker, admission: Admission, base: Shape, has_gradients: bool, kernel: Kernel) -> Failure | str:
    """A failure, or else a sentence for the coverage."""
    return _in_a_child(_DryRuns(maker, admission, kernel, base, has_gradients).outcome)
