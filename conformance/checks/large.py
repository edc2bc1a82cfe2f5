"""Shapes past the 65,535 grid limit and past 2^31 elements.

The input repeats a prime number of hard rows. A period of the output that equals one already judged is
right; any other is judged in full. So every element is checked, with one period's worth of extra memory.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from conformance import tensors
from conformance.cases.samples import Sample
from conformance.checks.base import Observation
from conformance.checks.calling import Caller, size_in_bytes, tiled_outline
from conformance.checks.tally import Tally
from conformance.errors import Unsupported

GRID_LIMIT, INDEX_LIMIT = 65_535, 1 << 31
# Wide rows pass the limit at one row per block, and narrow ones at up to 32 rows per block.
_WIDE, _NARROW = 1056, 32
_TRIAL_SHARE, _GIB = 32, 1 << 30


def samples(call: Caller, size: str, alone: bool) -> Iterator[Sample]:
    check = call.check
    is_gemm = "x" not in check.tiled_operands
    if size == "grid":
        for cols, rows in [(144, GRID_LIMIT)] if is_gemm else [(_WIDE, GRID_LIMIT), (_NARROW, 32 * GRID_LIMIT)]:
            period = check.period(cols)
            shape = period[check.tiled_operands[0]].shape
            # A kernel for flat inputs is taken past the limit at 1,024 elements per block.
            yield _affordable(call, period, (rows if len(shape) > 1 else 1024 * GRID_LIMIT) // shape[0] + 2)
        return
    if is_gemm and call.device == "cpu" and not alone:
        raise Unsupported("a GEMM with 2^31 outputs runs only on a GPU, unless sizes asks for it alone")
    period = check.period(_WIDE)
    elements = min(math.prod(check.returns(period)[0].shape), period.size if not is_gemm else INDEX_LIMIT)
    yield _affordable(call, period, INDEX_LIMIT // elements + 3)


def _affordable(call: Caller, period: Sample, repeats: int) -> Sample:
    """A small trial shows how much the subject takes for its temporaries."""
    sample = replace(period, repeats=repeats)
    outline = tiled_outline(call.check, sample)
    needed = sum(each.bits.nbytes for each in outline.operands.values())
    needed += sum(map(size_in_bytes, call.check.returns(outline)))
    if _GIB < needed < available_bytes(call.device):
        trial = replace(period, repeats=max(repeats // _TRIAL_SHARE, 2))
        needed = max(needed, peak_bytes(call.device, lambda: call.launch(trial)) * repeats // trial.repeats)
    if (needed := int(needed * 1.25)) > (available := available_bytes(call.device)):
        raise Unsupported(f"needs {needed / _GIB:.1f} GiB on {call.device}, and {available / _GIB:.1f} GiB is free")
    return sample


def available_bytes(device: str) -> int:
    if device != "cpu":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    # Inside a container the machine's free memory is not ours to take.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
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


def judge(call: Caller, tally: Tally, sample: Sample) -> list[Observation]:
    """Returns the first wrong period, if any. Its sample has as many repeats as it takes to get there."""
    outputs, period = call.launch(sample), replace(sample, repeats=1)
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
        if repeat == 0:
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
