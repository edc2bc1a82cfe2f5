"""Counts the work of the torch operations that a function calls."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

# A line of the user's code, and an operation that it calls.
Site = tuple[Any, ...]
# Operations are counted in views, which take much less time than the others.
_VIEWS_IN_AN_OPERATION = 3


class TooCostly(BaseException):
    """A function needs more memory or work than it was allowed. It is no Exception, so that no user's code hides it."""


@dataclass
class Meter:
    """The operations so far and the elements that they produced, by site if `by_site`, and else all under one key.

    It raises TooCostly before one tensor has more than `largest` elements, or all have more than `most`.
    """

    by_site: bool = False
    largest: float = float("inf")
    most: float = float("inf")
    operations: Counter[Site] = field(default_factory=Counter)
    elements: Counter[Site] = field(default_factory=Counter)
    # The largest tensor of each site, and its shape.
    peaks: dict[Site, tuple[int, tuple[int, ...]]] = field(default_factory=dict)
    _total: int = 0

    def require_room(self, elements: int) -> None:
        if elements > self.largest or self._total + elements > self.most:
            raise TooCostly

    def count(self, operation: object, shape: tuple[int, ...], elements: int, more_work: int = 0) -> None:
        self.require_room(elements)
        site = (operation, *_line_of_the_caller()) if self.by_site else ()
        self.operations[site] += _VIEWS_IN_AN_OPERATION if elements else 1
        self.elements[site] += elements + more_work
        self._total += elements + more_work
        if elements >= self.peaks.get(site, (0,))[0]:
            self.peaks[site] = elements, shape


def _line_of_the_caller() -> tuple[Any, ...]:
    """The calls that led here from the user's code, since one helper may serve for tensors of several shapes."""
    frame: Any = sys._getframe(2)
    calls: list[Any] = []
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "conformance" and calls:
            break
        if package not in ("torch", "conformance"):
            calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(calls)
