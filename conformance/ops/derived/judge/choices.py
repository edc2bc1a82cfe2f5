"""Reads a kernel's choices from its results, and keeps those that the scores allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from conformance.ops.derived.noise.choices import Choice, KnownChoice
from conformance.ops.derived.noise.variations import Decision

KnownChoices = dict[int, KnownChoice]
# For the number of a choice, its merits in rows, and how far each may be from that in a right kernel.
Merits = Callable[[int], tuple[torch.Tensor, torch.Tensor]]
# The kernel's type may round a fill such as -1e9 by this much.
_NEAR_A_FILL = 2.0**-7


@dataclass(frozen=True)
class Pair:
    """One result in float64, as the reference and as the kernel gave it."""

    exact: torch.Tensor
    got: torch.Tensor
    is_integer: bool

    def as_rows(self, choice: Choice) -> "Pair":
        return Pair(choice.as_rows(self.exact), choice.as_rows(self.got), self.is_integer)


def shown_choices(
    decisions: Sequence[Decision], pairs: Sequence[Pair], merits: Merits, before: KnownChoices
) -> KnownChoices:
    """The choices that the results show: as indices, as a mask over the scores, or as values in some order.

    Those that were shown `before` are only verified again.
    """
    known = {}
    for number, decision in enumerate(decisions):
        choice, own = _rows_of(decision)
        fitting = [pair for pair in pairs if not pair.exact.numel() % len(own)]
        picks = [pair.as_rows(choice) for pair in fitting if pair.exact.numel() <= own.numel()]
        masks = [pair.as_rows(choice) for pair in fitting if pair.exact.shape == choice.shape]
        earlier = before[number] if number in before and before[number].is_shown.any() else None
        if shown := earlier or _as_indices(own, picks) or _as_a_mask(own, masks):
            is_allowed = (shown.picks == own).all(1)
            if not is_allowed.all():
                is_allowed |= choice.allows(shown.picks, *merits(number))
            known[number] = replace(shown, verified=torch.where(is_allowed[:, None], shown.picks, own))
        elif not choice.is_ordered and (shown := _in_their_order(own, picks)):
            known[number] = shown
    return known


def _as_indices(own: torch.Tensor, pairs: Sequence[Pair]) -> KnownChoice | None:
    for pair in pairs:
        if pair.is_integer and (pair.exact == own[:, : pair.exact.shape[1]]).all():
            returned = _completed(pair.got.long(), own)
            return KnownChoice(returned, returned, torch.ones_like(own[:, 0], dtype=torch.bool), are_indices=True)
    return None


def _as_a_mask(own: torch.Tensor, pairs: Sequence[Pair]) -> KnownChoice | None:
    """As a top-p filter returns: one value for all the scores that lose, and others for those that are picked first."""
    found = []
    for pair in pairs:
        everything = torch.arange(pair.exact.shape[1], device=own.device).expand(pair.exact.shape)
        order = _completed(own, everything)
        fill = pair.exact[0, order[0, -1]]
        is_kept, kernel_keeps = (~torch.isclose(values, fill, _NEAR_A_FILL, 0) for values in (pair.exact, pair.got))
        in_order, counts = is_kept.gather(1, own), is_kept.sum(1)
        are_the_first = (in_order.sum(1) == counts).all() and (in_order[:, 1:] <= in_order[:, :-1]).all()
        if are_the_first and ((counts > 0) & (counts < is_kept.shape[1] - 1)).any():
            found.append((int(counts.sum()), order, kernel_keeps, counts > 0))
    if not found:
        return None
    _, order, kernel_keeps, is_shown = max(found, key=lambda each: each[0])
    kept_first = order.gather(1, kernel_keeps.gather(1, order).byte().argsort(dim=1, descending=True, stable=True))
    return KnownChoice(kept_first[:, : own.shape[1]], kept_first[:, : own.shape[1]], is_shown)


def _in_their_order(own: torch.Tensor, pairs: Sequence[Pair]) -> KnownChoice | None:
    """The reference's own picks, in the order in which the kernel returns their values."""
    for pair in pairs:
        if not pair.is_integer and pair.exact.shape == own.shape:
            ranks = pair.got.argsort(dim=1, stable=True).argsort(dim=1)
            picks = own.gather(1, pair.exact.argsort(dim=1, stable=True).gather(1, ranks))
            return KnownChoice(picks, picks, torch.ones_like(own[:, 0], dtype=torch.bool))
    return None


def for_gradients(known: KnownChoices) -> KnownChoices:
    """Only indices show a whole choice. A mask does not show a pick whose value is the fill, but a gradient may."""
    return {
        number: choice if choice.are_indices else replace(choice, is_shown=torch.zeros_like(choice.is_shown))
        for number, choice in known.items()
    }


def _rows_of(decision: Decision) -> tuple[Choice, torch.Tensor]:
    assert decision.choice
    return decision.choice, decision.choice.as_rows(decision.outcome)


def _completed(first: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Rows as long as those of `order`: the indices of `first`, and then the others of `order`."""
    if first.shape == order.shape:
        return first
    size = int(order.max()) + 2
    is_taken = order.new_zeros(len(order), size).scatter_(1, first.clamp(-1, size - 1) % size, 1).gather(1, order)
    others = order.gather(1, is_taken.argsort(dim=1, stable=True))
    return torch.cat([first, others], 1)[:, : order.shape[1]]
