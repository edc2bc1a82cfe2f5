"""Finds the known faults, if there are any, that explain every output of a cast."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from conformance.catalogue import POLICIES
from conformance.engine.comparison import Observation, differ
from conformance.engine.diagnose.where import places_of
from conformance.ops.cast.combined_faults import combined_faults
from conformance.ops.cast.rule import CastRule
from conformance.ops.shared.rounding_faults import SIBLINGS, Change, decoding_faults, rounding_faults
from conformance.reference.compiled import Array
from conformance.reference.rounding import values_of

# A candidate is tried on this many wrong outputs first, where most fail.
_SCREENED = 2000
# Fewer distinct inputs than this can all be subnormal by chance.
_FEWEST_FOR_A_RANGE = 8


def cause(rule: CastRule, required: Sequence[str], observations: Sequence[Observation]) -> str | None:
    judged = [each.comparisons[0] for each in observations]
    keep = np.concatenate([~np.broadcast_to(each.excused, each.wrong.shape).ravel() for each in judged])
    all_codes = np.concatenate([each.sample["x"].bits.ravel() for each in observations])[keep]
    all_got = np.concatenate([each.got.values.ravel() for each in judged])[keep]
    codes, first, inverse = np.unique(all_codes, return_index=True, return_inverse=True)
    x, got = values_of(codes, rule.source), all_got[first]
    if differ(got[inverse], all_got).any():
        # Equal inputs gave different outputs, so it depends on the place.
        hit = np.unique(np.abs(x[inverse][differ(rule.cast(x)[inverse], all_got)]))
        if len(hit) < _FEWEST_FOR_A_RANGE or not (hit < rule.target.min_normal).all():
            return None
        places = places_of([miss for each in observations for miss in each.misses])
        return "corrupts subnormal results in some vector lanes" + (f", only in {places}" if places else "")
    table = _Table(rule, required, codes, x, got, np.flatnonzero(differ(rule.cast(x), got)))
    return ", and ".join(next(table.explanations(), ())) or None


@dataclass(frozen=True)
class _Table:
    """The kernel's result for each distinct input."""

    rule: CastRule
    required: Sequence[str]
    codes: Array
    x: Array
    got: Array
    wrong: Array

    def explanations(self) -> Iterator[list[str]]:
        """The simplest first."""
        rule, variants = self.rule, self._variants()
        for variant in variants:
            if self._fits(partial(_after, variant, np.asarray)):
                yield self._departures(variant, rule.policies)
        for variant in variants:
            for phrase, behaviour in _behaviours(variant):
                if self._fits(behaviour):
                    yield [phrase, *self._departures(variant, self.required)]
        if np.array_equal(self.wrong, np.flatnonzero(np.isnan(self.x))):
            yield ["turns NaN into a number"]
        faults = list(rounding_faults(rule.source, rule.target))
        for variant in variants:
            if phrases := combined_faults(faults, variant.cast, self.x, self.got):
                yield [*phrases, *self._departures(variant, self.required)]

    def _fits(self, behaviour: Change) -> bool:
        parts = self.wrong[:_SCREENED], slice(None)
        return not any(differ(behaviour(self.codes[part]), self.got[part]).any() for part in parts)

    def _variants(self) -> list[CastRule]:
        """Under every policy, its own first. A fault can lead the search for the policy astray."""
        own = self.rule.policies
        choices = [dict(zip(own, each, strict=True)) for each in product(*(POLICIES[key] for key in own))]
        return [replace(self.rule, policies=choice) for choice in sorted(choices, key=lambda each: each != own)]

    def _departures(self, variant: CastRule, keys: Iterable[str]) -> list[str]:
        return [
            f"follows the {key} policy {variant.policies[key]!r}, not {self.rule.policies[key]!r}"
            for key in keys
            if variant.policies[key] != self.rule.policies[key]
        ]


def _after(rule: CastRule, change: Change, codes: Array) -> Array:
    return rule.cast(change(values_of(codes, rule.source)))


def _behaviours(rule: CastRule) -> Iterator[tuple[str, Change]]:
    """Each takes the source codes to the values that the kernel would return."""
    for phrase, decode in decoding_faults(rule.source):
        yield phrase, partial(lambda decode, codes: rule.cast(decode(codes)), decode)
    for phrase, change in rounding_faults(rule.source, rule.target):
        yield phrase, partial(_after, rule, change)
    if sibling := SIBLINGS.get(rule.target):
        other = replace(rule, target=sibling)
        yield (
            f"encodes as {sibling.name}",
            lambda codes: values_of(other.encode(values_of(codes, rule.source)), rule.target),
        )
