"""What a case and a region are."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from conformance.core.formats import Format

DEPTHS = ("quick", "full", "exhaustive")
LARGE_SIZES = {"grid": "past-grid-limit", "index": "past-int32-index"}
RECENT_TORCHAO = ("torchao", "torchao_recent")


@dataclass(frozen=True)
class Case:
    """`trial` marks a GEMM whose support on CUDA is undocumented, so that a trial call decides.

    On a GPU every case gets the quick sweep. One that `sweeps_deep` gets the full sweep at full depth.
    """

    id: str
    params: Mapping[str, Any] = field(default_factory=dict)
    requires: tuple[str, ...] = ()
    depth: str = "quick"
    compiled: bool = False
    size: str = "corpus"
    trial: bool = False
    sweeps_deep: bool = False

    @property
    def operation(self) -> str:
        return self.id.partition("/")[0]

    @property
    def is_large(self) -> bool:
        """Whether it may take most of a device's memory."""
        return self.size != "corpus" or (self.params.get("size") == 10_000 and "slab" not in self.params)

    def runs_at(self, depth: str) -> bool:
        return DEPTHS.index(self.depth) <= DEPTHS.index(depth)

    def as_compiled(self, *requires: str) -> "Case":
        needs = (*self.requires, "compile", *requires)
        return Case(f"{self.id}/compiled", self.params, needs, "full", compiled=True, trial=self.trial)

    def as_large(self, index_requires: tuple[str, ...] = ()) -> Iterator["Case"]:
        for size, needs in (("grid", self.requires), ("index", self.requires + index_requires)):
            yield Case(f"{self.id}/{LARGE_SIZES[size]}", self.params, needs, "full", size=size)


def case_id(*parts: object) -> str:
    return "/".join(part.short if isinstance(part, Format) else str(part) for part in parts if part)


@dataclass(frozen=True)
class Region:
    """The outputs that an expected failure may excuse.

    `holds` takes the facts that the operation gives with a comparison, and returns a mask or one answer for all.
    It uses only operators on them, so that reading a registry needs no NumPy. `cases` are patterns for the
    built-in cases in which it can hold.
    """

    name: str
    description: str
    cases: tuple[str, ...]
    holds: Callable[[Any], Any]


# The facts of these are the sample itself.
ANY_OPERATION = (
    Region("everywhere", "every value", ("*",), lambda sample: True),
    Region(
        "non-contiguous",
        "every value of an input that is a transposed or strided view",
        ("*",),
        lambda sample: not sample.is_contiguous,
    ),
)
