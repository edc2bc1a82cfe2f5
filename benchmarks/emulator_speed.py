"""The speed of the Triton emulator: of single launches beside Triton's interpreter, and of whole checks.

Usage: python -m benchmarks.emulator_speed [launches|checks]

Times are CPU times, so run it with OMP_NUM_THREADS=1. Only those of checks include compiling.
"""

import os
import resource
import sys
import time
import timeit
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context

import torch

import conformance as cf


def launches() -> dict:
    from tests.kernels import in_triton

    torch.manual_seed(0)
    half = partial(torch.randn, dtype=torch.float16)
    caches, table = [half(17 * 16, 16, 2, 64) for _ in "kv"], torch.randperm(17 * 16).view(17, 16).int()
    lengths = torch.randint(1, 257, (17,)).int()
    a, b, one = half(256, 1024).to(in_triton.E4M3), half(512, 1024).to(in_triton.E4M3).T, torch.ones(())
    return {
        "Add, 512 programs": partial(in_triton.add, torch.randn(1 << 19), torch.randn(1 << 19)),
        "Group quantiser, 512 programs": partial(in_triton.quantize_groups, half(16, 4096)),
        "RMSNorm, 128 x 4096": partial(in_triton.rms_norm, half(128, 4096), half(4096)),
        "Paged attention, 34 programs": partial(in_triton.paged_attention, half(17, 2, 64), *caches, table, lengths),
        "fp8 GEMM, 256 x 512 x 1024": partial(in_triton.scaled_mm, a, b, one, one, torch.float16),
    }


def milliseconds(is_interpreted: bool) -> dict[str, float]:
    os.environ["TRITON_INTERPRET"] = str(int(is_interpreted))
    with nullcontext() if is_interpreted else cf.emulate.gpu("h100"):
        times = {
            name: timeit.repeat(launch, timer=time.process_time, number=1 if is_interpreted else 10, repeat=3)
            for name, launch in launches().items()
        }
    return {name: min(seconds) * (1000 if is_interpreted else 100) for name, seconds in times.items()}


def attention_inputs(heads, queries, keys):
    return tuple(torch.randn(heads, tokens, 64, dtype=torch.bfloat16) for tokens in (queries, keys, keys))


def attention(q, k, v):
    return ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(q.dtype)


def check(name: str, in_triton: bool) -> tuple[float, int]:
    """The seconds, and the peak memory of the process in MiB."""
    from tests.kernels import in_triton as kernels
    from tests.kernels.swept import SWEPT

    sizes = {"heads": range(1, 33), "queries": range(1, 4097), "keys": range(1, 4097)}
    with cf.emulate.gpu("h100") if in_triton else nullcontext():
        cf.check_kernel(kernels.add if in_triton else torch.add, torch.add, lambda: [torch.randn(9).bfloat16()] * 2)
        start = time.process_time() + resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        if name == "RMSNorm":
            verdict = SWEPT[name].verdict(kernels.rms_norm if in_triton else None)
        elif name == "Attention":
            verdict = cf.check_kernel(
                kernels.attention if in_triton else attention, attention, attention_inputs, sizes=sizes
            )
        else:
            verdict = cf.check_scaled_mm(kernels.scaled_mm)
    assert verdict, verdict.diagnosis
    print(verdict.coverage, file=sys.stderr)
    seconds = time.process_time() + resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main(parts: list[str]) -> None:
    # Triton chooses its interpreter as a kernel is defined, so each figure comes from a process of its own.
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        if "launches" in parts:
            print("| One launch | Interpreter, ms | Emulator, ms | Times as fast |\n|---|---|---|---|")
            theirs, ours = (pool.apply(milliseconds, (is_interpreted,)) for is_interpreted in (True, False))
            for name in ours:
                print(f"| {name} | {theirs[name]:,.0f} | {ours[name]:.1f} | {theirs[name] / ours[name]:.0f} |")
        if "checks" in parts:
            print("\n| Default check | Seconds | Times that of the torch twin | Peak memory, MiB |\n|---|---|---|---|")
            for name in ("RMSNorm", "Attention", "fp8 GEMM"):
                seconds, memory = pool.apply(check, (name, True))
                ratio = f"{seconds / pool.apply(check, (name, False))[0]:.1f}" if "GEMM" not in name else ""
                print(f"| {name} | {seconds:.0f} | {ratio} | {memory} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["launches", "checks"])
