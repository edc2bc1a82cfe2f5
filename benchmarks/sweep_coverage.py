"""The share of random dispatch conditions that the sweep meets, and what the quick sweep costs.

A condition on one size is a range between two usual thresholds, or open on one side, and may also ask for a multiple
of a tile or for no multiple. We wrote this generator; it is modelled on the conditions in public bug reports.
"""

import numpy as np
import torch
from timing import median_seconds

import conformance as cf
from conformance.engine.planner import covering
from conformance.ops.gemm.inputs import sweep

THRESHOLDS = {
    "M": (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024),
    "N": (16, 32, 64, 128, 256, 512, 1024, 2048, 4096),
    "K": (16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_767),
}
CONDITIONS = 20_000


def meets_a_condition(rng: np.random.Generator, thresholds: tuple[int, ...], sizes: np.ndarray) -> np.ndarray:
    while True:
        low, high = sorted(rng.choice(thresholds, 2, replace=False))
        edge = rng.choice(thresholds)
        first, last = [(1, edge), (edge, np.inf), (low + 1, high)][rng.integers(3)]
        tile, wants_multiple = rng.choice([1, 1, 1, 8, 16, 32, 64, 128]), rng.random() < 0.5
        wants_multiple |= tile == 1
        if not wants_multiple or -(-first // tile) * tile <= last:
            return (first <= sizes) & (sizes <= last) & ((sizes % tile == 0) == wants_multiple)


def share_met(shapes: list[tuple[int, ...]], sizes_named: int) -> float:
    rng, columns, met = np.random.default_rng(1), np.array(shapes).T, 0
    for _ in range(CONDITIONS):
        axes = rng.choice(3, sizes_named, replace=False)
        masks = [meets_a_condition(rng, THRESHOLDS["MNK"[axis]], columns[axis]) for axis in axes]
        met += np.logical_and.reduce(masks).any()
    return met / CONDITIONS


def in_float32(c, a, b, *, beta, alpha):
    return torch.addmm(c.float(), a.float(), b.float(), beta=beta, alpha=alpha).to(a.dtype)


if __name__ == "__main__":
    print("| depth | shapes | conditions on two sizes | on three |\n|---|---|---|---|")
    for depth, space, strength in (("quick", sweep.QUICK, 2), ("full", sweep.FULL, 3)):
        shapes = covering(space, strength, (1, 1, 1))
        print(f"| {depth} | {len(shapes):,} | {share_met(shapes, 2):.1%} | {share_met(shapes, 3):.1%} |")
    a = torch.randn(4096, 4096)
    seconds = median_seconds({"check": lambda: cf.check_addmm(in_float32), "peer": lambda: a @ a}, rounds=3)
    ratio = seconds["check"] / seconds["peer"]
    print(f"\nA warm quick check_addmm takes {seconds['check']:.1f} s: {ratio:.1f} float32 matmuls of 4096^3.")
