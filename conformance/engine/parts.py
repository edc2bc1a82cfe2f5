"""The objects that a check hands to the engine: its inputs, and the parts that it may lack."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from hypothesis import strategies as st

from conformance.core.records import CaseRecord
from conformance.core.sizes import Shape
from conformance.engine.comparison import Observation, Observe, Outputs, Terms
from conformance.engine.diagnose.experiments import Description, Laboratory
from conformance.engine.samples import Layout, Sample
from conformance.engine.shapes import Space

GRID_LIMIT = 65_535
# Just past a block of 1,024 threads, and a multiple of the MX block.
WIDE_ROW = 1056


@dataclass(frozen=True)
class Form:
    """Something unusual about an input, which a kernel may refuse by raising.

    `keyword` declares that the kernel does not take it. `plain` makes the same values without it, where that can be.
    """

    name: str
    keyword: str
    plain: Callable[[], Sample] | None
    # Of views, their kinds.
    traits: frozenset[str] = frozenset()
    # If the keyword takes a list, the inputs that have this form, and samples in which others have it.
    inputs: tuple[str, ...] = ()
    others: Callable[[], Iterable[Sample]] = tuple
    may_refuse: bool = True
    # It completes "It is wrong", if this form is to blame.
    only: str = ""


EMPTY = Form("empty inputs", "allow_empty=False", None)
VIEWS = "views"


class Inputs(ABC):
    """Makes the inputs of a check."""

    @abstractmethod
    def fixed(self, depth: str) -> Iterable[Sample]:
        """The hand-picked inputs. They have the same bits on every machine, so that reports can be compared."""

    def generated(self) -> st.SearchStrategy[Sample] | None:
        """A strategy for Hypothesis."""
        return None

    def from_values(self, values: Sequence[float]) -> Sample | None:
        """The input that a registry's `witness.values` stand for."""
        return None

    def fitted(self, sample: Sample) -> Iterable[Sample]:
        """The same values in the shapes that the caller gave."""
        return [sample]

    @property
    def plain_layouts(self) -> Mapping[str, Layout]:
        """The usual layout of each operand that may also come in others."""
        return {}

    def forms(self, sample: Sample) -> Iterator[Form]:
        """What is unusual about an input, in the order in which to take it away."""
        plain = {}
        traits = {"strided"} if sample.conditions.strided_out else set()
        for name, layout in self.plain_layouts.items():
            operand = sample.operands.get(name)
            if operand and replace(operand.layout, batched=False) != layout:
                traits |= set(operand.layout.traits) ^ set(layout.traits)
                plain[name] = operand.laid_out(replace(layout, batched=operand.layout.batched))
        if plain or sample.conditions.strided_out:
            # A layout is no part of the values, so the sample keeps its pool.
            contiguous = replace(sample, operands={**sample.operands, **plain}).under(strided_out=False)
            yield Form(VIEWS, "contiguous_only=True", lambda: contiguous, frozenset(traits))


FirstRows = Callable[[Sample, int], Sample]


class Sweep(ABC):
    """Makes inputs of any shape, to reach the code paths that only some shapes select."""

    @abstractmethod
    def space(self, full: bool) -> Space:
        """The shapes of the quick or the full sweep."""

    @abstractmethod
    def at_shape(self, shape: Shape, turn: int) -> Iterable[Sample]:
        """The inputs of one shape. `turn` counts the shapes, and picks the layouts and scalars."""

    @property
    def first_rows(self) -> FirstRows | None:
        """Cuts an input to its first rows. None unless each row of the result depends on one row of the input."""
        return None


@dataclass(frozen=True)
class LargeInputs:
    """How to build inputs past the grid limit and past 2^31 elements, by repeating a few rows.

    `period` makes those rows for a given width, and `tiled` names the operands that repeat. `grid` holds the
    (columns, rows) that pass the grid limit. For a product only the outputs pass 2^31, which is too slow for a CPU.
    """

    period: Callable[[int], Sample]
    tiled: tuple[str, ...] = ("x",)
    # Wide rows pass the limit at one row per block of threads, and rows of 32 at up to 32 rows per block.
    grid: tuple[tuple[int, int], ...] = ((WIDE_ROW, GRID_LIMIT), (32, 32 * GRID_LIMIT))
    is_product: bool = False


Calls = Sequence[tuple[Sample, Outputs]]


@dataclass(frozen=True)
class Policies:
    """How to find the legal choices that a kernel makes, from its outputs on `samples`.

    `candidates` takes those calls and the policies that were named, and gives each set of policies that is worth
    trying. The check takes the one with the fewest misses.
    """

    samples: Callable[[], Iterable[Sample]]
    candidates: Callable[[Calls, Mapping[str, str]], Sequence[dict[str, str]]]


def combinations(choices: Mapping[str, Sequence[str]], named: Mapping[str, str]) -> list[dict[str, str]]:
    """Every way to pick one value for each policy. A policy that was named has only that value."""
    values = [[named[key]] if key in named else options for key, options in choices.items()]
    return [dict(zip(choices, picked, strict=True)) for picked in product(*values)]


class Diagnoser:
    """Explains a failure. This base class knows no cause, so the diagnosis only says where the wrong values lie."""

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        """A known behaviour that explains the outputs, as a phrase such as "flushes subnormals".

        Where a keyword allows that very behaviour, a second sentence offers it.
        """
        return None

    def opening(self, failing: Sequence[Observation], smallest: Observation) -> str:
        """Sentences on what is wrong. By default the wrong values are only counted."""
        return ""

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterable[Sample]:
        """Fresh inputs of one shape, on which a fault like that of `failing` should show. By default the sweep's."""
        return ()

    def describe(self, lab: Laboratory) -> Description | None:
        """What the kernel is measured to do, once fresh inputs have confirmed it."""
        return None

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        """Candidates for a smaller input that still fails at `position`, the boldest first."""
        return iter(())


@dataclass(frozen=True)
class BulkRunner:
    """What an exhaustive pass needs to call the kernel itself, and to hand over only the calls that look wrong."""

    kernel: Callable[..., Any]
    device: str
    terms: Terms
    uncaptured: Callable[[], AbstractContextManager[object]]
    # Counts this many right values in a layer.
    credit: Callable[[str, int], None]
    # Judges and counts one input. Without outputs, it calls the kernel.
    judge: Callable[[Sample, Outputs | None], Observation]


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The optional parts of a check."""

    sweep: Sweep | None = None
    large: LargeInputs | None = None
    policies: Policies | None = None
    diagnoser: Diagnoser = field(default_factory=Diagnoser)
    # Sets the global state of torch under which the kernel runs. It yields Python statements that do the same.
    settings: Callable[[], AbstractContextManager[list[str]]] = lambda: nullcontext([])
    # Runs what the exhaustive depth adds, and yields the calls that failed.
    exhaust: Callable[[BulkRunner], Iterable[Observation]] | None = None
    # Adds to the record what only this operation has. It is told whether a report will compare the case across GPUs.
    annotate: Callable[[CaseRecord, Sequence[Observation], bool], None] = lambda record, observations, compared: None
