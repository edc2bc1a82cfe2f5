"""What a kernel must do on one set of inputs: its results, what it writes, and its gradients."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from conformance.arguments.tensors import bits_of
from conformance.core.errors import InputError
from conformance.ops.derived.arguments import CallArguments, assembled, contents_of
from conformance.ops.derived.exact_run import Formula, Results
from conformance.ops.derived.judge.oracle import Oracle
from conformance.ops.derived.noise.backward_run import Backward, as_activation, incoming_gradient
from conformance.ops.derived.noise.precision import WITHOUT_ROUNDING, Freedoms
from conformance.ops.derived.outputs import as_real
from conformance.ops.derived.outside import Held, Outside, parameters_of, with_values
from conformance.ops.derived.signature import Signature, incoming_name, later_name
from conformance.ops.derived.tracing.costs import Meter
from conformance.ops.derived.tracing.isolation import address_of
from conformance.ops.derived.tracing.plain_run import Produced, Rehearsal, rehearse, require_inputs_intact, settled
from conformance.ops.derived.tracing.results import Path, ResultName, results_in
from conformance.skus.registry import Sku

_CHECKSUMMED = 4096
Tensors = Mapping[str, torch.Tensor]


def no_counterpart(verb: str, name: str) -> str:
    return (
        f"the reference {verb} {name}, which is none of its arguments, and the kernel's counterpart cannot be found. "
        "Pass it to both as an argument, or give the kernel a tensor with the same shape and the same name or values"
    )


@dataclass(frozen=True)
class Setup:
    """What all the inputs of one check share."""

    reference: Callable[..., Any]
    sku: Sku
    freedoms: Freedoms
    outside: Outside
    seed: int = 0
    formula: Formula = field(default_factory=Formula)


@dataclass
class Task:
    """One set of inputs, and what the kernel must return for it."""

    setup: Setup
    arguments: CallArguments
    # Whether what the reference writes counts among the results.
    writes_are_results: bool = True
    with_gradients: bool = False
    # The incoming gradients, if the caller chose them. With `is_expanded` each has one value, as after `y.sum()`.
    given_gradients: Sequence[torch.Tensor] | None = None
    is_expanded: bool = False
    # The arguments of another forward call, which the kernel gets before its backward pass.
    later: CallArguments | None = None
    # Other values for the weights of the reference's modules, and so for the kernel's.
    weights: Mapping[Held, torch.Tensor] = field(default_factory=dict)
    # Whether the reference is known to keep no state.
    is_settled: bool = False
    # Whether only the gradients are judged, since the caller already has them.
    only_gradients: bool = False
    # Whether a verdict gives its figures, as it does for the fixed inputs but not for a sweep.
    is_measured: bool = True
    # Whether its values are harder than those that the user draws, and its sizes for the end of a message.
    is_harder: bool = False
    where: str = ""
    # Makes what counts the work of a plain call of the reference, and limits it.
    meter: Callable[[], Meter] = Meter
    # Whether that call keeps what the reference writes to its inputs.
    keeps_writes: bool = False
    # In an exact task, what runs the kernel again with the errors of float32, given a seed.
    with_noise: Callable[[int], Results] | None = field(default=None, init=False)
    # The outputs that were judged last, and their judgements.
    latest: tuple[Sequence[Any], list[Any]] = field(default_factory=lambda: ((), []), init=False)

    @property
    def is_exact(self) -> bool:
        return self.setup.freedoms.is_exact

    @property
    def _inputs(self) -> list[Any]:
        return [dict(self.arguments.tensors)]

    @property
    def _buffers(self) -> list[Held]:
        return self.setup.outside.buffers if self.writes_are_results else []

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """The surroundings of each call of the reference. Its modules have this task's weights, and stay unchanged."""
        try:
            with with_values([(held.tensor, values) for held, values in self.weights.items()]):
                yield
        finally:
            for held in self._buffers:
                held.put_back()

    def _produced(self, by_name: Tensors) -> Produced:
        """Calls the reference. The result has what it returns, and what it assigns to a part of an argument."""
        structure = self.arguments.structure
        args, kwargs = assembled(structure, by_name, self.arguments.objects)
        before = contents_of(structure, args, kwargs) if self.writes_are_results else {}
        produced: Produced = {}
        produced.update(results_in(self.setup.reference(*args, **kwargs), "the reference's result").items())
        for name, value in contents_of(structure, args, kwargs).items() if self.writes_are_results else ():
            if value is not before.get(name) and (isinstance(value, torch.Tensor) or value != before.get(name)):
                produced[name] = torch.as_tensor(value)
        return produced | {held.name: held.current for held in self._buffers if held.current is not held.tensor}

    def _with_leaves(self, by_name: Tensors) -> Tensors:
        return {**by_name, **{name: as_activation(by_name[name].requires_grad_()) for name in self.leaf_names}}

    def _rehearsed(self, by_name: Tensors) -> Produced:
        with self._own_state(), torch.set_grad_enabled(self.with_gradients):
            return self._produced(self._with_leaves(by_name))

    @cached_property
    def rehearsal(self) -> Rehearsal:
        known = [held.tensor for held in self.setup.outside.of_the_reference] if self.with_gradients else []

        def call() -> Rehearsal:
            return rehearse(
                self._rehearsed, self._inputs, meter=self.meter(), known=known, keeps_writes=self.keeps_writes
            )

        return call() if self.is_settled else settled(call)

    def require_inputs_intact(self, actual: Sequence[torch.Tensor]) -> None:
        require_inputs_intact(actual, self._rehearsed, self._inputs, self.rehearsal)

    @property
    def checksum(self) -> int:
        """Of the start of each input, which tells reports whether two runs had the same inputs."""
        given = [tensor for tensor in self.arguments.tensors.values() if tensor.numel()]
        starts = [tensor[(0,) * (tensor.ndim - 1)].reshape(-1)[:_CHECKSUMMED] for tensor in given]
        return zlib.crc32(b"".join(bits_of(as_real(start)).tobytes() for start in starts))

    @property
    def paths(self) -> list[Path]:
        """Of the tensors that the reference returns."""
        return [key for key in self.rehearsal.results if isinstance(key, tuple)]

    @cached_property
    def used(self) -> set[int]:
        """The addresses of the caller's tensors that the reference reads or writes."""
        return {address_of(tensor) for tensor in (*self.rehearsal.touched, *self.rehearsal.weights)}

    @cached_property
    def weights_in_use(self) -> list[Held]:
        """The tensors that the reference reads without being passed them, as far as they can be named."""
        return [held for held in self.setup.outside.of_the_reference if self._address(held) in self.used]

    def _address(self, held: Held) -> int:
        return address_of(self.weights.get(held, held.tensor))

    def twin(self, held: Held) -> Held | None:
        return self.setup.outside.twin(held, self.weights_in_use)

    @cached_property
    def written_outside(self) -> list[Held]:
        """What the reference writes although it is no argument, such as the statistics of a batch norm."""
        if not self.writes_are_results:
            return []
        rehearsal, outside = self.rehearsal, self.setup.outside
        addresses = rehearsal.written - {0, *map(address_of, self.arguments.tensors.values())}
        found = [held for held in outside.of_the_reference if self._address(held) in addresses]
        unnamed = addresses - set(map(self._address, found))
        others = {address_of(tensor): tensor for tensor in rehearsal.touched if address_of(tensor) in unnamed}
        found += map(Held.unnamed, others.values())
        found += [held for held in self._buffers if held.name in rehearsal.results and held not in found]
        # A buffer that it only fills and returns is judged as that result.
        found = [held for held in found if held.tensor.data_ptr() not in rehearsal.places or held.slot]
        for held in found:
            if not (self.twin(held) or outside.is_shared(held)):
                raise InputError(no_counterpart("writes", held.name) + ". If it is only scratch, allocate it there")
        return found

    @cached_property
    def written(self) -> dict[str, torch.Tensor]:
        """For all that the reference writes or assigns, a tensor of its shape and dtype."""
        rehearsal = self.rehearsal
        addresses = rehearsal.written if self.writes_are_results else ()
        inputs = self.arguments.tensors.items()
        found = {name: tensor for name, tensor in inputs if tensor.numel() and address_of(tensor) in addresses}
        found |= {key: tensor for key, tensor in rehearsal.results.items() if isinstance(key, str)}
        return found | {held.name: held.tensor for held in self.written_outside}

    def _results(self, by_name: Tensors) -> list[torch.Tensor]:
        with self._own_state():
            produced = self._produced(by_name)
            stored = {**by_name, **{held.name: held.tensor.detach() for held in self.written_outside}}
        returned = [tensor for key, tensor in produced.items() if isinstance(key, tuple)]
        return [*returned, *(produced.get(name, stored.get(name, like)) for name, like in self.written.items())]

    @cached_property
    def forward(self) -> Oracle:
        rehearsal, setup = self.rehearsal, self.setup
        expected = [*(rehearsal.results[path] for path in self.paths), *self.written.values()]
        if not expected:
            raise InputError("the reference returns no tensor and writes none, so there is nothing to check")
        names = [*ResultName.returned(self.paths), *map(ResultName.written, self.written)]
        return Oracle(self._results, self._inputs, setup.sku, setup.freedoms, expected, names, rehearsal.touched)

    @cached_property
    def leaf_names(self) -> list[str]:
        """Of the inputs that require a gradient."""
        tensors = self.arguments.tensors if self.with_gradients else {}
        return [name for name, tensor in tensors.items() if tensor.requires_grad]

    @cached_property
    def parameters(self) -> dict[str, Held]:
        """The other tensors whose gradients are judged: those of the reference's module, and any that it reaches."""
        if not self.with_gradients:
            return {}
        self.arguments.require_plain_leaves()
        declared = list(parameters_of(self.setup.reference).values())
        order = {id(tensor): place for place, tensor in enumerate(declared)}
        found = self.setup.outside.held([*declared, *self.rehearsal.weights])
        named: dict[str, Held] = {}
        for held in sorted(found, key=lambda held: order.get(id(held.tensor), len(order))):
            is_taken = held.name in named or held.name in self.leaf_names
            named[f"{held.name} ({len(named) + 1})" if is_taken else held.name] = held
        return named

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
            gradients = [incoming_gradient(result, self.setup.seed + number) for number, result in enumerate(results)]
            return [each.new_ones(()).expand(each.shape) for each in gradients] if self.is_expanded else gradients
        shapes = [[list(tensor.shape) for tensor in side] for side in (self.given_gradients, results)]
        if shapes[0] != shapes[1]:
            raise InputError("grad_outputs has the shapes {}, but the results with a gradient have {}".format(*shapes))
        return [gradient.detach() for gradient in self.given_gradients]

    @cached_property
    def backward(self) -> Oracle:
        weights = [held.tensor for held in self.parameters.values()]

        def leaves(inputs: Sequence[Any]) -> list[torch.Tensor]:
            return [*(inputs[0][name].requires_grad_() for name in self.leaf_names), *weights]

        def forward(by_name: Tensors) -> list[torch.Tensor]:
            return list(self._produced(self._with_leaves(by_name)).values())

        def gradients(inputs: Sequence[Any], incoming: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            with self._own_state():
                return Backward(forward, self.differentiated, leaves)(inputs, incoming)

        # A gradient has the type of the kernel's own weight.
        expected = [self.arguments.tensors[name] for name in self.leaf_names]
        expected += [(self.twin(held) or held).tensor for held in self.parameters.values()]
        names = [ResultName.gradient(name) for name in (*self.leaf_names, *self.parameters)]
        setup, inputs = self.setup, [self._inputs, self.incoming]
        return Oracle(
            gradients, inputs, setup.sku, setup.freedoms, expected, names, self.rehearsal.touched, self.forward
        )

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
        """All that a call of the kernel needs, by name."""
        found = dict(self.arguments.tensors)
        found |= zip(map(incoming_name, self.differentiated), self.incoming, strict=True)
        found |= {held.name: values for held, values in self.weights.items()}
        return found | {later_name(name): tensor for name, tensor in (self.later.tensors if self.later else {}).items()}

    @cached_property
    def signature(self) -> Signature:
        inputs = self.arguments.tensors
        places = {inputs[name].data_ptr(): name for name in self.written if name in inputs}
        results = [pair for oracle in self.oracles for pair in zip(oracle.names, oracle.expected, strict=True)]
        return Signature(
            results=[(name, list(as_real(like).shape)) for name, like in results],
            call=dict(self.arguments.structure),
            inputs=list(self.tensors),
            paths=self.paths,
            written=list(self.written),
            handed_back=[places.get(place) for place in self.rehearsal.places[: len(self.paths)]],
            leaves=self.leaf_names,
            parameters=list(self.parameters),
            differentiated=self.differentiated,
            written_outside=[held.name for held in self.written_outside],
            weights=[held.name for held in self.weights],
            later_call=dict(self.later.structure) if self.later else None,
            is_exact=self.is_exact,
        )

    def expanded(self) -> "Task":
        """The same, with the incoming gradient that `y.sum()` sends."""
        other = replace(self, is_expanded=True, is_measured=False)
        other.rehearsal, other.forward = self.rehearsal, self.forward
        return other

    def exactly(self) -> "Task":
        """The same for a kernel that is run without rounding."""
        other = replace(self, setup=replace(self.setup, freedoms=WITHOUT_ROUNDING), is_measured=False)
        other.rehearsal = self.rehearsal
        return other

    def with_later_call(self, later: CallArguments | None) -> "Task":
        """The same right answers, so the two share what is known of those."""
        other = replace(self, later=later)
        other.rehearsal, other.forward, other.backward = self.rehearsal, self.forward, self.backward
        other.latest = self.latest
        return other

    def forget(self) -> None:
        """Frees the estimates, which are many times as large as the inputs."""
        self.latest, self.with_noise = ((), []), None
        for name in ("forward", "backward"):
            if name in vars(self):
                getattr(self, name).forget()
