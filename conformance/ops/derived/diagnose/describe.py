"""Says what is wrong with a result: where, by how much, and in which direction."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from conformance.engine.diagnose.index_names import places_in
from conformance.ops.derived.judge.estimate import gain_of, rms
from conformance.ops.derived.judge.limits import Judgement
from conformance.reference.compiled import Array

# Beyond this many times the rounding error, that comparison no longer helps, and errors are given as they are.
_GROSS = 100
# Few errors of a right kernel are beyond this many sigmas. If more than this share are, the fault is in no one place.
_UNUSUAL, _WIDESPREAD = 2.5, 0.06
# Not even fp8 operands give a result this relative error.
_COARSEST_ROUNDING = 0.15


@dataclass(frozen=True)
class ErrorDescription:
    """Words for a judgement that failed. `picked` has the axis and the numbers of its rows, if it has only some."""

    judgement: Judgement
    picked: tuple[int, Array] | None = None
    # After an exact run no rounding is expected, so errors are not compared with one.
    in_real_units: bool = False

    def __str__(self) -> str:
        """The rest of a sentence that starts with the name of the result."""
        judgement, estimate = self.judgement, self.judgement.estimate
        if not estimate.is_code and (count := int(judgement.wrong_nonfinite.sum())):
            where = f"{count:,} of {judgement.got.numel():,} outputs{self._places(judgement.wrong_nonfinite)}"
            return f"and the reference disagree on Inf or NaN at {where}."
        wrong = judgement.wrong_outputs if estimate.is_code else self.region
        if estimate.is_code or not estimate.sigma[wrong].any():
            return self._of_exact_values(wrong)
        where = self._places(wrong)
        return f"is wrong{where or ' throughout'}. {self._size(' there' if where else '')}{self._direction()}"

    def _of_exact_values(self, wrong: torch.Tensor) -> str:
        judgement, estimate = self.judgement, self.judgement.estimate
        noun = "values that the reference only copies"
        if estimate.is_code:
            noun = "codes" if estimate.fmt else "integers"
        place = (judgement.got - estimate.exact).abs_().nan_to_num_(0).masked_fill_(~wrong, -1).argmax()
        got, exact = (f"{float(values.flatten()[place]):g}" for values in (judgement.got, estimate.exact))
        if estimate.is_code and not estimate.fmt and judgement.given is not None:
            got = str(judgement.given.flatten()[int(place)].item())
            exact = str(
                int((estimate.exact if estimate.integers is None else estimate.integers).flatten()[place].item())
            )
        return (
            f"is wrong{self._places(wrong)} in {int(wrong.sum()):,} of {wrong.numel():,} outputs, which are {noun}. "
            f"The furthest off is {got} in place of {exact}."
        )

    def _places(self, wrong: torch.Tensor) -> str:
        """Such as " in rows from 64 on". Empty if every axis is affected all along."""
        if self.picked:
            axis, numbers = self.picked
            found = numbers[wrong.movedim(axis, 0).reshape(len(numbers), -1).any(1).cpu().numpy()]
            judged = f"{len(found):,} of the {len(numbers):,} positions along axis {axis} that were judged"
            return f" at {judged}, from {found[0]:,} on"
        places = places_in(wrong.cpu().numpy())
        return f" in {places}" if places else ""

    def _size(self, there: str) -> str:
        judgement, wrong = self.judgement, self.region
        z = judgement.z[wrong]
        largest = float(z.abs().max())
        if largest <= _GROSS and not self.in_real_units:
            typical = f"{_times(rms(z))} the expected rounding error"
            return f"Its errors{there} are {typical}, and the largest is {_times(largest)}."
        exact = judgement.estimate.exact[wrong].nan_to_num(0, 0, 0)
        errors = (judgement.got[wrong] - exact).nan_to_num_(0, 0, 0)
        worst = f"{float(errors.abs().max()):.3g}"
        if not exact.any():
            return f"Its errors{there} are up to {worst}, where the right values are 0."
        if rms(errors) > _GROSS * rms(exact):
            return f"Its errors{there} are up to {worst}, where the right values reach {float(exact.abs().max()):.3g}."
        typical = f"{percent(rms(errors) / rms(exact))} of the right values' size"
        return f"Its errors{there} are {typical}, and the largest is {worst}."

    def _direction(self) -> str:
        if not self.judgement.got[self.region].any():
            return " Those outputs are all 0."
        gain = self._telling_gain
        if not gain and self.judgement.offset_share > 1 and self.region.double().mean() > 1 / 2:
            return self._lean()
        if gain < -1:
            return " Those outputs have the wrong sign."
        return (
            f" Those outputs are {percent(abs(gain))} too {'large' if gain > 0 else 'small'} on average."
            if gain
            else ""
        )

    def _lean(self) -> str:
        """Where the errors of positive and of negative outputs mostly have one sign."""
        z = self.judgement.z[self.region]
        if abs(float(z.mean())) < rms(z) / 2:
            return ""
        return f" Those outputs are too {'high' if z.mean() > 0 else 'low'} on average, whatever their sign."

    @property
    def looks_like_rounding(self) -> bool:
        """Whether the errors could be those of a less precise type: widespread, moderate, and no gain but a loss."""
        judgement, exact = self.judgement, self.judgement.estimate.exact.nan_to_num(0, 0, 0)
        if judgement.estimate.is_code or judgement.wrong_nonfinite.any() or self._telling_gain > 0:
            return False
        is_moderate = rms((judgement.got - exact).nan_to_num_(0, 0, 0)) < _COARSEST_ROUNDING * rms(exact)
        return is_moderate and _is_widespread(judgement.z)

    @cached_property
    def _telling_gain(self) -> float:
        """The gain of the wrong outputs, if it accounts for much of their error. Otherwise 0."""
        judgement = self.judgement
        z, in_sigmas = judgement.z[self.region], judgement.estimate.in_sigmas[self.region]
        gain = gain_of(z, in_sigmas)
        explains_much = abs(gain) * rms(in_sigmas) > rms(z) / 2
        # Values that have nothing to do with the right ones fit a gain of -100%.
        are_related = rms(z - gain * in_sigmas) < rms(z + in_sigmas) / 2
        return gain if abs(gain) > judgement.gain_limit and len(z) > 1 and explains_much and are_related else 0.0

    @cached_property
    def region(self) -> torch.Tensor:
        """Bad rows make every column look bad. So this is the smallest failing set without which the rest passes."""
        judgement = self.judgement
        wrong, estimate = judgement.wrong_outputs, judgement.estimate
        regions = [wrong, *((shares > 1) | wrong for shares in judgement.group_shares)]
        for region in sorted(regions, key=lambda mask: int(mask.sum())):
            rest = replace(judgement, got=torch.where(region, estimate.exact, judgement.got))
            if region.any() and rest.passed and not _is_widespread(rest.z):
                return region if estimate.rounded is None else region & (wrong | estimate.rounded)
        return torch.ones_like(wrong) if estimate.rounded is None else estimate.rounded | wrong


def _is_widespread(z: torch.Tensor) -> bool:
    return z.numel() >= 100 and float((z.abs() > _UNUSUAL).double().mean()) > _WIDESPREAD


def percent(share: float) -> str:
    return f"{share * 100:,.0f}%" if share >= 1 else f"{share * 100:.3g}%"


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio >= 10 else f"{ratio:.2g} times"
