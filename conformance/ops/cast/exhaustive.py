"""All 2^32 float32 inputs of a cast."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from conformance.arguments import tensors
from conformance.core.formats import FP32
from conformance.engine.accepts import Accepts
from conformance.engine.call import synchronize
from conformance.engine.comparison import Observation
from conformance.engine.parts import BulkRunner
from conformance.engine.samples import Operand, Sample
from conformance.ops.cast.rule import CastRule
from conformance.reference.compiled import Array, kernel
from conformance.reference.rounding import code_dtype, value_table

CHUNK = 1 << 22
# Every tie of every target is a multiple of this many float32 patterns. So within such a run only the first
# pattern can round differently from the rest, and two reference values decide all 4,096.
_RUN = 1 << 12
_FIRST_TWO = np.arange(2, dtype=np.uint32)


@kernel
def _runs_match(codes: Array, expected: Array, is_nan: Array) -> bool:
    """Whether each run has one code for its first pattern and one for the rest, and both are right."""
    for run in range(len(codes)):
        rest, stray = codes[run, 1:], codes.dtype.type(0)
        for i in range(len(rest)):
            stray = codes.dtype.type(stray | (rest[i] ^ rest[0]))
        for i in range(2):
            got, want = codes[run, i], expected[run, i]
            if stray or not (got == want or (is_nan[got] and is_nan[want])):
                return False
    return True


def chunk_starts(finite_only: bool) -> list[int]:
    return [start for start in range(0, 1 << 32, CHUNK) if not finite_only or (start >> 23) & 0xFF != 0xFF]


def every_float32(runner: BulkRunner, accepts: Accepts, rule: CastRule) -> Iterator[Observation]:
    """Yields the first chunk that is wrong."""
    shape = accepts.fit(CHUNK)
    offsets = (torch.arange(math.prod(shape), dtype=torch.int32, device=runner.device) % CHUNK).view(shape)
    patterns, heads = torch.empty_like(offsets), np.arange(0, CHUNK, _RUN, dtype=np.uint32)[:, None] + _FIRST_TWO
    is_nan = np.isnan(value_table(rule.target))

    def quick_call(start: int) -> Array | None:
        torch.add(offsets, int(np.uint32(start).view(np.int32)), out=patterns)
        try:
            output = runner.kernel(patterns.view(torch.float32))
            synchronize(runner.device)
            codes = tensors.shared_bits(output).reshape(shape)
        except Exception:
            return None  # the full path repeats the call and reports it
        return codes if codes.dtype == code_dtype(rule.target) else None

    def quickly_right(start: int, codes: Array) -> bool:
        expected = rule.expected(Operand(heads + np.uint32(start), FP32)).bits
        return _runs_match(codes.reshape(-1)[:CHUNK].reshape(-1, _RUN), expected, is_nan)

    with runner.uncaptured(), torch.cuda.device(runner.device if runner.device != "cpu" else -1):
        title = f"float32 to {rule.target.name}"
        for start in track(chunk_starts(accepts.finite_only), title, console=Console(stderr=True)):
            if (codes := quick_call(start)) is not None and quickly_right(start, codes):
                runner.credit("codes", CHUNK)
                continue
            bits = np.resize(np.arange(CHUNK, dtype=np.uint32) + np.uint32(start), shape)
            sample = Sample(f"float32 patterns from 0x{start:08x}", {"x": Operand(bits, FP32)})
            observation = runner.judge(sample, None if codes is None else [codes.copy()])
            if observation.misses:
                yield observation
                return
