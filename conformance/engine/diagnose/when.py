"""Finds when a fault shows: for each size a range and a residue, by bisection, confirmed on fresh shapes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from conformance.core.sizes import Shape, round_up
from conformance.engine.diagnose.experiments import CLEARLY_WRONG, Laboratory
from conformance.engine.shapes import Axis
from conformance.reference.compiled import Array
from conformance.skus.conditions import ONE_OF, meets

_TILES = (2, 4, 8, 16, 32, 64, 128, 256, 512)
# With fewer rows or columns than this, a small error can round away in all of them.
_ROOMY = 24
_MOST_ROUNDS = 40
_CONFIRMATIONS = 12
_TURNS = 3
# Pairs of sizes that are tried in both orders. They overlap, so that no limit on one size alone gives the same result.
_COMPARED, _FEWEST_COMPARED = ((9, 4), (136, 72), (24, 16), (72, 64), (264, 256), (130, 3), (40, 33)), 4
# The share of the sizes that a faint fault's residue must get right.
_MOST_AGREE = 0.7
# More kinds of values than this are not listed.
_MOST_KINDS = 5


def reproduce(lab: Laboratory) -> bool:
    """Whether fresh inputs of the failing shape fail too. `lab.turn` is left at the layouts and scalars that do."""
    for turn in range(_TURNS):
        lab.turn = turn
        if lab.fails(lab.base):
            return True
    return False


def halve(lab: Laboratory) -> dict[int, int]:
    """Makes a costly base as small as still fails. For each axis, the result has the size at which it then passed."""
    passing = {}
    for axis in sorted(range(len(lab.base)), key=lambda axis: -lab.base[axis]):
        if lab.space.axes[axis].labels:
            continue
        while (shape := lab.resized(axis, (lab.base[axis] + 1) // 2)) != lab.base and lab.affords(shape):
            if not lab.fails(shape):
                passing[axis] = shape[axis]
                break
            lab.base = shape
    return dict(sorted(passing.items()))


def lower_edges(lab: Laboratory) -> dict[int, str]:
    """For a base that is as small as fails: the axes on which it is just past an edge, from a few calls on each.

    The sizes below the edge must pass, and a whole tile and a ragged size above it must fail.
    """
    edges: dict[int, str] = {}
    for axis, size in enumerate(lab.base):
        sizes = lab.space.axes[axis].sizes
        if lab.space.axes[axis].labels or size not in sizes[1:] or (below := sizes[sizes.index(size) - 1]) < 1:
            continue
        smaller = [lab.resized(axis, other) for other in (below, below * 3 // 4)]
        larger = [lab.resized(axis, other) for other in (size * 9 // 8, round_up(size, max(below // 2, 1)))]
        if all(map(lab.space.admits, smaller + larger)) and not any(map(lab.fails, smaller)):
            edges |= {axis: f">{below}"} if all(map(lab.fails, larger)) else {}
    return edges


def find(lab: Laboratory) -> None:
    """Sets the laboratory's trigger, if one is confirmed."""
    if lab.space.is_listed and (relation := _relation(lab)):
        lab.relation = relation
        return
    for axis, size in enumerate(lab.base):
        for larger in (size + 128, 40, 32, 33) if size < _ROOMY and not lab.space.axes[axis].labels else ():
            if lab.affords(shape := lab.resized(axis, larger)) and lab.fails(shape):
                lab.base = shape
                break
    trigger = {}
    for axis in sorted(range(len(lab.base)), key=lambda axis: -lab.base[axis]):
        sizes = _Sizes(lab, axis, {lab.base[axis]: lab.severity(lab.base) or 1})
        if (condition := sizes.condition()) is None:
            return
        if condition:
            trigger[axis] = condition
        failing = sizes.failing(CLEARLY_WRONG) or sizes.failing()
        if not lab.space.axes[axis].labels:
            lab.base = lab.resized(axis, next((size for size in failing if size >= _ROOMY), failing[-1]))
    lab.trigger = dict(sorted(trigger.items()))
    lab.knows_when = _is_confirmed(lab)
    if not lab.knows_when:
        lab.trigger = {}


def _relation(lab: Laboratory) -> tuple[int, int, bool] | None:
    """Two axes such that the kernel fails just when the first is the larger, as with more queries than keys."""
    numbered = [axis for axis, found in enumerate(lab.space.axes) if not found.labels]
    for first, second in permutations(numbered, 2):

        def at(one: int, other: int, first: int = first, second: int = second) -> Shape:
            sizes = {first: lab.resized(first, one)[first], second: lab.resized(second, other)[second]}
            return tuple(sizes.get(axis, size) for axis, size in enumerate(lab.base))

        shapes = [shape for pair in _COMPARED for shape in (at(*pair), at(*pair[::-1])) if lab.affords(shape)]
        larger = {shape for shape in shapes if shape[first] > shape[second]}
        smaller = {shape for shape in shapes if shape[first] < shape[second]}
        if lab.base[first] < lab.base[second] or min(len(larger), len(smaller)) < _FEWEST_COMPARED:
            continue
        if all(lab.fails(shape) == (shape in larger) for shape in shapes if shape[first] != shape[second]):
            return first, second, lab.fails(at(40, 40)) and at(40, 40)[first] == at(40, 40)[second]
    return None


@dataclass
class _Sizes:
    """What is known along one axis, with the others as they are in the base shape.

    `seen` has the severity at each size that was tried, which is 0 for a pass.
    """

    lab: Laboratory
    axis: int
    seen: dict[int, float]

    def condition(self) -> str | None:
        """Empty if the size plays no part, and None if no range and residue fit."""
        tops = self.lab.space.axes[self.axis].tops
        if self.lab.space.axes[self.axis].labels:
            self._try(list(tops))
            return "" if len(self.failing()) == len(self.seen) else "|".join(str(int(size)) for size in self.failing())
        if isinstance(self.lab.space.axes[self.axis].sizes, tuple) and self.lab.space.axes[self.axis].sizes:
            self._try(list(tops))
            return self._condition_in_a_list()
        self._try([size for top in tops for size in (top, top + 1, top * 3 // 4) if size])
        # These end in the longest partial tile, where a fault in the tail does the most.
        self._try([top - self._step for top in tops if top > max(64, self._step)])
        for _ in range(_MOST_ROUNDS):
            if (residue := next(filter(self._fits, self._residues()), None)) is None:
                return self._condition_of_a_faint_fault()
            if not self._try(self._open_questions(residue)):
                return self._spelled(residue)
        return None

    def _condition_in_a_list(self) -> str:
        """It names only values that were tried."""
        tried, failing = sorted(self.seen), self.failing()
        if failing == tried:
            return ""
        if failing == tried[-len(failing) :]:
            return f">{tried[-len(failing) - 1]}"
        if len(failing) > 1 and failing == tried[: len(failing)]:
            return f"<={failing[-1]}"
        return "|".join(f"=={size}" for size in failing)

    def failing(self, severity: float = 0) -> list[int]:
        return sorted(size for size, found in self.seen.items() if found and found >= severity)

    @property
    def _step(self) -> int:
        sizes = self.lab.sizes(self.axis)
        return int(sizes[1] - sizes[0]) if len(sizes) > 1 else 1

    def _condition_of_a_faint_fault(self) -> str | None:
        """Where some failures are slight, a pass inside the trigger proves nothing. It must still hold all failures."""
        failing, clear = self.failing(), self.failing(CLEARLY_WRONG)
        if not clear or failing == clear:
            return None
        tried = [size for size in self.seen if failing[0] <= size <= clear[-1]]

        def agreement(residue: str) -> float:
            return float(np.mean([bool(self.seen[size]) == (not residue or meets(size, residue)) for size in tried]))

        residues = [each for each in self._residues() if not each or all(meets(size, each) for size in failing)]
        residue = max(residues, key=agreement)
        for _ in range(_MOST_ROUNDS):
            below, _ = self._neighbours(residue)
            between = [size for size in self._eligible(residue) if (below or 0) < size < self._ends[0]]
            if not between or not self._try([int(between[len(between) // 2])]):
                break
        self.lab.fading.add(self.axis)
        return self._spelled(residue) if agreement(residue) >= _MOST_AGREE else None

    def _try(self, sizes: list[int]) -> bool:
        """Whether that taught anything."""
        before = len(self.seen)
        for shape in (self.lab.resized(self.axis, size) for size in sizes):
            if shape[self.axis] not in self.seen and self.lab.affords(shape):
                severity = self.lab.severity(shape)
                if shape not in self.lab.unmade:
                    self.seen[shape[self.axis]] = severity
        return len(self.seen) > before

    @property
    def _ends(self) -> tuple[int, int]:
        failing = self.failing()
        return failing[0], failing[-1]

    def _residues(self) -> Iterator[str]:
        """The plainest first."""
        yield ""
        yield from (f"%{tile}{comparison}0" for comparison in ("==", "!=") for tile in _TILES)
        yield from (f"%{tile}=={self._ends[0] % tile}" for tile in _TILES)

    def _fits(self, residue: str) -> bool:
        low, high = self._ends
        return all(
            bool(fails) == (low <= size <= high and (not residue or meets(size, residue)))
            for size, fails in self.seen.items()
        )

    def _eligible(self, residue: str) -> Array:
        sizes = self.lab.sizes(self.axis, max(self.seen))
        return np.asarray(sizes[meets(sizes, residue)]) if residue else sizes

    def _neighbours(self, residue: str) -> tuple[int | None, int | None]:
        """The nearest sizes of this residue that passed, below the failures and above."""
        low, high = self._ends
        passed = [size for size, fails in self.seen.items() if not fails and (not residue or meets(size, residue))]
        return max((size for size in passed if size < low), default=None), min(
            (size for size in passed if size > high), default=None
        )

    def _open_questions(self, residue: str) -> list[int]:
        (low, high), (below, above), eligible = self._ends, self._neighbours(residue), self._eligible(residue)
        questions = []
        for start, stop in ((below or 0, low), (high, above or 4 * high)):
            if (between := eligible[(eligible > start) & (eligible < stop)]).size:
                questions.append(int(between[len(between) // 2]))
        if above is None and high > self.lab.space.axes[self.axis].tops[-1]:
            questions = questions[:-1] if questions and questions[-1] > high else questions
        # An odd multiple of each tile, near each end, tells the residues apart.
        for tile in (1, *_TILES):
            first = round_up(low - tile, 2 * tile) + tile
            questions += [size for size in (first, first + 2 * tile) if low - tile < size < high + 2 * tile]
        return questions

    def _spelled(self, residue: str) -> str:
        (low, high), (below, above) = self._ends, self._neighbours(residue)
        # Where the error is slight at an end, it may only fade below the tolerance there.
        if above and (self.seen[high] < CLEARLY_WRONG or self.axis in self.lab.fading):
            above = None
            self.lab.fading.add(self.axis)
        if below and below > 1 and self.seen[low] < CLEARLY_WRONG and not self._is_a_tile_s_edge(below, low):
            below = self._start_of_a_steep_rise(low)
            self.lab.fading.add(self.axis)
        if low == high and above:
            return f"=={low}"
        clauses = []
        if below:
            edge = below if below == 1 == low - 1 else self._edge(below, low)
            clauses.append(f">={edge}" if edge == low else f">{edge}")
        if above:
            edge = self._edge(high, above)
            clauses.append(f"<{edge}" if edge == above else f"<={edge}")
        return ",".join(filter(None, [*clauses, residue]))

    def _edge(self, low: int, high: int) -> int:
        """The roundest size from one to the other that there is."""
        edge, sizes = _roundest(low, high), self.lab.space.axes[self.axis].sizes
        return edge if not sizes or edge in sizes else max(low, high, key=lambda size: size & -size)

    def _start_of_a_steep_rise(self, low: int) -> int | None:
        """The power of two just below the first failure, if it passed and the error is gross within its octave.

        An error that grows with the size from the start would only double there.
        """
        edge = 1 << (low - 1).bit_length() - 1
        is_steep = any(size <= 2 * edge for size in self.failing(CLEARLY_WRONG**2))
        return edge if is_steep and edge >= _ROOMY and self.seen.get(edge) == 0 and low <= 1.25 * edge else None

    def _is_a_tile_s_edge(self, below: int, low: int) -> bool:
        """A fault that starts just past a power of two is slight at first, since few terms lie beyond that."""
        edge = _roundest(below, low)
        return edge >= _ROOMY and edge & (edge - 1) == 0 and bool(self.failing(CLEARLY_WRONG))


def _roundest(low: int, high: int) -> int:
    """The size with the most factors of two."""
    return next(size for power in range(high.bit_length(), -1, -1) if (size := high >> power << power) >= max(low, 1))


def _is_confirmed(lab: Laboratory) -> bool:
    """Fresh shapes and values must fail inside the trigger, and pass when any one size leaves it."""
    rng = np.random.default_rng(1)
    for seed in range(1, _CONFIRMATIONS + 1):
        # One size at a time may be anything, while the others keep the call cheap and the fault visible.
        free = seed % len(lab.base)
        limits = [(2048, 1) if axis == free else (200, _ROOMY) for axis in range(len(lab.base))]
        inside = tuple(lab.size_inside(axis, *limit) for axis, limit in enumerate(limits))
        if not lab.fading and lab.affords(inside) and not lab.fails(inside, seed):
            return False
        if lab.trigger:
            axis = list(lab.trigger)[seed % len(lab.trigger)]
            sizes = lab.sizes(axis)
            sizes = sizes[sizes < 4 * max(inside[axis], 128)]
            if (others := sizes[~meets(sizes, lab.trigger[axis])]).size:
                # Every second one is the nearest, where a fault that only fades would give itself away.
                size = rng.choice(others) if seed % 2 else others[np.abs(others - inside[axis]).argmin()]
                outside = (*inside[:axis], int(size), *inside[axis + 1 :])
                if lab.affords(outside) and lab.fails(outside, seed):
                    return False
    return True


def with_labels(axis: Axis, condition: str) -> str:
    """The condition as a registry entry has it, where places stand for the values of a list."""
    if not axis.labels:
        return condition
    return ONE_OF + "|".join(str(axis.named(int(place))) for place in condition.split("|"))


def in_words(axis: Axis, condition: str) -> str:
    name = axis.name
    if axis.labels:
        failing = [axis.labels[int(place) - 1] for place in condition.split("|")]
        if not axis.is_a_size and len(failing) > _MOST_KINDS:
            return f"{name} is other than {axis.labels[0]}, such as {failing[0]}"
        return f"{name} is {' or '.join(failing)}"
    if "|" in condition:
        return f"{name} is {' or '.join(f'{int(size):,}' for size in condition.replace('==', '').split('|'))}"
    *bounds, last = clauses = condition.split(",")
    residue = re.fullmatch(r"%(\d+)(==|!=)(\d+)", last)
    if not axis.sizes:  # a user's own names stay as they are
        name = {"rows": "the row count", "columns": "the column count", "length": "the length"}.get(name, name)
    phrases = []
    for clause in bounds if residue else clauses:
        comparison, size = re.findall(r"(\D+)(\d+)", clause)[0]
        phrases.append(f"{name} {comparison.replace('==', '=')} {int(size):,}")
    if len(phrases) == 2:
        comparison, size = phrases[0].removeprefix(name).split()
        phrases = [f"{size} {comparison.replace('>', '<')} {phrases[1]}"]
    if residue and residue[3] == "0":
        phrases.append(f"{name} is {'a' if residue[2] == '==' else 'no'} multiple of {residue[1]}")
    elif residue:
        phrases.append(f"{name} mod {residue[1]} = {residue[3]}")
    return " and ".join(phrases)
