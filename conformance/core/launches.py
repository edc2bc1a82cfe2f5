"""What a check and the Triton launches inside its kernel tell each other. Neither side imports the other."""

import re
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from conformance.core.errors import Unsupported

# The attribute of a guarded tensor's storage that says how many of its bytes come before the guard.
OWN_BYTES = "conformance_own_bytes"
# How torch, and extensions that are built on it, say that they have no code for a CPU.
_NEEDS_A_GPU = re.compile(
    r"from the '\w*CPU' backend|'_OpNamespace' .*has no attribute|libcuda|not compiled with CUDA|no NVIDIA driver"
    r"|not linked with support for cuda|must be (a CUDA tensor|on (the )?(CUDA|GPU))|Expected \S*is_cuda\(\)"
    r"|No module named '[\w.]*(_C|cuda)\b",
    re.IGNORECASE,
)


class LaunchFault(Exception):
    """An emulated launch did something that is wrong whatever its result. `what` completes "The kernel"."""

    def __init__(self, what: str, details: str = "") -> None:
        super().__init__(f"The kernel {what}.\n{details}".strip())
        self.what = what
        self.details = details


class NotEmulated(Unsupported):
    """The kernel uses something that cannot be emulated. That says nothing about the kernel."""

    what = ""

    @staticmethod
    def at(place: str, what: str) -> "NotEmulated":
        error = NotEmulated(f"not checked: {what}, at {place}, cannot be emulated")
        error.what = f"{what}, at {place}"
        return error


def not_emulated_in(error: BaseException) -> NotEmulated | None:
    """What to raise in its place, if an error only says that native code needs a real GPU."""
    if isinstance(error, AssertionError) and "CUDA enabled" not in str(error):
        return None  # a test's own assertion may quote anything
    if not _NEEDS_A_GPU.search(str(error)):
        return None
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "conformance")
    ]
    place = f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else "the call of the kernel"
    return NotEmulated.at(place, f"native CUDA code ({type(error).__name__}: {str(error).partition('. ')[0][:200]})")


class Line(NamedTuple):
    """Of the kernel's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"


class Exact(Protocol):
    """What a launch needs of a run without rounding. With `jitter`, that run has the errors of float32."""

    jitter: np.random.Generator | None

    def memory_of(self, tensor: Any) -> Any:
        """A plain tensor on the argument's memory, in float64 for 16 and 32 bits. None if it has no such memory."""

    def rounds(self, line: Line, keyword: str = "") -> bool:
        """Whether this line is to round after all. `keyword` allows what it would lose."""

    def doubt(self, reason: str) -> None:
        """Notes that a value had to be rounded."""

    def paused(self) -> AbstractContextManager[Any]:
        """A context in which torch's operations are plain ones again."""


@dataclass
class Watch:
    """One call of a kernel. The check sets the first four fields, and the launches fill in the others."""

    # Each autotuned kernel takes the configuration of this number, in place of timing them all.
    configuration: int = 0
    # Whether each autotuned launch follows a trial run, as it does the first time on a GPU.
    trial_run: bool = False
    # A dry run only follows the addresses of a few programs, and stores nothing.
    is_dry: bool = False
    exact: Exact | None = None
    launches: int = 0
    # The first thing that stopped a launch. It counts even if the launcher catches it.
    problem: LaunchFault | NotEmulated | None = None
    # For each autotuned kernel, by its name and place: the configurations that it could choose from, and its choice.
    offered: dict[str, tuple[str, ...]] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)
    # The configurations that do not fit the GPU, each with its kernel.
    unfit: set[tuple[str, str]] = field(default_factory=set)
    # The kernels whose programs take turns through atomics, so that a race cannot be told.
    synchronised: set[str] = field(default_factory=set)


# Not a ContextVar, since a backward pass on a GPU runs in another thread.
_watches: list[Watch] = []


def watch_in_force() -> Watch | None:
    return _watches[-1] if _watches else None


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    _watches.append(watch)
    try:
        yield
    finally:
        _watches.pop()


# The GPUs that are being emulated, the innermost last.
emulated: list[Any] = []


def reported(problem: LaunchFault | NotEmulated) -> Exception:
    """The same error, now known to the check that is running."""
    if watch := watch_in_force():
        watch.problem = watch.problem or problem
    return problem
