"""Calls any kernel on a sample's tensors, and collects its results, what it wrote, and its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from typing import Any

import torch

from conformance.arguments.tensors import as_plain, why_unreadable
from conformance.core.errors import InputError
from conformance.engine.harness import Call, Kernel, Tensors, Uncheckable
from conformance.engine.returned import CallFault, NotTensors, Returned
from conformance.engine.samples import Sample
from conformance.ops.derived.arguments import assembled, contents_of
from conformance.ops.derived.exact_run import Exactly, Formula, NotExact, Results
from conformance.ops.derived.noise.backward_run import as_activation, gradients_of
from conformance.ops.derived.outputs import as_real
from conformance.ops.derived.outside import (
    Held,
    common_ending,
    left_as_they_were,
    parameters_of,
    reachable,
    with_values,
)
from conformance.ops.derived.signature import LATER, Signature, incoming_name
from conformance.ops.derived.task import Task, no_counterpart
from conformance.ops.derived.tracing.graphs import differentiated_in
from conformance.ops.derived.tracing.results import paired, results_in


@dataclass(frozen=True)
class KernelCall(Call):
    """One call of any kernel. It follows the signature, so that a witness is called just as the check called it.

    A witness has no `task`, and so no objects among its arguments.
    """

    sample: Sample
    signature: Signature
    task: Task | None
    may_overwrite: bool = False
    seed: int = 0
    # Whether to raise Uncheckable for a weight that the results do not depend on.
    is_a_trial: bool = False

    def may_write(self, name: str) -> bool:
        return self.may_overwrite or name.removesuffix(LATER) in self.signature.written

    def arguments(self, tensors: Tensors, out: Sequence[torch.Tensor] = ()) -> tuple[list[Any], dict[str, Any]]:
        assert self.signature.call
        objects = self.task.arguments.objects if self.task else {}
        return assembled(self.signature.call, tensors, objects, copies_all=bool(self.signature.written))

    def outputs(self, sample: Sample, result: Any, expected: Sequence[Returned]) -> Sequence[torch.Tensor | None]:
        return [None if output is None else as_real(output) for output in result]

    def repeating(self) -> list[str]:
        drawn = [f"# check_kernel(..., seed={self.seed}) draws this input again."] if self.seed else []
        if self.signature.differentiated or self.signature.is_exact:
            # A plain call would show neither a gradient, nor a difference that only the exact run sees.
            hidden = ["# The difference shows only without rounding."] if self.signature.is_exact else []
            return ["print(conformance.replay(witness.path, fn, raises=False).diagnosis)", *hidden, *drawn]
        return ["print(fn(*witness.args, **witness.kwargs))", *drawn]

    def advice(self, fault: CallFault) -> str:
        if fault.what.startswith("changed its input"):
            return " The reference leaves it alone. If the kernel is meant to write there, pass may_overwrite=True."
        return ""

    def run(self, kernel: Kernel, tensors: Tensors, out: Sequence[torch.Tensor]) -> Results:
        if not self.signature.is_exact:
            return self._run(kernel, tensors)
        formula = self.task.setup.formula if self.task else Formula(is_required=True)
        try:
            results = self.run_exactly(kernel, tensors, how := Exactly())
        except NotExact as obstacle:
            formula.obstacle = str(obstacle)
            if formula.is_required:
                raise CallFault(self.sample, f"cannot be run without rounding, because {obstacle}") from None
            return []
        formula.doubt = next(iter(how.doubts), "")
        return results

    def run_exactly(self, kernel: Kernel, tensors: Tensors, how: Exactly) -> Results:
        """Nothing that it does to a tensor lasts."""

        def run(way: Exactly) -> Results:
            return way.run(partial(self._run, kernel), tensors, self.signature.weights)

        if self.task:
            self.task.with_noise = lambda seed: run(Exactly(seed=seed))
        return run(how)

    def _run(self, kernel: Kernel, tensors: Tensors) -> Results:
        signature = self.signature
        weights = [
            (held.tensor, tensors[name]) for name in signature.weights for held in self._candidates(kernel, name)
        ]
        state = {name: self._candidates(kernel, name) for name in signature.written_outside}
        with (
            with_values(weights),
            left_as_they_were([held for candidates in state.values() for held in candidates]) as before,
            torch.set_grad_enabled(bool(signature.differentiated)),
        ):
            leaves = {name: tensors[name].detach().requires_grad_() for name in signature.leaves}
            results, stored = self.forward(
                kernel, {**tensors, **{name: as_activation(leaves[name]) for name in leaves}}
            )
            stored |= {name: _the_one_written(candidates, before) for name, candidates in state.items()}
            kept = [*results, *map(stored.get, signature.written)]
            if signature.differentiated or state:
                # The backward pass may write to the same memory, and so does putting the state back.
                kept = [None if result is None else result.detach().clone() for result in kept]
            if signature.differentiated:
                kept += self._gradients(kernel, results, list(leaves.values()), tensors)
        return kept

    def forward(self, kernel: Kernel, tensors: Tensors) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
        """The results, and by name what the arguments hold afterwards."""
        args, kwargs = self.arguments(tensors)
        results = self._paired(kernel(*args, **kwargs), tensors)
        assert self.signature.call
        stored = {**tensors, **contents_of(self.signature.call, args, kwargs)} if self.signature.written else {}
        return results, {
            name: self._plain(torch.as_tensor(stored[name])) for name in self.signature.written if name in stored
        }

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.signature.is_exact else as_plain(tensor)

    def _paired(self, returned: Any, tensors: Tensors) -> list[torch.Tensor]:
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
        if self.signature.is_exact:
            return results
        if reason := next(filter(None, map(why_unreadable, results)), ""):
            raise CallFault(self.sample, f"returned {reason}")
        return list(map(as_plain, results))

    def _candidates(self, kernel: Kernel, name: str) -> list[Held]:
        """The tensors that may stand for the reference's one of this name in the kernel, the likeliest first."""
        if task := self.task:
            held = task.parameters.get(name) or next(
                held for held in (*task.weights, *task.written_outside) if held.name == name
            )
            return list(filter(None, [task.twin(held), held]))
        own = parameters_of(kernel)
        if name in self.signature.parameters and name not in own and len(own) == len(self.signature.parameters):
            return [Held(name, list(own.values())[self.signature.parameters.index(name)])]
        best = max(
            reachable(kernel), key=lambda held: (held.name == name, common_ending(held.name, name)), default=None
        )
        if best is None or not common_ending(best.name, name):
            raise Uncheckable(f"the saved call needs {name}, but the kernel has no tensor of that name")
        return [best]

    def _weights(self, kernel: Kernel, results: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """The kernel's own counterpart of each parameter, or None where its results do not depend on one."""
        candidates = {name: self._candidates(kernel, name) for name in self.signature.parameters}
        known = [held.tensor for found in candidates.values() for held in found]
        reached = set(map(id, differentiated_in(results, known))) if known else set()
        weights = []
        for name, found in candidates.items():
            weights.append(next((held.tensor for held in found if id(held.tensor) in reached), None))
            if weights[-1] is None and self.task:
                is_needed = any(found[-1].tensor is weight for weight in self.task.rehearsal.weights)
                is_unknown = len(found) == 1 and not self.task.setup.outside.is_shared(found[0])
                if is_needed and (is_unknown or self.is_a_trial):
                    raise Uncheckable(no_counterpart("differentiates", name))
        return weights

    def _gradients(
        self, kernel: Kernel, results: Sequence[torch.Tensor], leaves: list[torch.Tensor], tensors: Tensors
    ) -> list[torch.Tensor | None]:
        numbers = self.signature.differentiated
        incoming = [tensors[incoming_name(number)] for number in numbers]
        for number, gradient in zip(numbers, incoming, strict=True):
            if results[number].shape != gradient.shape:
                # The wrong shape is what the verdict will name.
                return [None] * (len(leaves) + len(self.signature.parameters))
            if not results[number].requires_grad:
                raise CallFault(
                    self.sample, f"returned result {number} with no gradient, where the reference's has one"
                )
        results = [results[number] for number in numbers]
        wanted = [*leaves, *self._weights(kernel, results)]
        if self.is_a_trial and not {*map(id, leaves)} & {*map(id, differentiated_in(results))} and leaves:
            raise Uncheckable("the results depend on none of the weights")
        present = [tensor for tensor in wanted if tensor is not None]
        later = self._later_call(kernel, tensors)
        found = iter(gradients_of(results, incoming, present) if present else ())
        del later
        gradients = [None if tensor is None else next(found) for tensor in wanted]
        return [None if gradient is None else self._plain(gradient).to_dense() for gradient in gradients]

    def _later_call(self, kernel: Kernel, tensors: Tensors) -> Any:
        """In a model, the next layer's forward pass comes before this one's backward pass."""
        if self.signature.later_call is None:
            return None
        later = {name.removesuffix(LATER): tensor for name, tensor in tensors.items() if name.endswith(LATER)}
        later |= {
            name: as_activation(later[name].detach().requires_grad_())
            for name in self.signature.leaves
            if name in later
        }
        objects = self.task.later.objects if self.task and self.task.later else {}
        args, kwargs = assembled(self.signature.later_call, later, objects)
        return kernel(*args, **kwargs)


def _the_one_written(candidates: Sequence[Held], before: dict[Held, torch.Tensor]) -> torch.Tensor:
    def is_same(held: Held) -> bool:
        now, then = held.current, before[held]
        return now.shape == then.shape and bool(((now == then) | ((now != now) & (then != then))).all())

    return next(filterfalse(is_same, candidates), candidates[0]).current


def differentiates_its_weights(task: Task) -> bool:
    """Whether the kernel has a backward pass for all the weights of the reference. It is called once to find out."""
    kernel: Any = task.setup.outside.kernel
    call = KernelCall({}, {}, Sample("a trial", {}), task.signature, task, is_a_trial=True)
    tensors = {name: tensor.detach().clone() for name, tensor in task.tensors.items()}
    try:
        call.run(kernel, tensors, ())
    except (CallFault, Uncheckable, RuntimeError):
        return False
    except Exception:  # a bug, which the check will meet again and report
        return True
    return True
