"""The answer keys of the samples that the check builds, and how each sample was built."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from conformance.core.sizes import Shape
from conformance.engine.comparison import Outputs
from conformance.engine.samples import Layout, Sample
from conformance.ops.derived.compare import Judged, judged_in
from conformance.ops.derived.inputs.rows import Rows
from conformance.ops.derived.outputs import as_results
from conformance.ops.derived.task import Task
from conformance.ops.derived.witness import TaskKey
from conformance.reference.compiled import Array

VIEW_LAYOUTS = {
    "a view of padded rows": Layout(pad=8),
    "a view with a storage offset": Layout(offset=8),
    "a transposed view": Layout(transposed=True),
    "a view of every second column": Layout(step=2),
}


@dataclass(frozen=True)
class Recipe:
    """All that decides a sample, apart from its shape, of which the kind of values is a part."""

    # It is added to the check's own seed.
    seed: int = 0
    # The inputs that get harder values, or None for all, and those among them that do not after all.
    varied: tuple[str, ...] | None = None
    kept: tuple[str, ...] = ()
    # The input that comes as a view, and which of `VIEW_LAYOUTS` it has.
    view: tuple[str, str] | None = None
    # Whether the incoming gradients are those of a sum.
    is_expanded: bool = False
    # Whether another forward call comes before the backward pass, and its shape if that is another one.
    has_a_later_call: bool = False
    later_shape: Shape | None = None
    # Whether the kernel is run without rounding.
    is_exact: bool = False

    @property
    def plain(self) -> "Recipe":
        """The same values in a plain call."""
        return Recipe(self.seed, self.varied, self.kept, is_exact=self.is_exact)


class BuiltKey(TaskKey):
    """`title` names the sizes and the values. `harder` and `outside` name inputs, as in `Made`."""

    def __init__(
        self,
        task: Task,
        title: str,
        recipe: Recipe,
        harder: tuple[str, ...] = (),
        outside: tuple[str, ...] = (),
        rows: Rows | None = None,
    ) -> None:
        super().__init__(task)
        self.title = title
        self.recipe = recipe
        self.harder = harder
        self.outside = outside
        self.rows = rows
        self._plain: BuiltKey | None = None
        self._latest: tuple[Outputs, Task, Outputs, Array] | None = None

    def with_task(self, task: Task, recipe: Recipe) -> "BuiltKey":
        other = BuiltKey(task, self.title, recipe, self.harder, self.outside, self.rows)
        other._plain = self.plain
        return other

    @property
    def plain(self) -> "BuiltKey":
        """The key of the same values in a plain call."""
        return self._plain or self

    def part_judged(self, outputs: Outputs) -> tuple[Task, Outputs]:
        if self.rows is None:
            return self.task, outputs
        if self._latest is None or self._latest[0] is not outputs:
            rows = self.rows.to_judge(outputs)
            self._latest = outputs, self.rows.part(rows), self.rows.picked(as_results(outputs), rows), rows
        return self._latest[1:3]

    def judged(self, sample: Sample, outputs: Outputs, needs_figures: bool) -> Iterable[list[Judged]]:
        task, part = self.part_judged(outputs)
        groups = judged_in(task, part, task.is_measured or needs_figures)
        return groups if self.rows is None else self._with_their_rows(task, groups)

    def _with_their_rows(self, task: Task, groups: Iterable[list[Judged]]) -> Iterator[list[Judged]]:
        assert self.rows and self._latest
        rows, axes = self._latest[3], list(self.rows.of_results)
        for oracle, group in zip(task.oracles, groups, strict=True):
            own, axes = axes[: len(oracle.expected)], axes[len(oracle.expected) :]
            yield [
                judged if (axis := own[judged.number]) is None else replace(judged, picked=(axis, rows))
                for judged in group
            ]


def built(sample: Sample) -> BuiltKey:
    assert isinstance(sample.source, BuiltKey)
    return sample.source
