"""How a kernel is called on the tensors of a sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from conformance.core.errors import InputError
from conformance.engine.returned import CallFault, Returned, validated
from conformance.engine.samples import Operand, Sample

Kernel = Callable[..., Any]
Tensors = Mapping[str, torch.Tensor]


class Uncheckable(InputError):
    """A harness found during a call that the check cannot be made. That is no fault of the kernel."""


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a kernel, by name. Each `Operand` among them becomes a tensor.

    This class calls `kernel(*args, **kwargs)`. A check whose calls are more than that overrides its methods.
    """

    args: Mapping[str, Operand | None]
    kwargs: Mapping[str, Any]

    @property
    def operands(self) -> dict[str, Operand]:
        return {name: value for name, value in {**self.args, **self.kwargs}.items() if isinstance(value, Operand)}

    def may_write(self, name: str) -> bool:
        """Whether the kernel may change the operand of this name."""
        return False

    def arguments(self, tensors: Tensors, out: Sequence[torch.Tensor] = ()) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments. `out` has any buffers to pass under that name."""
        kwargs = {name: tensors.get(name, value) for name, value in self.kwargs.items()}
        if out:
            kwargs["out"] = tuple(out) if len(out) > 1 else out[0]
        return [tensors.get(name) for name in self.args], kwargs

    def run(self, kernel: Kernel, tensors: Tensors, out: Sequence[torch.Tensor]) -> Any:
        args, kwargs = self.arguments(tensors, out)
        result = kernel(*args, **kwargs)
        return kwargs["out"] if out else result

    def outputs(self, sample: Sample, result: Any, expected: Sequence[Returned]) -> Sequence[torch.Tensor | None]:
        """The tensors in what `run` gave. Raises CallFault if they have the wrong form."""
        return validated(sample, result, expected)

    def source(self, out: bool) -> str:
        """The call as Python source, with each tensor under its name."""
        args = [name if operand else "None" for name, operand in self.args.items()]
        kwargs = [
            f"{name}={name if isinstance(value, Operand) else repr(value)}" for name, value in self.kwargs.items()
        ]
        return f"fn({', '.join([*args, *kwargs, *(['out=out'] if out else [])])})"

    def repeating(self) -> list[str]:
        """Lines of Python that repeat the call from `witness`. Empty if a snippet may spell out the inputs instead."""
        return []

    def advice(self, fault: CallFault) -> str:
        """A sentence on how to say that what went wrong in this call is intended."""
        if fault.error is None:
            return ""
        return " If it is not meant to take such inputs, say which it takes with multiple_of, shapes or finite_only."
