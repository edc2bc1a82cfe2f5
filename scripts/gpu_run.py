"""Runs what this project most needs from a real GPU, in at most ten minutes, and leaves a baseline to commit.

Each step writes its log and its report as it goes, so a run that is cut short loses only the cases that were running.
Each is a process of its own, so one that loses the device does not end the others.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance.core.records import RED
from conformance.reporting.store import read_reports

SCRIPTS = Path(__file__).resolve().parent
# After Ctrl-C, pytest gets this long to close its report.
GRACE_SECONDS = 20


def run_step(name: str, arguments: list[str], out: Path, deadline: float) -> bool:
    """Whether the step ended by itself with no failure."""
    start = time.monotonic()
    if start >= deadline:
        print(f"{name}: not started, since the time was over")
        return False
    with (out / f"{name}.log").open("w") as log:
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, cwd=SCRIPTS.parent, start_new_session=True
        )
        try:
            ending = f"exit status {process.wait(deadline - start)}"
        except subprocess.TimeoutExpired:
            ending = "cut short"
            stop(process)
    print(f"{name}: {ending} after {time.monotonic() - start:.0f} s; see {log.name}", flush=True)
    return ending == "exit status 0"


def stop(process: "subprocess.Popen[bytes]") -> None:
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)


def keep_baseline(folder: Path, baselines: Path) -> None:
    """It never replaces a baseline that is there."""
    for stored in read_reports(sorted(folder.glob("*.json"))):
        if not stored.report.complete:
            print("The quick run did not finish, so there is no baseline.")
            continue
        baselines.mkdir(parents=True, exist_ok=True)
        target = baselines / stored.path.name
        if target.exists():
            target = target.with_stem(f"{target.stem}-{stored.report.order}")
        shutil.copyfile(stored.path, target)
        red = sum(record.outcome in RED for record in stored.report.cases)
        print(f"Commit {target}. It has {len(stored.report.cases)} cases, of which {red} are red.")


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("reports/gpu-run"), help="the folder for logs and reports")
    parser.add_argument("--baselines", type=Path, default=SCRIPTS.parent / "reports" / "baselines")
    parser.add_argument("--recordings", type=Path, default=SCRIPTS.parent / "reports" / "recordings")
    parser.add_argument("--seconds", type=float, default=600, help="the limit for the whole run")
    parser.add_argument("--largest-k", default="65536", help="how far to look for the lost tail")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="run only these tests, as in pytest")
    options = parser.parse_args()
    out, deadline = options.out.resolve(), time.monotonic() + options.seconds - 1.5 * GRACE_SECONDS
    out.mkdir(parents=True, exist_ok=True)
    # In a shell's background Ctrl-C is ignored, and the steps would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def suites(depth: str) -> bool:
        command = ["-m", "conformance", "run", f"--depth={depth}", f"--report={out / depth}"]
        return run_step(depth, [*command, "--", "--durations=20", "-k", options.k], out, deadline)

    def both_depths() -> bool:
        """One after the other, since each takes all the workers that fit."""
        is_fine = suites("quick")
        keep_baseline(out / "quick", options.baselines)
        return suites("full") and is_fine

    # A worker that loses the device is replaced, so the other tests still run.
    kernels = ["-m", "pytest", "scripts/torch_kernels.py", "-v", "-n2", f"--sku-report={out / 'torch-kernels'}"]
    triton = ["-m", "scripts.triton_kernels", str(options.recordings.resolve())]
    with ThreadPoolExecutor() as pool:
        steps = [
            pool.submit(both_depths),
            pool.submit(run_step, "torch-kernels", [*kernels, "-k", options.k], out, deadline),
            pool.submit(run_step, "triton-kernels", triton, out, deadline),
            pool.submit(run_step, "lost-tail", [str(SCRIPTS / "lost_tail.py"), options.largest_k], out, deadline),
        ]
    return not all(step.result() for step in steps)


if __name__ == "__main__":
    sys.exit(main())
