"""What every kind of check provides. The rest of the engine does everything else."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from hypothesis import strategies as st

from conformance.core.errors import Unsupported
from conformance.core.formats import Format
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.comparison import Comparison, Observation, Observe, Outputs
from conformance.engine.samples import Operand, Pool, Sample
from conformance.engine.shapes import Space
from conformance.skus.schema import Override

if TYPE_CHECKING:
    from conformance.engine.diagnose.experiments import Description, Laboratory
    from conformance.engine.stages import Inspection

Options = Mapping[str, Any]
NamedOverride = tuple[str, Override] | None

# Every kind of check that has been defined, by the names under which witnesses store it.
KINDS: dict[str, type["Check"]] = {}


@dataclass(frozen=True)
class Terms:
    """What a subject is held to in one run. `required` lists the policies that were named, not found."""

    policies: Mapping[str, str] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    override: NamedOverride = None


@dataclass(frozen=True)
class Returned:
    """One tensor that the subject must return. Codes of a narrow format may also come as uint8.

    `other_shapes` are right too, and reach the check as they came. With `spare_rows` more rows may follow, which are
    not judged. `words` names an integer dtype that the tensor may have in place of `fmt`'s, whose bytes are the codes.
    """

    name: str
    fmt: Format | None
    shape: Shape
    strides: Shape | None = None
    any_shape: bool = False
    other_shapes: tuple[Shape, ...] = ()
    spare_rows: bool = False
    words: str = ""


@dataclass(frozen=True)
class LargeShapes:
    """`grid` holds the (columns, rows) that pass the grid limit. `index_on_cpu` is False where that is too slow."""

    grid: tuple[tuple[int, int], ...]
    index_on_cpu: bool = True


GRID_LIMIT = 65_535
# Just past a block of 1,024 threads, and a multiple of the MX block.
WIDE_ROW = 1056
# Wide rows pass the limit at one row per block, and rows of 32 at up to 32 rows per block.
_LARGE_ARRAYS = LargeShapes(((WIDE_ROW, GRID_LIMIT), (32, 32 * GRID_LIMIT)))


@dataclass(kw_only=True)
class Check(ABC):
    """`policies` holds those that the caller named."""

    kind: ClassVar[str]
    # Kinds in witnesses of version 1 that this class has taken over.
    former_kinds: ClassVar[tuple[str, ...]] = ()
    keyword_operands: ClassVar[tuple[str, ...]] = ()
    large_shapes: ClassVar[LargeShapes] = _LARGE_ARRAYS
    # False where the operation prescribes a layout, so that a plain copy of an operand is no fair input.
    takes_plain_copies: ClassVar[bool] = True

    accepts: Accepts = field(default_factory=Accepts)
    policies: dict[str, str] = field(default_factory=dict)

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS.update(dict.fromkeys([cls.kind, *vars(cls).get("former_kinds", ())], cls))

    # What it is

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Plain data that defines the check. A witness stores it and it seeds Hypothesis, so its keys are a promise."""

    @classmethod
    @abstractmethod
    def from_options(cls, options: Options) -> "Check": ...

    @classmethod
    def from_version_1(cls, kind: str, options: Options) -> "Check":
        """For a witness of version 1, once its formats are names and `accepts` is spelled out."""
        return cls.from_options(options)

    # Its inputs

    @abstractmethod
    def directed(self, depth: str) -> Iterable[Sample]: ...

    def supplement(self, depth: str) -> Iterable[Sample]:
        """Fixed samples outside the released corpus, whose digest must not change."""
        return ()

    def generated(self) -> st.SearchStrategy[Sample] | None:
        return None

    def space(self, depth: str) -> Space | None:
        """The shapes to sweep."""
        return None

    def at_shape(self, shape: Shape, turn: int) -> Iterable[Sample]:
        """The sweep's inputs of one shape. Layouts and scalars change from one `turn` to the next."""
        return ()

    def fitted(self, sample: Sample) -> Iterable[Sample]:
        """The same values in the shapes that the caller gave."""
        return [sample]

    def shape_of(self, sample: Sample) -> Shape:
        return next(iter(sample.operands.values())).shape

    def sizes_of(self, sample: Sample) -> dict[str, int]:
        """By the names that a region uses. Leading axes count as rows."""
        *leading, cols = self.shape_of(sample) or (1,)
        rows = math.prod(leading)
        return {"rows": rows, "columns": cols, "m": rows, "n": cols}

    def coverage_hint(self) -> str:
        return ""

    def exhaust(self, inspection: "Inspection") -> Iterable[Observation]:
        """Runs what the exhaustive depth adds, and gives the calls that failed."""
        return ()

    def from_values(self, values: Sequence[float]) -> Sample | None:
        """The input that a registry's `witness.values` stand for."""
        return None

    def period(self, cols: int) -> Sample:
        """The rows that a large input repeats."""
        raise Unsupported(f"{self.kind} checks have no large shapes")

    @property
    def tiled_operands(self) -> tuple[str, ...]:
        """Those whose rows a large input repeats. The first sets the count."""
        return ()

    def indexed_elements(self, period: Sample) -> int:
        """What one period adds to the count that has to pass 2^31."""
        return period.size

    # The call

    @abstractmethod
    def returns(self, sample: Sample) -> list[Returned]: ...

    def arguments(self, sample: Sample) -> Mapping[str, Operand]:
        """The operands as the subject receives them."""
        return sample.operands

    def positional(self, operands: list[Any]) -> list[Any]:
        """Where the signature has a place for an operand that does not exist, None takes it."""
        return operands

    def keywords(self, sample: Sample) -> dict[str, Any]:
        return dict(sample.scalars)

    def settings(self) -> AbstractContextManager[object]:
        """Global state under which the subject runs."""
        return nullcontext()

    def settings_source(self) -> list[str]:
        return []

    # The verdict

    @abstractmethod
    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterable[Comparison]: ...

    def screen(self, pool: Pool, sample: Sample, outputs: Outputs, terms: Terms) -> list[Comparison] | None:
        """A quick way to see that the outputs of a pooled sample are all right. None leaves it to `compare`."""
        return None

    def freedoms(self) -> dict[str, tuple[str, ...]]:
        """The policies that a subject may choose, with the candidates for each."""
        return {}

    def policy_samples(self) -> Iterable[Sample]:
        """Inputs on which the policies differ. Without any, nothing is left to find."""
        return ()

    def measured_policies(self, calls: Sequence[tuple[Sample, Outputs]], named: Mapping[str, str]) -> dict[str, str]:
        """Those that are read from the outputs, not chosen among candidates. Any of them that is named stands."""
        return {}

    def may_refuse(self, sample: Sample) -> str:
        """The kind of input that this is, if a subject that raises on such inputs is not at fault."""
        return ""

    def caveats(self) -> list[str]:
        """Warnings that hold for every verdict of this check."""
        return []

    def losses(self, terms: Terms) -> list[str]:
        """Warnings about policies that were found, and that lose information."""
        return []

    def cast_map(self, observations: Sequence[Observation]) -> str:
        return ""

    # The diagnosis

    def cause(self, observations: Sequence[Observation], observe: Observe | None, terms: Terms) -> str | None:
        """A known behaviour that explains every output, as a phrase such as "flushes subnormals"."""
        return None

    @property
    def free_layouts(self) -> tuple[str, ...]:
        """The operands whose layout the operation does not prescribe."""
        return ()

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterable[Sample]:
        """Fresh inputs of one shape, on which a fault like that of `failing` should show if it is there."""
        return self.at_shape(shape, turn)

    def describe(self, lab: "Laboratory") -> "Description | None":
        """What the subject is measured to do, once fresh inputs have confirmed it."""
        return None

    def whereabouts(self, failing: Sequence[Sample]) -> list[str]:
        """What else the failing samples share, as phrases such as "at K = 64"."""
        return []

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        """Candidates for a smaller input that still fails at `position`, the boldest first."""
        return iter(())

    def parts(self, observation: Observation) -> Iterator[tuple[Sample, Outputs]]:
        """Where the subject cannot be run again: parts of the input with their outputs, the smallest first."""
        return iter(())
