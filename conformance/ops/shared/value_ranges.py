"""Describes a wrong map from values to results, as a few ranges that each have one rule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from conformance.engine.diagnose.index_names import times
from conformance.engine.diagnose.registry_entry import roundest
from conformance.ops.shared.rounding_faults import Change
from conformance.reference.compiled import Array

# With more than this, the ranges would be a table of the failures and no description.
_MOST_RANGES = 3
# Two tested values that are this near leave no room for another rule between them.
_NEIGHBOURS = 1.01
# An end may be rounded into its range by this share.
_ROUNDED = 1e-3
_SIGNS = {0: "", 1: "positive ", -1: "negative "}


@dataclass(frozen=True)
class Table:
    """`cast` is the right rounding, and results within `rtol` of each other count as the same."""

    x: Array
    got: Array
    right: Array
    cast: Change
    rtol: float = 0.0

    def agrees(self, values: Array) -> Array:
        if not self.rtol:  # several times quicker
            return np.asarray((self.got == values) | (np.isnan(self.got) & np.isnan(values)))
        return np.asarray(np.isclose(self.got, values, self.rtol, 0, equal_nan=True))

    @cached_property
    def wrong(self) -> Array:
        return ~self.agrees(self.right)

    def take(self, index: Array) -> "Table":
        return replace(self, x=self.x[index], got=self.got[index], right=self.right[index])


@dataclass(frozen=True)
class Span:
    """For magnitudes from `low` to `high` of one sign, or with 0 of both, the result is `predict`."""

    rule: str
    predict: Callable[[Table], Array]
    low: float = 0.0
    high: float = math.inf
    sign: int = 0
    words: str = ""
    # The nearest magnitudes beyond each end that were tried. Of those in between, nothing is claimed.
    beyond: tuple[float, float] = (0.0, math.inf)

    def inside(self, table: Table) -> Array:
        size = np.abs(table.x)
        return np.asarray((self.low <= size) & (size <= self.high) & np.isfinite(size) & (self.sign * table.x >= 0))

    def clause(self, inputs: str, result: str) -> str:
        rule = self.rule.format(result=f"the {result}" if self.words or self.sign else f"every {result}")
        return (
            f"for {_SIGNS[self.sign]}{inputs} {self.words}".rstrip() + f" {rule}" if self.words or self.sign else rule
        )


def _scaled_before(factor: float, table: Table) -> Array:
    return table.cast((table.right if table.rtol else table.x) * factor)


def _scaled_after(factor: float, table: Table) -> Array:
    return table.cast(table.right * factor)


def _rules(table: Table, at: int) -> Iterator[Span]:
    got, right = float(table.got[at]), float(table.right[at])
    # First, since a large factor that always saturates would fit as well.
    yield Span(f"it gives {'NaN' if math.isnan(got) else f'{abs(got):g}'}", lambda each: np.copysign(got, each.x))
    ratio = got / right if right else math.nan
    if math.isfinite(ratio) and ratio:
        # The nearest power of two, in case rounding has blurred the ratio, and then the ratio itself.
        power = math.copysign(2 ** round(math.log2(abs(ratio))), ratio)
        for factor in dict.fromkeys((power, float(f"{ratio:.3g}"))):
            if factor != 1:
                rule = f"{{result}} is {times(factor)} what it should be"
                yield Span(rule, partial(_scaled_before, factor))
                yield Span(rule, partial(_scaled_after, factor))
    yield Span(f"it gives {got:g}, whatever the sign", lambda each: np.full(each.x.shape, got))


def spans_of(table: Table) -> list[Span]:
    """Empty unless they explain every wrong result of a finite input."""
    table = table.take(np.flatnonzero(np.isfinite(table.x)))
    table = table.take(np.argsort(np.abs(table.x), kind="stable"))
    signs = np.sign(table.x[table.wrong])
    sign = int(signs[0]) if len(signs) > 8 and (signs == signs[0]).all() and (table.x * signs[0] < 0).any() else 0
    table = table.take(np.flatnonzero(sign * table.x > 0)) if sign else table
    spans: list[Span] = []
    left = table.wrong
    while left.any() and len(spans) < _MOST_RANGES:
        # A rule is read at the first wrong result, and at later ones, where rounding blurs it less.
        places = np.flatnonzero(left)
        rules = [rule for at in places[[0, len(places) // 8, len(places) // 2]] for rule in _rules(table, at)]
        span = max(
            (_stretched(rule, table, places[0]) for rule in rules), key=lambda each: (left & each.inside(table)).sum()
        )
        if not (left & span.inside(table)).any():
            return []
        spans.append(replace(span, sign=sign))
        left = left & ~span.inside(table)
    return [] if left.any() else spans


def _stretched(rule: Span, table: Table, first: int) -> Span:
    """Over the wrong results that follow `first` with no result in between that breaks the rule."""
    sizes, breaks = np.abs(table.x), ~table.agrees(rule.predict(table))
    stop = sizes[breaks & (sizes >= sizes[first])].min(initial=np.inf)
    if stop == sizes[first]:
        return replace(rule, low=math.inf, high=0.0)
    if not breaks.any():
        return rule
    low, high = sizes[first], sizes[table.wrong & (sizes < stop)].max()
    below, above = sizes[sizes < low].max(initial=0), sizes[sizes > high].min(initial=np.inf)
    start = (
        ""
        if (not breaks[sizes < low].any() and rule.rule != "it gives 0") or not below
        else _end(low, high, below, breaks[sizes == below].any())
    )
    # Where no larger input breaks the rule, the error has only faded, as it does where values saturate.
    end = "" if stop == np.inf else _end(high, low, above, above == stop)
    words = (
        f"from {start} to {end}" if start and end else f"from {start} on" if start else f"up to {end}" if end else ""
    )
    return replace(
        rule,
        beyond=(below, above),
        low=low if start else 0,
        high=high if end else math.inf,
        words=f"of {start}" if start == end != "" else words,
    )


def _end(inner: float, other_end: float, outer: float, outer_breaks: bool) -> str:
    """An end of a range, between its last wrong input and the next input that was tried."""
    low, high = sorted((inner, outer))
    if high > low * _NEIGHBOURS:
        inward = np.clip(other_end, inner * (1 - _ROUNDED), inner * (1 + _ROUNDED))
        return f"{roundest(*sorted((inner, float(inward)))):g}"
    if (number := roundest(low, high)) == outer and outer_breaks:
        return f"just {'under' if outer > inner else 'over'} {number:g}"
    return f"{number:.7g}"


def explains(spans: list[Span], table: Table) -> bool:
    predicted = table.right
    for span in spans:
        rule = span.predict(table)
        near = replace(span, low=span.beyond[0], high=span.beyond[1]).inside(table) & table.agrees(rule)
        predicted = np.where(span.inside(table) | near, rule, predicted)
    return bool(table.agrees(predicted)[np.isfinite(table.x)].all())
