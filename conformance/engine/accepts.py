"""What a kernel declares that it takes. Every case stays inside it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance.core.errors import InputError
from conformance.core.formats import Format
from conformance.core.sizes import Shape, ceil_div, round_up
from conformance.engine.samples import PLAIN, Layout, Operand, Sample
from conformance.reference.compiled import Array

VIEWS = {
    "transposed view": Layout(transposed=True),
    "view offset by 1": Layout(offset=1),
    "view offset by 3": Layout(offset=3),
    "view of padded rows": Layout(pad=3),
    "view of every second column": Layout(step=2),
}
_PRIMES = (8191, 2039, 509, 251, 241, 61, 13, 11, 7)
# A flat input for a kernel of higher rank is folded into rows of this odd length.
_FOLDED_WIDTH = 257
# Small enough that judging one period is quick.
_LARGEST_PERIOD = 1 << 19


@dataclass(frozen=True)
class Accepts:
    """`multiple_of` is one number for every dimension, or one per dimension, which also fixes the rank.

    `shapes`, if there are any, are the only ones; None in one stands for any size. With `ragged`, sizes need not be
    multiples of what the operation usually needs.
    """

    multiple_of: int | Sequence[int] = 1
    contiguous_only: bool = False
    finite_only: bool = False
    shapes: Sequence[Sequence[int | None]] | None = None
    ragged: bool = False

    def __post_init__(self) -> None:
        given = self.multiple_of
        numbers = tuple(given) if isinstance(given, Sequence) else (given,)
        if not numbers or not all(isinstance(number, int) and number >= 1 for number in numbers):
            raise InputError(f"multiple_of takes a positive integer or a tuple of them, got {given!r}")
        object.__setattr__(self, "multiple_of", numbers if isinstance(given, Sequence) else given)
        if self.shapes is not None:
            object.__setattr__(self, "shapes", _checked_shapes(self.shapes))

    def options(self) -> dict[str, Any]:
        multiple_of = self.multiple_of if isinstance(self.multiple_of, int) else list(self.multiple_of)
        options: dict[str, Any] = {
            "multiple_of": multiple_of,
            "contiguous_only": self.contiguous_only,
            "finite_only": self.finite_only,
        }
        if self.shapes or self.ragged:
            options |= {"shapes": self.shapes and list(map(list, self.shapes)), "ragged": self.ragged}
        return options

    @staticmethod
    def from_options(options: Mapping[str, Any]) -> "Accepts":
        later = options.get("shapes"), options.get("ragged", False)
        return Accepts(options["multiple_of"], options["contiguous_only"], options["finite_only"], *later)

    def multiples(self, rank: int) -> Shape:
        return (self.multiple_of,) * rank if isinstance(self.multiple_of, int) else tuple(self.multiple_of)

    def also(self, *multiples: int) -> "Accepts":
        """The same, with the rank and the multiples that the operation itself needs."""
        if len(own := self.multiples(len(multiples))) != len(multiples):
            raise InputError(f"multiple_of takes one number or {len(multiples)} here, got {self.multiple_of!r}")
        return replace(self, multiple_of=tuple(map(math.lcm, own, multiples)))

    def needing(self, *multiples: int) -> "Accepts":
        """As `also`, for multiples that `ragged` lifts. Shapes that the caller gives have to keep to the rest."""
        accepts = self.also(*((1,) * len(multiples) if self.ragged else multiples))
        for shape in self.shapes or ():
            if len(shape) != len(multiples):
                raise InputError(f"each of shapes takes {len(multiples)} sizes here, got {shape}")
            if any(size and size % step for size, step in zip(shape, accepts.multiples(len(shape)), strict=True)):
                hint = "" if self.ragged else "; pass ragged=True if the kernel takes it"
                raise InputError(f"the shape {shape} is not in multiples of {accepts.multiple_of}{hint}")
        return accepts

    def completed(self, given: Sequence[int | None], wish: Shape) -> Shape:
        """One of `shapes`, with its open sizes taken from the end of `wish`."""
        wish = ((1,) * len(given) + wish)[-len(given) :]
        sizes = zip(given, wish, self.multiples(len(given)), strict=True)
        return tuple(size or round_up(max(wanted, 1), step) for size, wanted, step in sizes)

    def nearest(self, wish: Shape) -> Shape:
        """The accepted shape that is closest to `wish`, in its last size above all."""

        def distance(shape: Shape) -> list[float]:
            return [abs(math.log(size / max(wanted, 1))) for size, wanted in zip(shape[::-1], wish[::-1], strict=False)]

        return min((self.completed(given, wish) for given in self.shapes or ()), key=distance, default=wish)

    def fit(self, *shape: int) -> Shape:
        """An accepted shape near `shape` that holds at least as many elements."""
        multiples = self.multiples(len(shape))
        if len(multiples) != len(shape):
            size = math.prod(shape)
            width = size if len(multiples) == 1 else min(size, _FOLDED_WIDTH)
            shape = (*(1,) * len(multiples), ceil_div(size, width), width)[-len(multiples) :]
        return tuple(round_up(size, multiple) for size, multiple in zip(shape, multiples, strict=True))

    def views(self) -> dict[str, Layout]:
        return {} if self.contiguous_only else VIEWS

    def layouts(self) -> st.SearchStrategy[Layout]:
        if self.contiguous_only:
            return st.just(PLAIN)
        return st.builds(Layout, st.booleans(), st.integers(0, 17), st.sampled_from([0, 1, 8]), st.integers(1, 2))

    def period(self, cols: int) -> Shape:
        """A prime number of row groups, so that no power-of-two wrap-around lands on the same values."""
        rows, cols = self.fit(1, cols)
        wraps = [(1 << bits) // cols + more for bits in (31, 32) for more in (0, 1)]
        primes = [prime for prime in _PRIMES if all(wrap % prime for wrap in wraps)]
        return rows * next((prime for prime in primes if prime * rows * cols <= _LARGEST_PERIOD), primes[-1]), cols


def _checked_shapes(shapes: object) -> tuple[tuple[int | None, ...], ...]:
    def is_shape(shape: object) -> bool:
        if not isinstance(shape, Sequence) or not shape:
            return False
        return all(size is None or (isinstance(size, Integral) and int(size) >= 1) for size in shape)

    if not isinstance(shapes, Sequence) or not shapes or not all(map(is_shape, shapes)):
        raise InputError(f"shapes takes a list of tuples of positive integers or None, got {shapes!r}")
    return tuple(tuple(size and int(size) for size in shape) for shape in shapes)


def filled(name: str, bits: Array, fmt: Format | None, shape: Shape, layout: Layout = PLAIN) -> Sample:
    """A sample whose one operand repeats `bits` until `shape` is full."""
    return Sample(name, {"x": Operand(np.resize(bits, shape), fmt, layout)})
