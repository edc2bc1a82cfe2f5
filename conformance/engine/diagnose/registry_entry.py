"""The narrowest registry entry that covers a failure, ready to paste."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from conformance.catalogue import REGIONS
from conformance.core.records import Environment
from conformance.engine.check import Check
from conformance.engine.comparison import Observation
from conformance.engine.samples import Data, Sample
from conformance.skus.conditions import parse_number
from conformance.skus.context import Context
from conformance.skus.schema import InlineRegion, WitnessEntry
from conformance.skus.suggesting import entries_text, suggested_entry

# The sweep's layouts repeat after this many turns.
_TURNS = 3
_EVERYWHERE = "everywhere"
_GROSS_ERROR = 0.1


def witness_samples(check: Check, witness: WitnessEntry) -> list[Sample]:
    if witness.shape:
        sweep = check.parts.sweep
        if sweep is None or len(sweep.space(full=False).axes) != len(witness.shape):
            return []
        shape = check.accepts.nearest(check.accepts.fit(*witness.shape))
        shape = tuple(axis.at_least(size) for axis, size in zip(sweep.space(full=False).axes, shape, strict=True))
        return [sample for turn in range(_TURNS) for sample in sweep.at_shape(shape, turn)]
    inputs, policies = check.inputs, check.parts.policies
    if witness.values:
        sample = inputs.from_values([parse_number(text) for text in witness.values])
        return list(inputs.fitted(sample)) if sample else []
    for sample in chain(policies.samples() if policies else (), inputs.fixed("quick")):
        # Fitting to the caller's shapes may rename a sample.
        fitted = list(inputs.fitted(sample))
        if witness.sample in (sample.name, *(each.name for each in fitted)):
            return fitted
    return []


def covering_regions(failing: Sequence[Observation]) -> list[str]:
    return [name for name, region in REGIONS.items() if all(each.misses_only_in(region) for each in failing)]


def narrowest_region(observations: Sequence[Observation], trigger: Mapping[str, str]) -> str | InlineRegion:
    """Of the named regions and the one written in place, whichever holds the fewest outputs that were right."""
    failing = [each for each in observations if each.misses]
    layers = {miss.layer for each in failing for miss in each.misses}
    written = {"shape": dict(trigger), "magnitude": None if trigger else _magnitudes(observations, layers)}
    named = [name for name in covering_regions(failing) if name != _EVERYWHERE]
    if not any(written.values()):
        return named[-1] if named else _EVERYWHERE
    if trigger or not named:
        is_staged = any(each.inputs is not None and each.layer not in layers for each in failing[0].comparisons)
        return InlineRegion.model_validate(
            written | {"layer": layers.pop() if is_staged and len(layers) == 1 else None}
        )
    return min(reversed(named), key=lambda name: _outputs_inside(name, failing))


def _outputs_inside(name: str, failing: Sequence[Observation]) -> int:
    masks = (
        np.broadcast_to(miss.inside(REGIONS[name], each.sample), miss.wrong.shape)
        for each in failing
        for miss in each.misses
    )
    return sum(int(mask.sum()) for mask in masks)


def _magnitudes(observations: Sequence[Observation], layers: set[str]) -> str | None:
    """It stops short of the nearest inputs that were right, since nothing is known of those in between."""
    judged = [each for one in observations for each in one.comparisons if each.layer in layers]
    if any(each.inputs is None for each in judged):
        return None
    wrong = np.concatenate([each.magnitudes[each.wrong] for each in judged])
    if np.isnan(wrong).any():
        return "nan" if np.isnan(wrong).all() else None
    seen = np.concatenate([each.magnitudes.ravel() for each in judged])
    below, above = seen[seen < wrong.min()], seen[seen > wrong.max()]
    clauses = []
    if below.size:
        clauses.append(f">{roundest(below.max(), wrong.min(), avoid=wrong.min())!r}")
    if above.size:
        clauses.append(f"<{roundest(wrong.max(), above.min(), avoid=wrong.max())!r}")
    return ",".join(clauses) or None


def roundest(low: float, high: float, avoid: float | None = None) -> float:
    """The number with the fewest digits from `low` to `high`."""
    for digits in range(17):
        for near in (high, low, low / 2 + high / 2):
            if low <= (number := float(f"{near:.{digits}e}")) <= high and number != avoid:
                return number
    return float(high if low == avoid else low)


def witness_for(
    check: Check, failing: Sequence[Observation], fails: Callable[[Sample], bool] | None
) -> WitnessEntry | None:
    """The simplest that is seen to fail again. Outputs that were given are their own witness."""
    if fails is None:
        return WitnessEntry(sample=failing[-1].sample.name)
    miss = failing[-1].misses[0]
    candidates = [WitnessEntry(sample=each.sample.name) for each in failing[:3]]
    if miss.inputs is not None and miss.inputs.fmt:
        value = float(miss.inputs.values[miss.plainest_miss(miss.wrong)])
        candidates.insert(0, WitnessEntry(values=[re.sub(r"\.?0*p", "p", value.hex())]))
    candidates += [
        WitnessEntry(shape=list(map(int, shape))) for each in failing[::-1][:2] if all(shape := each.sample.shape)
    ]
    return next((each for each in candidates if any(map(fails, witness_samples(check, each)))), None)


def error_bound(failing: Sequence[Observation]) -> float | None:
    """A `max_error` with room for other inputs. None if some wrong value is not finite."""
    shares = [miss.error_shares(each.sample.data)[miss.wrong] for each in failing for miss in each.misses]
    worst = float(np.concatenate(shares).max())
    if math.isnan(worst):
        return None
    # A sweep stops at its first failures, so it has not seen how large a gross error gets on other inputs.
    is_known = failing[0].sample.data is Data.GIVEN or 0 < worst < _GROSS_ERROR
    return roundest(2 * worst, 3 * worst) if is_known and 0 < worst < 1e300 else math.inf


def entry_text(
    now: Context,
    environment: Environment,
    region: str | InlineRegion,
    bound: float | None,
    witness: WitnessEntry | None,
) -> str:
    """Only a case that pytest runs has an id for an entry to name."""
    if not now.case_id or environment.origin == "emulated":
        return ""
    keys: dict[str, Any] = {
        "cases": [now.case_id],
        "region": region if isinstance(region, str) else region.model_dump(exclude_defaults=True),
        **({"max_error": bound} if bound else {}),
        "evidence": "measured" if witness else "reported",
    }
    if witness:
        keys["witness"] = witness.model_dump(exclude_defaults=True)
    advice = "# To expect this failure, add this to your registry file, and fill in the reason and the link:"
    return f"{advice}\n{entries_text(suggested_entry(now.case_id, environment, [environment.sku], keys))}"
