"""The sizes that a user names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from conformance.core.errors import InputError
from conformance.engine.shapes import Axis

_MOST_LISTED = 256
_LARGEST = 1 << 62


@dataclass(frozen=True)
class Size:
    """One of the user's sizes. `axis` has the numbers that stand for its values.

    A size stands for itself. In a list of any other values, each is known by its place, counted from 1.
    """

    axis: Axis
    values: Sequence[Any] = ()

    @staticmethod
    def of(name: str, given: Any) -> "Size":
        if not isinstance(given, range | list | tuple):
            raise InputError(f"the size {name} takes a range or a list, got {given!r}")
        if not given:
            raise InputError(f"the size {name} has no values")
        if isinstance(given, range):
            if max(abs(given[0]), abs(given[-1])) >= _LARGEST:
                raise InputError(
                    f"the size {name} reaches past 2^62. List a few such values; for other random draws, pass seed="
                )
            ordered = given if given.step > 0 else given[::-1]
            axis = Axis(name, _tops(ordered), ordered)
            return Size(axis)
        if len(given) > _MOST_LISTED:
            raise InputError(f"the size {name} lists {len(given):,} values, and each is tried; use a range of integers")
        if all(type(value) is int and value > 0 for value in given):
            numbers = tuple(sorted(set(given)))
            return Size(Axis(name, numbers, numbers))
        places = tuple(range(1, len(given) + 1))
        return Size(Axis(name, places, places, tuple(map(label_of, given))), given)

    def value(self, number: int) -> Any:
        return self.values[number - 1] if self.values else number


def label_of(value: Any) -> str:
    """As a message and a registry entry spell it."""
    text = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    return text.replace(" ", "").replace("|", "/")


def _tops(sizes: range) -> tuple[int, ...]:
    axis = Axis("", (), sizes)
    tops = {axis.at_least(1 << power) for power in range(sizes[-1].bit_length() + 1)}
    return tuple(sorted(top for top in tops if top > 0)) or (sizes[-1],)
