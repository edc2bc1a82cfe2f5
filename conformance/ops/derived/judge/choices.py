"""Reads a kernel's choices from its results, and keeps those that the scores allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from conformance.ops.derived.noise.choices import Choice, KnownChoice
from conformance.ops.derived.noise.variations import Decision

KnownChoices = dict[int, KnownChoice]
# For the number of a choice, its merits in rows, and how far each may be from that in a right kernel.
Merits = Callable[[int], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Pair:
    """One result in float64, as the reference and as the kernel gave it."""

    exact: torch.Tensor
    got: torch.Tensor
    is_integer: bool

    @property
    def surprises(self) -> torch.Tensor:
        """1 where the kernel's value is far the larger, -1 where the reference's is, and else 0. -Inf is a mask's 0."""
        got, exact = (values.nan_to_num(0, 0, 0).abs_() for values in (self.got, self.exact))
        return (got > 2 * exact).double() - (exact > 2 * got).double()


def returned_choices(decisions: Sequence[Decision], pairs: Sequence[Pair], merits: Merits) -> KnownChoices:
    """The choices whose indices are a result, or whose order is open and shows in one."""
    known = {}
    for number, decision in enumerate(decisions):
        choice, own = _rows_of(decision)
        fitting = [pair for pair in pairs if not pair.exact.numel() % len(own) and pair.exact.numel() <= own.numel()]
        rows = [(pair.is_integer, choice.as_rows(pair.exact), choice.as_rows(pair.got)) for pair in fitting]
        indices = [got for is_integer, exact, got in rows if is_integer and (exact == own[:, : exact.shape[1]]).all()]
        if indices:
            returned = _completed(indices[0].nan_to_num(-1).long(), own)
            is_allowed = (returned == own).all(1)
            if not is_allowed.all():
                is_allowed |= choice.allows(returned, *merits(number))
            known[number] = KnownChoice(torch.where(is_allowed[:, None], returned, own), returned)
        elif not choice.is_ordered and (values := [row for row in rows if not row[0] and row[1].shape == own.shape]):
            _, exact, got = values[0]
            in_its_order = own.gather(1, exact.argsort(dim=1, stable=True).gather(1, _ranks(got)))
            known[number] = KnownChoice(in_its_order)
    return known


def suggested_choices(
    decisions: Sequence[Decision], pairs: Sequence[Pair], merits: Merits, known: KnownChoices
) -> list[KnownChoices]:
    """A result with the shape of the scores, as that of a top-p filter, shows who won a tie.

    Whether a larger value means a winner or a loser is not known, so there are two suggestions, or none.
    """
    suggestions: list[KnownChoices] = [{}, {}]
    for number, decision in enumerate(decisions):
        choice, own = _rows_of(decision)
        alike = [pair.surprises for pair in pairs if pair.exact.shape == choice.shape and number not in known]
        if (surprises := next((each for each in alike if each.any()), None)) is None:
            continue
        scores, slack = merits(number)
        # Ties that remain fall as they did.
        order = _completed(own, scores.argsort(dim=1, descending=True, stable=True))
        for suggestion, sign in zip(suggestions, (1, -1), strict=True):
            moved = (scores + sign * slack * choice.as_rows(surprises)).gather(1, order)
            picked = order.gather(1, moved.argsort(dim=1, descending=True, stable=True))
            suggestion[number] = KnownChoice(picked[:, : own.shape[1]])
    return [known | suggestion for suggestion in suggestions if suggestion]


def differ_from(known: KnownChoices, decisions: Sequence[Decision]) -> bool:
    shown = ((choice.verified if choice.returned is None else choice.returned, n) for n, choice in known.items())
    return any(not torch.equal(rows, _rows_of(decisions[number])[1]) for rows, number in shown)


def _rows_of(decision: Decision) -> tuple[Choice, torch.Tensor]:
    assert decision.choice
    return decision.choice, decision.choice.as_rows(decision.outcome)


def _ranks(rows: torch.Tensor) -> torch.Tensor:
    return rows.argsort(dim=1, stable=True).argsort(dim=1)


def _completed(first: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Rows as long as those of `order`: the indices of `first`, and then the others of `order`."""
    if first.shape == order.shape:
        return first
    size = int(order.max()) + 2
    is_taken = order.new_zeros(len(order), size).scatter_(1, first.clamp(-1, size - 1) % size, 1).gather(1, order)
    others = order.gather(1, is_taken.argsort(dim=1, stable=True))
    return torch.cat([first, others], 1)[:, : order.shape[1]]
