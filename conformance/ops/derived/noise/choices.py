"""An operation that picks indices by their scores, such as `topk`, and the test of whether a pick is right."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Choice:
    """What such an operation asks for. `shape` is that of its scores, and `axis` the one along which it picks.

    Its methods hold scores and indices as matrices, with a row for each pick.
    """

    shape: tuple[int, ...]
    axis: int
    wants_largest: bool
    is_ordered: bool

    def as_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of the scores, or of any number of indices for each pick."""
        along_axis = tensor.reshape(*self.shape[: self.axis], -1, *self.shape[self.axis + 1 :])
        return along_axis.movedim(self.axis, -1).reshape(-1, along_axis.shape[self.axis])

    def from_rows(self, rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        other_axes = (*self.shape[: self.axis], *self.shape[self.axis + 1 :])
        return torch.empty_like(like).copy_(rows.view(*other_axes, -1).movedim(-1, self.axis).reshape(like.shape))

    def merits(self, scores: torch.Tensor) -> torch.Tensor:
        """The scores as rows in which the largest is picked first. torch sorts NaN above everything."""
        rows = self.as_rows(scores).nan_to_num(torch.inf, torch.inf, -torch.inf)
        return rows if self.wants_largest else -rows

    def in_turn(self, scores: torch.Tensor, turn: int) -> torch.Tensor:
        """Other scores with the same order, in which the one at this place among each set of equal ones comes first."""
        merits, order = self.merits(scores).sort(dim=1, descending=True, stable=True)
        rising = -merits.contiguous()
        first, end = (torch.searchsorted(rising, rising, right=right) for right in (False, True))
        places = torch.arange(merits.shape[1], device=scores.device)
        ranks = torch.empty_like(order).scatter_(1, order, first + (places - first - turn) % (end - first)).double()
        return self.from_rows(-ranks if self.wants_largest else ranks, scores)

    def allows(self, indices: torch.Tensor, merits: torch.Tensor, slack: torch.Tensor | float = 0.0) -> torch.Tensor:
        """For each row, whether these indices would be picked if each merit could move by its `slack`."""
        inside = indices.clamp(0, merits.shape[1] - 1)
        is_picked = torch.zeros_like(merits, dtype=torch.bool).scatter_(1, inside, True)
        are_distinct = (inside == indices).all(1) & (is_picked.sum(1) == indices.shape[1])
        lowest, highest = merits - slack, merits + slack
        rivals = lowest.masked_fill(is_picked, -torch.inf).amax(1, keepdim=True)
        if self.is_ordered:
            rivals = rivals.maximum(lowest.gather(1, inside).flip(1).cummax(1).values.flip(1))
        return are_distinct & (highest.gather(1, inside) >= rivals).all(1)


@dataclass(frozen=True)
class KnownChoice:
    """What a kernel's results show of one choice, in rows of indices.

    `picks` are the kernel's, in the rows that `is_shown`. `verified` has them where the scores allow them, and the
    reference's own elsewhere.
    """

    verified: torch.Tensor
    picks: torch.Tensor
    is_shown: torch.Tensor
    are_indices: bool = False
