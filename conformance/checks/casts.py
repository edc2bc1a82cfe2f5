"""Element-wise casts, judged bit for bit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
from hypothesis import strategies as st

from conformance.cases import casts
from conformance.cases.accepts import filled
from conformance.cases.samples import Operand, Sample
from conformance.castmap import MAX_RUNS, CastMap, Run
from conformance.catalogue import POLICIES
from conformance.checks.base import Check, Comparison, Observation, Observe, Outputs, Returned, differ, exactly
from conformance.checks.cast_causes import (
    SIBLINGS,
    Change,
    cut_to_fp16,
    decoding_faults,
    rounding_faults,
    software_e5m2,
)
from conformance.checks.combining import combined_faults
from conformance.formats import E5M2, E8M0, FP32, OVERFLOW_POLICIES, Format
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, encode_e8m0, f32, values_of


@dataclass(kw_only=True)
class CastCheck(Check):
    kind = "cast"

    source: Format
    target: Format

    def directed(self, depth: str) -> Iterable[Sample]:
        return casts.directed(self.source, self.target, self.accepts)

    def generated(self) -> st.SearchStrategy[Sample]:
        return casts.generated(self.source, self.target, self.accepts)

    def period(self, cols: int) -> Sample:
        return casts.period(self.source, self.target, self.accepts, cols)

    def from_values(self, values: Sequence[float]) -> Sample:
        return filled("witness", encode(values, self.source), self.source, self.accepts.fit(len(values)))

    def freedoms(self) -> dict[str, tuple[str, ...]]:
        overflows = self.source.max > self.target.max or (self.source.specials == "ieee" and self.target.bits == 8)
        freedoms: dict[str, tuple[str, ...]] = {}
        if overflows or "overflow" in self.policies:
            freedoms["overflow"] = OVERFLOW_POLICIES[::-1]
        if self.target == E8M0:
            # Rounding down is also what a truncating kernel does by mistake, so a caller has to name it.
            freedoms |= {"rounding": ("nearest", "up"), "nonpositive": POLICIES["nonpositive"]}
        return freedoms

    def policy_sample(self) -> Sample:
        hard = casts.hard_values(self.source, self.target, self.accepts.finite_only)
        if self.target == E8M0:
            # Far from any tie, so that a fault at the ties cannot pass for another rounding policy.
            hard = np.append(hard, np.resize(encode([1.25, 1.75], self.source), 2 * len(hard)))
        return filled("hard values", hard, self.source, self.accepts.fit(len(hard)))

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("a result", self.target, sample["x"].shape)]

    def _encode(self, values: Array) -> Array:
        overflow = self.policies.get("overflow", "nonfinite")
        if self.target != E8M0:
            return encode(values, self.target, overflow)
        if self.policies["nonpositive"] == "nan":
            values = np.where(values > 0, values, np.nan)
        return encode_e8m0(values, overflow, self.policies["rounding"])

    def expected(self, x: Operand) -> Operand:
        return Operand(self._encode(x.bits.view(np.float32) if x.fmt == FP32 else x.values), self.target)

    def compare(self, sample: Sample, outputs: Outputs) -> Iterator[Comparison]:
        x = sample["x"]
        expected, got = self.expected(x), Operand(outputs[0], self.target)
        regions: dict[str, Callable[[], Array | bool]] = {
            "float32-moves-the-result": lambda: ~differ(self._cast(f32(x.values)), got.values),
            "truncated-to-fp16-first": lambda: ~differ(self._cast(cut_to_fp16(x.values)), got.values),
            "software-e5m2": lambda: self.target == E5M2 and ~differ(software_e5m2(x.values), got.values),
            "below-first-e8m0-tie": lambda: np.abs(np.abs(x.values) / E8M0.min_normal - 1.25) < 0.25,
            "subnormal-result": lambda: np.abs(x.values) < self.target.min_normal,
        }
        yield exactly("codes", got, expected, x, regions=regions)

    def _cast(self, values: Array) -> Array:
        return values_of(self._encode(values), self.target)

    def _after(self, change: Change, codes: Array) -> Array:
        return self._cast(change(values_of(codes, self.source)))

    def _behaviours(self) -> Iterator[tuple[str, Change]]:
        """Each takes the source codes to the values that the subject would return."""
        for phrase, decode in decoding_faults(self.source):
            yield phrase, partial(lambda decode, codes: self._cast(decode(codes)), decode)
        for phrase, change in rounding_faults(self.source, self.target):
            yield phrase, partial(self._after, change)
        if sibling := SIBLINGS.get(self.target):
            other = replace(self, target=sibling)
            yield (
                f"encodes as {sibling.name}",
                lambda codes: values_of(other._encode(values_of(codes, self.source)), self.target),
            )

    def _variants(self) -> list["CastCheck"]:
        """Under every policy, its own first. A fault can lead the search for the policy astray."""
        options = [POLICIES[key] for key in self.policies]
        choices = [dict(zip(self.policies, each, strict=True)) for each in product(*options)]
        return [replace(self, policies=choice) for choice in sorted(choices, key=lambda each: each != self.policies)]

    def _departures(self, variant: "CastCheck", keys: Iterable[str]) -> list[str]:
        return [
            f"follows the {key} policy {variant.policies[key]!r}, not {self.policies[key]!r}"
            for key in keys
            if variant.policies[key] != self.policies[key]
        ]

    def cause(self, observations: Sequence[Observation], observe: Observe | None) -> str | None:
        judged = [each.comparisons[0] for each in observations]
        keep = np.concatenate([~np.broadcast_to(each.excused, each.wrong.shape).ravel() for each in judged])
        all_codes = np.concatenate([each.sample["x"].bits.ravel() for each in observations])[keep]
        all_got = np.concatenate([each.got.values.ravel() for each in judged])[keep]
        codes, first, inverse = np.unique(all_codes, return_index=True, return_inverse=True)
        x, got = values_of(codes, self.source), all_got[first]
        if differ(got[inverse], all_got).any():
            # Equal inputs gave different outputs, so it depends on the place.
            tiny = np.abs(x[inverse]) < self.target.min_normal
            wrong = differ(self._cast(x)[inverse], all_got)
            return "corrupts subnormal results in some vector lanes" if tiny[wrong].all() else None
        wrong, variants = np.flatnonzero(differ(self._cast(x), got)), self._variants()

        def fits(behaviour: Change) -> bool:
            return not any(differ(behaviour(codes[part]), got[part]).any() for part in (wrong[:2000], slice(None)))

        def explanations() -> Iterator[list[str]]:
            for variant in variants:
                if fits(partial(variant._after, lambda values: values)):
                    yield self._departures(variant, self.policies)
            for variant in variants:
                for phrase, behaviour in variant._behaviours():
                    if fits(behaviour):
                        yield [phrase, *self._departures(variant, self.required_policies)]
            if np.array_equal(wrong, np.flatnonzero(np.isnan(x))):
                yield ["turns NaN into a number"]
            for variant in variants:
                if phrases := combined_faults(list(rounding_faults(self.source, self.target)), variant._cast, x, got):
                    yield [*phrases, *self._departures(variant, self.required_policies)]

        return ", and ".join(next(explanations(), ())) or None

    def cast_map(self, observation: Observation) -> str:
        if observation.sample.name != casts.EVERY_VALUE or 8 not in (self.source.bits, self.target.bits):
            return ""
        x = casts.corpus(self.source, self.target, self.accepts.finite_only)
        got = observation.outputs[0].ravel()[: len(x)]
        got = np.where(np.isnan(values_of(got, self.target)), got.dtype.type(self.target.nan_code), got)
        # A run never spans two signs, or NaN and numbers, so that its ends describe all of it.
        kind = np.isnan(values_of(x, self.source)) + 2 * (
            x >= max(self.source.sign_bit, 1) if self.source.signed else 0
        )
        starts = np.flatnonzero(np.append(True, (got[1:] != got[:-1]) | (kind[1:] != kind[:-1])))
        stops = np.append(starts[1:], len(x))
        runs = [Run(int(x[i]), int(x[j - 1]), int(j - i), int(got[i])) for i, j in zip(starts, stops, strict=True)]
        return str(CastMap(self.source, self.target, runs)) if len(runs) <= MAX_RUNS else ""
