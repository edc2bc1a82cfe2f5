"""Wrong results at the sizes that people run, for the tests and for benchmarks/fault_table.py. We wrote them all."""

from dataclasses import dataclass, field
from functools import lru_cache

import torch

import conformance as cf

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


@lru_cache(maxsize=4)
def problem(dtype, m, n, k):
    generator = torch.Generator().manual_seed(m + n + k)
    a, b = (torch.randn(rows, k, generator=generator).to(dtype) for rows in (m, n))
    return a, b.T, a.float() @ b.float().T


def rms(exact):
    return exact.square().mean().sqrt()


def zeros(a, b, exact):
    return exact * 0


def half_the_answer(a, b, exact):
    return exact / 2


def last_128_terms_dropped(a, b, exact):
    return exact - a[:, -128:].float() @ b[-128:].float()


def sixteen_outputs_zeroed(a, b, exact):
    exact[100, 64:80] = 0
    return exact


def one_output_off(share):
    def fault(a, b, exact):
        exact.view(-1)[exact.abs().argmin()] += share * rms(exact)
        return exact

    fault.__name__ = f"one_output_near_zero_off_by_{share:.0%}_of_the_rms"
    return fault


def a_tile_12_percent_too_large(a, b, exact):
    exact[32:48, 64:80] *= 1.12
    return exact


def a_tile_loses_one_step(a, b, exact):
    exact[16:32, 16:32] -= a[16:32, 640:704].float() @ b[640:704, 16:32].float()
    return exact


def five_percent_too_large(a, b, exact):
    return exact * 1.05


def split_k_partials_in_bf16(a, b, exact):
    parts = zip(a.chunk(4, 1), b.chunk(4), strict=True)
    return sum((left.float() @ right.float()).bfloat16().float() for left, right in parts)


def a_truncated_output(a, b, exact):
    return (exact.view(torch.int32) & -65_536).view(torch.float32)


@dataclass(frozen=True)
class Row:
    fault: object
    dtype: torch.dtype
    shape: tuple
    flags: dict = field(default_factory=dict)

    def __str__(self):
        setting = [str(self.dtype).removeprefix("torch."), *(f"{key}={value}" for key, value in self.flags.items())]
        return f"{self.fault.__name__.replace('_', ' ')}; {'x'.join(map(str, self.shape))}, {', '.join(setting)}"

    def results(self):
        """The right result and the wrong one."""
        a, b, exact = problem(self.dtype, *self.shape)
        out = BF16 if self.dtype == FP8 else self.dtype
        return exact.to(out), self.fault(a, b, exact.clone()).to(out)

    def verdict(self, out):
        a, b, _ = problem(self.dtype, *self.shape)
        return cf.assert_gemm_close(out, a, b, sku="h100", raises=False, **self.flags)


FAST, STRICT = {"fast_accum": True}, {"reduced_reduction": False}
ROWS = [
    Row(zeros, BF16, (8, 4096, 4096)),
    Row(zeros, BF16, (1, 4096, 4096)),
    Row(one_output_off(0.1), BF16, (1, 4096, 4096)),
    Row(zeros, FP8, (1, 4096, 4096), FAST),
    Row(five_percent_too_large, FP8, (1, 4096, 4096)),
    Row(one_output_off(0.02), FP8, (1, 4096, 4096), FAST),
    Row(half_the_answer, BF16, (1, 1024, 1024)),
    Row(last_128_terms_dropped, BF16, (1, 1024, 1024)),
    Row(sixteen_outputs_zeroed, BF16, (256, 256, 4096)),
    Row(one_output_off(2), BF16, (128, 128, 4096)),
    Row(a_tile_12_percent_too_large, BF16, (128, 128, 4096)),
    Row(a_truncated_output, BF16, (128, 128, 4096), STRICT),
    Row(one_output_off(0.5), FP8, (128, 128, 4096)),
    Row(a_tile_loses_one_step, BF16, (64, 64, 14_336)),
    Row(split_k_partials_in_bf16, BF16, (64, 4096, 14_336), STRICT),
    Row(one_output_off(0.1), BF16, (1024, 1024, 4096)),
    Row(one_output_off(0.02), FP8, (1024, 1024, 4096), FAST),
    Row(one_output_off(0.02), FP16, (256, 4096, 4096)),
]
