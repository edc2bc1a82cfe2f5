"""The exact run on bugs and lossy steps that we planted, on random programs, and its cost.

python -m benchmarks.exact_run planted|programs|cost [SEED]
"""

import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial
from unittest import mock

import conformance as cf
from benchmarks.timing import median_seconds
from conformance.ops.derived.inputs.calls import TaskInputs
from tests.kernels import in_triton, swept
from tests.kernels.random_programs import Program
from tests.kernels.subtle import SUBJECTS, line_of

PROGRAMS = 150


def planted(seed):
    counts = Counter()

    def note(what, holds, fault, verdict):
        counts[what, bool(holds)] += 1
        if not holds:
            print(f"Not so for {fault}: {what}. {verdict.diagnosis}", file=sys.stderr, flush=True)

    for subject in SUBJECTS.values():
        check = partial(cf.check_kernel, sizes=subject.sizes, contiguous_only=True, seed=seed, raises=False)
        verdict = check(*subject.arguments(), exact=True)
        note("Right kernels that pass with exact=True", verdict, "the right kernel", verdict)
        for bug in subject.bugs:
            verdict = check(*subject.arguments(bug), exact=True)
            note("Bugs that fail with exact=True", verdict.diagnosis.startswith("The formula differs."), bug, verdict)
            counts["Of those, the ones that rounding hides", "without rounding" in str(verdict)] += 1
        for fault in subject.lossy:
            verdict = check(*subject.arguments(fault))
            is_first = verdict.diagnosis.partition("comes from ")[2].startswith(f"{line_of(fault)} ")
            note("Lossy steps whose line is named first", is_first, fault, verdict)
            note("Lossy steps not called a wrong formula", "formula differs" not in str(verdict), fault, verdict)
    for what in dict.fromkeys(what for what, _ in counts):
        print(f"{what}: {counts[what, True]} of {counts[what, True] + counts[what, False]}")


def programs(seed):
    """Each right kernel is compared on the program's own input, with its gradients if it has some."""
    outcomes = Counter()
    for program in map(Program.of, range(seed, seed + PROGRAMS)):
        make = partial(lambda inputs: inputs, program.inputs())
        for name, kernel in {**program.right_kernels, "another spelling": program.spellings[0]}.items():
            options = {"vary_values": False, "contiguous_only": True, "raises": False}
            verdict = cf.check_kernel(kernel, program.reference, make, **options)
            said = " ".join([verdict.diagnosis, verdict.coverage, *verdict.warnings])
            outcome = "differs" if "formula differs" in said else "agrees" if "formula agrees" in said else "unknown"
            outcomes[outcome] += 1
            if outcome != "agrees":
                print(program, name, said, file=sys.stderr, flush=True)
    print(dict(outcomes))


def cost(seed):
    rows = {"tokens": range(1, 4097), "hidden": range(8, 8193, 8)}
    norm, attention = SUBJECTS["norm"], SUBJECTS["attention"]
    checks = {
        "RMSNorm in torch": (
            swept.rms_norm,
            swept.rms_norm,
            norm.make,
            {"rows": rows["tokens"], "width": rows["hidden"]},
        ),
        "RMSNorm in Triton": (
            in_triton.rms_norm,
            swept.rms_norm,
            lambda tokens, hidden: [x.detach() for x in norm.make(tokens, hidden)],
            rows,
        ),
        "Attention in Triton": (*attention.arguments(), {"keys": range(1, 8193)}),
    }
    for name, (*arguments, sizes) in checks.items():

        def check(is_exact, arguments=arguments, sizes=sizes):
            with nullcontext() if is_exact else mock.patch.object(TaskInputs, "for_the_exact_run", return_value=[]):
                cf.check_kernel(*arguments, sizes=sizes, contiguous_only=True, seed=seed)

        seconds = median_seconds({"with": partial(check, True), "without": partial(check, False)}, rounds=3)
        print(f"{name}: {seconds['with'] / seconds['without']:.2f} times as long, {seconds['with']:.1f} s", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with nullcontext() if sys.argv[1] == "programs" else cf.emulate.gpu("h100"):
        {"planted": planted, "programs": programs, "cost": cost}[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else 0)
