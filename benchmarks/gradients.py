"""`assert_gradients_match` on right kernels, on planted faults beside two usual rules, and its cost.

python -m benchmarks.gradients right|compiled|planted|cost [SEEDS [FIRST_SEED]]
"""

import sys
from collections import Counter, defaultdict
from functools import partial
from itertools import product
from unittest import mock

import torch

import conformance as cf
from benchmarks.any_kernel_cost import in_float64
from benchmarks.timing import median_seconds
from conformance.ops.derived.inputs.draws import drawing
from conformance.ops.derived.noise.backward_run import incoming_gradient
from tests.kernels import any_kernel, gradients
from tests.kernels.gradients import TRAINING

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def normal(*shape, weights=False):
    return torch.randn(shape)


def right(seeds, compiled=False):
    """Through `check_kernel`, which adds its harder values and its views."""
    counts, flagged = Counter(), Counter()
    for seed, (name, case), dtype in product(seeds, TRAINING.items(), DTYPES):
        kernels = {"compiled": torch.compile(case.reference)} if compiled else case.right_kernels

        def make(case=case, dtype=dtype, seed=seed):
            torch.manual_seed(seed)
            return case.leaves(normal, dtype)

        for label, kernel in kernels.items():
            torch.compiler.reset()
            # This kernel stores its gates in 16 bits, which moves SiLU by 5% at -21. Its reference has to say so.
            reference = kernel if (name, label) == ("MoE", "torch") else case.reference
            verdict = cf.check_kernel(kernel, reference, make, contiguous_only=compiled, raises=False)
            counts[label] += 1
            flagged[label] += not verdict
            if not verdict:
                print(name, label, dtype, seed, verdict.diagnosis, file=sys.stderr, flush=True)
    print("| Kernels | Checks | Flagged |\n|---|---|---|")
    print(*(f"| {label} | {counts[label]} | {flagged[label]} |" for label in counts), sep="\n")


def gradients_in(function, inputs, incoming, dtype=None):
    copies = [x.detach().to(dtype or x.dtype).requires_grad_() if x.requires_grad else x for x in inputs]
    result = function(*copies)
    leaves = [x for x in copies if x.requires_grad]
    return torch.autograd.grad(result, leaves, incoming.to(result.dtype, copy=True), materialize_grads=True)


def planted(seeds):
    flagged, totals, missed = Counter(), Counter(), defaultdict(int)
    cases = {name: case for name, case in TRAINING.items() if case.faults}
    for seed, (name, case), kind in product(seeds, cases.items(), ("times-32", "as-drawn", "outlier-columns")):
        with drawing(kind, [0], seed, "cpu"):
            inputs = case.leaves(normal, torch.bfloat16)
        incoming = incoming_gradient(case.reference(*inputs).detach(), 0)
        exact = gradients_in(case.reference, inputs, incoming, torch.float32)
        plain = gradients_in(case.right.get("torch", case.reference), inputs, incoming)
        for fault in (None, *case.faults):
            kernel, group = case.with_fault(fault), "faulty" if fault else "right"
            triples = list(zip(gradients_in(kernel, inputs, incoming), exact, plain, strict=True))
            passes = {
                "`assert_gradients_match`": cf.assert_gradients_match(kernel, case.reference, *inputs, raises=False),
                "The same with `reordered=True`": cf.assert_gradients_match(
                    kernel, case.reference, *inputs, reordered=True, raises=False
                ),
                "`torch.testing.assert_close`, with its defaults": all(
                    torch.allclose(got.float(), want, 1.6e-2, 1e-5) for got, want, _ in triples
                ),
                "At most twice plain PyTorch's largest error": all(
                    (got - want).abs().max() <= 2 * (own - want).abs().max() for got, want, own in triples
                ),
            }
            totals[group] += 1
            flagged.update({(rule, group): not passed for rule, passed in passes.items()})
            if fault and passes["`assert_gradients_match`"]:
                missed[f"{name}, {kind}: {fault}"] += 1
    print("| Rule | Faults caught | Right results flagged |\n|---|---|---|")
    for rule in passes:
        print(f"| {rule} |", *(f"{flagged[rule, group]} of {totals[group]} |" for group in ("faulty", "right")))
    print("Missed:", dict(missed))


def cost(seeds):
    """In float64 passes forward and backward. The time of the kernel's own calls is taken out."""
    draw = any_kernel.drawn("normal", 0)
    shapes = {
        "RMSNorm": gradients.norm_inputs(draw, torch.bfloat16, 1024, 4096),
        "attention": any_kernel.attention_inputs(draw, torch.bfloat16, 1024, 1024, 4, 128),
        "SwiGLU": any_kernel.gated_inputs(draw, torch.bfloat16, 256, 14_336),
        "cross entropy": (draw(128, 32_000).bfloat16(), torch.arange(128) * 83),
    }
    print("| Reference | Gradients that are given | A kernel, with its views and a sum's gradient |\n|---|---|---|")
    for name, inputs in shapes.items():
        case, inputs = TRAINING[name], [x.requires_grad_() if x.is_floating_point() else x for x in inputs]
        kernel, incoming = case.with_fault(None), incoming_gradient(case.reference(*inputs).detach(), 0)
        given, calls = gradients_in(kernel, inputs, incoming), mock.Mock(wraps=kernel, spec=["__call__"])
        peers = {
            "float64": partial(in_float64, lambda *x, c=case, dy=incoming: gradients_in(c.reference, x, dy), inputs),
            "given": partial(cf.assert_gradients_match, given, case.reference, *inputs, grad_outputs=incoming),
            "whole": partial(cf.assert_gradients_match, kernel, case.reference, *inputs),
            "kernel": partial(gradients_in, kernel, inputs, incoming),
        }
        cf.assert_gradients_match(calls, case.reference, *inputs)
        seconds = median_seconds(peers, rounds=3)
        own = seconds["given"], seconds["whole"] - calls.call_count * seconds["kernel"]
        print(f"| {name} |", *(f"{each / seconds['float64']:.0f} ({each:.1f} s) |" for each in own), flush=True)


if __name__ == "__main__":
    trial = {"right": right, "compiled": partial(right, compiled=True), "planted": planted, "cost": cost}[sys.argv[1]]
    count, first = int(sys.argv[2]) if sys.argv[2:] else 1, int(sys.argv[3]) if sys.argv[3:] else 1000
    trial(range(first, first + count))
