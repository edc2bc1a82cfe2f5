"""How any kernel is called and what it must return, as the plain data that a witness stores."""

from dataclasses import dataclass, field
from typing import Any

from conformance.ops.derived.tracing.results import Path, ResultName

# The name of the incoming gradients, among the inputs.
INCOMING = "grad_outputs"
# The end of the name of each input of a later call.
LATER = " of the later call"


def incoming_name(number: int) -> str:
    return f"{INCOMING}[{number}]"


def later_name(name: str) -> str:
    return name + LATER


@dataclass(frozen=True)
class Signature:
    """The form of one call. Without `call`, only the results are known, and no kernel can be called."""

    # The name and the shape of all that is judged: what is returned, what is written, and then the gradients.
    results: list[tuple[ResultName, list[int]]]
    # The structure of the arguments, as `CallArguments` has it.
    call: dict[str, Any] | None = None
    # The names of the operands.
    inputs: list[str] = field(default_factory=list)
    # Where each tensor lies in what the reference returns.
    paths: list[Path] = field(default_factory=list)
    # The inputs that the reference writes, and for each returned tensor, which of those it is, if any.
    written: list[str] = field(default_factory=list)
    handed_back: list[str | None] = field(default_factory=list)
    # The inputs and the other tensors whose gradients are judged.
    leaves: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    # The numbers of the returned tensors that get an incoming gradient.
    differentiated: list[int] = field(default_factory=list)
    # Of `written`, those that the kernel reaches without being passed them.
    written_outside: list[str] = field(default_factory=list)
    # The inputs that hold other values for the weights of a module.
    weights: list[str] = field(default_factory=list)
    # The structure of another call, which comes between the forward pass and the backward pass.
    later_call: dict[str, Any] | None = None
    # Of the inputs, where they are not among the operands.
    checksum: int = 0
    # Whether the kernel is run without rounding.
    is_exact: bool = False
