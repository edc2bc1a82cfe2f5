"""The kinds of run of a reference. Each departs from exact arithmetic in one way.

At a choice such as `topk`, and at a quantisation, a small error has a large effect. The exact run records the values
at each such step, and the noisy runs measure how far those values stray. Later runs use that to reach every outcome
that a right kernel may have.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch

from conformance.core.formats import FP32, Format
from conformance.ops.derived.noise.matmul_errors import Adders, ProductOp
from conformance.ops.derived.noise.rounding import Noise, is_whole
from conformance.ops.derived.tracing.wide import Origin, is_within

# Scores past this total are not kept. They are those of a softmax's maximum, not of a router.
MOST_SCORES = 1 << 24


@dataclass
class SensitiveStep:
    """One choice or quantisation in the reference.

    `exact` has the values that go into it, and `outcome` what the exact run made of them, if that is kept.
    """

    exact: torch.Tensor
    outcome: torch.Tensor | None = None
    _squared_errors: torch.Tensor | None = None
    _runs: int = 0

    def add(self, noisy: torch.Tensor) -> None:
        errors = (noisy - self.exact).nan_to_num_(0, 0, 0).square_()
        self._squared_errors = errors if self._squared_errors is None else self._squared_errors.add_(errors)
        self._runs += 1

    @property
    def sigma(self) -> torch.Tensor:
        """The root mean square error of each value."""
        if self._squared_errors is None:
            return torch.zeros_like(self.exact)
        return (self._squared_errors / self._runs).sqrt_()


@dataclass
class SensitiveSteps:
    """The steps of one kind, in the order in which the reference reaches them. None stands for one that is not kept."""

    most_values: float = float("inf")
    steps: list[SensitiveStep | None] = field(default_factory=list)
    _kept: int = 0

    def __bool__(self) -> bool:
        return any(self.steps)

    def record(self, values: torch.Tensor | None, outcome: torch.Tensor | None = None) -> None:
        if values is None or self._kept + values.numel() > self.most_values:
            self.steps.append(None)
            return
        self._kept += values.numel()
        self.steps.append(SensitiveStep(values.clone(), None if outcome is None else outcome.clone()))

    def find(self, number: int, values: torch.Tensor) -> SensitiveStep | None:
        """None also where an earlier step fell another way, and so changed this one's shape."""
        step = self.steps[number] if number < len(self.steps) else None
        return step if step and step.exact.shape == values.shape else None


Choose = Callable[[torch.Tensor], torch.Tensor]
# A run that looks for the kernel's choices moves each score by this many times its own rounding error.
_REACH_OF_A_CHOICE = 4
# Kernels divide by a scale in different ways, which moves the quotient by about this share.
_ERROR_OF_A_QUOTIENT = 2.0**-21
_LARGEST_CODE = 255


@dataclass
class Findings:
    """What the exact run and the noisy runs learn about a reference."""

    choices: SensitiveSteps = field(default_factory=lambda: SensitiveSteps(MOST_SCORES))
    quantisations: SensitiveSteps = field(default_factory=SensitiveSteps)
    adders: Adders = field(default_factory=Adders)
    # The types of operand, of adder and of partial sums in the reference's products.
    operand_formats: set[Format] = field(default_factory=set)
    adder_formats: set[Format] = field(default_factory=set)
    partials_formats: set[Format | None] = field(default_factory=set)
    allocates_empty: bool = False
    multiplies_codes: bool = False
    # Whether the exact run casts a value to an integer type that cannot hold it.
    wraps_around: bool = False
    # The kernel's own choices, where its forward result has shown them.
    known_choices: list[torch.Tensor | None] = field(default_factory=list)
    # For gradients: values at certain steps, which the noisy runs take from one another.
    of_the_exact_run: list[torch.Tensor] = field(default_factory=list)
    of_the_run_before: list[torch.Tensor] = field(default_factory=list)


class Variation:
    """An exact run that repeats the choices of the first. Its subclasses each change one thing."""

    noise: Noise | None = None
    # What `torch.empty` holds.
    junk = 0
    tracks_provenance = False

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self._choices, self._quantisations = count(), count()

    def within_range(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Before a cast to an integer type. An error that we added must not turn the code 127 into -128."""
        if self.findings.wraps_around or not values.is_floating_point():
            return values
        limited = values.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not self.tracks_provenance:
            return limited
        self.findings.wraps_around = bool(((values - limited).abs() >= 1).any())
        return values

    def choose(self, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
        """The indices that an operation such as `topk` picks."""
        step = self.findings.choices.find(next(self._choices), scores)
        if step is None or step.outcome is None:
            return choose(scores)
        if self.noise:
            step.add(scores)
        return step.outcome.clone()

    def before_quantising(self, values: torch.Tensor, origin: Origin | None, to_nearest: bool) -> torch.Tensor:
        """The values that are then rounded for real. `origin` is None where the reference only moved them."""
        return values

    def product(self, product: ProductOp) -> tuple[torch.Tensor, float]:
        """The result, and any relative error that it has beyond one rounding."""
        return product.exact(), 0.0


class First(Variation):
    """The exact run, which records what the others need."""

    tracks_provenance = True

    def choose(self, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
        chosen, number = choose(scores), next(self._choices)
        known = self.findings.known_choices[number] if number < len(self.findings.known_choices) else None
        chosen = known.clone() if known is not None and known.shape == chosen.shape else chosen
        self.findings.choices.record(scores, chosen)
        return chosen

    def before_quantising(self, values: torch.Tensor, origin: Origin | None, to_nearest: bool) -> torch.Tensor:
        # A cast to an integer type after `round` changes nothing.
        is_kept = origin is not None and (to_nearest or not is_whole(values))
        self.findings.quantisations.record(values if is_kept else None)
        return values

    def product(self, product: ProductOp) -> tuple[torch.Tensor, float]:
        self.findings.adders.measure(product)
        self.findings.multiplies_codes |= bool(self.findings.quantisations)
        self.findings.operand_formats.add(product.operand_format)
        self.findings.adder_formats.add(product.adder_format)
        self.findings.partials_formats.add(product.partials_format)
        return super().product(product)


class Noisy(Variation):
    """A run with every error that a right kernel may make. It repeats the choices, to keep the tolerance tight."""

    noise: Noise

    def __init__(self, findings: Findings, noise: Noise) -> None:
        super().__init__(findings)
        self.noise = noise

    def before_quantising(self, values: torch.Tensor, origin: Origin | None, to_nearest: bool) -> torch.Tensor:
        step = self.findings.quantisations.find(next(self._quantisations), values)
        if origin is None:
            return values
        if not to_nearest:
            # An exact integer, such as 6 / 3 or log2(4), is exact in a kernel too.
            if step:
                values = torch.where(step.exact == values.round(), step.exact, values)
        elif origin.after_product and not is_within(FP32, origin.working):
            # A kernel may store what a matmul gave before another kernel quantises it.
            values = self.noise.operand(values, origin.working)
        else:
            values = self.noise.jittered(values, _ERROR_OF_A_QUOTIENT)
        if step:
            step.add(values)
        return values

    def product(self, product: ProductOp) -> tuple[torch.Tensor, float]:
        return self.findings.adders.noisy(product, self.noise)


class OtherChoices(Variation):
    """An exact run, except that near ties between scores fall at random."""

    def __init__(self, findings: Findings, random: Noise) -> None:
        super().__init__(findings)
        self._random = random
        self.made: list[torch.Tensor] = []

    def choose(self, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
        self.made.append(self._chosen(scores, choose))
        return self.made[-1].clone()

    def _chosen(self, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
        if (step := self.findings.choices.find(next(self._choices), scores)) is None:
            return choose(scores)
        # Exact ties have no error to go by, and may fall either way too.
        least = scores.nan_to_num(0, 0, 0).abs_() * FP32.unit_roundoff + FP32.min_normal
        normal = self._random.normal(scores.shape, scores.device)
        return choose(scores + _REACH_OF_A_CHOICE * step.sigma.maximum(least) * normal)


class GivenChoices(Variation):
    """An exact run that makes these choices, in order. For None it makes those of the first run."""

    def __init__(self, findings: Findings, choices: Sequence[torch.Tensor | None]) -> None:
        super().__init__(findings)
        self._given = iter(choices)

    def choose(self, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
        usual, given = super().choose(scores, choose), next(self._given, None)
        return given.clone() if given is not None and given.shape == usual.shape else usual


class Leaning(Variation):
    """An exact run, except that each value is moved by `sigmas` times its own error before it is quantised.

    Two such runs with opposite signs reach every code that a right kernel may have, however rare. With `random`,
    half the values are moved the other way, so that their effects do not pile up in a sum.
    """

    def __init__(self, findings: Findings, sigmas: float, random: Noise | None = None) -> None:
        super().__init__(findings)
        self._sigmas, self._random = sigmas, random

    def before_quantising(self, values: torch.Tensor, origin: Origin | None, to_nearest: bool) -> torch.Tensor:
        if (step := self.findings.quantisations.find(next(self._quantisations), values)) is None:
            return values
        reach = step.sigma
        if self._random:
            reach *= self._random.normal(values.shape, values.device).sign()
        moved = step.exact.add(reach, alpha=self._sigmas)
        # A quantiser's largest code comes from a clamp or from its scale. One past it would wrap around when packed.
        top = float(step.exact.nan_to_num(0, 0, 0).abs().max()) if to_nearest and moved.numel() else 0.0
        is_a_code = 1 <= top <= _LARGEST_CODE and abs(top - round(top)) < top * _ERROR_OF_A_QUOTIENT
        return moved.clamp_(-top, top) if is_a_code else moved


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
