"""Random faults for `check_kernel`: a kernel, a trigger and an effect, drawn from a seed. We wrote all the parts."""

import random
import re
import warnings
from dataclasses import dataclass

import torch

from tests.kernels.swept import SWEPT

# For each kernel, how to read its sizes from its inputs.
SIZES = {
    "RMSNorm": lambda x, weight: {"tokens": len(x), "hidden": x.shape[1]},
    "SiLU-mul": lambda x: {"tokens": len(x), "hidden": x.shape[1] // 2},
    "RoPE": lambda x, cos, sin: {"tokens": len(x)},
    "attention": lambda q, k, v: {"queries": q.shape[2], "keys": k.shape[2]},
}
EFFECTS = {
    "a gain of 4%": lambda rows: rows.mul_(1.04),
    "the last row lost": lambda rows: rows[-1].zero_(),
    "the last column lost": lambda rows: rows[:, -1].zero_(),
    "a NaN": lambda rows: rows[0, 0].fill_(torch.nan),
    "neighbours swapped": lambda rows: rows.copy_(rows.roll(1, 1)),
}


@dataclass(frozen=True)
class Trigger:
    """`holds` takes the sizes and the first input. `words` is a pattern that the diagnosis should have."""

    kind: str
    holds: object
    words: str


def _of_sizes(rng, name, allowed):
    edge, tile = 2 ** rng.randint(4, 10), 2 ** rng.randint(4, 7)
    options = [
        Trigger("above a size", lambda sizes, x: sizes[name] > edge, f"only when {name} > {edge:,}\\."),
        Trigger(
            "a ragged size", lambda sizes, x: sizes[name] % tile != 0, f"only when {name} is no multiple of {tile}\\."
        ),
        Trigger(
            "a whole tile", lambda sizes, x: sizes[name] % tile == 0, f"only when {name} is a multiple of {tile}\\."
        ),
        Trigger(
            "above a size, and ragged",
            lambda sizes, x: sizes[name] > edge and sizes[name] % tile != 0,
            f"only when {name} > {edge:,} and {name} is no multiple of {tile}\\.",
        ),
        Trigger(
            "a range of sizes",
            lambda sizes, x: edge < sizes[name] <= 2 * edge,
            f"only when {edge:,} < {name} <= {2 * edge:,}\\.",
        ),
    ]
    if 1 in allowed:
        options.append(Trigger("a size of 1", lambda sizes, x: sizes[name] == 1, f"only when {name} (= 1|<= 1|< 2)\\."))
    return rng.choice(options)


def _of_values(rng):
    def largest(x):
        return float(x.detach().abs().max())

    return rng.choice(
        [
            Trigger("large values", lambda sizes, x: largest(x) > 20, "times-|minus-|outlier-|uneven-"),
            Trigger("tiny values", lambda sizes, x: 0 < largest(x) < 0.02, "tiny"),
            Trigger("a view", lambda sizes, x: not x.is_contiguous(), "only on .*views"),
        ]
    )


def _of_two_sizes(rng, first, second):
    """Each is past an edge from 64 to 1,024, and one may have to be ragged too."""
    edges = {name: 2 ** rng.randint(6, 10) for name in (first, second)}
    tiles = dict.fromkeys(edges, 0) | {rng.choice([first, second]): rng.choice([0, 0, 32, 128])}

    def holds(sizes, x):
        return all(
            sizes[name] > edge and (not tiles[name] or sizes[name] % tiles[name]) for name, edge in edges.items()
        )

    return Trigger("two large sizes", holds, ".*".join(f"{name} > {edge:,}" for name, edge in edges.items()))


def drawn(seed, two_sizes=False):
    rng = random.Random(seed)
    if two_sizes:
        name = rng.choice(["RMSNorm", "SiLU-mul", "attention"])
        return name, _of_two_sizes(rng, *list(SWEPT[name].sizes)[:2]), rng.choice(list(EFFECTS))
    name, effect = rng.choice(list(SIZES)), rng.choice(list(EFFECTS))
    sizes = {size: allowed for size, allowed in SWEPT[name].sizes.items() if size not in ("width", "half")}
    trigger = _of_values(rng) if rng.random() < 0.25 else _of_sizes(rng, *rng.choice(list(sizes.items())))
    return name, trigger, effect


def verdict_on(seed, active, two_sizes=False):
    name, trigger, effect = drawn(seed, two_sizes)

    def kernel(*inputs):
        out = SWEPT[name].kernel(*inputs).contiguous()
        if trigger.holds(SIZES[name](*inputs), inputs[0]):
            # The twin takes the same branch, and does no harm there.
            (EFFECTS[effect] if active else torch.clone)(out.view(-1, out.shape[-1]))
        return out

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return SWEPT[name].verdict(kernel)


def outcome(seed, two_sizes=False):
    """The kind of trigger, whether the fault was caught, and whether its trigger was named."""
    (name, trigger, effect), verdict = drawn(seed, two_sizes), verdict_on(seed, True, two_sizes)
    is_named = not verdict and bool(re.search(trigger.words, verdict.diagnosis))
    if not is_named:
        print(f"seed {seed}, {name}, {effect}, {trigger.words}: {verdict.diagnosis}", flush=True)
    return trigger.kind, not verdict, is_named


def twin_passes(seed, two_sizes=False):
    return verdict_on(seed, False, two_sizes).passed
