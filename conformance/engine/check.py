"""What every kind of check provides. The rest of the engine does everything else."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from pydantic import TypeAdapter

from conformance.engine.accepts import Accepts
from conformance.engine.comparison import Comparison, Outputs, Terms
from conformance.engine.harness import Call
from conformance.engine.parts import Inputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Sample

# Every kind of check that has been defined, by the name under which a witness stores it.
KINDS: dict[str, type["Check"]] = {}


@dataclass(kw_only=True)
class Check(ABC):
    """One operation's test: the inputs to try, the outputs to expect, and how to compare them.

    Its fields are its options. pydantic turns them into the plain data that a witness stores and that seeds
    Hypothesis. `policies` holds the policies that the caller requires.
    """

    kind: ClassVar[str]

    accepts: Accepts = field(default_factory=Accepts)
    policies: dict[str, str] = field(default_factory=dict)

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @property
    @abstractmethod
    def inputs(self) -> Inputs: ...

    @property
    def parts(self) -> Parts:
        """The optional parts that this check has: a sweep, large inputs, policies and a diagnoser."""
        return Parts()

    @abstractmethod
    def returns(self, sample: Sample) -> list[Returned]:
        """The tensors that the kernel must return."""

    @abstractmethod
    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterable[Comparison]: ...

    def call(self, sample: Sample, terms: Terms) -> Call:
        """The sample as the kernel receives it."""
        return Call(sample.operands, sample.scalars)


@cache
def _adapter(kind: str) -> TypeAdapter[Check]:
    return TypeAdapter(KINDS[kind])


def options_of(check: Check) -> dict[str, Any]:
    options: dict[str, Any] = _adapter(check.kind).dump_python(check, mode="json")
    return options


def check_from(kind: str, options: Mapping[str, Any]) -> Check:
    return _adapter(kind).validate_python(options)
