"""What every kind of check provides. The rest of the engine does everything else."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Protocol

import torch
from pydantic import TypeAdapter

from conformance.engine.accepts import Accepts
from conformance.engine.comparison import Comparison, Outputs, Terms
from conformance.engine.parts import Inputs, Parts
from conformance.engine.returned import Returned
from conformance.engine.samples import Operand, Sample

# Every kind of check that has been defined, by the name under which a witness stores it.
KINDS: dict[str, type["Check"]] = {}


class Harness(Protocol):
    """Makes a call that is more than `kernel(*args, **kwargs)` on a flat list of tensors."""

    def may_write(self, name: str) -> bool:
        """Whether the kernel may change the operand of this name."""

    def arguments(self, tensors: Mapping[str, torch.Tensor]) -> tuple[list[Any], dict[str, Any]]: ...

    def run(self, kernel: Any, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """The outputs as integer codes. Raises CallFault if they have the wrong form."""


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a kernel, by name. Each `Operand` among them becomes a tensor."""

    args: Mapping[str, Operand | None]
    kwargs: Mapping[str, Any]
    harness: Harness | None = None

    @property
    def operands(self) -> dict[str, Operand]:
        return {name: value for name, value in {**self.args, **self.kwargs}.items() if isinstance(value, Operand)}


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
