"""Faults drawn at random: a change to the arithmetic, under a trigger. We wrote both lists.

benchmarks/diagnosis_score.py runs many more of these than the tests do.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

import conformance as cf
from conformance.skus.conditions import meets

F8 = torch.float8_e4m3fn


def pick(rng, options):
    return options[rng.integers(len(options))]


@dataclass
class Fault:
    """`says` is a pattern for a true description. `needs` is the trigger that the change brings with it."""

    check: Callable
    build: Callable
    says: str
    needs: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    trigger: dict = field(default_factory=dict)

    def applies(self, **sizes):
        return all(meets(sizes[name], each) for name, each in self.trigger.items())

    def shows(self, **sizes):
        return self.applies(**sizes) and all(meets(sizes[name], each) for name, each in self.needs.items())


def draw_trigger(rng, thresholds, steps):
    trigger = {}
    for name in rng.permutation(list(thresholds))[: pick(rng, [0, 1, 1, 1, 2, 2])]:
        edge, tile = (
            pick(rng, thresholds[name]),
            pick(rng, [each for each in (8, 16, 32, 64, 128, 256) if each > steps.get(name, 1)]),
        )
        forms = [
            f">{edge}",
            f">={edge}",
            f"<={edge}",
            f"%{tile}==0",
            f"%{tile}!=0",
            f">{edge},%{tile}!=0",
            f">{edge},<={4 * edge}",
        ]
        trigger[str(name)] = pick(rng, forms)
    return trigger


def weighted(a, index, weight):
    a = a.clone()
    a[:, index] *= weight
    return a


def on_outputs(out, index, change):
    out[index] = change(out[index])
    return out


def addmm_fault(rng):
    term, count, edge, width = (
        int(rng.integers(20)),
        int(rng.integers(2, 6)),
        pick(rng, [8, 16, 32, 64]),
        pick(rng, [4, 8, 16]),
    )
    lane, factor = int(rng.integers(width)), pick(rng, [0.5, 2, 4, -1])
    how = {0.5: "half", 2: "twice", 4: "4 times", -1: "the negative of"}[factor]
    # Each changes a, b, the addend, or the result.
    stage, change, says, needs = pick(
        rng,
        [
            ("a", lambda a: weighted(a, slice(term, term + 1), 2), f"term {term} counts twice", {"k": f">{term}"}),
            ("a", lambda a: weighted(a, slice(term, term + 1), 0), f"term {term} is left out", {"k": f">{term}"}),
            ("a", lambda a: weighted(a, slice(-count, None), 0), f"the last {count} terms are left out", {}),
            ("a", lambda a: weighted(a, slice(edge, None), 0), f"terms from {edge} on are left out", {"k": f">{edge}"}),
            (
                "a",
                lambda a: weighted(a, slice(lane, None, width), -1),
                f"term {lane} of every {width} are subtracted",
                {"k": f">{lane}"},
            ),
            ("a", lambda a: a * factor, f"the product is {how} what", {}),
            ("a", lambda a: a.roll(-1, 0), r"in a it reads row i \+ 1", {"m": ">1"}),
            (
                "b",
                lambda b: b[:, torch.arange(b.shape[1]) % edge],
                f"in b it reads column i mod {edge}",
                {"n": f">{edge}"},
            ),
            ("c", lambda c: -c, "the addend is subtracted", {}),
            ("c", lambda c: 2 * c, "the addend counts twice", {}),
            ("c", lambda c: c.roll(1, -1), "in the addend it reads column i - 1", {"n": ">1"}),
            (
                "out",
                lambda out: on_outputs(out, np.s_[:, edge:], torch.zeros_like),
                f"columns from {edge} on are always zero",
                {"n": f">{edge}"},
            ),
            (
                "out",
                lambda out: on_outputs(out, np.s_[-1], lambda row: row * 0 + 12_345),
                "the last row are never written",
                {},
            ),
            (
                "out",
                lambda out: on_outputs(out, np.s_[edge:], lambda rows: rows * factor),
                f"rows from {edge} on are {how} what",
                {"m": f">{edge}"},
            ),
            (
                "out",
                lambda out: on_outputs(out, np.s_[:, lane::width], lambda cols: cols + 3),
                f"column {lane} of every {width} are too high by 3",
                {"n": f">{lane}"},
            ),
        ],
    )

    def build(fault):
        def kernel(c, a, b, *, beta, alpha):
            values = {"a": a.float(), "b": b.float(), "c": c.float()}
            active = fault.applies(m=len(a), n=b.shape[1], k=len(b)) and len(b)
            if active and stage in values:
                values[stage] = change(values[stage])
            out = torch.addmm(values["c"], values["a"], values["b"], beta=beta, alpha=alpha)
            return (change(out) if active and stage == "out" else out).to(a.dtype)

        return kernel

    trigger = draw_trigger(
        rng, {"m": [4, 16, 32, 64, 128], "n": [16, 64, 128, 256, 512], "k": [64, 128, 256, 1024]}, {}
    )
    return Fault(cf.check_addmm, build, says, needs, {"dtype": pick(rng, ["bfloat16", "float16", "float32"])}, trigger)


def scaled_fault(rng):
    slices, side = pick(rng, [2, 4]), pick(rng, ["scale_a", "scale_b"])
    # Each takes scales as [rows or columns, blocks].
    change, says, needs = pick(
        rng,
        [
            (
                lambda s: s[:, torch.arange(s.shape[1]) % -(-s.shape[1] // slices)],
                f"in {side} it reads the blocks of slice 1 .* cut into {slices}",
                {"k": ">128"},
            ),
            (lambda s: s.roll(-1, 1), rf"in {side} it reads block i \+ 1", {"k": ">128"}),
            (lambda s: s.roll(1, 0), f"in {side} it reads (row|column) i - 1", {}),
            (lambda s: s * s, f"{side} is applied twice", {}),
        ],
    )

    def build(fault):
        def kernel(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
            scales = {"scale_a": scale_a, "scale_b": scale_b.T}
            if fault.applies(m=len(a), n=b.shape[1], k=len(b)):
                scales[side] = change(scales[side])
            left, right = (
                x.float() * each.repeat_interleave(128, 1) for x, each in zip((a, b.T), scales.values(), strict=True)
            )
            return (left @ right.T).to(out_dtype)

        return kernel

    steps = {"m": 4, "n": 16, "k": 128}
    trigger = draw_trigger(rng, {"m": [16, 32, 64, 128], "n": [64, 128, 256]}, steps)
    return Fault(cf.check_scaled_mm, build, says, needs, {"scaling": "1x128", "ragged": False}, trigger)


def value_change(rng, noun):
    low, factor = pick(rng, [0.25, 1, 4, 32]), pick(rng, [0.5, 2, -1])
    high, how = 4 * low, {0.5: "half", 2: "twice", -1: "the negative of"}[factor]

    def between(x, values):
        return torch.where((x.abs() >= low) & (x.abs() < high), values, x)

    return pick(
        rng,
        [
            (lambda x: x * factor, f"every {noun} is {how} what"),
            (
                lambda x: between(x, x * factor),
                f"from {low:g} to (just under )?({high:g}|{0.99 * high:.2g}[0-9.]*) the {noun} is {how} what",
            ),
            (lambda x: between(x, x * 0), f"from {low:g} to .* it gives 0"),
            (lambda x: torch.where(x.abs() >= low, x.sign() * 448, x), f"from {low:g} on it gives 448"),
            (lambda x: torch.where(x < 0, x * 2, x), f"negative .* the {noun} is twice what"),
        ],
    )


ARRAY_THRESHOLDS = {"rows": [4, 16, 32, 64, 128], "columns": [64, 128, 256, 512]}


def cast_fault(rng):
    change, says = value_change(rng, "result")
    width = pick(rng, [0, 0, 4, 8])
    lane = int(rng.integers(width or 1))

    def build(fault):
        def kernel(x):
            values = x.float().clone()
            if fault.applies(rows=len(x), columns=x.shape[1]):
                values[:, lane :: width or 1] = change(values[:, lane :: width or 1])
            return values.clamp(-448, 448).to(F8)

        return kernel

    says = f"in column {lane} of every {width}, .*{says}" if width else says
    options = {"source": pick(rng, ["bfloat16", "float32"]), "multiple_of": (1, 1)}
    return Fault(cf.check_cast, build, says, {"columns": f">{lane}"}, options, draw_trigger(rng, ARRAY_THRESHOLDS, {}))


def quantiser_fault(rng):
    block, stage, first = (
        pick(rng, [32, 128]),
        pick(rng, ["lanes", "scale", "element", "element"]),
        int(rng.integers(28)),
    )
    change, says = value_change(rng, "element")
    factor = pick(rng, [0.5, 4])
    if stage == "lanes":
        says = f"lanes {first}, {first + 1}, {first + 2} are left out of the maximum"
    if stage == "scale":
        says = "(every|the) scale is (half|4 times) what|scales a block's maximum to"

    def build(fault):
        def kernel(x):
            active = stage if fault.applies(rows=x.numel() // x.shape[-1], columns=x.shape[-1]) else None
            groups = x.float().reshape(-1, x.shape[-1] // block, block)
            sizes = groups.abs()
            if active == "lanes":
                sizes[..., first : first + 3] *= 0
            scales = sizes.amax(-1, keepdim=True).clamp(min=1e-10) / 448 * (factor if active == "scale" else 1)
            scaled = change(groups / scales) if active == "element" else groups / scales
            return scaled.clamp(-448, 448).to(F8).reshape(x.shape), scales[..., 0]

        return kernel

    trigger = draw_trigger(rng, {"rows": [4, 16, 32, 64, 128], "columns": [256, 512]}, {"columns": block})
    return Fault(cf.check_quantize, build, says, {}, {"block": (1, block), "finite_only": True}, trigger)


def draw(seed):
    rng = np.random.default_rng(seed)
    return pick(rng, [addmm_fault] * 3 + [scaled_fault, cast_fault, cast_fault, quantiser_fault])(rng)


def score(seed):
    """One of "true", "incomplete", "false" and "missed", with what was said. None for a fault that no shape shows."""
    fault, rng = draw(seed), np.random.default_rng(0)
    names, steps = ("mnk", (4, 16, 128)) if fault.check is cf.check_scaled_mm else ("mnk", (1, 1, 1))
    if "mm" not in fault.check.__name__:
        names, steps = ("rows", "columns"), (1, fault.options.get("block", (1, 1))[1])
    tiles = rng.choice([1, 1, 8, 32, 128], (4000, len(steps)))
    sizes = np.ceil(np.exp2(rng.uniform(-1, [10, 12, 12][: len(steps)], tiles.shape)) / np.lcm(tiles, steps)) * np.lcm(
        tiles, steps
    )
    shapes = [dict(zip(names, each, strict=True)) for each in sizes]
    truth = [bool(fault.shows(**each)) for each in shapes]
    if not any(truth):
        return None
    verdict = fault.check(fault.build(fault), raises=False, **fault.options)
    text = f"seed {seed}: {fault.says!r} when {fault.trigger}, {fault.options}\n    {verdict.diagnosis}"
    if verdict:
        return "missed", text
    stated = verdict._record.failure.trigger
    when = truth == [all(meets(each[name], condition) for name, condition in stated.items()) for each in shapes]
    what = bool(re.search(fault.says, verdict.diagnosis))
    says_what = any(words in verdict.diagnosis for words in ("Measured", "There it", "Your kernel"))
    if (stated and not when) or (says_what and not what):
        return "false", text
    return "true" if what and when else "incomplete", text
