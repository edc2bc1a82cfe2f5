"""Collects what else a right kernel may return, where a step has two outcomes or is too steep for sigma to describe."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from conformance.ops.derived.judge.estimate import Estimate, Overall, gain_of, kinds_of_nonfinite, one_rounding, rms
from conformance.ops.derived.rules import Rule

# A mild run has this many times the usual errors, and so stands for the noisiest right kernel.
MILD = 2
# An output on which the mild runs take more outcomes than this, beside the exact one, has too many to find them all.
_FEW_OUTCOMES = 2
# A step that goes the other way in a sixth of the wide runs changes an output by this many times their average.
_ONE_RARE_STEP = 2.5
# A step that every third run takes makes their squared errors deviate by its own, divided by this.
_ONE_STEP_IN_DEVIATIONS = 2.1
# If one step makes more than this share of the squared error, there are too few for their number to be judged.
_FEW_STEPS = 0.5
# An error that grows less than this from the mild runs to the wide ones comes from exact ties. A precise kernel then
# errs as much as any run, and may exceed the largest of them by as much.
_FROM_TIES = 1.3
# Of the outputs that the mild runs change, at most this share is new by chance.
_NEW_BY_CHANCE = 0.02
# The changes from many steps add up to a normal error. It stays below this many times the average of the mild runs.
_MANY_STEPS = 7
# No run is this many sigmas off, for each multiple of the usual errors, unless its error grows faster than they do.
_STEEP = 12


@dataclass
class _Runs:
    """Sums over the runs of one size. `squares` has the squared changes of each output."""

    squares: torch.Tensor | float = 0.0
    has_changed: torch.Tensor = field(default_factory=lambda: torch.tensor(False, device="cpu"))
    errors: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)

    @property
    def typical_change(self) -> torch.Tensor:
        return torch.as_tensor(self.squares / max(len(self.errors), 1)).sqrt()


class Outcomes:
    """What the free runs made of one result. `smooth` is its estimate under the exact run's decisions."""

    def __init__(self, smooth: Estimate) -> None:
        self._smooth = smooth
        self._wide, self._mild = _Runs(), _Runs()
        # The rest is made only once an output has changed.
        self._bounds: tuple[torch.Tensor, torch.Tensor] | None = None
        self._nonfinite: torch.Tensor | None = None
        self._seen: list[torch.Tensor] = []
        self._has_many: torch.Tensor | None = None
        self._own_squares: torch.Tensor | float = 0.0
        self._times_changed: torch.Tensor | float = 0.0

    @property
    def has_changed(self) -> bool:
        return self._bounds is not None

    def add(self, free: torch.Tensor, replayed: torch.Tensor, scale: float) -> None:
        """`free` is the result of a free run with `scale` times the errors, and `replayed` that of its decisions."""
        smooth, runs = self._smooth, self._mild if scale == MILD else self._wide
        exact, sigma = smooth.exact, smooth.sigma
        outcome = free
        if not smooth.is_code:
            has_flipped = self._differs(replayed)
            is_steep = ((free - exact).abs_() > sigma * (scale * _STEEP)) & (sigma > 0) & ~has_flipped
            outcome = torch.where(is_steep | ~(free + replayed).isfinite(), free, replayed)
            if has_flipped.any():
                # The other outcome has rounding errors of its own.
                own = (free - replayed).nan_to_num_(0, 0, 0).mul_(has_flipped).div_(scale)
                self._own_squares = own.square_().add_(self._own_squares)
                self._times_changed = has_flipped.double().add_(self._times_changed)
        change = (outcome - exact).nan_to_num_(0, 0, 0)
        finite = exact.nan_to_num(0, 0, 0)
        runs.errors.append(rms(change))
        runs.gains.append(gain_of((free - exact).nan_to_num_(0, 0, 0) if scale == MILD else change, finite))
        if (is_changed := self._differs(outcome)).any():
            self._include(outcome)
            if scale == MILD:
                self._count(change, is_changed)
            runs.has_changed = is_changed | runs.has_changed
            runs.squares = change.square_().add_(runs.squares)

    def _differs(self, values: torch.Tensor) -> torch.Tensor:
        exact, sigma = self._smooth.exact, self._smooth.sigma
        is_near = ((values - exact).abs_() <= sigma) | (values == exact) | (values.isnan() & exact.isnan())
        return ~(is_near | sigma.isinf())

    def _include(self, outcome: torch.Tensor) -> None:
        def finite(values: torch.Tensor) -> torch.Tensor:
            return values.nan_to_num(math.nan, math.nan, math.nan)

        low, high = self._bounds or [finite(self._smooth.exact)] * 2
        self._bounds = low.fmin(finite(outcome)), high.fmax(finite(outcome))
        if not outcome.isfinite().all():
            kinds = kinds_of_nonfinite(outcome)
            self._nonfinite = kinds if self._nonfinite is None else kinds | self._nonfinite

    def _count(self, change: torch.Tensor, is_new: torch.Tensor) -> None:
        """Notes each output's first few outcomes, and whether it has had more."""
        self._seen = self._seen or [torch.zeros_like(change) for _ in range(_FEW_OUTCOMES)]
        for seen in self._seen:
            is_new = is_new & ((change - seen).abs_() > self._smooth.sigma)
            is_free = is_new & (seen == 0)
            seen.copy_(torch.where(is_free, change, seen))
            is_new = is_new & ~is_free
        self._has_many = is_new if self._has_many is None else is_new | self._has_many

    @property
    def has_outcomes_never_seen(self) -> bool:
        """Among dozens of equal scores, the mild runs still change outputs that no wide run did. So may a kernel."""
        only_in_mild = int((self._mild.has_changed & ~self._wide.has_changed).sum())
        return only_in_mild > max(_FEW_OUTCOMES, _NEW_BY_CHANCE * int(self._mild.has_changed.sum()))

    def widened(self, smooth: Estimate, has_choices: bool, is_open: bool) -> Estimate:
        """`smooth` may rest on more runs than the first. `is_open` says that there are too many outcomes to find."""
        if self._bounds is None:
            return smooth
        (low, high), exact = self._bounds, smooth.exact
        if self._has_many is not None:
            reach = torch.maximum(
                _ONE_RARE_STEP * self._wide.typical_change, _MANY_STEPS * self._mild.typical_change
            ).mul(self._has_many)
            if is_open:
                reach.clamp_(min=_ONE_RARE_STEP * float((high - low).nan_to_num_(0, 0, 0).max()))
            low, high = low.fmin(exact - reach), high.fmax(exact + reach)
        sigma = smooth.sigma
        if not smooth.is_code:
            own = torch.as_tensor(self._own_squares / self._times_changed if self._has_flips else 0.0)
            at_the_ends = one_rounding(self._bounds[0].abs().fmax(self._bounds[1].abs()).nan_to_num_(0), smooth.fmt)
            has_another = self._differs(low.where(low.isfinite(), exact)) | self._differs(
                high.where(high.isfinite(), exact)
            )
            sigma = torch.where(has_another, sigma.maximum(at_the_ends).fmax(own.sqrt()), sigma)
        overall = None if is_open else self._overall(has_choices)
        return replace(smooth, sigma=sigma, bounds=(low, high), nonfinite=self._nonfinite, overall=overall)

    @property
    def _has_flips(self) -> bool:
        return isinstance(self._times_changed, torch.Tensor)

    def _overall(self, has_choices: bool) -> Overall:
        """The mild runs may have missed one large and rare step, which the wide runs take in every third."""
        wide, mild = self._wide, self._mild
        squares = [error * error for error in wide.errors]
        of_one_step = _ONE_STEP_IN_DEVIATIONS * float(np.std(squares))
        error = math.sqrt(Rule.MANY_OUTCOMES.limit * (max(mild.errors, default=0) ** 2 + of_one_step))
        if has_choices and max(wide.errors) < _FROM_TIES * max(mild.errors, default=0):
            error = max(error, _FROM_TIES * max(wide.errors))
        gain = Rule.GAIN.limit / MILD * math.sqrt(sum(each * each for each in mild.gains) / max(len(mild.gains), 1))
        share_of_one_step = min(of_one_step / float(np.mean(squares)), 1) if of_one_step else 0.0
        if share_of_one_step > _FEW_STEPS:
            return Overall(max(error, *wide.errors), max(gain, *(2 * abs(each) for each in wide.gains)))
        return Overall(error, max(gain, share_of_one_step * (max(wide.gains) - min(wide.gains))))
