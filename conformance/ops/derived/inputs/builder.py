"""The inputs of any kernel: the user's own, or those that `make` draws at many sizes and with harder values."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from hypothesis import strategies as st

from conformance.core.errors import InputError
from conformance.core.sizes import Shape
from conformance.engine.parts import VIEWS, Form, Inputs, Sweep
from conformance.engine.planner import Planner
from conformance.engine.samples import PLAIN, Data, Layout, Sample
from conformance.engine.shapes import Space
from conformance.ops.derived.arguments import CallArguments, operand_of, positional_names, without_overlaps
from conformance.ops.derived.inputs.sizes import Size, work_model
from conformance.ops.derived.inputs.values import AS_DRAWN, KINDS, drawing
from conformance.ops.derived.signature import INCOMING
from conformance.ops.derived.task import Setup, Task
from conformance.ops.derived.tracing.wide import is_float
from conformance.ops.derived.witness import TaskKey

# The kind of values counts as one more size, so that a trigger and a registry entry can name it.
_KINDS = Size.of("drawn_values", list(KINDS))
VALUES = replace(_KINDS, axis=replace(_KINDS.axis, is_a_size=False))
# The most work for one shape, and for the whole sweep. One unit takes about 15 ns and 10 bytes on a CPU.
_QUICK, _FULL = (40_000_000, 450_000_000), (450_000_000, 8_000_000_000)
# The fixed inputs and those of Hypothesis do this much work beyond that of the smallest shape.
_MODERATE = 500_000
# Even the smallest call costs a diagnosis this many, since the reference runs many times.
_COST_OF_A_CALL = 5
_VIEWS = {
    "a view of padded rows": Layout(pad=8),
    "a view with a storage offset": Layout(offset=8),
    "a transposed view": Layout(transposed=True),
    "a view of every second column": Layout(step=2),
}


@dataclass(frozen=True)
class Recipe:
    """How `make` drew a sample's values: which of its `draws` was made harder, and from which seed."""

    draw: int | None = None
    draws: int = 0
    seed: int = 0


class MadeKey(TaskKey):
    def __init__(self, task: Task, recipe: Recipe) -> None:
        super().__init__(task)
        self.recipe = recipe


def made(sample: Sample) -> MadeKey:
    assert isinstance(sample.source, MadeKey)
    return sample.source


@dataclass
class TaskInputs(Inputs):
    """What the inputs of both kinds share. `contiguous` is True, or names the inputs that never come as views."""

    setup: Setup
    device: str
    contiguous: bool | Collection[int | str]

    def sample_of(self, task: Task, name: str, recipe: Recipe, **fields: Any) -> Sample:
        operands = {name: operand_of(tensor, self.device) for name, tensor in task.tensors.items()}
        return Sample(name, operands, data=Data.GIVEN, source=MadeKey(task, recipe), **fields)

    def _takes_views(self, task: Task, name: str) -> bool:
        if name in task.arguments.structure.get("hosts", ()):
            return False  # another input is a view of it, and relies on its strides
        if isinstance(self.contiguous, bool):
            return not self.contiguous
        positional = positional_names(self.setup.reference, len(task.arguments.structure["args"]))
        known = [*positional, *task.arguments.structure["kwargs"], *task.tensors, INCOMING]
        listed = [positional[each] if each in range(len(positional)) else each for each in self.contiguous]  # type: ignore[index]
        if unknown := [each for each in listed if each not in known]:
            raise InputError(
                f"contiguous_only has {unknown[0]!r}, but the inputs are {', '.join(dict.fromkeys(known))}"
            )
        return name not in listed and name.partition("[")[0] not in listed

    def varied_in(self, sample: Sample) -> list[str]:
        """The inputs that may come as views. One that was made as a view keeps the strides that it has."""
        task = made(sample).task
        operands = {name: operand for name, operand in sample.operands.items() if operand.bits.size > 1}
        return [name for name, operand in operands.items() if operand.layout == PLAIN and self._takes_views(task, name)]

    def views_of(self, sample: Sample) -> Iterator[Sample]:
        """One input at a time. Few kernels take a stride for a vector, so one only gets an offset."""
        task = made(sample).task
        for name in self.varied_in(sample):
            for words, layout in _VIEWS.items():
                if layout.offset or len(sample[name].shape) > 1:
                    viewed = sample.with_operands(**{name: sample[name].laid_out(layout)})
                    yield replace(viewed, name=f"{sample.name}, with {name} as {words}")
        has_rows = any(gradient.numel() > 1 for gradient in task.incoming)
        if has_rows and task.given_gradients is None and self._takes_views(task, INCOMING):
            name = f"{sample.name}, with the incoming gradient of a sum"
            yield self.sample_of(task.expanded(), name, axes=sample.axes, recipe=made(sample).recipe)

    def forms(self, sample: Sample) -> Iterator[Form]:
        viewed = {name: operand for name, operand in sample.operands.items() if operand.layout.traits}
        viewed |= {name: operand for name, operand in sample.operands.items() if _is_expanded(name, operand.layout)}
        if viewed:
            plain = sample.with_operands(**{name: operand.laid_out(PLAIN) for name, operand in viewed.items()})
            names = list(dict.fromkeys(name.partition("[")[0] for name in viewed))
            yield Form(VIEWS, f"contiguous_only={names!r}".replace("'", '"'), lambda: plain)


def _is_expanded(name: str, layout: Layout) -> bool:
    return name.startswith(INCOMING) and 0 in (layout.given or ())


@dataclass
class GivenInputs(TaskInputs):
    """The caller's own inputs, as they are and as views."""

    task: Task

    @cached_property
    def _sample(self) -> Sample:
        return self.sample_of(self.task, "the given inputs", Recipe())

    @property
    def plain_layouts(self) -> Mapping[str, Layout]:
        return dict.fromkeys(self.varied_in(self._sample), PLAIN)

    def fixed(self, depth: str) -> Iterator[Sample]:
        yield self._sample
        yield from self.views_of(self._sample)


@dataclass
class MadeInputs(TaskInputs, Sweep):
    """A shape has a number for each of `sizes`, and last one for the kind of values."""

    make: Callable[..., Any]
    sizes: Sequence[Size]
    vary_values: bool
    _latest: Task | None = field(default=None, init=False)

    def _drawn(self, shape: Shape, draw: int | None, seed: int) -> tuple[CallArguments, int]:
        """The arguments, and how many normal draws went into them."""
        named = {size.axis.name: size.value(number) for size, number in zip(self.sizes, shape, strict=False)}
        try:
            with drawing(VALUES.value(shape[-1]), draw, seed, self.device) as mode:
                made = self.make(**named)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InputError(f"make raised {type(error).__name__}: {error}") from error
        if isinstance(made, Mapping):
            return CallArguments.of((), made, self.setup.reference), mode.draws
        if not isinstance(made, tuple | list | torch.Tensor):
            raise InputError(f"make must return a tuple of arguments or a dict of keywords, got {type(made).__name__}")
        return CallArguments.of(
            [made] if isinstance(made, torch.Tensor) else made, {}, self.setup.reference
        ), mode.draws

    def _spelled(self, shape: Shape) -> str:
        pairs = zip(self.sizes, shape, strict=False)
        return ", ".join(f"{size.axis.name}={size.axis.named(number)}" for size, number in pairs)

    def build(
        self, shape: Shape, draw: int | None = None, seed: int = 0, is_settled: bool = True, is_measured: bool = False
    ) -> Sample:
        """With harder values for which `make` or the reference breaks down, it falls back to the usual ones."""
        kind, name = VALUES.value(shape[-1]), self._spelled(shape) or "what make returns"
        if self._latest:
            self._latest.forget()
        try:
            arguments, draws = self._drawn(shape, draw, seed)
            if kind != AS_DRAWN and (not draws or any(map(_has_broken_down, arguments.tensors.values()))):
                raise InputError("these values are of no use")
            arguments = without_overlaps(arguments)
            with_gradients = any(tensor.requires_grad for tensor in arguments.tensors.values())
            task = Task(
                self.setup, arguments, with_gradients=with_gradients, is_settled=is_settled, is_measured=is_measured
            )
            task.where = f" (at {name})"
            task.is_harder = kind != AS_DRAWN
            if kind != AS_DRAWN:
                name += f", with {kind} values in {'every draw' if draw is None else f'draw {draw + 1} of {draws}'}"
            axes = {size.axis.name: size.axis.named(number) for size, number in zip(self._axes, shape, strict=True)}
            sample = self.sample_of(task, name, axes=axes, recipe=Recipe(draw, draws, seed))
        except InputError as error:
            if kind != AS_DRAWN:
                return self.build((*shape[:-1], 1), None, seed + 1, is_measured=is_measured)
            raise InputError(f"{error} (at {name})") from error.__cause__
        self._latest = task
        return sample

    @property
    def _axes(self) -> list[Size]:
        return [*self.sizes, VALUES]

    @cached_property
    def _work(self) -> Callable[[Shape], int]:
        def measure(shape: Shape) -> tuple[int, int]:
            sample = self.build((*shape, 1), is_settled=False)
            return made(sample).task.work

        return work_model(self.sizes, measure)

    def _planner(self, full: bool = False) -> Planner:
        most_work, budget = _FULL if full else _QUICK
        smallest = self._work(tuple(size.axis.at_least(1) for size in self.sizes))
        return Planner([size.axis for size in self.sizes], self._work, max(most_work, 2 * smallest), budget)

    @cached_property
    def _moderate_work(self) -> int:
        return self._work(tuple(size.axis.at_least(1) for size in self.sizes)) * 5 // 4 + _MODERATE

    @cached_property
    def _usual(self) -> Sample:
        """An input of moderate, ragged sizes."""
        return self.build((*self._planner().largest(self._moderate_work, ragged=True), 1), is_measured=True)

    @cached_property
    def plain_layouts(self) -> Mapping[str, Layout]:
        return dict.fromkeys(self.varied_in(self._usual), PLAIN)

    @property
    def _harder_kinds(self) -> Sequence[int]:
        return range(2, len(KINDS) + 1) if self.vary_values and made(self._usual).recipe.draws else ()

    def fixed(self, depth: str) -> Iterator[Sample]:
        usual = self._usual
        yield usual
        yield from self.views_of(usual)
        # torch gives an axis of length 1 any stride, which a kernel may take for its leading dimension.
        for place, size in enumerate(self.sizes):
            if not size.values and 1 in size.axis.notable and usual.shape[place] > 1:
                yield from self.views_of(self.build((*usual.shape[:place], 1, *usual.shape[place + 1 :])))
        draws = made(usual).recipe.draws
        for kind in self._harder_kinds:
            for draw in (None, *range(draws if draws > 1 else 0)):
                yield self.build((*usual.shape[:-1], kind), draw, is_measured=True)

    def generated(self) -> st.SearchStrategy[Sample]:
        """It draws only the sizes. `fitted` calls `make`, so that Hypothesis never sees an error of it."""
        numbers = [
            st.sampled_from(size.axis.notable)
            | st.integers(0, len(size.axis.sizes) - 1).map(size.axis.sizes.__getitem__)
            for size in self.sizes
        ]

        def outline(shape: Shape, kind: int, seed: int) -> Sample:
            shape = (*self._planner().affordable(shape, 2 * self._moderate_work), kind)
            return Sample(
                "generated", {}, axes=dict(zip(map(str, range(len(shape))), shape, strict=True)), scalars={"seed": seed}
            )

        return st.builds(outline, st.tuples(*numbers), st.sampled_from([1, *self._harder_kinds]), st.integers(0, 999))

    def fitted(self, sample: Sample) -> list[Sample]:
        return [
            sample if isinstance(sample.source, MadeKey) else self.build(sample.shape, seed=int(sample.scalars["seed"]))
        ]

    @cached_property
    def _spaces(self) -> dict[bool, Space]:
        return {}

    def space(self, full: bool) -> Space:
        if full not in self._spaces:
            planner, axes = self._planner(full), tuple(size.axis for size in self._axes)
            shapes = tuple((*shape, 1) for shape in planner.shapes())
            self._spaces[full] = Space(axes, shapes, self._work, planner.most_work, least_cost=_COST_OF_A_CALL)
        return self._spaces[full]

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        """Some faults need a shape and a value or a view at once, so the cheaper shapes take turns with those."""
        yield (sample := self.build(shape))
        if shape[-1] > 1:
            yield from (self.build(shape, draw) for draw in range(made(self._usual).recipe.draws))
        elif self._work(shape) <= 4 * self._moderate_work:
            if turn % 3 == 1 and (views := [view for view in self.views_of(sample) if view.source is sample.source]):
                yield views[turn // 3 % len(views)]
            if turn % 3 == 2 and (kinds := self._harder_kinds):
                yield self.build((*shape[:-1], kinds[turn // 3 % len(kinds)]), 0 if turn % 2 else None)

    def like(self, sample: Sample, shape: Shape, seed: int | None = None) -> Sample:
        """An input of another shape, with the draw, the views and the incoming gradient that this one has."""
        other = self.build(shape, made(sample).recipe.draw, made(sample).recipe.seed if seed is None else seed)
        if made(sample).task.is_expanded:
            other = self.sample_of(made(other).task.expanded(), other.name, axes=other.axes, recipe=made(other).recipe)
        layouts = {name: operand.layout for name, operand in sample.operands.items() if operand.layout.traits}
        return other.with_operands(
            **{name: other[name].laid_out(layouts[name]) for name in layouts.keys() & other.operands.keys()}
        )


def _has_broken_down(tensor: torch.Tensor) -> bool:
    """-Inf may be a mask."""
    return is_float(tensor) and not tensor.is_complex() and not bool((tensor.detach().float() < torch.inf).all())
