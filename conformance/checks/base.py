"""What every kind of check provides. `driver.py` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from hypothesis import strategies as st

from conformance.cases.accepts import Accepts
from conformance.cases.samples import Operand, Sample, Shape
from conformance.checks import shrinking
from conformance.errors import Unsupported
from conformance.formats import Format
from conformance.records import ErrorPoint, Tolerance
from conformance.reference.compiled import Array

Outputs = Sequence[Array]
Regions = Mapping[str, Callable[[], Array | bool]]


@dataclass(frozen=True)
class Returned:
    """One tensor that the subject must return. Codes of an 8-bit format may also come as uint8."""

    name: str
    fmt: Format | None
    shape: Shape
    strides: Shape | None = None
    any_shape: bool = False


@dataclass
class Comparison:
    """One array of outputs, judged.

    `inputs` has the same shape as `got`. `unit` is how many input elements one entry spans along each axis.
    A miss of an `advisory` comparison is a warning. One that is not `counted` judges outputs that another
    comparison has already counted.
    """

    layer: str
    wrong: Array
    got: Operand
    expected: Operand
    inputs: Operand | None = None
    unit: Shape | None = None
    regions: Regions = field(default_factory=dict)
    allowed: Array | None = None
    note: str = ""
    warning: str = ""
    advisory: bool = False
    counted: bool = True
    tolerance: Tolerance | None = None
    point: ErrorPoint | None = None
    excused: Array | bool = False

    def plainest_miss(self, wrong: Array) -> Shape:
        """Of the wrong entries, the one whose input is nearest 1, which is the easiest to read."""
        places = np.flatnonzero(wrong)
        if self.inputs is not None and self.inputs.fmt:
            values = self.inputs.with_bits(self.inputs.bits.ravel()[places]).values
            with np.errstate(all="ignore"):
                places = places[[np.nan_to_num(np.abs(np.log2(np.abs(values))), nan=2000, posinf=1000).argmin()]]
        return tuple(map(int, np.unravel_index(places[0], wrong.shape)))

    def position(self, index: Shape) -> Shape:
        return tuple(i * span for i, span in zip(index, self.unit, strict=True)) if self.unit else index

    def show(self, index: Shape) -> str:
        source = f"input {self.inputs.show(index)}, " if self.inputs is not None else ""
        allowed = f", allowed error {self.allowed[index]:.3g}" if self.allowed is not None else ""
        return f"{list(index)}: {source}got {self.got.show(index)}, expected {self.expected.show(index)}{allowed}"


def differ(got: Array, expected: Array) -> Array:
    """Bit-for-bit inequality of decoded values: the sign of zero counts, and any NaN equals any NaN."""
    unequal = (got != expected) | (np.signbit(got) != np.signbit(expected))
    return np.asarray(unequal & ~(np.isnan(got) & np.isnan(expected)))


def exactly(layer: str, got: Operand, expected: Operand, inputs: Operand | None = None, **extra: Any) -> Comparison:
    wrong = np.asarray(got.bits != expected.bits)
    if got.fmt and wrong.any():
        wrong[wrong] = differ(got.with_bits(got.bits[wrong]).values, expected.with_bits(expected.bits[wrong]).values)
    return Comparison(layer, wrong, got, expected, inputs, **extra)


@dataclass
class Observation:
    """One call, judged. `wrong` in its comparisons leaves out what an expected failure excuses."""

    sample: Sample
    outputs: Outputs
    comparisons: list[Comparison]

    @property
    def misses(self) -> list[Comparison]:
        return [each for each in self.comparisons if not each.advisory and each.wrong.any()]


# Calls the subject once more, for a diagnosis or a shrink.
Observe = Callable[[Sample], Observation]


@dataclass(kw_only=True)
class Check(ABC):
    """A check's fields are plain data, so that a witness can store them.

    `policies` holds those that the caller named, and once calibrated, those that the subject follows.
    `required_policies` then says which of them were named.
    """

    kind: ClassVar[str]
    keyword_operands: ClassVar[tuple[str, ...]] = ()
    tiled_operands: ClassVar[tuple[str, ...]] = ("x",)

    accepts: Accepts = field(default_factory=Accepts)
    policies: dict[str, str] = field(default_factory=dict)
    required_policies: tuple[str, ...] = field(default=(), repr=False)

    @abstractmethod
    def directed(self, depth: str) -> Iterable[Sample]: ...

    @abstractmethod
    def returns(self, sample: Sample) -> list[Returned]: ...

    @abstractmethod
    def compare(self, sample: Sample, outputs: Outputs) -> Iterable[Comparison]: ...

    def supplement(self, depth: str) -> Iterable[Sample]:
        """Fixed samples outside the released corpus, whose digest must not change."""
        return ()

    def generated(self) -> st.SearchStrategy[Sample] | None:
        return None

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        """The operands as the subject receives them."""
        return sample.operands

    def keywords(self, sample: Sample) -> dict[str, Any]:
        return dict(sample.scalars)

    def settings(self) -> AbstractContextManager[object]:
        """Global state under which the subject runs."""
        return nullcontext()

    def settings_source(self) -> list[str]:
        return []

    def freedoms(self) -> dict[str, tuple[str, ...]]:
        """The policies that a subject may choose, with the candidates for each."""
        return {}

    def policy_sample(self) -> Sample:
        """An input on which the candidate policies differ."""
        return next(iter(self.directed("quick")))

    def from_values(self, values: Sequence[float]) -> Sample | None:
        """The input that a registry's `witness.values` stand for."""
        return None

    def period(self, cols: int) -> Sample:
        """The rows that a large input repeats."""
        raise Unsupported(f"{self.kind} checks have no large shapes")

    def cause(self, observations: Sequence[Observation], observe: Observe | None) -> str | None:
        """A known behaviour that explains every output, as a phrase such as "flushes subnormals"."""
        return None

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        """Candidates for a smaller input that still fails at `position`, the boldest first."""
        if list(sample.operands) == ["x"] and len(position) == sample["x"].bits.ndim:
            yield from shrinking.smaller_arrays(sample, position, self.accepts.multiples(len(position)))

    def parts(self, observation: Observation) -> Iterator[tuple[Sample, Outputs]]:
        """Where the subject cannot be run again: parts of the input with their outputs, the smallest first."""
        return iter(())

    def cast_map(self, observation: Observation) -> str:
        return ""
