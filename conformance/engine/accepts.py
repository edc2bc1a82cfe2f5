"""What a kernel declares that it takes. Every case stays inside it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    "view with a stride of 0": Layout(broadcast=True),
}
_PRIMES = (8191, 2039, 509, 251, 241, 61, 13, 11, 7)
# A flat input for a kernel of higher rank is folded into rows of this odd length.
_FOLDED_WIDTH = 257
# Small enough that judging one period is quick.
_LARGEST_PERIOD = 1 << 19


# Sizes beyond these would make inputs that no machine can hold or judge.
MOST_ELEMENTS, LARGEST_MULTIPLE, LARGEST_TILE = 1 << 31, 1 << 16, 1 << 24


@dataclass(frozen=True)
class Accepts:
    """The inputs that a kernel takes, and what it promises about its calls. `api.keywords.Options` explains each field.

    `whole` holds the multiples that make whole blocks, which a kernel may insist on by raising.
    """

    multiple_of: int | tuple[int, ...] = 1
    contiguous_only: bool = False
    finite_only: bool = False
    shapes: tuple[tuple[int | None, ...], ...] | None = None
    ragged: bool | None = None
    allow_empty: bool = True
    out: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    whole: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        multiples = self.multiples(2)
        if not multiples or min(multiples) < 1:
            raise InputError(f"multiple_of takes a positive integer or a tuple of them, got {self.multiple_of!r}")
        if max(multiples) > LARGEST_MULTIPLE or math.prod(sorted(multiples)[-2:]) > LARGEST_TILE:
            raise InputError(
                f"sizes in multiples of {self.multiple_of} are too large to check: a block or a multiple may span "
                f"at most {LARGEST_MULTIPLE:,} along one axis, and {LARGEST_TILE:,} elements in all"
            )
        if self.shapes is not None:
            _require_usable(self.shapes)

    def multiples(self, rank: int) -> Shape:
        return (self.multiple_of,) * rank if isinstance(self.multiple_of, int) else tuple(self.multiple_of)

    def also(self, *multiples: int) -> "Accepts":
        """The same, with the rank and the multiples that the operation cannot do without."""
        if len(self.multiples(len(multiples))) != len(multiples):
            raise InputError(f"multiple_of takes one number or {len(multiples)} here, got {self.multiple_of!r}")
        steps = tuple(map(math.lcm, self.multiples(len(multiples)), multiples))
        for shape in self.shapes or ():
            if len(shape) != len(steps):
                raise InputError(f"each of shapes takes {len(steps)} sizes here, got {shape}")
            if any(size and size % step for size, step in zip(shape, steps, strict=True)):
                hint = "; leave out ragged=False if the kernel takes it" if self.ragged is False else ""
                raise InputError(f"the shape {shape} is not in multiples of {steps}{hint}")
        return replace(self, multiple_of=steps)

    def with_blocks(self, *multiples: int) -> "Accepts":
        """The same, for an operation whose usual sizes are multiples of these. `ragged` says whether others run."""
        accepts = self.also(*multiples) if self.ragged is False else self.also(*(1,) * len(multiples))
        whole = tuple(map(math.lcm, accepts.multiples(len(multiples)), multiples))
        Accepts(whole)  # refuses a block that is too large
        return replace(accepts, whole=whole)

    @property
    def takes_empty(self) -> bool:
        return self.allow_empty and not self.shapes

    @property
    def in_whole_blocks(self) -> "Accepts":
        """The same without partial blocks, for inputs whose values matter more than their shape."""
        return replace(self, multiple_of=self.whole or self.multiple_of)

    def rounded_to_blocks(self, shape: Shape) -> Shape:
        """The shape to retry if a kernel refuses this one. Shapes that the caller asked for stay as they are."""
        if self.ragged or self.shapes or len(shape) != len(self.whole):
            return shape
        return tuple(map(round_up, shape, self.whole))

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


def _require_usable(shapes: Sequence[Sequence[int | None]]) -> None:
    if not shapes or not all(shape and all(size is None or size >= 1 for size in shape) for shape in shapes):
        raise InputError(f"shapes takes a list of tuples of positive integers or None, got {shapes!r}")
    for shape in shapes:
        require_holdable(sorted(size or 1 for size in shape)[-2:], shape)


def require_holdable(sizes: Sequence[int], shape: Sequence[int | None]) -> None:
    """Refuses a given `shape` that needs a tensor of these sizes, if that is too large."""
    if math.prod(sizes) > MOST_ELEMENTS:
        raise InputError(f"the shape {tuple(shape)} is too large: a tensor may have at most 2^31 elements")


def filled(name: str, bits: Array, fmt: Format | None, shape: Shape, layout: Layout = PLAIN) -> Sample:
    """A sample whose one operand repeats `bits` until `shape` is full."""
    return Sample(name, {"x": Operand(np.resize(bits, shape), fmt).laid_out(layout)})
