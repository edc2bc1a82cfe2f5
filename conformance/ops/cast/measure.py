"""Measures the map that a cast applies, and where in a tensor it applies it."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.core.sizes import Shape
from conformance.engine.comparison import Observation
from conformance.engine.diagnose.experiments import MOST_VALUES, Description, Laboratory
from conformance.engine.diagnose.index_names import Rectangle, rectangles
from conformance.engine.samples import Operand, Sample, seeded
from conformance.ops.cast import inputs
from conformance.ops.cast.rule import CastRule
from conformance.ops.shared.value_ranges import Span, Table, explains, spans_of
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, values_of

_MOST_CALLS = 48
_NEAR_AN_END = 0.05


def wrong_inputs(failing: Sequence[Observation]) -> Array:
    """As codes, in an order that repeats with no lane."""
    codes = np.unique(np.concatenate([each.sample["x"].bits[each.comparisons[0].wrong] for each in failing]))
    return seeded("wrong inputs").choice(codes, 1021)


def _as_matrix(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _poured(lab: Laboratory, codes: Array, shape: Shape, copies: int = 1) -> list[Observation]:
    """Each code `copies` times, in a random order, or as many of those as the calls can hold."""
    like, size = next(lab.trials(shape))["x"], math.prod(shape)
    room, count = size * min(_MOST_CALLS, max(MOST_VALUES // size, 1)), len(codes) * copies
    codes = codes[seeded("poured").choice(count, min(count, room), replace=False) % len(codes)]
    pieces = (np.resize(codes[start : start + size], shape) for start in range(0, len(codes), size))
    return [lab.observe(Sample("measuring", {"x": Operand(piece, like.fmt).laid_out(like.layout)})) for piece in pieces]


def _table(rule: CastRule, observations: Sequence[Observation], where: Rectangle) -> tuple[Table, bool]:
    """Of the outputs in that place, and whether all the others are right."""
    columns: list[list[Array]] = [[], [], []]
    others_right = True
    for observation in observations:
        judged = observation.comparisons[0]
        inside = where.among(_as_matrix(judged.wrong).shape).reshape(judged.wrong.shape)
        others_right &= not (judged.wrong & ~inside).any()
        for column, operand in zip(columns, (observation.sample["x"], judged.got, judged.expected), strict=True):
            column.append(operand.values[inside & ~np.asarray(judged.excused)])
    x, got, right = map(np.concatenate, columns)
    return Table(x, got, right, rule.cast), others_right


def describe(lab: Laboratory, rule: CastRule) -> Description | None:
    if math.prod(lab.base) > MOST_VALUES:
        return None
    shape = lab.shapes(1, 400, 150)[0]
    every, wrong = inputs.corpus(rule.source, rule.target, lab.accepts.finite_only), wrong_inputs(lab.failing)
    places = _as_matrix(lab.observe(next(lab.trials(shape))).comparisons[0].wrong)
    for where in rectangles(places):
        # Each value must meet the place, so it fills as many neighbours as that takes.
        copies = math.ceil(2 * places.size / places.sum()) if where.phrase else 1
        seen = _poured(lab, np.concatenate([every, wrong]), shape, copies)
        # Once more around the ends of the ranges, in case there were too few calls for every value.
        ends = [end for span in spans_of(_table(rule, seen, where)[0]) for end in (span.low, span.high)]
        sizes = np.abs(values_of(every, rule.source))
        if (near := every[np.isclose(sizes[:, None], ends, _NEAR_AN_END, 0).any(axis=1)]).size:
            seen += _poured(lab, near, shape, 2 * copies)
        if not (spans := spans_of(_table(rule, seen, where)[0])):
            return None
        if all(_holds(rule, spans, where, _poured(lab, _fresh(rule, spans, each), each)) for each in lab.shapes(3)):
            clause = ", and ".join(span.clause("inputs", "result") for span in spans)
            explained = sum(_holds(rule, spans, where, [each], finite_only=False) for each in lab.failing)
            return Description(f"in {where.phrase}, {clause}" if where.phrase else clause, explained, len(lab.failing))
    return None


def _fresh(rule: CastRule, spans: list[Span], shape: Shape) -> Array:
    """Values inside each range, and around it."""
    rng, count, source = seeded("fresh", shape), min(max(math.prod(shape), 512), 1 << 14), rule.source
    ends = np.log2(np.clip([(span.low, span.high) for span in spans], source.min_positive, source.max))
    exponents = [rng.uniform(low - wider, high + wider, count // 2) for low, high in ends for wider in (0, 2)]
    values = np.exp2(np.concatenate(exponents))
    values = values * rng.choice([-1, 1], len(values)) if source.signed else values
    return encode(values, source, "saturate")


def _holds(
    rule: CastRule, spans: list[Span], where: Rectangle, observations: Sequence[Observation], finite_only: bool = True
) -> bool:
    table, others_right = _table(rule, observations, where)
    specials = table.take(np.flatnonzero(~np.isfinite(table.x) & (not finite_only)))
    specials_follow = ~specials.wrong | np.logical_or.reduce(
        [specials.agrees(span.predict(specials)) for span in spans]
    )
    return others_right and explains(spans, table) and bool(specials_follow.all())
