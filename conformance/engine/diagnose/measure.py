"""The diagnosis of a fault that no list holds: when it shows and what it does, from further calls of the kernel."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from conformance.core.sizes import Shape
from conformance.engine.call import Caller, OutOfTime, OutOfWork
from conformance.engine.check import Check
from conformance.engine.comparison import Observation, Outputs
from conformance.engine.diagnose import when
from conformance.engine.diagnose.experiments import MOST_VALUES, REPEATED_FAILURE, Laboratory, OutOfCalls
from conformance.engine.returned import CallFault
from conformance.engine.samples import Sample
from conformance.engine.tally import Tally

_REPEATS = 6
# A larger input is repeated only once, so that a diagnosis stays within seconds.
_LARGE = 1 << 22
_ROOMY, _FRESH_SEED = 48, 50
# A search for a trigger tries no shape so costly that its work would pay for fewer calls than this.
_COSTLIEST_CALLS = 100


@dataclass
class Measured:
    """`sentences` are ready to show. `trigger` has the condition on each size, by the name that a region gives it."""

    sentences: list[str] = field(default_factory=list)
    trigger: dict[str, str] = field(default_factory=dict)


def unsteadiness(call: Caller, tally: Tally, failing: Sequence[Observation]) -> str | None:
    """How the kernel is wrong, as a phrase, if the same input does not always give the same verdict."""
    chosen = min(failing, key=lambda each: each.sample.size)
    repeats = _REPEATS if chosen.sample.size < _LARGE else 1
    if _is_keyed_by_address(call, tally, chosen.sample):
        return (
            "keeps something from an earlier call whose input had the same address: the same values pass in memory "
            "that it has never seen"
        )
    failures = sum(bool(tally.judge(chosen.sample, call(chosen.sample)).misses) for _ in range(repeats))
    if failures == repeats or _keeps_its_places(call, tally, failing, chosen):
        return None
    calls = [(each.sample.shape, each.sample.name) for each in failing]
    if not failures and calls == list(call.first_of_shape.items())[:1]:
        return "is wrong only on the first call: the same input passes after that"
    if not failures and len(calls) > 2 and set(calls) <= call.first_of_shape.items():
        return "is wrong only on its first call with each shape: the same input passes after that"
    return f"is not repeatable: one input failed, and then failed in {failures} of {repeats} more calls"


def _is_keyed_by_address(call: Caller, tally: Tally, sample: Sample) -> bool:
    """Whether an input always passes at new addresses, and fails where other values lay before."""
    if sample.conditions.reused or sample.size >= _LARGE:
        return False

    def fails(other: Sample) -> bool:
        return bool(tally.judge(other, call(other)).misses)

    call.avoids_addresses = True
    try:
        # The number of calls in between varies, so that a fault in every n-th call does not fit.
        rounds = ([False] * (1 + turn % 3) + [True] for turn in range(_REPEATS))
        return all(fails(sample.under(reused=reused)) == reused for calls in rounds for reused in calls)
    finally:
        call.avoids_addresses = False


def _keeps_its_places(call: Caller, tally: Tally, failing: Sequence[Observation], chosen: Observation) -> bool:
    """An output that is never written can be right by chance. Many such are wrong again, in the same places."""
    small = [each for each in failing if each.sample.size < _LARGE]
    widest = max(small, key=lambda each: each.misses[0].count, default=chosen)
    if widest is chosen:
        return False
    before = widest.misses[0]
    for _ in range(_REPEATS):
        misses = tally.judge(widest.sample, call(widest.sample)).misses
        again = [each.wrong for each in misses if (each.layer, each.wrong.shape) == (before.layer, before.wrong.shape)]
        if not again or 2 * (again[0] & before.wrong).sum() <= (again[0] | before.wrong).sum():
            return False
    return True


def laboratory(
    call: Caller, tally: Tally, observations: Sequence[Observation], smallest: Observation
) -> Laboratory | None:
    """None where the check cannot make fresh inputs like the smallest failing one."""
    check = tally.check
    failing = [*(each for each in observations if each.misses and each is not smallest), smallest]
    sweep, base = check.parts.sweep, smallest.sample.shape
    if sweep is None or min(base, default=0) < 1:
        return None
    space = sweep.space(full=False)
    space = replace(space, most_work=int(min(space.most_work, space.work_to_diagnose / _COSTLIEST_CALLS)))
    # A flat input is one row.
    base = (1,) * (len(space.axes) - len(base)) + base
    if len(base) != len(space.axes) or base != check.accepts.fit(*base):
        return None
    # A kernel that refuses partial blocks is measured on whole ones.
    accepts = check.accepts.in_whole_blocks if check.accepts.rounded_to_blocks(base) == base else check.accepts

    def trials(shape: Shape, turn: int, seed: int) -> Iterable[Sample]:
        return check.parts.diagnoser.trials(shape, turn, seed, lab.failing) or sweep.at_shape(shape, turn)

    def judge(sample: Sample, outputs: Outputs) -> Observation:
        return call.judged(tally.judge(sample, outputs))

    layouts, passing = check.inputs.plain_layouts, [each for each in observations if not each.misses]
    lab = Laboratory(accepts, trials, layouts, space, tally.terms, call, judge, failing, base, passing)
    return lab


def fresh_observations(lab: Laboratory) -> list[Observation]:
    """Of inputs that no diagnosis has seen, at the failing shape and at one with room for any fault to show."""
    roomy = lab.accepts.nearest(lab.accepts.fit(*(max(size, _ROOMY) for size in lab.base)))
    shapes = [shape for shape in dict.fromkeys([lab.base, roomy]) if lab.space.work(shape) <= MOST_VALUES]
    samples = [replace(sample, pool=None) for shape in shapes for sample in lab.make_trials(shape, 0, _FRESH_SEED)]
    observations = []
    for sample in (each for each in samples if each.name != REPEATED_FAILURE):
        with suppress(CallFault):
            observations.append(lab.judge(sample, lab.caller(sample)))
    return observations


def measure(check: Check, lab: Laboratory, asks_what: bool) -> Measured:
    """Finds at which sizes the kernel is wrong, and with `asks_what`, what it does there."""
    found = Measured()
    with suppress(OutOfTime, OutOfCalls, CallFault, MemoryError):
        if not when.reproduce(lab):
            return found
        edges = ""
        with suppress(OutOfCalls, OutOfWork, CallFault):
            if lab.space.work(lab.base) > lab.space.most_work:
                edges = _edges(lab)
            when.find(lab)
        if not lab.knows_when:
            lab.trigger, found.sentences = {}, [edges] if edges else []
        _say_when(lab, found)
        if asks_what and not lab.space.is_listed:
            lab.more_calls()
            _prefer_whole_blocks(lab)
            _say_what(check, lab, found)
    return found


def _prefer_whole_blocks(lab: Laboratory) -> None:
    """It takes several whole blocks to tell one misreading of the scales from another."""
    whole = lab.accepts.rounded_to_blocks(lab.base)
    with suppress(CallFault):
        if whole != lab.base and lab.is_triggered(whole) and lab.affords(whole) and lab.fails(whole):
            lab.accepts, lab.base = lab.accepts.in_whole_blocks, whole


def _edges(lab: Laboratory) -> str:
    """What can be learnt where every call is costly."""
    if lab.space.is_listed and (edges := when.lower_edges(lab)):
        sizes = " and ".join(when.in_words(lab.space.axes[axis], condition) for axis, condition in edges.items())
        return f"It is wrong when {sizes}, as far as a few costly calls can show."
    passing, names = when.halve(lab), [axis.name for axis in lab.space.axes]
    pairs = zip(lab.space.axes, lab.base, strict=True)
    wrong = ", ".join(f"{axis.name} = {axis.named(size):,}" for axis, size in pairs if axis.is_a_size)
    right = " or ".join(f"{names[axis]} = {size:,}" for axis, size in passing.items())
    return f"It is wrong at {wrong}, and was right with {right}." if right else ""


def _say_when(lab: Laboratory, found: Measured) -> None:
    axes = lab.space.axes
    if lab.relation:
        larger, smaller, or_equal = lab.relation
        found.sentences.append(
            f"It is wrong only when {axes[larger].name} {'>=' if or_equal else '>'} {axes[smaller].name}."
        )
    if not lab.trigger:
        return
    conditions = {axes[axis].name: when.with_labels(axes[axis], condition) for axis, condition in lab.trigger.items()}
    sizes = " and ".join(when.in_words(axes[axis], condition) for axis, condition in lab.trigger.items())
    if outside := sum(not lab.is_triggered(lab.in_full_rank(each.sample)) for each in lab.failing):
        found.sentences.append(f"It is wrong when {sizes}, and on {outside} inputs of other sizes too.")
        lab.failing = [each for each in lab.failing if lab.is_triggered(lab.in_full_rank(each.sample))] or lab.failing
        return
    fades = " At some such sizes the error is too small to show." if lab.fading else ""
    found.sentences.append(f"It is wrong only when {sizes}.{fades}")
    regional = {name.lower().replace("length", "columns"): condition for name, condition in conditions.items()}
    regional = conditions if lab.space.is_listed else regional
    found.trigger = regional if regional.keys() <= lab.failing[-1].sample.sizes.keys() else {}


def _say_what(check: Check, lab: Laboratory, found: Measured) -> None:
    """A known fault may explain all the calls inside the trigger."""
    lab.passing = [each for each in lab.passing if lab.is_triggered(lab.in_full_rank(each.sample))]
    if lab.trigger:
        shapes = [*lab.shapes(2), *lab.shapes(1, 300, 256)]
        # Where only a large input fails, three more would fill memory.
        if lab.failing[-1].sample.size > MOST_VALUES:
            shapes = [lab.base]
        fresh = [lab.observe(each) for seed, shape in enumerate(shapes) for each in lab.trials(shape, 30 + seed)]
        if cause := check.parts.diagnoser.cause([*lab.failing, *fresh, *lab.passing], None, lab.terms):
            found.sentences.append(f"There it {cause}.")
            return
    description = check.parts.diagnoser.describe(lab)
    if description and (description.explained or not description.failing):
        found.sentences.insert(0, f"Measured on fresh inputs: {description.clause}.")
        if description.explained < description.failing:
            found.sentences.insert(
                1, f"That explains {description.explained} of the {description.failing} inputs that failed."
            )
