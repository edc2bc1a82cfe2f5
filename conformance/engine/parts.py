"""The objects that a check hands to the engine: its inputs, and the parts that it may lack."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from hypothesis import strategies as st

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
        for name, layout in self.plain_layouts.items():
            operand = sample.operands.get(name)
            if operand and replace(operand.layout, batched=False) != layout:
                plain[name] = operand.laid_out(replace(layout, batched=operand.layout.batched))
        if plain or sample.conditions.strided_out:
            # A layout is no part of the values, so the sample keeps its pool.
            contiguous = replace(sample, operands={**sample.operands, **plain}).under(strided_out=False)
            yield Form(VIEWS, "contiguous_only=True", lambda: contiguous)


class Sweep(ABC):
    """Makes inputs of any shape, to reach the code paths that only some shapes select."""

    @abstractmethod
    def space(self, full: bool) -> Space:
        """The shapes of the quick or the full sweep."""

    @abstractmethod
    def at_shape(self, shape: Shape, turn: int) -> Iterable[Sample]:
        """The inputs of one shape. `turn` counts the shapes, and picks the layouts and scalars."""

    @property
    def rows_are_independent(self) -> bool:
        """Whether each row of the result depends on one row of the input, so that `first_rows` applies."""
        return False

    def first_rows(self, sample: Sample, count: int) -> Sample:
        raise NotImplementedError


@dataclass(frozen=True)
class LargeInputs:
    """How to build inputs past the grid limit and past 2^31 elements, by repeating a few rows.

    `period` makes those rows for a given width, and `tiled` names the operands that repeat. `indexed` counts what
    one period adds toward 2^31. `grid` holds the (columns, rows) that pass the grid limit.
    """

    period: Callable[[int], Sample]
    tiled: tuple[str, ...]
    indexed: Callable[[Sample], int]
    # Wide rows pass the limit at one row per block of threads, and rows of 32 at up to 32 rows per block.
    grid: tuple[tuple[int, int], ...] = ((WIDE_ROW, GRID_LIMIT), (32, 32 * GRID_LIMIT))
    index_on_cpu: bool = True


Calls = Sequence[tuple[Sample, Outputs]]


@dataclass(frozen=True)
class Policies:
    """How to find the legal choices that a kernel makes, from its outputs on `samples`.

    The check tries each combination of `candidates`. `measure` reads other policies from the outputs, and is given
    those that were named.
    """

    samples: Callable[[], Iterable[Sample]]
    candidates: Mapping[str, Sequence[str]]
    measure: Callable[[Calls, Mapping[str, str]], dict[str, str]] = lambda calls, named: {}


class Diagnoser:
    """Explains a failure. This base class knows no cause, so the diagnosis only says where the wrong values lie."""

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        """A known behaviour that explains the outputs, as a phrase such as "flushes subnormals".

        Where a keyword allows that very behaviour, a second sentence offers it.
        """
        return None

    def opening(self, smallest: Observation) -> str:
        """Sentences on what is wrong with the smallest failing input. By default the wrong values are only counted."""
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

    def pieces(self, observation: Observation) -> Iterator[tuple[Sample, Outputs]]:
        """Where the kernel cannot be run again: pieces of the input with their outputs, the smallest first."""
        return iter(())


class Settings(Protocol):
    """Global state of torch under which the kernel runs."""

    def applied(self) -> AbstractContextManager[object]: ...

    def source(self) -> list[str]:
        """Python statements that set the same state."""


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
    """The optional parts of a check. The first three have no default, so a check has to say that it lacks one."""

    sweep: Sweep | None
    large: LargeInputs | None
    policies: Policies | None
    diagnoser: Diagnoser
    settings: Settings | None = None
    # Runs what the exhaustive depth adds, and yields the calls that failed.
    exhaust: Callable[[BulkRunner], Iterable[Observation]] | None = None
    # The (atol, rtol) that a plain test of this operation should use, for the report.
    advice: Callable[[], tuple[float, float] | None] | None = None
    # Sums up the outputs on the fixed inputs, for the report's `cast_map`.
    cast_map: Callable[[Sequence[Observation]], str] | None = None
