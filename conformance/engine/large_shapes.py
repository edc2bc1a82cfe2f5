"""Shapes past the 65,535 grid limit and past 2^31 elements.

The input repeats a prime number of hard rows. A period of the output that equals one already judged is
right; any other is judged in full. So every element is checked, with one period's worth of extra memory.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from conformance.arguments import tensors
from conformance.core.errors import Unsupported
from conformance.core.sizes import ceil_div
from conformance.engine.call import Caller, tiled_outline
from conformance.engine.comparison import Observation
from conformance.engine.parts import GRID_LIMIT, WIDE_ROW
from conformance.engine.samples import Sample
from conformance.engine.tally import Tally

INDEX_LIMIT = 1 << 31
# A kernel for flat inputs takes up to this many elements per block of threads.
_FLAT_BLOCK = 1024
# One more period reaches a limit, and the next lies wholly past it.
_PERIODS_PAST = 2
# The trial is this many times smaller than the input, and the estimate from it gets this margin.
_TRIAL_SHARE, _MEMORY_MARGIN = 32, 1.25
_TRIAL = "large, to measure the memory"
_GIB = 1 << 30

# Each input with the kernel's outputs. The list is emptied once it is judged, which frees the memory.
Calls = Iterator[tuple[Sample, list[torch.Tensor]]]


def calls(call: Caller, size: str, asked_for_alone: bool) -> Calls:
    """Runs the inputs past the "grid" limit or the "index" limit. Raises Unsupported where they cannot run."""
    large = call.check.parts.large
    if large is None:
        raise Unsupported("this check has no large shapes")
    if call.check.accepts.shapes:
        raise Unsupported("only the given shapes are tried")
    if size == "grid":
        for cols, rows in large.grid:
            period = large.period(cols)
            shape = period[large.tiled[0]].shape
            length = rows if len(shape) > 1 else _FLAT_BLOCK * GRID_LIMIT
            yield from _affordable(call, period, length // shape[0] + _PERIODS_PAST)
        return
    if call.device == "cpu" and large.is_product and not asked_for_alone:
        raise Unsupported("2^31 outputs of this operation run only on a GPU, unless sizes asks for them alone")
    period = large.period(WIDE_ROW)
    indexed = math.prod(call.check.returns(period)[0].shape)
    if not large.is_product:
        indexed = min(indexed, period[large.tiled[0]].bits.size)  # the input must pass the limit too
    yield from _affordable(call, period, ceil_div(INDEX_LIMIT, indexed) + _PERIODS_PAST)


def _affordable(call: Caller, period: Sample, repeats: int) -> Calls:
    """A small trial shows how much the kernel takes for its temporaries."""
    sample = replace(period, repeats=repeats)
    outline = tiled_outline(call.check, sample)
    needed = sum(each.bits.nbytes for each in outline.operands.values())
    needed += sum(spec.size_in_bytes for spec in call.check.returns(outline))
    if _GIB < needed < available_bytes(call.device):
        trial = replace(period, name=_TRIAL, repeats=max(repeats // _TRIAL_SHARE, 2))
        outputs: list[torch.Tensor] = []
        peak = peak_bytes(call.device, lambda: outputs.extend(call.launch(trial)))
        needed = max(needed, peak * repeats // trial.repeats)
        yield trial, outputs
    if (needed := int(needed * _MEMORY_MARGIN)) > (available := available_bytes(call.device)):
        raise Unsupported(f"needs {needed / _GIB:.1f} GiB on {call.device}, and {available / _GIB:.1f} GiB is free")
    yield sample, call.launch(sample)


def available_bytes(device: str) -> int:
    if device != "cpu":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    # Inside a container the machine's free memory is not ours to take.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    if sys.platform == "linux" and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        available = min(available, cap - psutil.Process().memory_info().vms)
    return int(available)


def peak_bytes(device: str, action: Callable[[], object]) -> int:
    """The most memory that `action` holds at once."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            readings.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return int(max(readings) - readings[0])


def judge(call: Caller, tally: Tally, sample: Sample, outputs: list[torch.Tensor]) -> list[Observation]:
    """Returns the first wrong period, if any. Its sample has as many repeats as it takes to get there."""
    period = replace(sample, repeats=1)
    shapes = [each.shape for each in call.check.returns(period)]
    known: list[torch.Tensor] = []
    judged, times = None, 0
    for repeat in range(sample.repeats):
        chunk = [_period_of(output, shape, repeat) for output, shape in zip(outputs, shapes, strict=True)]
        if judged and all(map(torch.equal, chunk, known)):
            times += 1
            continue
        if judged:
            tally.count(judged, times)
        judged = tally.judge(period, [tensors.bits_of(each) for each in chunk])
        known, times = chunk, 1
        if repeat == 0 and sample.name != _TRIAL:
            tally.measure(judged)
        if judged.misses:
            return [replace(tally.count(judged), sample=replace(sample, repeats=repeat + 1))]
    if judged:
        tally.count(judged, times)
    return []


def _period_of(output: torch.Tensor, shape: tuple[int, ...], repeat: int) -> torch.Tensor:
    """The axis that grew with the tiling is the one to cut; an output that did not grow is shared."""
    for axis, size in enumerate(shape):
        if output.shape[axis] != size:
            return output.narrow(axis, repeat * size, size)
    return output
