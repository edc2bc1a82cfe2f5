"""Reads a quantiser's policies from its outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from conformance.catalogue import POLICIES
from conformance.core.formats import E4M3, E4M3_FNUZ, E8M0, FP32
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules import limits
from conformance.ops.quantize.rules.float_scale_bounds import GIVEN, Rule, is_power_of_two

# vLLM keeps clear of e4m3fnuz's largest value, 240.
_OTHER_TOPS = {E4M3_FNUZ: "224"}
# A rule is recognised by the scales that come this near, so that a small fault does not hide it.
_NEAR = 0.07


def of_scales(calls: Sequence[Quantized], named: Mapping[str, str], lossy: bool) -> dict[str, str]:
    finite = [call for call in calls if np.isfinite(call.amax).all()] or list(calls)
    found = max(_rules(finite, named, lossy), key=lambda policies: _agreement(finite, policies))
    if found["scale_mode"] == GIVEN:
        return found
    rules = [Rule(replace(call, policies=found)) for call in finite]
    kept = [np.isfinite(rule.call.amax) & (~rule.may_vanish | (rule.call.amax == 0)) for rule in rules]
    amax = np.concatenate(
        [np.nan_to_num(rule.call.amax / rule.outer)[mask] for rule, mask in zip(rules, kept, strict=True)]
    )
    scale = np.concatenate([rule.scale[mask] for rule, mask in zip(rules, kept, strict=True)])
    first = rules[0]
    blocks = limits.Blocks(amax, scale, first.unlimited, first.per_scale, not first.is_coarse)
    if first.call.scaling.scale_format == E4M3:
        # Its own smallest normal value is a usual floor, and any scale will do for a zero block.
        floor = blocks.limits(named, lossy=True)
        too_high = float(floor.get("scale_floor", 0)) > E4M3.min_normal and "scale_floor" not in named and not lossy
        return found | {
            key: value for key, value in floor.items() if key in named or (key == "scale_floor" and not too_high)
        }
    found |= blocks.limits(named, lossy)
    usual = Rule(replace(first.call, policies=found)).scale_for(np.zeros(1))
    return blocks.zero_scale(usual[0]) | found


def _rules(calls: Sequence[Quantized], named: Mapping[str, str], lossy: bool) -> list[dict[str, str]]:
    """Every candidate, the plainest first."""
    first = calls[0]
    scales = np.concatenate([call.scales.values[call.finite_amax >= limits.SMALLEST_MAXIMUM] for call in calls])
    fmt, modes = first.scaling.scale_format, POLICIES["scale_mode"]
    # A GEMM takes divisors, so a reciprocal in their place is a fault unless the caller names it.
    options: dict[str, Sequence[str]] = {"scale": POLICIES["scale"] if lossy and not fmt.narrow else ["divisor"]}
    options["scale_mode"] = modes[1:] if fmt == E8M0 else modes[:1]
    if fmt == FP32 and scales.size and is_power_of_two(scales).mean() > 0.9:
        options["scale_mode"] = modes
    if "computes_in" in named:
        options["computes_in"] = ()
    if first.outer is not None:
        options["global_scale"] = POLICIES["global_scale"]
    if first.element in _OTHER_TOPS or "top" in named:
        options["top"] = (f"{first.element.max:g}", _OTHER_TOPS.get(first.element, ""))
    choices = [[named[key]] if key in named else values for key, values in options.items()]
    return [dict(zip(options, choice, strict=True)) for choice in product(*choices)]


def _agreement(calls: Sequence[Quantized], policies: Mapping[str, str]) -> tuple[int, int, float]:
    near = right = 0
    distance = 0.0
    for call in calls:
        rule = Rule(replace(call, policies=policies))
        ratios = np.abs(np.log2(rule.scale / rule.scale_for(call.finite_amax)))
        near += int(np.sum(ratios < np.log2(1 + _NEAR))) + int(call.outer is not None and rule.outer_is_right)
        right += int(rule.scale_is_right.sum())
        distance += float(np.minimum(ratios[np.isfinite(ratios)], 8).sum())
    return int(near), int(right), -round(distance, 2)


def of_nonfinite(
    calls: Sequence[Quantized], found: Mapping[str, str], named: Mapping[str, str], lossy: bool
) -> dict[str, str]:
    """The strictest policies for NaN and for Inf that hold in these calls. Without `lossy`, none is "dropped"."""
    policies = {}
    for key, is_special in (("nan", np.isnan), ("inf", np.isinf)):
        pairs = [(Rule(replace(call, policies=found)), is_special(call.x)) for call in calls]
        pairs = [(rule, special) for rule, special in pairs if special.any()]
        if key in named:
            policies[key] = named[key]
        elif not pairs:
            continue
        elif not any(np.isfinite(rule.divisor[rule.call.per_block(special)]).any() for rule, special in pairs):
            policies[key] = "block"
        elif all(rule.shows_nonfinite[special].all() for rule, special in pairs):
            policies[key] = "element"
        elif all((rule.shows_nonfinite | rule.saturates_inf)[special].all() for rule, special in pairs):
            policies[key] = "saturated"
        else:
            policies[key] = "dropped" if lossy else "element"
    return policies
