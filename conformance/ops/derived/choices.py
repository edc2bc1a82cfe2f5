"""Steps at which a small error has a large effect: choices such as `topk`, and quantisations.

The exact run records the values at each such step, and the noisy runs measure how far those values stray. Later runs
use that to reach every outcome that a right kernel may have.
"""

from dataclasses import dataclass, field

import torch

# Scores past this total are not kept. They are those of a softmax's maximum, not of a router.
MOST_SCORES = 1 << 24


@dataclass
class Step:
    """`exact` has the values that go into the step, and `outcome` what the exact run made of them, if that is kept."""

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
class Steps:
    """The steps of one kind, in the order in which the reference reaches them. None stands for one that is not kept."""

    most_values: float = float("inf")
    steps: list[Step | None] = field(default_factory=list)
    _kept: int = 0

    def __bool__(self) -> bool:
        return any(self.steps)

    def record(self, values: torch.Tensor | None, outcome: torch.Tensor | None = None) -> None:
        if values is None or self._kept + values.numel() > self.most_values:
            self.steps.append(None)
            return
        self._kept += values.numel()
        self.steps.append(Step(values.clone(), None if outcome is None else outcome.clone()))

    def find(self, number: int, values: torch.Tensor) -> Step | None:
        """None also where an earlier step fell another way, and so changed this one's shape."""
        step = self.steps[number] if number < len(self.steps) else None
        return step if step and step.exact.shape == values.shape else None
