"""The time that a GPU's quick run spends on the host, in our own code.

The H100's addmm and scaled GEMM cases, which take most of it, run here on a CPU with a GPU's whole sweep. A float64
product stands in for the kernel, and its time is taken out. One process is the peer of the workers that a run uses.
Usage: python -m benchmarks.host_time [N], to take only every Nth case.
"""

import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import conformance as cf
from conformance import emulate
from conformance.catalogue import Case, cases
from conformance.plugin.workers import worker_count
from conformance.subjects.torch_ops import scaled_mm_accepts
from conformance.tensorcore import plans
from tests.suites.test_cuda_calls import planned

OPERATIONS = ("addmm", "scaled-mm", "functional-scaled-mm")
CASES = [
    case
    for case in cases().values()
    if case.operation in OPERATIONS and case.runs_at("quick") and planned(case, "hopper", "13.0")
]


def host_seconds(case: Case) -> float:
    options, in_kernel = {name: value for name, value in case.params.items() if name != "backend"}, []
    check, model = cf.check_addmm, emulate.addmm
    if case.operation != "addmm":
        check, model, options = cf.check_scaled_mm, emulate.scaled_mm, options | scaled_mm_accepts(options["scaling"])

    def kernel(*args, **kwargs):
        start = time.process_time()
        with mock.patch.object(plans, "compute", lambda gemm, plan: plans.round_output(gemm.exact, gemm.out)):
            result = model(*args, **kwargs, sku="b200")
        in_kernel.append(time.process_time() - start)
        return result

    start = time.process_time()
    check(kernel, sku="hopper", device="cpu", ragged=False, **options)
    return time.process_time() - start - sum(in_kernel)


def in_a_worker(case_id: str) -> tuple[int, float]:
    return os.getpid(), host_seconds(cases()[case_id])


def busiest_worker(case_ids: list[str], workers: int) -> float:
    seconds = Counter()
    with ProcessPoolExecutor(workers) as pool:
        for worker, spent in pool.map(in_a_worker, case_ids):
            seconds[worker] += spent
    return max(seconds.values())


if __name__ == "__main__":
    chosen, workers = [case.id for case in CASES[:: int(sys.argv[1]) if sys.argv[1:] else 1]], worker_count("quick")
    alone, shared = busiest_worker(chosen, 1), busiest_worker(chosen, workers)
    print(f"{len(chosen)} of {len(CASES)} cases: {alone:.0f} s in one process, {shared:.0f} s with {workers} workers")
    print(f"ratio {shared / alone:.2f}")
