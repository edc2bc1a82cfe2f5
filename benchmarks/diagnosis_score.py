"""How often a diagnosis states the true change and trigger of a random fault. Usage: diagnosis_score.py [FAULTS [SEED]]

We wrote the generator. The diagnosis was developed on seeds below 400,000, so the default starts there.
"""

import os
import sys
from collections import Counter
from multiprocessing import get_context
from pathlib import Path

os.environ["NUMBA_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.kernels.random_faults import score

if __name__ == "__main__":
    count, first = int(sys.argv[1]) if sys.argv[1:] else 300, int(sys.argv[2]) if sys.argv[2:] else 400_000
    grades = Counter()
    with get_context("spawn").Pool() as pool:
        for grade, text in filter(None, pool.imap(score, range(first, first + count))):
            grades[grade] += 1
            if grade != "true":
                print(f"{grade}: {text}", flush=True)
    print(
        f"of {grades.total()} faults: "
        + ", ".join(f"{grades[each]} {each}" for each in ("true", "incomplete", "false", "missed"))
    )
