"""Judges seeded GEMMs that each follow an allowed plan, and counts the alarms. Usage: false_alarms.py [CASES]"""

import os
import sys
from collections import Counter
from multiprocessing import get_context
from pathlib import Path

os.environ["NUMBA_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.tensorcore.legitimate import alarms

if __name__ == "__main__":
    count, flagged, applied = int(sys.argv[1]) if sys.argv[1:] else 10_000, 0, Counter()
    with get_context("spawn").Pool() as pool:
        for found, layers in pool.imap_unordered(alarms, range(count), 20):
            flagged += bool(found)
            applied.update(layers)
            for line in found:
                print(line, flush=True)
    print(f"{flagged} false alarms in {count:,} emulated cases; layers applied: {dict(applied)}")
    sys.exit(bool(flagged))
