"""The tensors of one launch. Every access is checked against their bounds, and against those of the other programs.

A pointer holds the number of its tensor in its top 16 bits, and below those an offset from the middle of their range.
So a pointer that strays still names the tensor that it came from.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from conformance.core.sizes import Shape
from conformance.reference.compiled import Array, inlined, kernel
from conformance.triton_emulator.values import Unknown

_OFFSET_BITS = 48
_MIDDLE = 1 << _OFFSET_BITS - 1
# No process has memory this near to the null pointer.
_NEAR_NULL = 1 << 16

# The history of an element is 0 at first, p + 1 once program p has changed it, and -p - 1 once p has only read it.
# A store that changes nothing counts as a read, and so does an atomic, since either may happen in any order.
_READ_BY_SEVERAL = -(1 << 31)
_SHORTEST_RUN = 8
_NO_HISTORY = np.zeros(0, np.int32)
_FINE, OUTSIDE, MISALIGNED, WRITTEN_BY_ANOTHER, READ_BY_ANOTHER = range(5)


@dataclass(eq=False)
class Allocation:
    """Memory that a kernel may touch. `owner` keeps it alive."""

    address: int
    size: int
    owner: object = None
    history: Array = field(default_factory=lambda: _NO_HISTORY)
    # An entry of the history covers 2 ** grain bytes.
    grain: int = 0

    @cached_property
    def bytes(self) -> Array:
        if not self.size:
            return np.zeros(0, np.uint8)
        interface = {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def words(self, word: np.dtype[Any]) -> Array:
        return self.bytes[: self.size - self.size % word.itemsize].view(word)

    def keep_history(self, element_bytes: int) -> None:
        grain = element_bytes.bit_length() - 1
        if not len(self.history) or grain < self.grain:
            self.history, self.grain = np.zeros((self.size >> grain) + 1, np.int32), grain


@dataclass(frozen=True)
class Tensor:
    """What a pointer argument points into. `start` is its place in the allocation, in bytes."""

    name: str
    allocation: Allocation
    start: int = 0


@dataclass
class BadAccess(Exception):
    """`element` counts from the start of the tensor. `other` is the other program of a race, if it is known."""

    kind: int
    is_store: bool
    program: int
    tensor: Tensor | None
    element: int
    other: int | None = None


@inlined
def _remember(history: Array, cell: Any, me: Any, changes: Any) -> Any:
    """Adds an access to the history, and returns the kind of race that it is part of."""
    past = history[cell]
    if past == 0 or past == -me:
        history[cell] = me if changes else -me
    elif past > 0 and past != me:
        return WRITTEN_BY_ANOTHER
    elif past < 0:
        if changes:
            return READ_BY_ANOTHER
        history[cell] = _READ_BY_SEVERAL
    return _FINE


@inlined
def _run_of(pointers: Array, mask: Array, count: int, size: Any) -> Any:
    """The number of active lanes in a row if those come first and lie side by side, and otherwise -1."""
    active, gaps = count if mask[0] else 0, 0
    if len(mask) > 1:
        active = 0
        for lane in range(count):
            active += mask[lane]
        for lane in range(active):
            gaps |= not mask[lane]
    if len(pointers) < active or (active > 1 and pointers[1] - pointers[0] != size):
        return -1
    first = pointers[0]
    for lane in range(active):
        gaps |= pointers[lane] ^ (first + lane * size)
    return -1 if gaps else active


@inlined
def _move_run(words: Array, history: Array, values: Array, me: Any, is_store: bool) -> bool:
    """The quick way for elements that lie side by side. It gives up if another program has been there."""
    others = False
    for lane in range(len(history)):
        others |= (history[lane] != 0) & (history[lane] != me) & (history[lane] != -me)
    if others:
        return False
    for lane in range(len(history)):
        history[lane] = me if (history[lane] == me) | (is_store & (words[lane] != values[lane])) else -me
    source, destination = (values, words) if is_store else (words, values)
    for lane in range(len(words)):
        destination[lane] = source[lane]
    return True


@kernel
def _transfer(words: Array, history: Array, lanes: Any, ids: Array, data: Array, spec: Any) -> Any:  # noqa: C901
    """Loads into `data`, or stores it. It stops at the first bad lane, and returns what is wrong and where.

    It is one function, since a call for each row would cost as much as moving that row.
    """
    all_pointers, pointer_steps, masks, mask_steps = lanes
    origin, shift, grain, is_store, is_dry = spec
    size, end, count = 1 << shift, len(words) << shift, data.shape[2]
    has_history = len(history) > 0
    takes_runs = count >= _SHORTEST_RUN and not is_dry and (grain == shift or not has_history)
    for program in range(data.shape[0]):
        me = np.int32(ids[program] + 1)
        for row in range(data.shape[1]):
            at = program * pointer_steps[0] + row * pointer_steps[1]
            active = program * mask_steps[0] + row * mask_steps[1]
            pointers = all_pointers[at : at + (count if pointer_steps[2] else 1)]
            mask, values = masks[active : active + (count if mask_steps[2] else 1)], data[program, row]
            run, offset = _run_of(pointers, mask, count, size) if takes_runs else -1, pointers[0] - origin
            if run == 0:
                continue
            if run > 0 and 0 <= offset <= end - run * size and not offset & size - 1:
                first = offset >> shift
                if _move_run(words[first : first + run], history[first : first + run], values, me, is_store):
                    continue
            for lane in range(count):
                if not mask[np.uint64(lane * mask_steps[2])]:
                    continue
                offset = pointers[np.uint64(lane * pointer_steps[2])] - origin
                if np.uint64(offset) >= np.uint64(end) or offset & size - 1:
                    return MISALIGNED if 0 <= offset < end else OUTSIDE, program, offset
                element = np.uint64(offset >> shift)
                if has_history:
                    changes = is_store and words[element] != values[lane]
                    race = _remember(history, offset >> grain, me, changes)
                    if race and is_store and not changes:
                        history[offset >> grain] = _READ_BY_SEVERAL  # both programs store the same value
                    elif race:
                        return race, program, offset
                if not is_store:
                    values[lane] = words[element]
                elif not is_dry:
                    words[element] = values[lane]
    return _FINE, 0, 0


def _flat(x: Array, shape: Shape) -> tuple[Array, tuple[int, int, int]]:
    """Its entries without their repetitions, and the steps that lead through them along three axes."""
    if len(shape) > 3:
        x = np.broadcast_to(x, (len(x), *shape[1:])).reshape(len(x), -1, shape[-1])
    programs, rows, lanes = x.shape if x.ndim == 3 else (len(x), 1, x.size // len(x))
    steps = rows * lanes if programs > 1 else 0, lanes if rows > 1 else 0, 1 if lanes > 1 else 0
    return (x if x.flags.writeable else x.copy()).ravel(), steps


@dataclass
class Memory:
    """`exposed` gives the allocations whose addresses the launcher has taken, to pass them as integers."""

    exposed: Callable[[], Iterable[Allocation]]
    finds_races: bool
    is_dry: bool
    # The number 0 stands for addresses that belong to no tensor.
    tensors: list[Tensor] = field(default_factory=lambda: [Tensor("", Allocation(0, 0))])
    _allocations: dict[int, Allocation] = field(default_factory=dict)

    def pointer_to(self, name: str, allocation: Allocation, address: int, stored_bytes: int = 0) -> int:
        """`stored_bytes` is the size of the smallest element that the kernel may store there, or 0 if it only loads."""
        if allocation.size:
            allocation = self._allocations.setdefault(allocation.address, allocation)
        if stored_bytes and self.finds_races:
            allocation.keep_history(stored_bytes)
        self.tensors.append(Tensor(name, allocation, address - allocation.address if allocation.size else 0))
        return (len(self.tensors) - 1 << _OFFSET_BITS) + _MIDDLE

    def addresses(self, pointers: Array) -> Array:
        starts = np.array([tensor.allocation.address + tensor.start for tensor in self.tensors])
        numbers = pointers >> _OFFSET_BITS
        numbers = np.where((numbers > 0) & (numbers < len(starts)), numbers, 0)
        return np.asarray(pointers - (numbers << _OFFSET_BITS) - _MIDDLE + starts[numbers])

    def pointers(self, addresses: Array) -> Array:
        low, high = int(addresses.min()), int(addresses.max())
        for allocation in self.exposed():
            is_near = allocation.address <= high and low < allocation.address + allocation.size
            if is_near and allocation.address not in self._allocations:
                self.pointer_to("a tensor that it got by its address", allocation, allocation.address)
        pointers = addresses + _MIDDLE
        for number, tensor in reversed(list(enumerate(self.tensors))):
            offsets = addresses - tensor.allocation.address
            own = (number << _OFFSET_BITS) + _MIDDLE + offsets - tensor.start
            pointers = np.where((offsets >= 0) & (offsets < tensor.allocation.size), own, pointers)
        return np.asarray(pointers)

    def has_history(self, pointers: Array) -> bool:
        """Whether it matters which program reads there."""
        numbers = {int(pointers.min()) >> _OFFSET_BITS, int(pointers.max()) >> _OFFSET_BITS}
        return any(len(self._tensor(number).allocation.history) for number in numbers)

    def name_at(self, pointer: int) -> str:
        return self._tensor(pointer >> _OFFSET_BITS).name

    def _tensor(self, number: int) -> Tensor:
        return self.tensors[number if 0 <= number < len(self.tensors) else 0]

    def _origin(self, number: int) -> int:
        """The pointer to the first byte of its allocation."""
        return (number << _OFFSET_BITS) + _MIDDLE - self._tensor(number).start

    def by_tensor(self, pointers: Array, mask: Array) -> Iterator[tuple[int, Array]]:
        """The number of each tensor that the active lanes point into, and those lanes."""
        numbers, active = np.broadcast_arrays(pointers >> _OFFSET_BITS, mask)
        return ((int(number), active & (numbers == number)) for number in np.unique(numbers[active]))

    def elements(self, number: int, pointers: Array, word: np.dtype[Any]) -> tuple[Array, Array]:
        """The allocation of a tensor, and the places in it of pointers that were checked."""
        return self._tensor(number).allocation.words(word), (pointers - self._origin(number)) // word.itemsize

    def transfer(self, ids: Array, pointers: Array, mask: Array, data: Array, is_store: bool) -> None:
        """Loads the active lanes into `data`, or stores them. It has unsigned words, and every axis at full length."""
        # Nearly always all lanes point into one tensor. If they do not, one of them seems to lie outside it.
        first = int(pointers.flat[0]) >> _OFFSET_BITS
        if problem := self._transfer_in(first, ids, pointers, mask, data, is_store):
            if problem.kind != OUTSIDE:
                raise problem
            for number, lanes in self.by_tensor(pointers, mask):
                if problem := self._transfer_in(number, ids, pointers, lanes, data, is_store):
                    if number == 0 and problem.element * data.itemsize > _NEAR_NULL:
                        raise Unknown("an address that belongs to no tensor which the launcher has used")
                    raise problem

    def _transfer_in(
        self, number: int, ids: Array, pointers: Array, mask: Array, data: Array, is_store: bool
    ) -> BadAccess | None:
        tensor, shape = self._tensor(number), data.shape
        allocation = tensor.allocation
        if is_store and self.finds_races:
            allocation.keep_history(data.itemsize)
        lanes = *_flat(pointers, shape), *_flat(mask, shape)
        spec = self._origin(number), data.itemsize.bit_length() - 1, allocation.grain, is_store, self.is_dry
        tiles = data.reshape(len(data), math.prod(shape[1:-1]), -1)
        kind, row, offset = _transfer(allocation.words(data.dtype), allocation.history, lanes, ids, tiles, spec)
        if kind == _FINE:
            return None
        past = int(allocation.history[offset >> allocation.grain]) if kind > MISALIGNED else _READ_BY_SEVERAL
        other = None if past == _READ_BY_SEVERAL else abs(past) - 1
        element = (offset - tensor.start) // data.itemsize
        return BadAccess(kind, is_store, int(ids[row]), tensor if tensor.name else None, element, other)
