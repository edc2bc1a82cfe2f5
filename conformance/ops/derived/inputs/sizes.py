"""The sizes that a user names, and the work that a shape of them takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.core.errors import InputError
from conformance.core.sizes import Shape
from conformance.engine.shapes import Axis, resized

# Work is counted in elements that the reference produces. Each of its operations costs as much as this many, and
# each input as much as this many again, whatever its size.
_AN_OPERATION, _AN_INPUT = 20_000, 150_000
# Work is measured with every size near this, and with each in turn this many times and its square larger.
_SMALL, _STEP = 8, 4
_MOST_LISTED = 256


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
        if isinstance(given, range) and min(given[0], given[-1]) >= 0:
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
    return tuple(sorted({axis.at_least(1 << power) for power in range(sizes[-1].bit_length() + 1)} - {0})) or (0,)


def _power_law(small: int, points: Sequence[tuple[int, float]]) -> Callable[[int], float]:
    """How many times a cost grows with one size, as a constant plus a power, from two measured ratios."""
    growing = [(size / small, ratio - 1) for size, ratio in points if size > small and ratio > 1]
    if not growing:
        return lambda size: 1.0
    (near, near_gain), (far, far_gain) = growing[0], growing[-1]
    power = min((1, 2, 3), key=lambda p: abs(math.log((far**p - 1) / (near**p - 1) * near_gain / far_gain)))
    share = far_gain / (far**power - 1)
    return lambda size: max(1 + share * ((size / small) ** power - 1), min(size / small, 1) ** power)


def work_model(sizes: Sequence[Size], measure: Callable[[Shape], tuple[int, int]]) -> Callable[[Shape], int]:
    """Extrapolates from small shapes. `measure` gives the elements that a reference produces, and its operations."""
    base = tuple(1 if size.values else max(size.axis.at_least(_SMALL), size.axis.at_least(1)) for size in sizes)
    at_base = [max(count, 1) for count in measure(base)]
    growth: list[list[Callable[[int], float]]] = [[], []]
    for place, size in enumerate(sizes):
        larger = size.axis.notable if size.values else [size.axis.at_least(base[place] * _STEP**n) for n in (1, 2)]
        found = {number: measure(resized(base, place, number)) for number in dict.fromkeys(larger)}
        for kind in (0, 1):
            ratios = {number: counts[kind] / at_base[kind] for number, counts in found.items()}
            growth[kind].append(
                ratios.__getitem__ if size.values else _power_law(max(base[place], 1), [*ratios.items()])
            )

    def work(shape: Shape) -> int:
        elements, operations = (
            at_base[kind] * math.prod(grow(number) for grow, number in zip(growth[kind], shape, strict=False))
            for kind in (0, 1)
        )
        return int(elements + _AN_OPERATION * operations + _AN_INPUT)

    return work
