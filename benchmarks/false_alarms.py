"""Counts the alarms on results that are right. Usage: false_alarms.py [CASES [FIRST SEED]]

The limits were set on seeds below 700,000, so the default starts there.
The plans come from our own model, so the last two groups are GEMMs that we did not write, and very large results.
"""

import os
import sys
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

os.environ["NUMBA_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

import conformance as cf
from tests.tensorcore import real_gemms
from tests.tensorcore.data_kinds import KINDS
from tests.tensorcore.legitimate import alarms, directed_sample, users_sample


def of_a_plan(draw_sample, seed):
    return alarms(seed, draw_sample)[0]


def of_a_real_gemm(case):
    return real_gemms.alarms(*case)


def of_16_million_outputs(case):
    """In a k order of its own, which the model never tries."""
    dtype, options, flags = case
    torch.manual_seed(0)
    a, b, order = torch.randn(4096, 512).to(dtype), torch.randn(512, 4096).to(dtype), torch.randperm(512)
    shuffled, one = (a.float()[:, order].to(dtype), b.float()[order].to(dtype)), torch.tensor(1.0)
    if dtype.itemsize == 1:
        out = cf.emulate.scaled_mm(*shuffled, one, one, sku="h100", **options)
    else:
        out = cf.emulate.addmm(torch.zeros(4096, dtype=dtype), *shuffled, sku="h100", **options)
    verdict = cf.assert_gemm_close(out, a, b, sku="h100", raises=False, **flags)
    return [] if verdict else [f"{case}: {verdict}"]


LARGE = (
    (torch.bfloat16, {"splits": 32, "tile": 16, "partials": "in-place"}, {"reduced_reduction": True}),
    (torch.float16, {"fp16_accumulation": True}, {"fp16_accumulation": True}),
    (torch.float32, {}, {}),
    (torch.float8_e4m3fn, {"out_dtype": "float32", "use_fast_accum": True}, {"fast_accum": True}),
)

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20_000
    first = int(sys.argv[2]) if sys.argv[2:] else 700_000
    real = list(product(real_gemms.BACKENDS, KINDS, real_gemms.SHAPES))
    groups = {
        "plans on 14 kinds of data": (partial(of_a_plan, users_sample), range(first, first + count)),
        "plans on the checks' own inputs": (partial(of_a_plan, directed_sample), range(first, first + count // 4)),
        "real GEMMs": (of_a_real_gemm, real),
        "results of 16 million outputs": (of_16_million_outputs, LARGE),
    }
    total = 0
    with get_context("spawn").Pool() as pool:
        for name, (judge, cases) in groups.items():
            flagged = 0
            for found in pool.imap_unordered(judge, cases):
                flagged += bool(found)
                for line in found:
                    print(line, flush=True)
            print(f"{flagged} false alarms in {len(cases):,} {name}", flush=True)
            total += flagged
    sys.exit(bool(total))
