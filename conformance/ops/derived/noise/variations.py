"""The kinds of run of a reference. Each departs from exact arithmetic in one way.

At a comparison, a choice or a rounding to codes, a small error has a large effect. Such a step is called a decision
here. The first run records the outcome of each, and the noisy runs repeat those, so that they measure only the smooth
errors. Free runs take their own outcomes, which shows what else a right kernel may return.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch

from conformance.core.formats import Format
from conformance.ops.derived.noise.choices import Choice, KnownChoice
from conformance.ops.derived.noise.matmul_errors import Adders, ProductOp
from conformance.ops.derived.noise.rounding import Noise

Pick = Callable[[torch.Tensor], torch.Tensor]
# A quantiser's largest code has at least this size, and is one less than a power of two.
_SMALLEST_TOP_CODE = 7


@dataclass(frozen=True)
class Decision:
    """One decision as a run took it. For a choice the outcome is its indices.

    Of a rounding to integers, `was_whole` marks the values that were integers already, and `top` is the largest code.
    """

    outcome: torch.Tensor
    choice: Choice | None = None
    was_whole: torch.Tensor | None = None
    top: float = 0.0


@dataclass
class Findings:
    """What the first run learns about a reference, and what the kernel's results show."""

    decisions: list[Decision] = field(default_factory=list)
    # By the number of each choice among the choices.
    known_choices: Mapping[int, KnownChoice] = field(default_factory=dict)
    adders: Adders = field(default_factory=Adders)
    # The types of operand, of adder and of partial sums in the reference's products.
    operand_formats: set[Format] = field(default_factory=set)
    adder_formats: set[Format] = field(default_factory=set)
    partials_formats: set[Format | None] = field(default_factory=set)
    # A bit for each product, by its number, that is set if a softmax normalises it.
    scores: int = 0
    # For each step whose values are a result, by its number, the type in which the kernel returns them.
    stored_results: dict[int, Format] = field(default_factory=dict)
    has_fast_forms: bool = False
    allocates_empty: bool = False
    # Whether the exact run casts a value to an integer type that cannot hold it.
    wraps_around: bool = False
    # For gradients: the sums of the latest noisy run, which the next one takes.
    sums_of_the_run_before: list[torch.Tensor] = field(default_factory=list)

    @property
    def choices(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.choice]


class Variation:
    """An exact run that repeats some decisions, by default those of the first run. Its subclasses change one thing."""

    noise: Noise | None = None
    # What `torch.empty` holds.
    junk = 0
    is_first = False
    is_free = False

    def __init__(self, findings: Findings, decisions: Sequence[Decision] | None = None) -> None:
        self.findings = findings
        self._earlier = iter(findings.decisions if decisions is None else decisions)
        self._choices = count()
        # The decisions of a run that takes its own.
        self.taken: list[Decision] = []
        # If this is a list, it gets the scores of each choice.
        self.scores: list[torch.Tensor] | None = None

    def _same_step(self, outcome: torch.Tensor) -> Decision | None:
        """None where a step before this one went another way, and so changed what follows."""
        earlier = next(self._earlier, None)
        is_alike = earlier and earlier.outcome.shape == outcome.shape and earlier.outcome.dtype == outcome.dtype
        return earlier if is_alike else None

    def decide(self, outcome: torch.Tensor, values: torch.Tensor | None = None, to_nearest: bool = False) -> None:
        """Gets the outcome that this run's own values give, and may change it. `values` were rounded to integers."""
        if earlier := self._same_step(outcome):
            outcome.copy_(earlier.outcome)

    def choose(self, choice: Choice, scores: torch.Tensor, pick: Pick) -> torch.Tensor:
        """The indices that an operation such as `topk` returns."""
        if self.scores is not None:
            self.scores.append(scores.clone())
        self.decide(indices := pick(scores))
        return indices

    def stored(self, values: torch.Tensor, fmt: Format) -> torch.Tensor:
        """Gets the result of an operation, where no noise rounds it."""
        return values

    def within_range(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Before a cast to an integer type. An error that we added must not turn the code 127 into -128."""
        if self.findings.wraps_around or not values.is_floating_point():
            return values
        limited = values.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not self.is_first:
            return limited
        self.findings.wraps_around = bool(((values - limited).abs() >= 1).any())
        return values

    def product(self, product: ProductOp) -> tuple[torch.Tensor, float]:
        """The result, and any relative error that it has beyond one rounding."""
        return product.exact(), 0.0

    def _known(self, choice: Choice, indices: torch.Tensor) -> KnownChoice | None:
        known = self.findings.known_choices.get(next(self._choices))
        return known if known and known.verified.shape == choice.as_rows(indices).shape else None


class First(Variation):
    """The exact run, which records what the others need."""

    is_first = True

    def decide(self, outcome: torch.Tensor, values: torch.Tensor | None = None, to_nearest: bool = False) -> None:
        was_whole = None if values is None or to_nearest else values == outcome
        top = _top_code(values) if values is not None and to_nearest else 0.0
        self.findings.decisions.append(Decision(outcome.clone(), was_whole=was_whole, top=top))

    def choose(self, choice: Choice, scores: torch.Tensor, pick: Pick) -> torch.Tensor:
        indices = pick(scores)
        if known := self._known(choice, indices):
            indices = choice.from_rows(known.verified, indices)
        self.findings.decisions.append(Decision(indices.clone(), choice))
        return indices

    def product(self, product: ProductOp) -> tuple[torch.Tensor, float]:
        self.findings.adders.measure(product)
        self.findings.operand_formats.add(product.operand_format)
        self.findings.adder_formats.add(product.adder_format)
        self.findings.partials_formats.add(product.partials_format)
        return super().product(product)


def _top_code(values: torch.Tensor) -> float:
    """Where a scale or a clamp takes the values just to a quantiser's largest code, that code. Otherwise 0."""
    largest = float(values.nan_to_num(0, 0, 0).abs_().max()) if values.numel() else 0.0
    top = round(largest)
    return top if top >= _SMALLEST_TOP_CODE and not top & (top + 1) and abs(largest / top - 1) < 2**-20 else 0.0


class Noisy(Variation):
    """A run with every smooth error that a right kernel may make."""

    noise: Noise

    def __init__(self, findings: Findings, noise: Noise) -> None:
        super().__init__(findings)
        self.noise = noise

    def product(self, product: ProductOp) -> tuple[torch.Tensor, float]:
        return self.findings.adders.noisy(product, self.noise)


class Free(Noisy):
    """A noisy run that takes each decision by its own values, and records it."""

    is_free = True
    took_another_way = False
    # Which of several equal scores wins a choice, from the first on or from the last back. None leaves it to chance.
    turn: int | None = None

    @property
    def truncates(self) -> bool:
        """A kernel's matmuls may or may not run on the tensor core, so the runs take turns."""
        return not self.noise.is_shared

    def product(self, product: ProductOp) -> tuple[torch.Tensor, float]:
        result, error = super().product(product)
        return result.mul_(1 - self.findings.adders.of(product)[0] * self.truncates), error

    def decide(self, outcome: torch.Tensor, values: torch.Tensor | None = None, to_nearest: bool = False) -> None:
        first = self._same_step(outcome)
        if first and first.top:
            # One past it would wrap around when the codes are packed.
            outcome.clamp_(-first.top, first.top)
        if first and first.was_whole is not None and values is not None:
            # An exact integer, such as 6 / 3 or log2(4), is exact in a kernel too.
            outcome.copy_(torch.where(first.was_whole & (values.round() == first.outcome), first.outcome, outcome))
        self.taken.append(Decision(outcome.clone()))
        self.took_another_way |= not first or not torch.equal(outcome.nan_to_num(), first.outcome.nan_to_num())

    def choose(self, choice: Choice, scores: torch.Tensor, pick: Pick) -> torch.Tensor:
        indices = pick(self.noise.nudged(scores) if self.turn is None else choice.in_turn(scores, self.turn))
        known = self._known(choice, indices)
        if known:
            # After an earlier step has gone another way, these scores may allow what the exact ones do not.
            is_allowed = choice.allows(known.picks, choice.merits(scores)) & self.took_another_way
            shown = torch.where(is_allowed[:, None], known.picks, known.verified)
            indices = choice.from_rows(torch.where(known.is_shown[:, None], shown, choice.as_rows(indices)), indices)
        self.decide(indices)
        return indices


class OtherJunk(Variation):
    """An exact run in which `torch.empty` holds other values. Any output that changes was never written."""

    junk = 1


class OtherProducts(Variation):
    """An exact run, except that `compute` gives the result of each matmul and convolution."""

    def __init__(self, findings: Findings, compute: Callable[[ProductOp], torch.Tensor]) -> None:
        super().__init__(findings)
        self._compute = compute

    def product(self, product: ProductOp) -> tuple[torch.Tensor, float]:
        return self._compute(product), 0.0
