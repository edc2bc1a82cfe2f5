"""`conformance audit` on copies of a real report, beside Python's json.loads on the same files."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASELINE = Path(__file__).resolve().parents[1] / "reports" / "baselines" / "cpu-torch-2.13.0-cpu.json"

if __name__ == "__main__":
    print("| reports | audit | over json.loads | peak memory |\n|---|---|---|---|")
    for count in (1, 250, 1000):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{i}.json") for i in range(count)]
            for i, path in enumerate(paths):
                path.write_text(BASELINE.read_text().replace("x86_64", f"machine {i % 50}"))
            began = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "conformance", "audit", folder], stdout=subprocess.DEVNULL
            )
            memory, audit = os.wait4(process.pid, 0)[2].ru_maxrss / 1024, time.perf_counter() - began
            began = time.perf_counter()
            for path in paths:
                json.loads(path.read_bytes())
            ratio = f"{audit / (time.perf_counter() - began):.1f}x" if count > 1 else ""
            print(f"| {count:,} | {audit:.1f} s | {ratio} | {memory:.0f} MiB |")
