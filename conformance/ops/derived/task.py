"""What a kernel must do on one set of inputs: its results, the inputs that it writes, and its gradients."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from conformance.arguments.tensors import bits_of
from conformance.core.errors import InputError
from conformance.ops.derived.arguments import CallArguments, assembled
from conformance.ops.derived.judge.oracle import Oracle
from conformance.ops.derived.noise.backward_run import Backward, as_activation, incoming_gradient
from conformance.ops.derived.noise.precision import Freedoms
from conformance.ops.derived.outputs import as_real
from conformance.ops.derived.signature import Signature, incoming_name
from conformance.ops.derived.tracing.isolation import address_of
from conformance.ops.derived.tracing.plain_run import Rehearsal, rehearse, require_inputs_intact, settled
from conformance.ops.derived.tracing.results import ResultName, results_in
from conformance.skus.registry import Sku

# A backward pass does about twice the work of the forward one, and its runs repeat that too.
_WORK_WITH_GRADIENTS = 4
# A reference with a matmul always needs its noisy runs, so each of its operations costs this many times more.
_OPERATIONS_WITH_PRODUCTS = 2
_CHECKSUMMED = 4096


def parameters_of(function: object, objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those that require a gradient, of the module that a function is or belongs to, and of any among its arguments."""
    function = getattr(function, "func", function)
    own = getattr(function, "__self__", function)
    modules = {"": getattr(own, "_orig_mod", own)} | {f"{name}.": value for name, value in objects.items()}
    return {
        prefix + name: parameter
        for prefix, module in modules.items()
        if isinstance(module, torch.nn.Module)
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }


@dataclass(frozen=True)
class Setup:
    """What all the inputs of one check share. `parameters` has those of a kernel that is a module."""

    reference: Callable[..., Any]
    sku: Sku
    freedoms: Freedoms
    parameters: Mapping[str, torch.Tensor] = field(default_factory=dict)


@dataclass
class Task:
    """One set of inputs, and what the kernel must return for it.

    With `writes_are_results`, an input that the reference writes counts as a result.

    `given_gradients` are the incoming ones, if the caller chose them. With `is_expanded` each has one value, as after
    `y.sum()`. `is_settled` says that the reference is known to keep no state.
    """

    setup: Setup
    arguments: CallArguments
    writes_are_results: bool = True
    with_gradients: bool = False
    given_gradients: Sequence[torch.Tensor] | None = None
    is_expanded: bool = False
    is_settled: bool = False
    # Whether only the gradients are judged, since the caller already has them.
    only_gradients: bool = False
    # Whether a verdict gives its figures, as it does for the fixed inputs but not for a sweep.
    is_measured: bool = True
    # Whether its values are harder than those that the user draws, and its sizes for the end of a message.
    is_harder: bool = False
    where: str = ""
    # The outputs that were judged last, and their judgements.
    latest: tuple[Sequence[Any], list[Any]] = field(default_factory=lambda: ((), []), init=False)

    def _call(self, by_name: Mapping[str, torch.Tensor], objects: Mapping[str, Any]) -> Any:
        args, kwargs = assembled(self.arguments.structure, by_name, objects)
        return self.setup.reference(*args, **kwargs)

    @property
    def _inputs(self) -> list[Any]:
        return [dict(self.arguments.tensors), dict(self.arguments.objects)]

    def _rehearsed(self, by_name: Mapping[str, torch.Tensor], objects: Mapping[str, Any]) -> Any:
        with torch.set_grad_enabled(self.with_gradients):
            return self._differentiable(by_name, objects)

    def _differentiable(self, by_name: Mapping[str, torch.Tensor], objects: Mapping[str, Any]) -> Any:
        activations = {name: as_activation(by_name[name].requires_grad_()) for name in self.leaf_names}
        return self._call({**by_name, **activations}, objects)

    @cached_property
    def rehearsal(self) -> Rehearsal:
        return (rehearse if self.is_settled else settled)(self._rehearsed, self._inputs)

    def require_inputs_intact(self, actual: Sequence[torch.Tensor]) -> None:
        require_inputs_intact(actual, self._rehearsed, self._inputs, self.rehearsal)

    @property
    def work(self) -> tuple[int, int]:
        """The elements that go into and come out of the reference's operations, and the number of those."""
        times = _WORK_WITH_GRADIENTS if self.with_gradients else 1
        elements = self.rehearsal.work + sum(tensor.numel() for tensor in self.arguments.tensors.values())
        operations = len(self.rehearsal.trace) * (_OPERATIONS_WITH_PRODUCTS if self.rehearsal.has_products else 1)
        return times * elements, times * operations

    @property
    def checksum(self) -> int:
        """Of the start of each input, which tells reports whether two runs had the same inputs."""
        given = [tensor for tensor in self.arguments.tensors.values() if tensor.numel()]
        starts = [tensor[(0,) * (tensor.ndim - 1)].reshape(-1)[:_CHECKSUMMED] for tensor in given]
        return zlib.crc32(b"".join(bits_of(as_real(start)).tobytes() for start in starts))

    @cached_property
    def written(self) -> list[str]:
        addresses = self.rehearsal.written if self.writes_are_results else ()
        tensors = self.arguments.tensors
        return [name for name, tensor in tensors.items() if tensor.numel() and address_of(tensor) in addresses]

    def _results(self, by_name: Mapping[str, torch.Tensor], objects: Mapping[str, Any]) -> list[torch.Tensor]:
        returned = results_in(self._call(by_name, objects), "the reference's result")
        return [*returned.values(), *(by_name[name] for name in self.written)]

    @cached_property
    def forward(self) -> Oracle:
        rehearsal, tensors = self.rehearsal, self.arguments.tensors
        expected = [*rehearsal.results.values(), *(tensors[name] for name in self.written)]
        if not expected:
            raise InputError("the reference returns no tensor and writes none, so there is nothing to check")
        names = [*ResultName.returned(list(rehearsal.results)), *map(ResultName.written, self.written)]
        setup = self.setup
        return Oracle(self._results, self._inputs, setup.sku, setup.freedoms, expected, names, rehearsal.touched)

    @cached_property
    def leaf_names(self) -> list[str]:
        """Of the inputs that require a gradient."""
        tensors = self.arguments.tensors if self.with_gradients else {}
        return [name for name, tensor in tensors.items() if tensor.requires_grad]

    @cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        """The reference's. A plain function is taken to use those of the kernel's module."""
        if not self.with_gradients:
            return {}
        found = parameters_of(self.setup.reference, self.arguments.objects)
        return found if parameters_of(self.setup.reference, {}) else {**self.setup.parameters, **found}

    @property
    def differentiated(self) -> list[int]:
        """The numbers of the results that depend on an input which requires a gradient."""
        return self.rehearsal.differentiable if self.with_gradients else []

    @cached_property
    def incoming(self) -> list[torch.Tensor]:
        results = [self.forward.expected[number] for number in self.differentiated]
        if self.with_gradients and not results:
            raise InputError("no result of the reference depends on a tensor that requires a gradient")
        if self.given_gradients is None:
            gradients = list(map(incoming_gradient, results, range(len(results))))
            return [each.new_ones(()).expand(each.shape) for each in gradients] if self.is_expanded else gradients
        shapes = [[list(tensor.shape) for tensor in side] for side in (self.given_gradients, results)]
        if shapes[0] != shapes[1]:
            raise InputError("grad_outputs has the shapes {}, but the results with a gradient have {}".format(*shapes))
        return [gradient.detach() for gradient in self.given_gradients]

    @cached_property
    def backward(self) -> Oracle:
        def leaves(inputs: Sequence[Any]) -> list[torch.Tensor]:
            return [*(inputs[0][name].requires_grad_() for name in self.leaf_names), *self.parameters.values()]

        wanted = {name: self.arguments.tensors[name] for name in self.leaf_names} | self.parameters
        names = [ResultName.gradient(name) for name in wanted]
        function, inputs = Backward(self._differentiable, self.differentiated, leaves), [self._inputs, self.incoming]
        setup, touched = self.setup, self.rehearsal.touched
        return Oracle(function, inputs, setup.sku, setup.freedoms, list(wanted.values()), names, touched, self.forward)

    @property
    def oracles(self) -> list[Oracle]:
        if not self.with_gradients:
            return [self.forward]
        return [self.backward] if self.only_gradients else [self.forward, self.backward]

    @property
    def has_a_call(self) -> bool:
        """Whether a kernel could be called on its inputs to give what is judged."""
        return not self.only_gradients

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The inputs and the incoming gradients, by name."""
        return {
            **self.arguments.tensors,
            **dict(zip(map(incoming_name, self.differentiated), self.incoming, strict=True)),
        }

    @cached_property
    def signature(self) -> Signature:
        places = {self.arguments.tensors[name].data_ptr(): name for name in self.written}
        results = [pair for oracle in self.oracles for pair in zip(oracle.names, oracle.expected, strict=True)]
        return Signature(
            results=[(name, list(as_real(like).shape)) for name, like in results],
            call=dict(self.arguments.structure),
            inputs=list(self.tensors),
            paths=list(self.rehearsal.results),
            written=self.written,
            handed_back=[places.get(place) for place in self.rehearsal.places],
            leaves=self.leaf_names,
            parameters=list(self.parameters),
            differentiated=self.differentiated,
        )

    def expanded(self) -> "Task":
        """The same, with the incoming gradient that `y.sum()` sends."""
        other = replace(self, is_expanded=True, is_measured=False)
        other.rehearsal, other.forward = self.rehearsal, self.forward
        return other

    def forget(self) -> None:
        """Frees the estimates, which are many times as large as the inputs."""
        self.latest = (), []
        for name in ("forward", "backward"):
            if name in vars(self):
                getattr(self, name).forget()
