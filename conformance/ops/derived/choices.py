"""Choices such as `topk` and `argmax`, which a right kernel may make either way where two scores are nearly equal."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from conformance.core.formats import FP32

# A run that looks for the kernel's choices moves each score by this many times its own rounding error.
_REACH = 4
# Scores past this total are not kept. They are those of a softmax's maximum, not of a router.
_MOST_SCORES = 1 << 24
Choose = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class _Choice:
    scores: torch.Tensor
    chosen: torch.Tensor
    squared_errors: torch.Tensor
    runs: int = 0


@dataclass
class Choices:
    """What the exact run chose, in order. Noisy runs repeat that, so that a flip does not widen the tolerance."""

    made: list[_Choice | None] = field(default_factory=list)
    _kept: int = 0

    def record(self, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
        chosen = choose(scores)
        fits = self._kept + scores.numel() <= _MOST_SCORES
        self._kept += scores.numel() if fits else 0
        self.made.append(_Choice(scores.clone(), chosen.clone(), torch.zeros_like(scores)) if fits else None)
        return chosen

    def _find(self, number: int, scores: torch.Tensor) -> _Choice | None:
        choice = self.made[number] if number < len(self.made) else None
        return choice if choice and choice.scores.shape == scores.shape else None

    def repeat(self, number: int, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
        if not (choice := self._find(number, scores)):
            return choose(scores)
        choice.squared_errors += (scores - choice.scores).nan_to_num_(0, 0, 0).square_()
        choice.runs += 1
        return choice.chosen.clone()

    def vary(self, number: int, scores: torch.Tensor, choose: Choose, normal: torch.Tensor) -> torch.Tensor:
        if not (choice := self._find(number, scores)):
            return choose(scores)
        # Exact ties have no error to go by, and may fall either way too.
        least = scores.nan_to_num(0, 0, 0).abs_() * FP32.unit_roundoff + FP32.min_normal
        error = (choice.squared_errors / max(choice.runs, 1)).sqrt_().maximum(least)
        return choose(scores + _REACH * error * normal)
