"""The ways in which one set of values is passed to a kernel: as views, and around a backward pass."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from conformance.core.errors import InputError
from conformance.engine.parts import VIEWS, Form, Inputs
from conformance.engine.samples import Data, Layout, Operand, Sample
from conformance.ops.derived.arguments import CallArguments, operand_of, root_of
from conformance.ops.derived.inputs.keys import VIEW_LAYOUTS, BuiltKey, Recipe, built
from conformance.ops.derived.inputs.tried import Tried
from conformance.ops.derived.signature import INCOMING
from conformance.ops.derived.task import Setup, Task

_VECTOR_BYTES = 16
_LATER_CALL = Form(
    "a forward call between another and its backward pass",
    "",
    None,
    may_refuse=False,
    only="only when another forward call comes before the backward pass, as in a model of two layers. "
    "The backward pass reads something that the calls share",
)


def _aligned(layout: Layout, operand: Operand) -> Layout:
    """A view of a real tensor keeps the alignment that a vector load needs, and a GPU faults on any other."""
    elements = max(_VECTOR_BYTES // operand.bits.itemsize, layout.pad, layout.offset)
    pad, offset = (elements if given else 0 for given in (layout.pad, layout.offset))
    return replace(layout, pad=pad, offset=offset, on_host=operand.layout.on_host)


def named_inputs(keyword: str, given: Collection[int | str], task: Task, others: Sequence[str]) -> list[str]:
    """The names of the inputs that a keyword lists by position or by name."""
    structure = task.arguments.structure
    positional = dict(enumerate(structure["names"]))
    known = [*positional.values(), *structure["kwargs"], *task.arguments.tensors, *others]
    listed = [positional.get(entry, entry) if isinstance(entry, int) else entry for entry in given]
    if unknown := [entry for entry in listed if entry not in (*known, *map(root_of, known))]:
        raise InputError(f"{keyword} has {unknown[0]!r}, but the inputs are {', '.join(dict.fromkeys(known))}")
    return listed


@dataclass
class TaskInputs(Inputs):
    """What the inputs of both kinds share. `contiguous` is True, or names the inputs that never come as views."""

    setup: Setup
    device: str
    contiguous: bool | Collection[int | str]
    tried: Tried = field(default_factory=Tried, init=False)

    def sample_of(self, key: BuiltKey, axes: Mapping[str, int | tuple[str, int]]) -> Sample:
        operands = {name: operand_of(tensor, self.device) for name, tensor in key.task.tensors.items()}
        recipe, circumstances = key.recipe, []
        if recipe.view and recipe.view[0] in operands:
            name, words = recipe.view
            operands[name] = operands[name].laid_out(_aligned(VIEW_LAYOUTS[words], operands[name]))
            circumstances.append(f"with {name} as {words}")
        circumstances += ["with the incoming gradient of a sum"] * recipe.is_expanded
        circumstances += ["with another forward call before the backward pass"] * recipe.has_a_later_call
        name = ", ".join(filter(None, [key.title, *circumstances]))
        return Sample(name or "the inputs from make", operands, data=Data.GIVEN, axes=axes, source=key)

    def called(self, sample: Sample, recipe: Recipe) -> Sample:
        """The values of a sample that is called plainly, called as the recipe says."""
        key = built(sample)
        task = key.task.expanded() if recipe.is_expanded and not key.rows else key.task
        if recipe.has_a_later_call:
            task = task.with_later_call(self.later_arguments(sample, recipe))
        other = key.with_task(task, recipe)
        return replace(self.sample_of(other, sample.axes), conditions=sample.conditions)

    def exactly(self, sample: Sample) -> Sample:
        """The same input, for a kernel that is run without rounding."""
        key = built(sample)
        recipe = replace(key.recipe, is_exact=True)
        return replace(sample, source=BuiltKey(key.task.exactly(), key.title, recipe, key.harder, key.outside))

    def for_the_exact_run(self) -> Iterator[Sample]:
        """The inputs on which the formula is compared, until one shows that it differs or cannot be."""
        formula = self.setup.formula
        for sample in self._plain_samples() if not formula.obstacle or formula.is_required else ():
            yield self.exactly(sample)
            if formula.obstacle or formula.difference:
                return

    @abstractmethod
    def _plain_samples(self) -> Iterator[Sample]: ...

    def _plainly(self, sample: Sample) -> Sample:
        return replace(self.sample_of(built(sample).plain, sample.axes), conditions=sample.conditions)

    def later_arguments(self, sample: Sample, recipe: Recipe) -> CallArguments:
        """Other values of the same shapes. Integers may be indices, so they stay."""

        def other(tensor: torch.Tensor) -> torch.Tensor:
            values = tensor.detach()
            if not values.is_floating_point() or values.element_size() == 1:
                return values
            return values.flatten().roll(values.numel() // 2 + 1).view(values.shape) / 2

        arguments = built(sample).task.arguments
        hosts = arguments.structure.get("hosts", ())
        return replace(
            arguments, tensors={name: x if name in hosts else other(x) for name, x in arguments.tensors.items()}
        )

    def _takes_views(self, task: Task, name: str) -> bool:
        if name in (*task.arguments.structure.get("hosts", ()), *task.arguments.enclosed):
            return False  # another input, or the module or the wrapper around it, relies on its strides
        if isinstance(self.contiguous, bool):
            return not self.contiguous
        listed = named_inputs("contiguous_only", self.contiguous, task, [*task.tensors, INCOMING])
        return name not in listed and root_of(name) not in listed

    def views_of(self, sample: Sample) -> Iterator[Recipe]:
        """One input at a time. Few kernels take a stride for a vector, so one only gets an offset.

        An input that was made as a view keeps the strides that it has.
        """
        key = built(sample)
        for name, operand in sample.operands.items():
            is_contiguous = operand.layout.is_contiguous(operand.shape)
            is_an_input = name not in key.signature.weights
            if operand.bits.size > 1 and is_contiguous and is_an_input and self._takes_views(key.task, name):
                for words, layout in VIEW_LAYOUTS.items():
                    if layout.offset or len(operand.shape) > 1:
                        yield replace(key.recipe, view=(name, words))

    def backward_passes_of(self, sample: Sample) -> Iterator[Recipe]:
        key = built(sample)
        task = key.task
        has_rows = any(gradient.numel() > 1 for gradient in task.incoming)
        if has_rows and task.given_gradients is None and self._takes_views(task, INCOMING):
            yield replace(key.recipe, is_expanded=True)
        if task.with_gradients:
            yield replace(key.recipe, has_a_later_call=True)

    def forms(self, sample: Sample) -> Iterator[Form]:
        if not isinstance(sample.source, BuiltKey):
            return
        recipe = sample.source.recipe

        def plain() -> Sample:
            return self._plainly(sample)

        def other_views() -> Iterator[Sample]:
            usual = plain()
            recipes = [*self.views_of(usual), *(each for each in self.backward_passes_of(usual) if each.is_expanded)]
            return (self.called(usual, other) for other in recipes)

        if recipe.view:
            name, traits = root_of(recipe.view[0]), VIEW_LAYOUTS[recipe.view[1]].traits
            yield Form(VIEWS, "contiguous_only", plain, frozenset(traits), (name,), other_views)
        if recipe.is_expanded:
            # No caller of a backward pass can avoid the gradient of a sum.
            yield Form(
                VIEWS, "contiguous_only", plain, frozenset(["expanded"]), (INCOMING,), other_views, may_refuse=False
            )
        if recipe.has_a_later_call:
            yield replace(_LATER_CALL, plain=plain)


@dataclass
class GivenInputs(TaskInputs):
    """The caller's own inputs, as they are and as views."""

    task: Task

    @cached_property
    def _sample(self) -> Sample:
        return self.sample_of(BuiltKey(self.task, "the given inputs", Recipe()), {})

    def _plain_samples(self) -> Iterator[Sample]:
        yield self._sample

    def fixed(self, depth: str) -> Iterator[Sample]:
        sample = self._sample
        yield sample
        for recipe in (*self.views_of(sample), *self.backward_passes_of(sample)):
            yield self.called(sample, recipe)
