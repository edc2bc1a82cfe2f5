"""Explains the failure of any kernel: what is wrong with which result, and the smallest sizes that show it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from conformance.arguments.tensors import bits_of
from conformance.core.sizes import Shape
from conformance.engine.comparison import Observation
from conformance.engine.parts import Diagnoser
from conformance.engine.samples import Sample
from conformance.engine.shapes import resized
from conformance.ops.derived.compare import Judged
from conformance.ops.derived.diagnose.causes import Failing, measured_cause
from conformance.ops.derived.diagnose.describe import ErrorDescription
from conformance.ops.derived.diagnose.formula import Cause, cause_of
from conformance.ops.derived.exact_run import NEEDS_THE_EMULATOR
from conformance.ops.derived.inputs.builder import MadeInputs
from conformance.ops.derived.inputs.calls import TaskInputs
from conformance.ops.derived.inputs.keys import built
from conformance.ops.derived.witness import key_of

# A result with fewer outputs than this says little about the place or the cause of an error.
_TELLING = 512
# An override that is tighter than the derived tolerance fails a result that passes that. This factor describes it.
_TIGHTEST = 1e-9
_HOW_TO_EMULATE = (
    ' To see whether the fault is in the source or below it, replay the witness inside `with cf.emulate.gpu("{}"):`.'
    " A check there also tells a wrong formula from rounding."
)


@dataclass(frozen=True)
class ResultDiagnoser(Diagnoser):
    """For inputs that cannot be made again at other sizes. Without `inputs` there is no kernel to call either."""

    inputs: TaskInputs | None

    def opening(self, failing: Sequence[Observation], smallest: Observation) -> str:
        return " ".join(filter(None, self._explained(failing[0])))

    def _explained(self, observation: Observation) -> tuple[str, str]:
        """Whether it is the formula or rounding, if that can be told, and what is wrong."""
        judged, sample = observation.misses[0].facts, observation.sample
        if not isinstance(judged, Judged) or observation.misses[0].problem:
            return "", observation.misses[0].problem
        if self.inputs is None:
            return "", _what_is_wrong(sample, judged, Cause())
        formula, cause = self.inputs.setup.formula, cause_of(self.inputs, sample, judged)
        formula.is_measuring = cause.difference is not None
        sentences = _what_is_wrong(sample, judged, cause)
        if formula.obstacle == NEEDS_THE_EMULATOR:
            sentences += _HOW_TO_EMULATE.format(self.inputs.setup.sku)
        return cause.opening, sentences


@dataclass(frozen=True)
class SweepDiagnoser(ResultDiagnoser):
    """For inputs that `make` can draw at any size."""

    inputs: MadeInputs

    def opening(self, failing: Sequence[Observation], smallest: Observation) -> str:
        """Of inputs that fail as the smallest does, it describes the first that is large enough to show a place."""
        how = smallest.sample.shape[-1], built(smallest.sample).recipe.view
        alike = [each for each in failing if (each.sample.shape[-1], built(each.sample).recipe.view) == how]
        shown = next((each for each in alike if each.misses[0].wrong.size >= _TELLING), (alike or [smallest])[0])
        name, smallest_name = (each.sample.name.removesuffix(", shrunk") for each in (shown, smallest))
        cause, sentences = self._explained(shown)
        if self.inputs.sizes:
            sentences = f"At {name}, {_lowered(sentences)}"
            sentences += "" if name == smallest_name else f" The smallest failing input has {smallest_name}."
        elif name.startswith("with "):
            sentences = f"{name[0].upper()}{name[1:]}, {_lowered(sentences)}"
        return f"{cause} {sentences}".lstrip()

    def trials(self, shape: Shape, turn: int, seed: int, failing: Sequence[Observation]) -> Iterator[Sample]:
        like = failing[-1].sample
        recipe = replace(built(like).recipe, is_exact=self.inputs.setup.formula.is_measuring)
        # Where the usual values fail, the kind of values plays no part.
        shape = (*shape[:-1], 1) if like.shape[-1] == 1 else shape
        yield from filter(None, [self.inputs.build(shape, replace(recipe, seed=recipe.seed + seed + turn))])

    def smaller(self, sample: Sample, position: Shape) -> Iterator[Sample]:
        """It calls `make` again, since cutting an input would break indices and lengths that belong together."""
        shape, recipe = sample.shape, built(sample).recipe
        simpler = [(shape, recipe.plain)] * (recipe != recipe.plain) + [((*shape[:-1], 1), recipe)] * (shape[-1] > 1)
        simpler += [(other, recipe) for other in self._smaller_shapes(shape)]
        return filter(None, (self.inputs.build(*pair) for pair in simpler if self.inputs.maker.admits(pair[0])))

    def _smaller_shapes(self, shape: Shape) -> Iterator[Shape]:
        for place, size in sorted(enumerate(self.inputs.sizes), key=lambda pair: -shape[pair[0]]):
            if size.values:
                continue
            sizes, now = size.axis.sizes, shape[place]
            steps_down = [(now - sizes[0]) // parts for parts in (2, 4, 8, 32, 256)]
            # The smallest, the nearest above each power of two, and then ever smaller steps down.
            wishes = [1, *(top + 1 for top in size.axis.tops), *(now - step for step in steps_down)]
            numbers = dict.fromkeys([*map(size.axis.at_least, wishes), *sizes[: sizes.index(now)][-1:]])
            yield from (resized(shape, place, number) for number in numbers if 0 < number < now)


def _lowered(sentences: str) -> str:
    return sentences[0].lower() + sentences[1:]


def _what_is_wrong(sample: Sample, judged: Judged, cause: Cause) -> str:
    judgement = replace(judged.judgement, factor=_TIGHTEST) if judged.judgement.passed else judged.judgement
    description = ErrorDescription(judgement, judged.picked)
    if cause.difference:
        description = ErrorDescription(cause.difference.judgement, in_real_units=True)
    sentences = f"{judged.name} {description}"
    if scratch := _left_alone(sample, judged):
        return f"{sentences} The kernel leaves {scratch} as it was. If it is only scratch, clone it in the reference."
    if judged.oracle is None or judged.oracle.freedoms.is_exact:
        return sentences
    return sentences + measured_cause(Failing(judged.oracle, judged.beside, judged.number, judged.judgement), cause)


def _left_alone(sample: Sample, judged: Judged) -> str:
    """The name of the input, if this result is one that the reference writes and the kernel did not change."""
    name = judged.name.as_object
    if name not in key_of(sample).signature.written or name not in sample.operands:
        return ""
    before = sample[name].bits
    before = before.take(judged.picked[1], judged.picked[0]) if judged.picked else before
    return name if before.tobytes() == bits_of(judged.result).tobytes() else ""
