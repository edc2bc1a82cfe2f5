"""The derived tolerance on random programs: false alarms, wrong results that pass, and the effect of a spelling.

python -m benchmarks.random_programs [PROGRAMS [FIRST_SEED]]
"""

import sys

from tests.kernels.program_trial import tried
from tests.kernels.random_programs import Program

if __name__ == "__main__":
    count, first = int(sys.argv[1]) if sys.argv[1:] else 2000, int(sys.argv[2]) if sys.argv[2:] else 100_000
    trials = []
    for program in map(Program.of, range(first, first + count)):
        trials.append(trial := tried(program))
        found = {"flagged": trial.flagged, "missed": trial.missed, "another verdict": trial.disagreements}
        found["tolerances apart"] = [f"{ratio:.3g}" for ratio in trial.ratios if ratio > 3]
        if any(found.values()):
            print(program, {key: names for key, names in found.items() if names}, file=sys.stderr, flush=True)
    right, wrong = sum(each.right for each in trials), sum(each.wrong for each in trials)
    ratios = [ratio for each in trials for ratio in each.ratios]
    print(f"Right kernels flagged: {sum(len(each.flagged) for each in trials)} of {right}")
    print(f"Plainly wrong results that fail: {wrong - sum(len(each.missed) for each in trials)} of {wrong}")
    print(f"Wrong results left out, since right kernels differ about as much: {sum(each.unclear for each in trials)}")
    print(f"Verdicts that a spelling changes: {sum(len(each.disagreements) for each in trials)} of {right + wrong}")
    print(f"Tolerances that it changes by over 3 times: {sum(ratio > 3 for ratio in ratios)} of {len(ratios)}")
