"""torchao's real Triton casts on a CPU, under Triton's interpreter. Usage: python -m tests.suites.interpreted

It needs a process of its own, since both libraries decide at import what they can run. It prints, as JSON, what
became of each case and tile.
"""

import json
import os
import sys
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes
import numpy as np
import torch
import torchao.utils
import triton.language as tl
from triton.runtime import interpreter

from conformance import catalogue
from conformance.subjects import torchao_ops
from tests.helpers import faked, run_case

TILES = {"smallest": (128, 128), "largest": (512, 256)}
GUARD, GUARD_BYTES = 0xA5, 1 << 23
NUMPY_TYPES = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp16": np.float16, "fp32": np.float32}


def convert_float(data, source, target, rounding):
    """The interpreter's own conversion misrounds. This one is nearest even, and saturates fp8 as a GPU does."""
    values = data.view(NUMPY_TYPES[source.name]).astype(np.float32)
    values = np.clip(values, -448, 448) if target.name == "fp8e4nv" else values
    return values.astype(NUMPY_TYPES[target.name]).view(f"uint{target.primitive_bitwidth}")


def scale_instruction(asm, constraints, args, dtype, is_pure, pack, **interpreter_state):
    """`cvt.rp.satfinite.ue8m0x2.f32`, from the PTX manual: rounds up to a power of two, saturates, keeps NaN."""
    assert asm.startswith("cvt.rp.satfinite.ue8m0x2.f32")
    values = args[0].handle.data
    fraction, exponent = np.frexp(values.astype(np.float64))
    codes = np.clip(exponent - 1 + (fraction > 0.5) + 127, 0, 254)
    codes = np.select([np.isnan(values), np.isinf(values), values == 0], [255, 254, 0], codes)
    return tl.tensor(interpreter.TensorHandle(codes.astype(np.uint16), dtype), tl.block_type(dtype, list(values.shape)))


def teach_bf16(builder):
    """The interpreter holds bf16 as integers, and would compare, add and convert them as such."""
    cast, binary = builder.cast_impl, builder.binary_op

    def widened(self, handle):
        return cast(self, handle, tl.float32) if handle.dtype.scalar == tl.bfloat16 else handle

    def cast_impl(self, source, target):
        source = widened(self, source)
        return cast(self, cast(self, source, tl.float32) if target.scalar == tl.bfloat16 else source, target)

    def binary_op(self, left, right, operation):
        result = binary(self, widened(self, left), widened(self, right), operation)
        narrows = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return cast(self, result, tl.bfloat16) if narrows else result

    def get_bf16(self, value):
        return cast(self, self.get_fp32(value), tl.bfloat16)

    builder.cast_impl, builder.binary_op, builder.get_bf16 = cast_impl, binary_op, get_bf16


def load_kernels():
    import torchao.prototype.mx_formats

    # Importing the package has loaded the module without its kernels.
    del sys.modules["torchao.prototype.mx_formats.kernels"], sys.modules["torchao.prototype.mx_formats"].kernels
    with (
        mock.patch("torch.utils._triton.has_triton", lambda: True),
        mock.patch("torch.cuda.is_available", lambda: True),
        mock.patch.multiple(torchao.utils, is_sm_at_least_100=lambda: True, is_cuda_version_at_least=lambda *_: True),
        mock.patch("torch.library.wrap_triton", lambda kernel: kernel),
    ):
        from torchao.prototype.mx_formats import kernels
    return kernels


class GuardedTorch:
    """Stands in for torch inside torchao's launchers, and puts a band of known bytes around each output."""

    def __init__(self):
        self.buffers, self.stray = [], 0

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, shape, dtype, device):
        self.count_stray_stores(keep=1)
        self.buffers.append(torch.full((np.prod(shape) + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8))
        return self.buffers[-1][GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    def count_stray_stores(self, keep=0):
        while len(self.buffers) > keep:
            buffer = self.buffers.pop(0).numpy()
            self.stray += sum(np.count_nonzero(band != GUARD) for band in (buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]))


def run(kernels, case_id, tile):
    guarded, autotuner = GuardedTorch(), getattr(kernels, f"to_mxfp8_{case_id.split('/')[1][-4:]}_kernel")
    config = next(each for each in autotuner.configs if tuple(each.kwargs.values()) == TILES[tile])
    with mock.patch.object(kernels, "torch", guarded), mock.patch.object(autotuner, "configs", [config]):
        record = run_case(case_id, environment=faked("blackwell-datacenter", torchao=torchao.__version__))
    guarded.count_stray_stores()
    found = {"outcome": record.outcome, "excused by": record.reason, "stray bytes": int(guarded.stray)}
    return found | {"checked": record.checked, "failure": record.failure and record.failure.diagnosis}


def main():
    interpreter._convert_float, tl.inline_asm_elementwise = convert_float, scale_instruction
    teach_bf16(interpreter.InterpreterBuilder)
    kernels, results = load_kernels(), {}
    # The interpreter is slow, so the cases take turns. Each kernel, source and mode still meets both tiles.
    cases = sorted(catalogue.matching(["mx-kernel/triton-*floor", "mx-kernel/triton-*rceil"]))
    for case_id, tile in zip(cases, ["smallest", "largest", "largest", "smallest", "smallest", "largest"], strict=True):
        results[f"{case_id} {tile}"] = run(kernels, case_id, tile)
    with mock.patch.dict(torchao_ops.MX_KERNELS["triton-dim1"], multiple_of=128):
        results["multiples of 128"] = run(kernels, "mx-kernel/triton-dim1/bfloat16/rceil", "largest")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
