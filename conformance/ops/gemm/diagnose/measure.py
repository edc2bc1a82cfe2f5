"""Measures what a GEMM does, with one-hot inputs: the weight of each term, and what each output really reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance.core.formats import Format
from conformance.core.sizes import ceil_div
from conformance.engine.diagnose.experiments import Laboratory
from conformance.engine.diagnose.index_names import Indices, Reading, Rectangle, names_of, readings, rectangles, times
from conformance.engine.diagnose.registry_entry import roundest
from conformance.engine.guards import JUNK_BYTE
from conformance.engine.samples import Operand, Sample
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import code_dtype, values_of
from conformance.tensorcore.plans import round_output

# Takes a problem and the kernel's outputs to a problem and outputs that agree, if the finding is true.
Undo = Callable[[Gemm, Array], tuple[Gemm, Array]]
Finding = tuple[str, Undo]
# An index is read as digits from 1 to 4, which every format holds.
_BASE = 4
_MOST_CALLS = 64
_SCALES = ("scale_a", "scale_b")


@dataclass(frozen=True)
class Bench:
    """`template` gives the shapes, layouts and scalars. In a call, scales are 1 and all else 0 unless given."""

    lab: Laboratory
    template: Sample
    problem: Callable[[Sample], Gemm]
    out: Format

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.template.shape

    def run(self, **values: Array | float) -> tuple[Array, Array]:
        """What the kernel gave, and what it should have."""
        operands = {}
        for name, each in self.template.operands.items():
            assert each.fmt
            operands[name] = Operand.of(
                np.broadcast_to(values.get(name, float("scale" in name)), each.shape), each.fmt, each.layout
            )
        sample = self.template.with_operands(**operands)
        return values_of(self.lab.call(sample)[0], self.out), self.problem(sample).exact

    def ratios(self, **values: Array | float) -> Array:
        """Snapped to the roundest number that the output's rounding allows."""
        got, exact = self.run(**values)
        ratios, reach = got / round_output(exact, self.out), 1.5 * self.out.unit_roundoff
        distinct, inverse = np.unique(ratios, return_inverse=True)
        if len(distinct) <= _MOST_CALLS:
            distinct = np.array(
                [
                    roundest(*sorted((each * (1 - reach), each * (1 + reach)))) if np.isfinite(each) else each
                    for each in distinct
                ]
            )
        return np.asarray(distinct[inverse].reshape(ratios.shape))

    @property
    def one_term(self) -> Array:
        """Rows of a in which one term counts. It is far from both ends, where most faults are."""
        k = self.sizes[2]
        return np.asarray(np.arange(k) == (k // 3 | 1) % k)

    def findings(self) -> Iterator[Finding]:
        for measure in (self._addend, self._terms, self._operands, self._scales, self._outputs):
            yield from measure()

    def _sources(self, size: int, read: Callable[[Array], Array]) -> Array:
        """`read` takes a digit for each index, and gives the digit that each index was seen to use."""
        sources = np.zeros(size)
        for place in range(max(int(np.ceil(np.log2(size) / 2)), 1)):
            sources += read(np.arange(size) // _BASE**place % _BASE) * _BASE**place
        valid = np.isin(sources, np.arange(size)).all()
        return sources.astype(int) if valid else np.arange(size)

    def _addend(self) -> Iterator[Finding]:
        name = next((each for each in ("c", "bias") if each in self.template.operands), None)
        if name is None or self.template.scalars.get("beta") == 0:
            return
        weight, noun = float(np.median(self.ratios(**{name: 1.0}))), "the addend" if name == "c" else "the bias"
        if weight != 1 and np.isfinite(weight):
            phrase = {-1.0: "is subtracted", 2: "counts twice", 0: "is left out"}.get(
                weight, f"counts {weight:g} times"
            )
            yield f"{noun} {phrase}", lambda gemm, got: (replace(gemm, beta=gemm.beta * weight), got)
        rank = len(self.template[name].shape)
        for axis in range(2 - rank, 2):

            def read(digits: Array, axis: int = axis) -> Array:
                along = np.expand_dims(digits + 1.0, 1) if axis == 0 else digits + 1.0
                return _digits_read(self.ratios(**{name: along}), 1 - axis, digits)

            for reading in readings(self._sources(self.sizes[axis], read), ("row", "column")[axis]):
                yield f"in {noun} it reads {reading.phrase}", partial(_reading, "addend", axis, reading)

    def _terms(self) -> Iterator[Finding]:
        (m, n, k), weights = self.sizes, np.ones(self.sizes[2])
        # A square of outputs from the corner, each of which gets one term. More would meet faults of the edges.
        rows, cols = min(m, 16), min(n, 16)
        if ceil_div(k, rows * cols) > _MOST_CALLS:
            return
        for start in range(0, k, rows * cols):
            own = np.arange(k) - start
            a = (own % rows == np.arange(m)[:, None]) & (own >= 0)
            b = own[:, None] // rows == np.arange(n)
            window = own[(own >= 0) & (own < rows * cols)]
            weights[start + window] = self.ratios(a=a, b=b & (np.arange(n) < cols))[window % rows, window // rows]
        odd = np.unique(weights[weights != 1])
        if len(odd) == 1 and np.isfinite(weight := float(odd[0])):
            for where in names_of(weights != 1, "term"):
                yield _weight_in_words(where.phrase, weight), partial(_weighted, where, weight)

    def _operands(self) -> Iterator[Finding]:
        def of_rows(digits: Array) -> Array:
            return _digits_read(self.ratios(a=np.outer(digits + 1, self.one_term), b=1), 1, digits)

        def of_columns(digits: Array) -> Array:
            return _digits_read(self.ratios(a=self.one_term, b=digits + 1), 0, digits)

        for axis, (name, noun, read) in enumerate((("a", "row", of_rows), ("b", "column", of_columns))):
            for reading in readings(self._sources(self.sizes[axis], read), noun):
                yield f"in {name} it reads {reading.phrase}", partial(_reading, name, axis, reading)

    def _scales(self) -> Iterator[Finding]:
        names = [name for name in _SCALES if name in self.template.operands]
        for name in names:
            power = np.log2(np.median(self.ratios(a=self.one_term, b=1, **{name: 2.0}))) + 1
            if power != 1 and power in (-1, 0, 2):
                phrase = {-1: "divides instead of multiplying", 0: "is left out", 2: "is applied twice"}[int(power)]
                yield f"{name} {phrase}", partial(_powered, name, power)
        matrices = [name for name in names if len(self.template[name].shape) == 2]
        by_block = {name: self._block_sources(name) for name in matrices}
        both = len(by_block) == 2 and np.array_equal(by_block["scale_a"], by_block["scale_b"])
        for chosen in [matrices] if both else [[name] for name in matrices]:
            for reading in readings(by_block[chosen[0]], "block"):
                yield f"in {' and '.join(chosen)} it reads {reading.phrase}", partial(_blocks_read, chosen, reading)
        for name in matrices:
            axis = _SCALES.index(name)
            if self.template[name].shape[axis] == self.sizes[axis]:
                for reading in readings(
                    self._sources(self.sizes[axis], partial(self._scale_digits, name)), ("row", "column")[axis]
                ):
                    yield f"in {name} it reads {reading.phrase}", partial(_reading, name, axis, reading)

    def _scale_digits(self, name: str, digits: Array) -> Array:
        scales = np.exp2(digits[:, None] if name == "scale_a" else digits)
        ratios = self.ratios(a=self.one_term, b=1, **{name: scales})
        return np.asarray(np.log2(np.median(ratios, 1 - _SCALES.index(name))) + digits)

    def _block_sources(self, name: str) -> Array:
        (m, _, k), length = self.sizes, self.problem(self.template).scale_block
        blocks = ceil_div(k, length) if length else 1

        def read(digits: Array) -> Array:
            scales, seen = np.exp2(digits if name == "scale_a" else digits[:, None]), []
            for first in range(0, blocks, m):
                a = np.arange(k) == (first + np.arange(m)[:, None]) * length
                seen.append(np.median(self.ratios(a=a, b=1, **{name: scales}), 1)[: blocks - first])
            return np.asarray(np.log2(np.concatenate(seen)) + digits)

        return self._sources(blocks, read) if 1 < blocks <= m * _MOST_CALLS // 4 else np.arange(blocks)

    def _outputs(self) -> Iterator[Finding]:
        """Compares the outputs for a product of 0, 1 and 2, wherever the second is wrong."""
        ratios = self.ratios(a=self.one_term, b=1)
        wrong = ratios != 1
        zeros, ones, twos = (self.run(a=self.one_term, b=product)[0][wrong] for product in (0, 1, 2))
        for where in rectangles(wrong):
            if behaviour := self._behaviour(where, ratios[wrong], zeros, ones, twos):
                outputs = f"the outputs in {where.phrase} are" if where.phrase else "every output is"
                yield f"{outputs} {behaviour[0]}", behaviour[1]

    def _behaviour(self, where: Rectangle, ratios: Array, zeros: Array, ones: Array, twos: Array) -> Finding | None:
        if not ones.any():
            return "always zero, as if never written", partial(_ignored, where, 0.0)
        if np.array_equal(twos, 2 * ones):
            factor = float(np.median(ratios))
            phrase = f"{times(factor)} what {'they' if where.phrase else 'it'} should be"
            return phrase, partial(_undone, where, factor, 0)
        if np.allclose(twos - ones, ones - zeros, 0.1) and (twos != ones).all():
            median, reach = float(np.median(zeros)), self.out.unit_roundoff
            offset = roundest(*sorted((median * (1 - reach), median * (1 + reach))))
            return f"too {'high' if offset > 0 else 'low'} by {abs(offset):g}", partial(_undone, where, 1, offset)
        if self._hold_the_filler(ones) and self._hold_the_filler(twos):
            return "NaN, or never written" if np.isnan(ones).all() else "never written", partial(_ignored, where, None)
        return None

    def _hold_the_filler(self, values: Array) -> bool:
        """Whether these are the bytes with which a check fills fresh memory."""
        filler = values_of(np.full(8, JUNK_BYTE, np.uint8).view(code_dtype(self.out)), self.out)[0]
        return bool(np.isnan(values).all() or (values == filler).all())


def _digits_read(ratios: Array, across: int, digits: Array) -> Array:
    """Each index had its digit plus one as a factor, so the ratio to the right result gives the digit that was read."""
    return np.asarray(np.rint(np.median(ratios, across) * (digits + 1)) - 1)


def _weight_in_words(terms: str, weight: float) -> str:
    if not terms:
        return f"the product is {times(weight)} what it should be"
    one = not any(word in terms for word in ("terms", "every"))
    verb = {0.0: "{be} left out", -1: "{be} subtracted", 2: "{count} twice"}.get(weight, f"{{count}} {weight:g} times")
    return f"{terms} {verb.format(be='is' if one else 'are', count='counts' if one else 'count')}"


def _weighted(where: Indices, weight: float, gemm: Gemm, got: Array) -> tuple[Gemm, Array]:
    return replace(gemm, a=gemm.a * np.where(where.among(gemm.k), weight, 1)), got


def _reading(name: str, axis: int, reading: Reading, gemm: Gemm, got: Array) -> tuple[Gemm, Array]:
    array = getattr(gemm, name)
    return replace(gemm, **{name: array.take(reading.source(np.arange(array.shape[axis])), axis)}), got


def _blocks_read(names: list[str], reading: Reading, gemm: Gemm, got: Array) -> tuple[Gemm, Array]:
    for name in names:
        gemm, got = _reading(name, 1 - _SCALES.index(name), reading, gemm, got)
    return gemm, got


def _powered(name: str, power: float, gemm: Gemm, got: Array) -> tuple[Gemm, Array]:
    return replace(gemm, **{name: getattr(gemm, name) ** power}), got


def _ignored(where: Rectangle, value: float | None, gemm: Gemm, got: Array) -> tuple[Gemm, Array]:
    """The outputs there count as right, provided that they are `value`, or without one, mostly far from right."""
    inside, right = where.among(got.shape), round_output(gemm.exact, gemm.out)
    if value is not None:
        return gemm, np.where(inside, np.where(got == value, right, np.nan), got)
    near = np.abs(got - right)[inside] < np.abs(right)[inside] / 4
    return gemm, np.where(inside, right, got) if 2 * near.sum() <= near.size + 8 else got


def _undone(where: Rectangle, factor: float, offset: float, gemm: Gemm, got: Array) -> tuple[Gemm, Array]:
    """The kernel may have rounded before its mistake and after, so there each output gets two roundings."""
    inside, predicted = where.among(got.shape), gemm.exact * factor + offset
    slack = (
        3 * gemm.out.unit_roundoff * (np.abs(predicted) + np.abs(gemm.exact * factor))
        + 2.0**-14 * np.abs(factor) * gemm.size
    )
    as_predicted = (np.abs(got - predicted) <= slack) | ~np.isfinite(predicted)
    return gemm, np.where(inside, np.where(as_predicted, round_output(gemm.exact, gemm.out), np.nan), got)
