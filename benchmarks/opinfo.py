"""Judges every operation of PyTorch's OpInfo database against itself, and lists all that does not pass.

pip install expecttest
python -m benchmarks.opinfo [SAMPLES_OF_EACH] [NAME ...]
"""

import sys
from collections import Counter, defaultdict

import torch

from tests.kernels.opinfo import OPERATIONS, outcomes

KINDS = ("pass", "imprecise", "false alarm", "refused", "unclear")

if __name__ == "__main__":
    most, names = int(sys.argv[1]) if sys.argv[1:] else 3, sys.argv[2:]
    rows, notes = [], defaultdict(dict)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        counts = Counter()
        for op in (op for op in OPERATIONS if not names or op.name in names):
            for outcome in outcomes(op, dtype, most):
                counts[outcome.kind] += 1
                notes[outcome.kind][op.name] = f"{dtype}: {outcome.note}"
        rows.append(f"| {dtype} | {counts.total():,} | {' | '.join(f'{counts[kind]:,}' for kind in KINDS)} |")
    print("Refused:", ", ".join(notes["refused"]))
    for kind in ("imprecise", "false alarm", "unclear"):
        print(*(f"{kind}: {name}, {note}" for name, note in notes[kind].items()), sep="\n")
    print("| Type | Samples | Pass | Flagged, and imprecise | False alarm | Refused clearly | Unclear error |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
