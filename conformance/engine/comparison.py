"""The result of comparing a kernel's outputs with the right ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.catalogue import Region
from conformance.catalogue.terms import ANY_OPERATION
from conformance.core.records import ErrorPoint, Tolerance
from conformance.core.sizes import Shape
from conformance.engine.overrides import NamedOverride
from conformance.engine.samples import Data, Operand, Sample
from conformance.reference.compiled import Array

Outputs = Sequence[Array]
# In a sweep, all the values of a smaller result can be near zero by chance, so they do not say what a large error is.
_ENOUGH_FOR_A_SIZE = 32


class TypedOutputs(list[Array]):
    """The codes of a kernel's outputs, with the name of the dtype of each. None stands for one that is missing."""

    def __init__(self, arrays: Iterable[Array], dtypes: Iterable[str | None]) -> None:
        super().__init__(arrays)
        self.dtypes = list(dtypes)

    @staticmethod
    def of(
        outputs: Sequence[torch.Tensor | None], bits: Callable[[torch.Tensor], Array] = tensors.bits_of
    ) -> "TypedOutputs":
        arrays = [np.empty(0, np.uint8) if output is None else bits(output) for output in outputs]
        return TypedOutputs(
            arrays, [None if output is None else tensors.dtype_name(output.dtype) for output in outputs]
        )


class Unjudged(Enum):
    """Why some outputs were not judged. Each value completes "because"."""

    UNWRITTEN = "the reference never wrote them"
    OVERFLOW = "the reference overflows on them"
    NOT_FINITE = "no expected value is finite"
    ZEROS_PASS = "their tolerance would pass zeros too"


@dataclass(frozen=True)
class Terms:
    """The policies and the override that a kernel is held to. `required` lists the policies that were named.

    `regions_seen` are the named regions in which an expected failure has excused outputs so far.
    """

    policies: Mapping[str, str] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    override: NamedOverride = None
    regions_seen: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Part:
    """The rows and columns of a large result that a comparison holds. `more_wrong` counts misses outside them."""

    rows: Array
    cols: Array
    whole: Operand
    more_wrong: int = 0


@dataclass
class Comparison:
    """One array of outputs, judged.

    `inputs` has the same shape as `got`. `unit` is how many input elements one entry spans along each axis.
    A miss of an `advisory` comparison is a warning. One that is not `counted` judges outputs that another
    comparison has already counted. `regions` are those that can hold here, and `facts` is what they ask.
    """

    layer: str
    wrong: Array
    got: Operand
    expected: Operand
    inputs: Operand | None = None
    unit: Shape | None = None
    regions: Sequence[Region] = ()
    facts: object = None
    allowed: Array | None = None
    note: str = ""
    warning: str = ""
    advisory: bool = False
    counted: bool = True
    tolerance: Tolerance | None = None
    point: ErrorPoint | None = None
    accumulation: str = ""
    # Which of several products this is.
    label: str = ""
    # More to say about one entry, in a listing.
    aside: Callable[[Shape], str] | None = None
    # A whole diagnosis, for a failure that needs no search for its cause.
    problem: str = ""
    part: Part | None = None
    # If it holds only some entries along one axis of a result: that axis, and their numbers.
    picked: tuple[int, Array] | None = None
    excused: Array | bool = False
    # The same outputs, by the expected failure that excuses them.
    excused_by: Mapping[str, Array] = field(default_factory=dict)
    # How many of the outputs were not judged, for each reason.
    unjudged: Mapping[Unjudged, int] = field(default_factory=dict)
    # If it is wrong, the comparisons after it would only take time.
    ends_if_wrong: bool = False

    @staticmethod
    def all_right(layer: str, got: Operand, accumulation: str = "") -> "Comparison":
        return Comparison(layer, np.broadcast_to(False, got.shape), got, got, accumulation=accumulation)

    @property
    def has_misses(self) -> bool:
        """A mask that repeats one entry, as that of `all_right` does, needs no pass over a large result."""
        wrong = self.wrong
        return bool(wrong.any() if any(wrong.strides) else wrong.size and wrong.flat[0])

    @property
    def whole(self) -> Operand:
        return self.part.whole if self.part else self.got

    @property
    def judged(self) -> int:
        """How many outputs were judged."""
        return int(self.whole.bits.size) - sum(self.unjudged.values())

    @property
    def magnitudes(self) -> Array:
        """Of each entry's input, or where it has none, of its right value."""
        return np.asarray(np.abs((self.expected if self.inputs is None else self.inputs).values))

    def error_shares(self, data: Data) -> Array:
        """Each error as a share of its right value in a cast or a quantiser, and otherwise of the largest of them.

        It is NaN for an error with no size, such as an Inf.
        """
        got, expected = (each.values.astype(np.float64) for each in (self.got, self.expected))
        is_sized = np.isfinite(got) & np.isfinite(expected) & (not self.problem)
        if self.inputs is None and got.size < _ENOUGH_FOR_A_SIZE and data is not Data.GIVEN:
            return np.where(is_sized, 0.0, np.nan)
        with np.errstate(all="ignore"):
            sizes = np.maximum(np.abs(expected), np.finfo(np.float64).tiny)
            sizes = sizes.max(initial=0, where=np.isfinite(expected)) if self.inputs is None else sizes
            return np.where(is_sized, np.abs(got - expected) / sizes, np.nan)

    @property
    def count(self) -> int:
        """Of the wrong outputs. Those outside a part are counted only where no expected failure is at work."""
        inside = int(np.count_nonzero(self.wrong)) if self.has_misses else 0
        return inside + self.part.more_wrong if inside and self.part and not np.any(self.excused) else inside

    def in_whole(self, index: Sequence[Any]) -> tuple[Any, ...]:
        """Takes an index, or one array of indices for each axis."""
        if self.picked:
            axis, numbers = self.picked
            return (*index[:axis], numbers[index[axis]], *index[axis + 1 :])
        return (self.part.rows[index[0]], self.part.cols[index[1]]) if self.part else tuple(index)

    @property
    def wrong_in_whole(self) -> Array:
        if not self.part:
            return self.wrong
        mask = np.zeros(self.whole.shape, bool)
        mask[self.in_whole(np.nonzero(self.wrong))] = True
        return mask

    def inside(self, region: Region, sample: Sample) -> Array:
        """A mask that broadcasts to `wrong`."""
        if region in ANY_OPERATION:
            return np.asarray(region.holds(sample))
        return np.asarray(region in self.regions and region.holds(self.facts))

    def plainest_miss(self, wrong: Array) -> Shape:
        """Of the wrong entries, the one whose input is nearest 1, which is the easiest to read."""
        places = np.flatnonzero(wrong)
        if self.inputs is not None and self.inputs.fmt:
            values = self.inputs.with_bits(self.inputs.bits.ravel()[places]).values
            with np.errstate(all="ignore"):
                binades_from_one = np.abs(np.log2(np.abs(values)))
            places = places[np.argsort(binades_from_one, kind="stable")]  # NaN sorts last
        return tuple(map(int, np.unravel_index(places[0], wrong.shape)))

    def example(self, wrong: Array) -> str:
        """One of these entries, with its input and its right value."""
        return f"{self.layer} {self.show(self.plainest_miss(wrong))}"

    def position(self, index: Shape) -> Shape:
        index = tuple(map(int, self.in_whole(index)))
        return tuple(i * span for i, span in zip(index, self.unit, strict=True)) if self.unit else index

    def in_words(self, index: Shape) -> str:
        """One wrong entry, as a clause."""
        got, expected = (f"{each.with_bits(each.bits[index]).values:.6g}" for each in (self.got, self.expected))
        if got == expected:
            got, expected = self.got.show(index), self.expected.show(index)
        place = f"{list(map(int, self.in_whole(index)))}{self.label}"
        is_output = self.inputs is None and (self.allowed is not None or self.facts is not None) and not self.unit
        subject = f"the output at {place}" if is_output else f"in the {self.layer}, the one at {place}"
        allowed = f" give or take {self.allowed[index]:.2g}" if self.allowed is not None and self.allowed[index] else ""
        return f"{subject} is {got}, and should be {expected}{allowed}"

    def show(self, index: Shape) -> str:
        source = f"input {self.inputs.show(index)}, " if self.inputs is not None else ""
        allowed = f", allowed error {self.allowed[index]:.3g}" if self.allowed is not None else ""
        place = list(map(int, self.in_whole(index)))
        values = f"{source}got {self.got.show(index)}, expected {self.expected.show(index)}{allowed}"
        return f"{place}{self.label}: {values}{self.aside(index) if self.aside else ''}"


def differ(got: Array, expected: Array) -> Array:
    """Bit-for-bit inequality of decoded values: the sign of zero counts, and any NaN equals any NaN."""
    apart = (got != expected) | (np.signbit(got) != np.signbit(expected))
    return np.asarray(apart & ~(np.isnan(got) & np.isnan(expected)))


def unequal(got: Operand, expected: Operand) -> Array:
    """As `differ`, on codes."""
    wrong = np.asarray(got.bits != expected.bits)
    if got.fmt and wrong.any():
        wrong[wrong] = differ(got.with_bits(got.bits[wrong]).values, expected.with_bits(expected.bits[wrong]).values)
    return wrong


def exactly(layer: str, got: Operand, expected: Operand, inputs: Operand | None = None, **extra: Any) -> Comparison:
    return Comparison(layer, unequal(got, expected), got, expected, inputs, **extra)


@dataclass
class Observation:
    """One call, judged. `wrong` in its comparisons leaves out what an expected failure excuses."""

    sample: Sample
    outputs: Outputs
    comparisons: list[Comparison]

    @property
    def misses(self) -> list[Comparison]:
        return [each for each in self.comparisons if not each.advisory and each.has_misses]

    @property
    def judged_anything(self) -> bool:
        return any(each.judged for each in self.comparisons)

    @property
    def partly_excused(self) -> bool:
        return any(np.any(each.excused) for each in self.comparisons)

    def misses_only_in(self, region: Region) -> bool:
        return not any((miss.wrong & ~miss.inside(region, self.sample)).any() for miss in self.misses)


# Calls the kernel once more, for a diagnosis or a shrink.
Observe = Callable[[Sample], Observation]
