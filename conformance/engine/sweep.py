"""Runs a check over many shapes, and says which sizes that covered."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.catalogue import cases
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.check import Check
from conformance.engine.shapes import Space, covering
from conformance.skus.context import Context

# Seconds. A kernel that needs no compile for each shape takes a small part of these.
TIME_LIMITS = {"quick": 60.0, "full": 1800.0, "exhaustive": 1800.0}
# A sweep that is over within this many seconds prints nothing.
_PROGRESS_EVERY = 10.0
# A brief sweep takes this many shapes, from those that cost at most this share of the dearest in a quick one.
_BRIEF_SHAPES, _BRIEF_SHARE = 6, 64


def extent(now: Context, depth: str) -> str:
    """A user's check sweeps as deep as it runs. The hundreds of built-in cases have to share the time."""
    if (case := cases().get(now.case_id)) is None:
        return depth
    emulated = now.environment is not None and now.environment.origin == "emulated"
    if case.compiled or emulated or now.device_for(None) == "cpu":
        return "brief"
    return depth if case.sweeps_deep else "quick"


def shapes_of(check: Check, space: Space, reach: str) -> list[Shape]:
    accepts = check.accepts
    shapes = covering(space, 2 if reach in ("brief", "quick") else 3, accepts.multiples(len(space.axes)))
    if accepts.shapes:
        return list(dict.fromkeys(accepts.completed(given, shape) for shape in shapes for given in accepts.shapes))
    if reach == "brief":
        cheap = [shape for shape in shapes if space.work(shape) <= space.most_work // _BRIEF_SHARE] or shapes[-1:]
        return cheap[:: -max(len(cheap) // _BRIEF_SHAPES, 1)][:_BRIEF_SHAPES]
    return shapes


@dataclass
class Sweep:
    """Iterating gives shapes until the time is up."""

    space: Space
    shapes: list[Shape]
    time_limit: float
    now: Context
    done: list[Shape] = field(default_factory=list)

    def __iter__(self) -> Iterator[Shape]:
        start = shown = time.monotonic()
        for shape in self.shapes:
            yield shape
            self.done.append(shape)
            if (clock := time.monotonic()) - start > self.time_limit:
                return
            if clock - shown > _PROGRESS_EVERY:
                shown = clock
                with self.now.uncaptured():
                    print(f"conformance: swept {len(self.done)} of {len(self.shapes)} shapes", file=sys.stderr)

    @property
    def left_out(self) -> str:
        if not (left := self.shapes[len(self.done) :]):
            return ""
        examples = ", ".join("x".join(map(str, shape)) for shape in left[:3])
        return (
            f"the sweep stopped at its time limit of {self.time_limit:g} s, so {len(left):,} of {len(self.shapes):,} "
            f"shapes were not tried, such as {examples}; raise time_limit, or name the shapes that matter in shapes="
        )

    def coverage(self, accepts: Accepts, hint: str) -> str:
        names, ranges = [axis.name for axis in self.space.axes], []
        done = [((1,) * len(names) + shape)[-len(names) :] for shape in self.done]
        for name, sizes in zip(names, zip(*done, strict=True), strict=True):
            ranges.append(f"{name} " + " to ".join(dict.fromkeys(f"{end:,}" for end in (min(sizes), max(sizes)))))
        gaps = ["any shape but those given" if accepts.shapes else "larger sizes"]
        for name, multiple in zip(names, accepts.multiples(len(names)), strict=True):
            if multiple > 1:
                gaps.append(f"{name} not a multiple of {multiple}")
        if self.left_out:
            gaps.append(f"{len(self.shapes) - len(self.done):,} more shapes, for lack of time")
        return f"Swept {len(self.done):,} shapes, with {', '.join(ranges)}. Not tried: {'; '.join(gaps)}.{hint}"
