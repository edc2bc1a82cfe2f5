"""`assert_matches` on other projects' kernels, and on planted faults beside two usual rules.

pip install transformers && pip install --no-deps vllm liger-kernel
python -m benchmarks.any_kernel_trial foreign|planted|w8a8 [SEEDS [FIRST_SEED]]
"""

import copy
import sys
from collections import Counter, defaultdict
from itertools import product

import torch

import conformance as cf
from conformance.api.derived import task_of
from tests.kernels import any_kernel
from tests.kernels.any_kernel import KINDS, PROBLEMS, drawn
from tests.kernels.program_trial import passes


def foreign(seeds: range) -> None:
    """Each seed takes the next of a kernel's dtypes."""
    from benchmarks import foreign_kernels as others

    torch._dynamo.config.recompile_limit = 64
    verdicts = defaultdict(list)
    for seed, kind in product(seeds, (*KINDS, "model")):
        draw = drawn(kind, seed)
        activations = others.model_activations(seed) if kind == "model" else others.drawn_activations(draw)
        for project, name, problem, kernel, dtypes in others.KERNELS:
            dtype = dtypes[seed % len(dtypes)]
            reference, inputs = problem({key: each.to(dtype) for key, each in activations.items()}, draw)
            verdict = cf.assert_matches(kernel(reference, *inputs), reference, *inputs, raises=False)
            verdicts[project, name].append((verdict.passed, verdict.tolerance_used))
            if not verdict:
                print(project, name, dtype, kind, seed, verdict.diagnosis, file=sys.stderr, flush=True)
    print("| Project | Kernel | Results | Flagged | Largest share of a limit |\n|---|---|---|---|---|")
    for (project, name), found in verdicts.items():
        passed, used = zip(*found, strict=True)
        print(f"| {project} | {name} | {len(passed)} | {passed.count(False)} | {max(used):.2f} |")


def in_float32(problem, inputs):
    is_code = [isinstance(each, torch.Tensor) and each.itemsize == 1 and each.ndim == 2 for each in inputs]
    widened = [each if code else copy.deepcopy(each).float() for each, code in zip(inputs, is_code, strict=True)]
    return first_result(problem.reference(*widened))


def w8a8(seeds: range) -> None:
    """Block-scaled fp8 and int8 linears and gated MLPs, from decode to prefill."""
    shapes = [(1, 4096, 1024), (32, 1024, 256), (256, 2048, 512)]
    caught, totals = Counter(), Counter()
    for seed, shape, name in product(seeds, shapes, ("W8A8 linear", "W8A8 MLP", "int8 linear", "int8 MLP")):
        problem, sizes = PROBLEMS[name], dict(zip(("tokens", "width", "inner"), shape, strict=True))
        inputs = problem.inputs(drawn("normal", seed), torch.bfloat16, **sizes)
        task = task_of(problem.reference, inputs, "cpu", {})
        for label, kernel in [*(("right kernels", each) for each in problem.right.values()), *problem.faults.items()]:
            totals[label] += 1
            is_caught = not passes(task, [kernel(*inputs)])
            caught[label] += is_caught
            if is_caught == (label == "right kernels"):
                print(name, shape, label, "flagged" if is_caught else "missed", file=sys.stderr, flush=True)
    print(
        "| Kernel | Flagged |\n|---|---|", *(f"| {key} | {caught[key]} of {totals[key]} |" for key in totals), sep="\n"
    )


def first_result(returned):
    return (returned[0] if isinstance(returned, tuple) else returned).float()


def low_precision_baseline(problem, inputs):
    """Plain PyTorch in the inputs' own type, as FlashAttention's tests run it."""
    if problem.reference in (any_kernel.attention, any_kernel.sdpa):
        q, k, v = (each.bfloat16() if each.itemsize == 1 else each for each in inputs)
        future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1 + k.shape[-2] - q.shape[-2])
        p = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1)
        return p.to(inputs[0].dtype).to(v.dtype) @ v
    return problem.right["torch"](*inputs)


def planted(seeds: range) -> None:
    flagged, totals, missed = Counter(), Counter(), Counter()
    for seed, (name, problem) in product(seeds, PROBLEMS.items()):
        inputs = problem.inputs(drawn("normal", seed), torch.bfloat16)
        wide = in_float32(problem, inputs)
        task, freer = (
            task_of(problem.reference, inputs, "cpu", {**problem.options, "reordered": on}) for on in (False, True)
        )
        baseline = (first_result(low_precision_baseline(problem, inputs)) - wide).abs().max()
        for group, kernels in (("right", problem.right), ("faulty", problem.faults)):
            for fault, kernel in kernels.items():
                out = kernel(*inputs)
                results = list(out) if isinstance(out, tuple) else [out]
                verdicts = {
                    "`assert_matches`": passes(task, results),
                    "The same with `reordered=True`": passes(freer, results),
                    "At most twice the baseline's largest error": (first_result(out) - wide).abs().max()
                    <= 2 * baseline,
                    "atol = rtol = 0.01": torch.allclose(first_result(out), wide, 0.01, 0.01),
                }
                totals[group] += 1
                flagged.update({(rule, group): not passed for rule, passed in verdicts.items()})
                missed[f"{name}: {fault}"] += group == "faulty" and bool(verdicts["`assert_matches`"])
    print("| Rule | Faults caught | Right results flagged |\n|---|---|---|")
    for rule in verdicts:
        print(f"| {rule} |", *(f"{flagged[rule, group]} of {totals[group]} |" for group in ("faulty", "right")))
    print("Missed:", dict(+missed))


if __name__ == "__main__":
    trial, seeds = {"foreign": (foreign, 20), "planted": (planted, 3), "w8a8": (w8a8, 1)}[sys.argv[1]]
    first = int(sys.argv[3]) if sys.argv[3:] else 1000
    trial(range(first, first + (int(sys.argv[2]) if sys.argv[2:] else seeds)))
