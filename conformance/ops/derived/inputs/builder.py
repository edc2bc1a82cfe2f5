"""The inputs that `make` draws for any kernel, at many sizes and with harder values."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, zip_longest

from hypothesis import strategies as st

from conformance.core.errors import InputError
from conformance.core.records import Failure
from conformance.core.sizes import Shape
from conformance.engine.admission import Admission
from conformance.engine.harness import Kernel
from conformance.engine.parts import Form, Sweep
from conformance.engine.samples import Sample
from conformance.engine.shapes import Axis, Space, resized
from conformance.ops.derived.arguments import CallArguments, root_of, without_overlaps
from conformance.ops.derived.inputs import plans
from conformance.ops.derived.inputs.calls import TaskInputs, named_inputs
from conformance.ops.derived.inputs.dry_run import dry_run
from conformance.ops.derived.inputs.keys import BuiltKey, Recipe, built
from conformance.ops.derived.inputs.maker import Made, Maker, Rejected
from conformance.ops.derived.inputs.plans import Plans
from conformance.ops.derived.inputs.rows import in_rows, release_memory
from conformance.ops.derived.inputs.sizes import Size
from conformance.ops.derived.inputs.tried import listed
from conformance.ops.derived.inputs.values import AS_DRAWN, KINDS, OTHER_WEIGHTS
from conformance.ops.derived.inputs.weights import constant_weights, other_weights_outside, with_other_weights
from conformance.ops.derived.inputs.work import Measurement, Prices, WorkModel
from conformance.ops.derived.kernel_call import differentiates_its_weights
from conformance.ops.derived.task import Task
from conformance.ops.derived.tracing.costs import Meter, TooCostly

# The kind of values counts as one more size, so that a trigger and a registry entry can name it.
VALUES = Axis("drawn_values", tuple(range(1, len(KINDS) + 1)), tuple(range(1, len(KINDS) + 1)), KINDS, is_a_size=False)
# These fixed inputs run whatever they cost, beside the first.
_FEWEST_FIXED = 5
_SHARE_OF_A_VIEW = 0.1
# Unless it is required, the exact run gets this share of a sweep's work, and one shape this share of its work.
_SHARE_OF_THE_EXACT_RUN, _SHARE_OF_ONE_SHAPE = 0.12, 0.25
_SEEDS_OF_HYPOTHESIS, _EXAMPLES_IN_THE_BUDGET = 1000, 60
# The seed of a later call's values is this much more, and so is that of each of the user's seeds.
_OTHER_SEED = 1 << 20
# A shape may turn out this many times as costly as the costliest that is planned, before it is given up.
_UNFORESEEN = 3
_NOTHING_VARIED = (
    "No harder values were tried, because no input comes from a normal or a uniform draw that the check can follow. "
    "Draw the values inside make, with torch or NumPy, or pass vary_values=False."
)


@dataclass
class MadeInputs(TaskInputs, Sweep):
    """A shape has a number for each of the maker's sizes, and last one for the kind of values.

    `may_train` is False where the caller has switched gradients off, so that only an input can ask for them.
    """

    maker: Maker
    vary_values: bool
    as_drawn: Collection[int | str]
    is_full: bool
    may_train: bool
    _latest: Task | None = field(default=None, init=False)
    _measurements: dict[Shape, Measurement | None] = field(default_factory=dict, init=False)
    _spaces: dict[bool, Space] = field(default_factory=dict, init=False)

    @property
    def sizes(self) -> Sequence[Size]:
        return self.maker.sizes

    @property
    def _axes(self) -> list[Axis]:
        return [size.axis for size in self.sizes]

    @property
    def _depth(self) -> plans.Depth:
        return plans.FULL if self.is_full else plans.QUICK

    def _seed(self, recipe: Recipe) -> int:
        return 2 * _OTHER_SEED * self.setup.seed + recipe.seed

    def _meter(self, by_site: bool = False) -> Meter:
        """Where there is no choice of sizes, they are checked whatever they cost."""
        if all(len(axis.sizes) == 1 for axis in self._axes) or self._has_no_cheap_shape:
            return Meter(by_site)
        return Meter(by_site, self._depth.volume_in_rows / 2, 8 * self._depth.volume_in_rows)

    _has_no_cheap_shape: bool = field(default=False, init=False)

    def _located(self, error: InputError, shape: Shape) -> InputError:
        return InputError(f"{error} (at {self.maker.spelled(shape)})") if self.sizes else error

    def _measured(self, shape: Shape) -> Measurement | None:
        """Of the forward pass alone."""
        if shape not in self._measurements:
            try:
                made = self.maker.as_drawn(shape, self._seed(Recipe()), self._meter(by_site=True))
                task = Task(self.setup, without_overlaps(made.arguments), meter=partial(self._meter, by_site=True))
                task.is_settled = any(self._measurements.values())
                self._measurements[shape] = Measurement.of(made, task)
            except (TooCostly, Rejected):
                self._measurements[shape] = None
            except InputError as error:
                raise self._located(error, shape) from error.__cause__
        return self._measurements[shape]

    @cached_property
    def _admission(self) -> Admission:
        return Admission(self._axes, self.maker.admits)

    @cached_property
    def _base(self) -> Shape:
        """A small shape that `make` takes."""
        while (shape := plans.first_shape(self._axes, self._admission)) is not None:
            shape = plans.cheapest_labels(self._axes, shape, self._measured, self._admission)
            if self._measured(shape):
                return shape
            if self.maker.admits(shape):
                assert not self._has_no_cheap_shape, "without a limit, no shape is too costly"
                self._has_no_cheap_shape = True
                self._measurements.clear()
        raise self.maker.skip or InputError("make rejects every combination of sizes that was tried; narrow the sizes")

    @cached_property
    def _model(self) -> WorkModel:
        def near(shape: Shape, place: int) -> Shape | None:
            return self._admission.near(shape, [place])

        at_base = self._measured(self._base)
        assert at_base
        return WorkModel(self._axes, self._base, at_base, self._measured, near)

    @cached_property
    def _first(self) -> tuple[Made, Task]:
        """The inputs at the base shape, with no gradients."""
        made = self.maker.as_drawn(self._base, self._seed(Recipe()), Meter())
        return made, Task(self.setup, without_overlaps(made.arguments), is_settled=True)

    @cached_property
    def _task_of_weights(self) -> Task | None:
        """The first task with gradients, if only weights require them, as those of a module do unasked."""
        task = self._first[1]
        tensors = [
            *task.arguments.tensors.values(),
            *task.rehearsal.touched,
            *(held.tensor for held in task.weights_in_use),
        ]
        if task.arguments.asks_for_gradients or not self.may_train or not any(x.requires_grad for x in tensors):
            return None
        task = replace(task, with_gradients=True)
        try:
            return task if task.differentiated and task.signature else None
        except InputError:
            return None

    @cached_property
    def _trains_weights(self) -> bool:
        """A kernel for inference has no backward pass, and is not asked for one."""
        task = self._task_of_weights
        if task is None:
            return False
        if not (is_trained := differentiates_its_weights(task)):
            names = listed([*task.leaf_names, *task.parameters])
            self.tried.gaps.append(f"Not checked, because the kernel has no backward pass: the gradients of {names}.")
        return is_trained

    def _plans_at(self, depth: plans.Depth) -> Plans:
        with_gradients = self._first[1].arguments.asks_for_gradients or self._trains_weights
        prices = Prices.of(self._model.has_products, with_gradients)
        return Plans(self._axes, self._base, self._model, prices, depth, self._admission)

    @cached_property
    def _plans(self) -> Plans:
        return self._plans_at(self._depth)

    @cached_property
    def _kept(self) -> list[str]:
        """The names of the inputs whose values stay as they are drawn."""
        task = self._first[1]
        return named_inputs("as_drawn", self.as_drawn, task, [held.name for held in task.weights_in_use])

    def _task(self, arguments: CallArguments, is_measured: bool, keeps_writes: bool) -> Task:
        with_gradients = arguments.asks_for_gradients or self._trains_weights
        task = Task(self.setup, without_overlaps(arguments), with_gradients=with_gradients, is_settled=True)
        task.is_measured, task.keeps_writes, task.meter = is_measured, keeps_writes, self._meter
        return task

    def _key(self, shape: Shape, recipe: Recipe, is_measured: bool) -> BuiltKey | None:
        """None if there are no such harder values, or if the shape is too costly after all."""
        kind, seed, kept = KINDS[shape[-1] - 1], self._seed(recipe), (*self._kept, *recipe.kept)
        is_whole = self._plans.is_affordable(self._plans.work_whole(shape))
        if self._plans.fills_memory(shape):
            release_memory()
        if kind in (AS_DRAWN, OTHER_WEIGHTS):
            made: Made | None = self.maker.as_drawn(shape, seed, self._meter())
        else:
            made = self.maker.harder(shape, seed, kind, recipe.varied, kept, self._meter())
        if made is None:
            return None
        task = self._task(made.arguments, is_measured, keeps_writes=not is_whole)
        harder, outside = made.harder, made.outside
        if kind == OTHER_WEIGHTS:
            arguments, names = with_other_weights(made.arguments, kept, seed)
            weights = other_weights_outside(task, kept, seed)
            task = replace(self._task(arguments, is_measured, keeps_writes=not is_whole), weights=weights)
            if not (harder := (*names, *(held.name for held in weights))):
                return None
            outside = harder
        task = task.exactly() if recipe.is_exact else task
        sizes = self.maker.spelled(shape)
        task.where = f" (at {sizes})" if sizes else ""
        task.is_harder = kind != AS_DRAWN
        values = f"with {kind} values" + (f" in {listed(harder)}" if harder else "") if task.is_harder else ""
        title = ", ".join(filter(None, [sizes, values.replace(f"{OTHER_WEIGHTS} values", "other values")]))
        return self._affordable(BuiltKey(task, title, recipe.plain, harder, outside), made, shape)

    def _affordable(self, key: BuiltKey, made: Made, shape: Shape) -> BuiltKey | None:
        """The same key, or one that judges only some rows, now that the real work is known."""
        work = self._plans.work_of(
            Measurement.of(made, key.task).load, slack=1 if key.task.keeps_writes else _UNFORESEEN
        )
        if self._plans.is_affordable(work):
            return key
        if key.task.keeps_writes and not key.task.is_exact and (rows := in_rows(key.task)):
            return BuiltKey(rows.whole, key.title, key.recipe, key.harder, key.outside, rows)
        return key if shape[:-1] == self._plans.planner.smallest else None

    def build(self, shape: Shape, recipe: Recipe, is_measured: bool = False) -> Sample | None:
        """None if `make` rejects the shape, if that is too costly, or if there are no such harder values."""
        if self._latest:
            self._latest.forget()
            self._latest = None
        try:
            key = self._key(shape, recipe, is_measured)
            if key is None:
                return None
            self._latest = key.task
            axes = {axis.name: axis.named(number) for axis, number in zip((*self._axes, VALUES), shape, strict=True)}
            sample = self.sample_of(key, axes)
            return sample if recipe == recipe.plain else self.called(sample, recipe)
        except (Rejected, TooCostly):
            return None
        except InputError as error:
            if shape[-1] > 1:
                return None  # the reference does not take such values
            raise self._located(error, shape) from error.__cause__

    def later_arguments(self, sample: Sample, recipe: Recipe) -> CallArguments:
        shape = recipe.later_shape or sample.shape
        try:
            return without_overlaps(self.maker.as_drawn(shape, self._seed(recipe) + _OTHER_SEED, Meter()).arguments)
        except Rejected:
            return super().later_arguments(sample, recipe)

    @cached_property
    def _usual(self) -> Sample:
        """An input of moderate, ragged sizes."""
        planner = self._plans.planner
        shapes = [planner.largest(self._plans.moderate, ragged=True), planner.smallest, self._base]
        samples = (self.build((*shape, 1), Recipe(), is_measured=True) for shape in shapes if shape is not None)
        if (sample := next(filter(None, samples), None)) is None:
            raise InputError("even the smallest sizes are too costly to check; give smaller ones, or depth='full'")
        return sample

    @cached_property
    def _harder(self) -> dict[int, list[tuple[str, ...]]]:
        """For each kind of harder values that applies, the groups of inputs that can get them apart from the others."""
        if not self.vary_values:
            return {}
        made, task = self._first
        found = {}
        for number, kind in enumerate(KINDS, 1):
            if flows := [flow for flow in made.flows if flow.takes(kind, self._kept)]:
                found[number] = list(dict.fromkeys(flow.inputs for flow in flows if flow.inputs))
        if constant_weights(task) or with_other_weights(made.arguments, self._kept, 0)[1]:
            found[KINDS.index(OTHER_WEIGHTS) + 1] = []
        return found

    def _harder_recipes(self, kind: int) -> list[Recipe]:
        groups = self._harder.get(kind, [])
        return [Recipe(), *(Recipe(varied=group) for group in groups if len(groups) > 1)]

    def _planned_fixed(self, usual: Sample) -> list[tuple[Shape, Recipe]]:
        """The most telling come first, in case the budget runs out."""
        shape = usual.shape[:-1]
        plain = [(usual.shape, recipe) for recipe in self.backward_passes_of(usual)]
        smaller = self._plans.planner.affordable(shape, self._plans.work(shape) * 0.9)
        if built(usual).task.with_gradients and smaller != shape:
            plain.append((usual.shape, Recipe(has_a_later_call=True, later_shape=(*smaller, 1))))
        by_kind = [[((*shape, kind), recipe) for recipe in self._harder_recipes(kind)] for kind in self._harder]
        in_all, in_one = [recipes[0] for recipes in by_kind], [recipes[1:] for recipes in by_kind]
        in_all.sort(key=lambda pair: KINDS[pair[0][-1] - 1] not in (OTHER_WEIGHTS, "times-512", "tiny"))
        views = [(usual.shape, recipe) for recipe in self.views_of(usual)]
        return [*plain[:2], *in_all[:3], *views, *in_all[3:], *plain[2:], *filter(None, chain(*zip_longest(*in_one)))]

    def fixed(self, depth: str) -> Iterator[Sample]:
        if self._task_of_weights:
            # The kernel's first call is a guarded one, and not the trial of whether it has a backward pass.
            yield self._without_gradients()
        usual = self._usual
        yield usual
        work = self._plans.work(usual.shape)
        left = self._depth.fixed - work
        skipped = 0
        for count, (shape, recipe) in enumerate(self._planned_fixed(usual)):
            # A view mostly gives the same bits, which need not be judged again.
            cost = work * _SHARE_OF_A_VIEW if recipe.view or recipe.has_a_later_call else work
            if cost > left and count >= _FEWEST_FIXED:
                skipped += 1
                continue
            left -= cost
            sample = self.called(usual, recipe) if shape == usual.shape else self.build(shape, recipe, is_measured=True)
            yield from filter(None, [sample])
        yield from self._views_of_single_rows(usual, left)
        self._note_gaps(skipped)

    def _plain_samples(self) -> Iterator[Sample]:
        """The usual shape with each kind of values, and then shapes of the sweep from both ends of their cost."""
        usual, space = self._usual.shape, self.space(self.is_full)
        by_cost = sorted(((*shape, 1) for shape in self._plans.planner.shapes()), key=space.work)
        kinds = sorted(self._harder, key=lambda kind: KINDS[kind - 1] not in (OTHER_WEIGHTS, "tiny", "times-32"))
        budget = self._depth.sweep.usual * (1 if self.setup.formula.is_required else _SHARE_OF_THE_EXACT_RUN)
        by_cost = [shape for shape in by_cost if space.work(shape) <= budget * _SHARE_OF_ONE_SHAPE]
        far_ends = [max(by_cost, key=lambda shape: shape[place]) for place in range(len(self._axes)) if by_cost]
        spread = by_cost if self.setup.formula.is_required else by_cost[:1]
        for count, shape in enumerate(
            dict.fromkeys([usual, *((*usual[:-1], kind) for kind in kinds), *far_ends, *spread])
        ):
            if count and space.work(shape) > budget:
                continue
            budget -= space.work(shape)
            if (sample := self.build(shape, Recipe())) and not built(sample).rows:
                yield sample

    def _without_gradients(self) -> Sample:
        task = self._first[1]
        axes = {axis.name: axis.named(size) for axis, size in zip((*self._axes, VALUES), (*self._base, 1), strict=True)}
        return self.sample_of(BuiltKey(task, self.maker.spelled(self._base), Recipe()), axes)

    def _views_of_single_rows(self, usual: Sample, left: float) -> Iterator[Sample]:
        """torch gives an axis of length 1 any stride, which a kernel may take for its leading dimension."""
        for place, axis in enumerate(self._axes):
            shape = resized(usual.shape, place, 1)
            if axis.labels or 1 not in axis.sizes or usual.shape[place] == 1 or left < self._plans.work(shape):
                continue
            if sample := self.build(shape, Recipe()):
                recipes = list(self.views_of(sample))
                left -= self._plans.work(shape) * (1 + len(recipes) * _SHARE_OF_A_VIEW)
                yield from (self.called(sample, recipe) for recipe in recipes)

    def _note_gaps(self, skipped: int) -> None:
        tried, task = self.tried, self._first[1]
        if skipped:
            tried.gaps.append(f"Not tried, because they cost too much: {skipped:,} inputs with harder values or views.")
        if not self.vary_values:
            return
        weights = [held for held in constant_weights(task) if not {held.name, root_of(held.name)} & {*self._kept}]
        if unvaried := [held.name for held in weights if not tried.has_varied(held.name)]:
            tried.gaps.append(f"Not varied, because the kernel may hold them in another form: {listed(unvaried)}.")
        has_floats = any(tensor.is_floating_point() for tensor in task.arguments.tensors.values())
        if not tried.has_harder_values:
            (tried.warnings if has_floats and not self._kept and not self._harder else tried.gaps).append(
                _NOTHING_VARIED if not self._harder and not self._kept else "No harder values could be judged."
            )

    def forms(self, sample: Sample) -> Iterator[Form]:
        yield from super().forms(sample)
        key = sample.source
        if not isinstance(key, BuiltKey) or not key.outside:
            return
        shape, recipe = sample.shape, key.recipe
        is_of_weights = KINDS[shape[-1] - 1] == OTHER_WEIGHTS

        def plain() -> Sample:
            kept = replace(recipe, kept=(*recipe.kept, *key.outside))
            found = self.build(shape, kept) or self.build((*shape[:-1], 1), recipe) or self._usual
            return replace(found, conditions=sample.conditions)

        def others() -> Iterator[Sample]:
            """With one input at a time outside its range."""
            if is_of_weights:
                recipes = [(shape, Recipe(kept=tuple(set(key.outside) - {name}))) for name in key.outside]
            else:
                recipes = [
                    ((*shape[:-1], kind), Recipe(varied=group)) for kind in self._harder for group in self._harder[kind]
                ]
            return filter(None, (self.build(*pair) for pair in recipes))

        names = tuple(dict.fromkeys(key.outside if is_of_weights else map(root_of, key.outside)))
        what = "other weights than its modules have" if is_of_weights else "values outside the range that make draws"
        yield Form(
            what, "as_drawn", plain, inputs=names, others=others, may_refuse=not is_of_weights, only=f"only on {what}"
        )

    def dry_run(self, kernel: Kernel) -> Failure | str:
        if all(axis.labels or len(axis.sizes) == 1 for axis in self._axes):
            return ""
        return dry_run(self.maker, self._admission, self._base, built(self._usual).task.with_gradients, kernel)

    def generated(self) -> st.SearchStrategy[Sample] | None:
        """It draws only the sizes, and holds nothing else, since Hypothesis keeps its strategies for good."""
        if self._plans.moderate * _EXAMPLES_IN_THE_BUDGET > plans.QUICK.fixed * 3:
            return None
        numbers = [
            st.sampled_from(axis.notable) | st.integers(0, len(axis.sizes) - 1).map(axis.sizes.__getitem__)
            for axis in self._axes
        ]
        kinds = st.sampled_from([1, *self._harder])
        return st.builds(_outline, st.tuples(*numbers, kinds), st.integers(0, _SEEDS_OF_HYPOTHESIS - 1))

    def fitted(self, sample: Sample) -> list[Sample]:
        """It calls `make` for an outline, so that Hypothesis never sees an error of that."""
        if isinstance(sample.source, BuiltKey):
            return [sample]
        *sizes, kind = sample.shape
        shape = self._plans.planner.affordable(tuple(sizes), self._plans.moderate + plans.CHEAP / 3)
        recipe = Recipe(seed=int(sample.scalars["seed"]))
        return [self.build((*shape, kind), recipe) or self.build((*shape, 1), recipe) or self._usual]

    def space(self, full: bool) -> Space:
        if full not in self._spaces:
            own = self._plans if full == self.is_full else self._plans_at(plans.FULL if full else plans.QUICK)
            depth = own.depth
            shapes = tuple((*shape, 1) for shape in own.planner.shapes())
            limits = int(depth.sweep.shape), (), depth.repeated, depth.diagnosis
            self._spaces[full] = Space((*self._axes, VALUES), shapes, own.work, *limits, self.maker.admits)
        return self._spaces[full]

    def at_shape(self, shape: Shape, turn: int) -> Iterator[Sample]:
        """Some faults need a shape and a value or a view at once, so the cheaper shapes take turns with those."""
        if shape[-1] > 1:
            yield from filter(None, (self.build(shape, recipe) for recipe in self._harder_recipes(shape[-1])))
            return
        if (sample := self.build(shape, Recipe())) is None:
            return
        yield sample
        if self._plans.work(shape) > plans.CHEAP:
            return
        if turn % 3 == 1 and (views := list(self.views_of(sample))):
            yield self.called(sample, views[turn // 3 % len(views)])
        if turn % 3 == 2 and self._harder:
            kind = list(self._harder)[turn // 3 % len(self._harder)]
            yield from filter(None, [self.build((*shape[:-1], kind), self._harder_recipes(kind)[:2][turn % 2 - 1])])


def _outline(shape: Shape, seed: int) -> Sample:
    return Sample("generated", {}, axes={str(place): size for place, size in enumerate(shape)}, scalars={"seed": seed})
