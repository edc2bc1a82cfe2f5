"""Calls any kernel on a sample's tensors, and collects its results, what it wrote, and its gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from conformance.arguments.tensors import why_unreadable
from conformance.core.errors import InputError
from conformance.engine.harness import Call, Kernel, Tensors, Uncheckable
from conformance.engine.returned import CallFault, NotTensors, Returned
from conformance.engine.samples import Sample
from conformance.ops.derived.arguments import assembled
from conformance.ops.derived.noise.backward_run import as_activation, gradients_of
from conformance.ops.derived.outputs import as_real
from conformance.ops.derived.signature import Signature, incoming_name
from conformance.ops.derived.task import Task, parameters_of
from conformance.ops.derived.tracing.isolation import address_of
from conformance.ops.derived.tracing.results import paired, results_in


@dataclass(frozen=True)
class KernelCall(Call):
    """One call of any kernel. It follows the signature, so that a witness is called just as the check called it.

    A witness has no `task`, and so no objects among its arguments.
    """

    sample: Sample
    signature: Signature
    task: Task | None
    may_overwrite: bool

    @property
    def _objects(self) -> Mapping[str, Any]:
        return self.task.arguments.objects if self.task else {}

    def may_write(self, name: str) -> bool:
        return self.may_overwrite or name in self.signature.written

    def arguments(self, tensors: Tensors, out: Sequence[torch.Tensor] = ()) -> tuple[list[Any], dict[str, Any]]:
        assert self.signature.call
        return assembled(self.signature.call, tensors, self._objects)

    def outputs(self, sample: Sample, result: Any, expected: Sequence[Returned]) -> Sequence[torch.Tensor | None]:
        return [None if output is None else as_real(output) for output in result]

    def repeating(self) -> list[str]:
        return ["print(fn(*witness.args, **witness.kwargs))"]

    def advice(self, fault: CallFault) -> str:
        if fault.what.startswith("changed its input"):
            return " The reference leaves it alone. If the kernel is meant to write there, pass may_overwrite=True."
        return ""

    def run(self, kernel: Kernel, tensors: Tensors, out: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        signature = self.signature
        with torch.set_grad_enabled(bool(signature.differentiated)):
            leaves = {name: tensors[name].detach().requires_grad_() for name in signature.leaves}
            args, kwargs = self.arguments({**tensors, **{name: as_activation(leaves[name]) for name in leaves}})
            results = self._paired(kernel(*args, **kwargs), tensors)
            # The backward pass and the next call may write to the same memory.
            own = {address_of(tensor) for tensor in tensors.values()}
            kept: list[torch.Tensor | None] = [
                result.detach().clone() if signature.differentiated or address_of(result) in own else result
                for result in (*results, *(tensors[name] for name in signature.written))
            ]
            if signature.differentiated:
                kept += self._gradients(results, [*leaves.values(), *self._parameters(kernel)], tensors)
        return kept

    def _paired(self, returned: Any, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """One of the two functions may hand back the inputs that it wrote, where the other returns nothing."""
        paths, handed_back = self.signature.paths, self.signature.handed_back
        if not paths:
            return []
        if returned is None and all(handed_back):
            return [tensors[name] for name in handed_back if name]
        try:
            results = paired(results_in(returned, "the kernel's result"), paths)
        except InputError as error:
            raise NotTensors(self.sample, f"returned something else than the reference: {error}") from None
        if reason := next(filter(None, map(why_unreadable, results)), ""):
            raise CallFault(self.sample, f"returned {reason}")
        return results

    def _parameters(self, kernel: Any) -> list[torch.Tensor]:
        """The kernel's own, by name or else in order. A plain function is taken to use the reference's."""
        names, task = self.signature.parameters, self.task
        own = parameters_of(kernel, self._objects)
        if task and not parameters_of(kernel, {}):
            own = task.parameters
        if own.keys() >= set(names):
            return [own[name] for name in names]
        if len(own) != len(names):
            raise Uncheckable(f"the kernel has the parameters {list(own)}, but the reference has {names}")
        return list(own.values())

    def _gradients(
        self, results: Sequence[torch.Tensor], wanted: list[torch.Tensor], tensors: Mapping[str, torch.Tensor]
    ) -> Sequence[torch.Tensor | None]:
        numbers = self.signature.differentiated
        incoming = [tensors[incoming_name(number)] for number in numbers]
        for number, gradient in zip(numbers, incoming, strict=True):
            if results[number].shape != gradient.shape:
                return [None] * len(wanted)  # the wrong shape is what the verdict will name
            if not results[number].requires_grad:
                raise CallFault(
                    self.sample, f"returned result {number} with no gradient, where the reference's has one"
                )
        gradients = gradients_of([results[number] for number in numbers], incoming, wanted)
        return [None if gradient is None else gradient.to_dense() for gradient in gradients]
